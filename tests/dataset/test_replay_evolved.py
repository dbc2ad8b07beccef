"""`Replay` on streams whose columns change."""

import pickle

import numpy as np
import pytest

import rolloutd
from rolloutd import DatasetError, DatasetWarning, Replay
from rolloutd.columns import trees
from tests.support.evolved import IS_NEW, ROWS, STEPS, assert_rows, expected, publish_evolved, written
from tests.support.samples import assert_same


def assert_draws(replay, rows, shape=(2,)):
    """Single steps, spans and windows have their own values, and reach exactly these rows."""
    single, spans, truth = replay.sample(2000), replay.sample(2000, n_step=3, gamma=1), expected(shape)
    assert set(single["index"].tolist()) == set(rows)
    assert_rows(single, shape)
    first = spans["index"]
    assert_same(spans.steps, np.minimum(3, STEPS - first % STEPS))
    assert_same(spans["new_obs"], truth["new_obs"][first + spans.steps - 1])
    assert_same(spans["rewards"], spans.steps * (first + spans.steps / 2))
    assert_rows(trees.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), dict(replay.windows(50, 4))), shape)


def before_a_change(daemon, stream, make, **options):
    made = []
    publish_evolved(daemon, stream, before_change=lambda: made.append(make(daemon.dataset(stream))), **options)
    return made[0]


@pytest.mark.parametrize("how", ["sparse", "json"])
def test_draws_are_exact_and_span_the_change(daemon, stream, how):
    assert_draws(Replay(rolloutd.Dataset(publish_evolved(daemon, f"{how}/{stream}"))), range(ROWS))


@pytest.mark.parametrize("shape", [(2,), (32, 32)], ids=str)
@pytest.mark.parametrize("capacity", [None, 15, 40])
def test_a_refresh_converts_the_samples_that_are_held(daemon, stream, shape, capacity):
    replay = before_a_change(daemon, f"sparse/{stream}", lambda dataset: Replay(dataset, capacity), shape=shape)
    assert replay.sample(1)["obs"].dtype == np.float32
    replay = pickle.loads(pickle.dumps(replay))
    with pytest.warns(DatasetWarning, match=r"\['logp'\] .* have become optional"):
        assert replay.refresh() == ROWS - 18
    stored = daemon.dataset(f"sparse/{stream}").read()["index"]
    assert_draws(replay, stored[-(capacity or ROWS) :].tolist(), shape)


def test_ids_and_priorities_outlast_a_change(daemon, stream):
    def make(dataset):
        replay = Replay(dataset, alpha=1, columns=["obs", "index"])
        replay.update_priorities(replay.ids, replay.ids == 5)
        return replay

    replay = before_a_change(daemon, stream, make)
    replay.refresh()
    replay.update_priorities(replay.ids[18:], np.zeros(ROWS - 18))
    batch = replay.sample(20)
    assert batch.ids.tolist() == [5] * 20
    assert_same(dict(batch), {name: expected()[name][[5] * 20] for name in ("obs", "index")})


@pytest.mark.filterwarnings("ignore:no file so far has the column")
@pytest.mark.parametrize("columns", [None, "named"])
@pytest.mark.parametrize(("name", "dtype", "is_kept"), [("value", np.float64, IS_NEW), ("logp", np.float32, ~IS_NEW)])
def test_a_replay_of_having_keeps_its_arrays_plain(daemon, stream, name, dtype, is_kept, columns):
    columns = columns and [name, "index"]
    replay = before_a_change(daemon, stream, lambda dataset: Replay(dataset.having(name), columns=columns))
    replay.refresh()
    batch = replay.sample(1000)
    assert set(batch["index"].tolist()) == set(np.flatnonzero(is_kept).tolist())
    assert_same(batch[name], expected()[name][batch["index"]].astype(dtype))


@pytest.mark.filterwarnings("ignore:the columns .* have become optional")
def test_one_module_changes_beside_another(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write(written(0, 12), module_id="hare")
    replay = before_a_change(daemon, stream, Replay, module_id="fox")
    replay.refresh()
    batch = replay.sample(100)
    assert_rows(batch["fox"])
    assert_same(batch["hare"]["obs"], written(0, 12)["obs"][batch["hare"]["index"]])


@pytest.mark.filterwarnings("ignore:the columns .* have become optional")
@pytest.mark.parametrize("numbered_first", [False, True])
def test_rows_with_no_step_number_are_single_steps(daemon, stream, numbered_first):
    parts = [{"rewards": np.ones(3)}, {"rewards": np.full(3, 10.0), "eps_id": [1] * 3, "t": [0, 1, 2]}]
    replay = Replay(rolloutd.Dataset(daemon.output / stream, allow_empty=True))
    with daemon.writer(stream, evolve=True) as writer:
        for part in parts[:: -1 if numbered_first else 1]:
            writer.write(part)
            writer.publish()
            replay.refresh()
    for each in (replay, Replay(daemon.dataset(stream))):
        assert set(each.sample(500, n_step=3, gamma=1)["rewards"].tolist()) == {1, 10, 20, 30}


def test_rewards_that_some_rows_lack_are_not_summed(daemon, stream):
    with daemon.writer(stream, evolve=True) as writer:
        writer.append({"eps_id": 1, "t": 0, "rewards": 1.0})
        writer.append({"eps_id": 1, "t": 1})
    dataset = daemon.dataset(stream)
    with pytest.raises(DatasetError, match=r"having\('rewards'\)"):
        Replay(dataset).sample(1, n_step=2)
    assert Replay(dataset.having("rewards")).sample(1, n_step=2)["rewards"].tolist() == [1]


def test_agents_are_drawn_together_only_from_rows_with_a_step_number(daemon, stream):
    with daemon.writer(stream, evolve=True) as writer:
        writer.append({"eps_id": 1, "t": 0, "rewards": 1.0}, module_id="fox")
        writer.append({"eps_id": 1, "rewards": 2.0}, module_id="fox")
    dataset = daemon.dataset(stream)
    with pytest.raises(DatasetError, match=r"having\('t'\)"):
        Replay(dataset).sample(1, together=True)
    assert Replay(dataset.having("t")).sample(2, together=True)["fox"]["rewards"].tolist() == [1, 1]
