"""A replay that feeds an online learner: live rows, its limits, and its saved state."""

import io
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rolloutd
from rolloutd.dataset.replay.buffer import Buffer
from tests.support.samples import IMAGE, assert_same, numbered

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning")


def steps(start, stop, source=0, shape=(4,), version=0):
    """Episodes of seven steps, of which every second one is truncated."""
    rows = numbered(start, stop, source, shape)
    episode, t = np.divmod(rows["index"], 7)
    ends = {"terminateds": (t == 6) & (episode % 2 == 0), "truncateds": (t == 6) & (episode % 2 == 1)}
    rest = {"eps_id": episode + 1000 * source, "t": t, "rewards": t / 2, "policy_version": np.full(len(t), version)}
    return rows | ends | rest


def send(writer, columns, without=()):
    writer.write({name: values for name, values in columns.items() if name not in without})
    writer.flush()


@pytest.fixture
def writer(daemon, stream):
    with daemon.writer(stream) as opened:
        yield opened


@pytest.fixture
def replay(daemon, stream):
    def make(*arguments, **options):
        dataset = rolloutd.Dataset(daemon.output / stream, allow_empty=True)
        return rolloutd.Replay(dataset, *arguments, **{"live": daemon.address} | options)

    return make


def test_it_takes_rows_in_by_itself(writer, replay):
    live = replay(10)
    with pytest.raises(rolloutd.DatasetError, match=r"is empty; .* or wait"):
        live.sample(1)
    threading.Thread(target=send, args=(writer, steps(0, 6))).start()
    live.wait(min_size=6, timeout=60)
    send(writer, steps(6, 20))
    while live.sample(64)["index"].max() < 19:
        continue
    assert set(live.sample(500)["index"]) == set(range(10, 20))


def test_a_wait_that_cannot_end_says_why(writer, replay):
    send(writer, steps(0, 6))
    with pytest.raises(TimeoutError, match=r"gave up after 0\.05 s: it has 6 of 7 samples"):
        replay().wait(7, timeout=0.05)
    with pytest.raises(rolloutd.UsageError, match="capacity of 5 can never hold"):
        replay(5).wait(6)


@pytest.mark.parametrize("live", [True, False])
def test_samples_per_insert_makes_the_learner_wait_and_lets_any_batch_through(writer, replay, live):
    limited = replay(samples_per_insert=2, **{} if live else {"live": False})
    more = (lambda *rows: send(writer, steps(*rows)), lambda *rows: send(writer, steps(*rows)) or writer.publish())[
        not live
    ]
    more(0, 7)
    assert len(limited.sample(100, timeout=60).ids) == 100
    more(7, 50)
    with pytest.raises(rolloutd.UnavailableError, match="given 100 samples for 50, and samples_per_insert is 2"):
        limited.sample(1, timeout=0)
    threading.Thread(target=more, args=(50, 51)).start()
    assert limited.windows(2, 3, timeout=60).ids.shape == (2, 3)


def test_stale_samples_go_and_spans_stop_at_them(writer, replay):
    fresh = replay(100, staleness={"policy_version": 1}, columns=["index", "rewards"])
    for start, version in enumerate([1, 1, 0, 1, 2]):
        send(writer, steps(start, start + 1, version=version))
    fresh.refresh()
    batch = fresh.sample(200, n_step=5)
    assert list(batch) == ["index", "rewards"]
    assert set(zip(batch["index"], batch.steps, strict=True)) == {(0, 2), (1, 1), (3, 2), (4, 1)}
    fresh.advance(policy_version=3)
    assert (len(fresh), set(fresh.sample(50)["index"])) == (1, {4})
    fresh.advance(policy_version=9)
    with pytest.raises(TimeoutError, match="no sample that is fresh"):
        fresh.sample(1, timeout=0)


def test_a_transform_maps_each_batch_and_keeps_its_ids(writer, replay):
    send(writer, steps(0, 7))
    batch = replay(transform=lambda rows: {"twice": 2 * rows["index"]}).sample(9)
    assert batch["twice"].tolist() == (2 * batch.ids).tolist()


def test_a_live_discard_takes_an_episode_out(writer, replay):
    live = replay()
    send(writer, steps(0, 14))
    assert live.refresh() == 14
    writer.label(0, discard=True)
    writer.flush()
    live.refresh()
    assert set(live.sample(200)["eps_id"]) == {1}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"samples_per_insert": 0}, "above 0"),
        ({"staleness": {"policy_version": 1}}, "needs a capacity"),
        ({"capacity": 9, "staleness": 3}, "a lag by column"),
        ({"capacity": 9, "staleness": {"version": 1}}, "no column 'version'"),
        ({"capacity": 9, "staleness": {"obs": 1}}, "one number a row"),
        ({"transform": 3}, "transform is a function"),
    ],
    ids=str,
)
def test_wrong_options_are_refused(writer, replay, options, error):
    send(writer, steps(0, 7))
    with pytest.raises(rolloutd.Error, match=error):
        replay(**options)


def test_live_draws_are_even_over_what_can_be_drawn(writer, replay):
    send(writer, steps(0, 70), without=["new_obs"])
    live = replay(60)
    for drawn, allowed in [
        (live.sample(60_000)["index"], [index for index in range(10, 70) if index % 14 != 13]),
        (live.windows(15_000, 6)["index"][:, 0], [index for index in range(10, 70) if index % 14 in (0, 1, 7)]),
    ]:
        values, counts = np.unique(drawn, return_counts=True)
        assert values.tolist() == allowed
        assert np.abs(counts / counts.mean() - 1).max() < 0.15
    with pytest.raises(rolloutd.DatasetError, match="no episode here has 8"):
        live.windows(1, 8)


def test_taking_rows_in_touches_only_those_and_their_neighbours(writer, replay, monkeypatch):
    send(writer, steps(0, 50_000))
    live = replay(50_000, alpha=0.6, staleness={"policy_version": 5})
    live.sample(8, n_step=3), live.windows(8, 4)
    for name in ("Reach._all_starts", "SumTree.__init__"):
        monkeypatch.setattr(f"rolloutd.dataset.replay.{'reach' if 'Reach' in name else 'sum_tree'}.{name}", None)
    monkeypatch.setattr(Buffer, "held", None)
    send(writer, steps(50_000, 50_010, version=1))
    assert live.refresh() == 10
    assert live.windows(8, 4)["index"].min() >= 10
    assert live.sample(8, n_step=3)["index"].min() >= 10


_ACTIONS = st.lists(st.tuples(st.sampled_from("aabbdvpu"), st.integers(1, 12)), min_size=3, max_size=12)


@pytest.mark.slow
@settings(max_examples=40, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    _ACTIONS,
    _ACTIONS,
    st.sampled_from([(), ["new_obs"], ["t"], ["eps_id", "t"]]),
    st.sampled_from([None, 0.7]),
    st.sampled_from([(4,), IMAGE]),
)
def test_a_restored_replay_draws_what_the_first_draws(daemon, before, after, without, alpha, shape):
    stream = f"ten/restored-{np.random.default_rng().integers(1 << 62)}"
    options = {"live": daemon.address, "alpha": alpha, "staleness": {"policy_version": 2}}
    written, version = {1: 0, 2: 0}, 0

    def play(actions, replays):
        nonlocal version
        for action, number in actions:
            if action in "ab":
                source = 1 + (action == "b")
                send(writer, steps(written[source], written[source] + number, source, shape, version), without)
                written[source] += number
            elif action == "d" and "eps_id" not in without:
                writer.label(1000 + number % 3, discard=True)
            elif action == "p":
                writer.publish()
            version += action == "v"
            writer.flush()
            compare(replays)

    def compare(replays, refresh=True):
        drawn = []
        for each in replays:
            if refresh:
                each.refresh()
            try:
                batch = each.sample(16, n_step=1 if "eps_id" in without else 3, timeout=0)
            except TimeoutError:
                batch = None
            if batch and alpha:
                each.update_priorities(batch.ids, batch["index"] + 1)
            drawn.append(batch and (dict(batch), vars(batch), each.ids, each.times_drawn))
        assert_same(drawn[-1], drawn[0])

    with daemon.writer(stream) as writer:
        first = rolloutd.Replay(rolloutd.Dataset(daemon.output / stream, allow_empty=True), 20, **options)
        play([("a", 5), *before], [first])
        first.save(saved := io.BytesIO())
        saved.seek(0)
        dataset = rolloutd.Dataset(daemon.output / stream, allow_empty=True)
        with first, rolloutd.Replay(dataset, 20, seed=9, state=saved, **options) as second:
            compare([first, second], refresh=False)
            for action in after:
                # Each takes in one batch at a time, since a batch beyond the capacity gives only its last rows ids.
                play([action], [first, second])


def test_a_state_holds_no_values_and_no_pickle_and_needs_no_daemon(daemon, stream, writer, replay, tmp_path):
    for module in ("a", "b"):
        writer.write(steps(0, 70, shape=IMAGE), module)
    writer.publish()
    first = replay(live=False, samples_per_insert=1)
    first.sample(60)
    first.save(path := tmp_path / "replay.npz")
    assert [file.name for file in tmp_path.iterdir()] == ["replay.npz"]
    assert path.stat().st_size < 20_000
    assert all(array.dtype != object for array in np.load(path).values())
    writer.write(steps(70, 71, shape=IMAGE), "a")
    writer.publish()
    second = replay(live=False, samples_per_insert=1, state=path)
    assert_same(second.sample(60, n_step=2), first.sample(60, n_step=2))
    assert second.refresh() == 1
    with pytest.raises(TimeoutError, match="given 240 samples for 141"):
        second.sample(1, timeout=0)


def test_a_state_survives_a_change_of_columns(daemon, stream, writer, replay, tmp_path):
    send(writer, steps(0, 7, shape=IMAGE))
    writer.publish()
    with daemon.writer(stream, evolve=True) as newer:
        send(newer, steps(7, 14, shape=IMAGE) | {"value": np.ones(7)})
    (first := replay()).save(tmp_path / "state")
    assert_same(replay(state=tmp_path / "state").sample(30), first.sample(30))


def test_samples_that_are_gone_are_told_of(daemon, stream, writer, replay, tmp_path):
    send(writer, steps(0, 7))
    writer.publish()
    send(writer, steps(7, 10))
    replay().save(path := tmp_path / "state")
    with pytest.warns(rolloutd.DatasetWarning, match="3 samples .* left out.*only with live=True"):
        assert set(replay(live=False, state=path).sample(200)["index"]) == set(range(7))
    with pytest.warns(rolloutd.DatasetWarning, match="no daemon"), pytest.raises(rolloutd.UnavailableError):
        replay(live=tmp_path / "none.sock", state=path)
    with pytest.raises(rolloutd.UsageError, match="capacity=None and alpha=None"):
        replay(5, state=path)


def test_no_damage_to_a_state_gets_past_its_checks(writer, replay):
    send(writer, steps(0, 7))
    first = replay(alpha=1)
    first.save(saved := io.BytesIO())
    data, expected = saved.getvalue(), first.sample(5)
    for at in range(0, len(data), 23):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]):
            try:
                batch = replay(alpha=1, state=io.BytesIO(damaged)).sample(5)
            except rolloutd.DatasetError:
                continue
            assert_same(batch, expected)


def test_rows_that_come_stale_or_with_no_version_cost_no_fresh_row(writer, replay):
    fresh = replay(capacity=20, staleness={"policy_version": 1})
    send(writer, steps(0, 15, version=10.0))
    assert fresh.refresh() == 15
    send(writer, steps(0, 20, source=1, version=0.0))
    send(writer, steps(15, 18) | {"policy_version": np.array([10, np.nan, 10])})
    with pytest.warns(rolloutd.DatasetWarning, match="1 rows .* no finite 'policy_version'"):
        fresh.refresh()
    assert set(fresh.sample(500)["index"].tolist()) == {*range(16), 17}
    with pytest.raises(TimeoutError, match="20 rows were stale when they came"):
        fresh.wait(20, timeout=0)


def test_a_learner_can_go_back_to_an_earlier_version(writer, replay):
    fresh = replay(capacity=100, staleness={"policy_version": 2})
    send(writer, steps(0, 10, version=100))
    fresh.refresh()
    fresh.advance(policy_version=5)
    send(writer, steps(10, 30, version=5))
    send(writer, steps(30, 31, version=101))
    fresh.refresh()
    assert len(fresh) == 31


def test_a_replay_that_was_saved_with_no_sample_gives_no_id_twice(writer, replay):
    first = replay(capacity=20)
    send(writer, steps(0, 7))
    first.refresh()
    writer.label(0, discard=True)
    writer.flush()
    first.refresh()
    first.save(saved := io.BytesIO())
    second = replay(capacity=20, state=io.BytesIO(saved.getvalue()))
    send(writer, steps(7, 10))
    second.refresh()
    assert second.ids.tolist() == [7, 8, 9]
