"""A replay that leaves its large columns in their files."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import rolloutd
from tests.support import cameras, upkeep
from tests.support.cameras import expected
from tests.support.daemons import cli
from tests.support.samples import assert_same


def assert_recorded(batch):
    assert_same(batch["obs"], expected(batch["index"]))
    assert_same(batch["new_obs"], expected(batch["index"] + batch.steps - 1, "new_obs"))


@pytest.mark.parametrize("on_disk", [True, ["obs.top"], "new_obs"])
@pytest.mark.parametrize("prefix", ["ten/", "sparse/"])
def test_it_draws_what_a_replay_in_memory_does(daemon, stream, prefix, on_disk):
    cameras.record(daemon, prefix + stream, 45)
    dataset = daemon.dataset(prefix + stream).filter(index=lambda index: index % 11 != 0)
    held, left = (rolloutd.Replay(dataset, 30, alpha=0.5, on_disk=each) for each in (False, on_disk))
    for draw in (lambda r: r.sample(9), lambda r: r.sample(9, n_step=3), lambda r: r.windows(4, 3)):
        one, other = draw(held), draw(left)
        assert_same(dict(other), dict(one))
        assert_same(vars(other), vars(one))


def test_a_new_obs_is_taken_from_the_next_obs_on_disk(daemon, stream):
    with daemon.writer(stream, columns=cameras.CODECS) as writer:
        for index in range(6):
            writer.append({name: value for name, value in cameras.sample(index).items() if name != "new_obs"})
    assert_recorded(rolloutd.Replay(daemon.dataset(stream), on_disk=True).sample(20, n_step=2))


def memory_of(make):
    gc.collect()
    tracemalloc.start()
    try:
        return make(), gc.collect(), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_live_frames_are_held_only_until_a_file_has_them(daemon, stream):
    size, dataset = (120, 160), rolloutd.Dataset(daemon.output / stream, allow_empty=True)
    cameras.record(daemon, stream, 40, size=size)

    def fill(publishes):
        replay = rolloutd.Replay(dataset, live=daemon.address, on_disk=True)
        replay.wait(40, timeout=60)
        assert not daemon.files(stream)
        assert_same((batch := replay.sample(9))["obs"], expected(batch["index"], size=size))
        if publishes:
            daemon.publish(stream)
            replay.refresh()
        return replay

    _, _, unpublished = memory_of(lambda: fill(False))
    replay, _, published = memory_of(lambda: fill(True))
    assert published < unpublished / 5
    cameras.record(daemon, stream, range(40, 60), size=size)
    replay.wait(60, timeout=60)
    batch = replay.sample(50)
    assert batch["index"].min() < 40 <= batch["index"].max()
    assert_same(batch["new_obs"], expected(batch["index"], "new_obs", size=size))


def test_it_outlives_compaction_and_loses_what_is_dropped(daemon, stream):
    name = f"ten/{stream}"
    cameras.record(daemon, name, 21)
    cameras.record(daemon, name, range(21, 42))
    dataset = daemon.dataset(name)
    replay, unused = (rolloutd.Replay(dataset, on_disk=True) for _ in range(2))
    upkeep.compact(daemon.output / name, rows=21)
    assert_recorded(replay.sample(30))
    assert cli("drop", daemon.output / name, "--run", next(iter(dataset.runs)), "--yes").returncode == 0
    for draw in (lambda: replay.refresh() or replay.sample(99), lambda: unused.sample(99)):
        with pytest.warns(rolloutd.DatasetWarning, match="21 samples have been dropped from .* and leave the replay"):
            batch = draw()
        assert batch["index"].min() >= 21
        assert_recorded(batch)
    assert len(replay) == len(unused) == 21


def test_a_saved_state_and_a_pickle_go_on_with_the_same_draws(daemon, stream, tmp_path):
    cameras.record(daemon, f"ten/{stream}", 25)
    dataset = daemon.dataset(f"ten/{stream}")
    replay = rolloutd.Replay(dataset, 20, on_disk=True)
    replay.save(tmp_path / "state")
    restored = rolloutd.Replay(dataset, 20, on_disk=True, state=tmp_path / "state")
    copy, batch = pickle.loads(pickle.dumps(replay)), dict(replay.sample(9))
    assert_same(dict(restored.sample(9)), batch)
    assert_same(dict(copy.sample(9)), batch)


def test_a_camera_that_joins_later_is_none_in_earlier_samples(daemon, stream):
    frame = cameras.observation(0)["wrist"]
    with daemon.writer(stream, evolve=True, columns={"side": cameras.PNG}) as writer:
        writer.append({"n": 0}), writer.flush()
        replay = rolloutd.Replay(daemon.dataset(stream), on_disk=True)
        writer.append({"n": 1, "side": frame}), writer.publish()
    replay.refresh()
    batch = replay.sample(20)
    assert set(batch["n"].tolist()) == {0, 1}
    assert_same(batch["side"].tolist(), [frame if n else None for n in batch["n"]])


@pytest.mark.parametrize(
    ("on_disk", "message"),
    [
        (["t"], "needs .'t'. in memory"),
        (["side"], "on_disk has .'side'."),
        (1, "on_disk is True"),
        ("obs.side", "columns are"),
    ],
)
def test_columns_that_cannot_stay_on_disk_are_refused(daemon, stream, on_disk, message):
    cameras.record(daemon, stream, 1)
    with pytest.raises(rolloutd.UsageError, match=message):
        rolloutd.Replay(daemon.dataset(stream), on_disk=on_disk)


def test_evicted_live_frames_are_not_held(daemon, stream):
    size, dataset = (120, 160), rolloutd.Dataset(daemon.output / stream, allow_empty=True)

    def fill(capacity):
        replay = rolloutd.Replay(dataset, capacity, live=daemon.address, on_disk=True)
        for start in range(0, 60, 6):
            cameras.record(daemon, stream, range(start, start + 6), size=size)
            replay.refresh()
        assert_same((batch := replay.sample(9))["obs"], expected(batch["index"], size=size))
        return replay

    fill(3)  # this renders the frames
    assert memory_of(lambda: fill(3))[2] < memory_of(lambda: fill(60))[2] / 3


def test_staleness_goes_by_a_dotted_name(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"policy": {"version": np.arange(5)}})
    replay = rolloutd.Replay(daemon.dataset(stream), 9, staleness={"policy.version": 1})
    assert set(replay.sample(50)["policy"]["version"].tolist()) == {3, 4}
