"""Every kind of column comes back as it was written, and images take little memory."""

import gc
import tracemalloc

import numpy as np
import pytest

import rolloutd
from rolloutd.columns import trees
from tests.support.samples import assert_same

NOISE = np.random.default_rng(0).integers(256, size=(200, 64, 64, 3), dtype=np.uint8)
FRAME = NOISE[0].nbytes


@pytest.fixture(scope="module")
def mixed(daemon):
    def obs(t):
        return {"camera": NOISE[t], "depth": np.full((40, 40), t, np.float16), "arm": (np.float32([t, -t]), t)}

    columns = {"tokens": rolloutd.Column("int32", ragged=True), "note": rolloutd.Column(str, optional=True)}
    with daemon.writer("sparse/replay-mixed", columns=columns) as writer, writer.episode() as episode:
        for t in range(25):
            row = {"obs": obs(t), "new_obs": obs(99 if t % 9 == 0 else t + 1), "text": f"step {t}", "weights": t}
            row |= {"tokens": list(range(t % 4)), "note": "odd" if t % 2 else None, "reset_infos": {}}
            episode.append(row | {"infos": {"seen": [t], "mask": np.ones(2)} if t > 12 else {}})
    return daemon.dataset("sparse/replay-mixed")


@pytest.mark.parametrize("capacity", [None, 13])
def test_every_column_comes_along_and_changing_a_batch_changes_nothing_held(mixed, capacity):
    replay, rows = rolloutd.Replay(mixed, capacity), mixed.read()
    for _ in range(2):
        batch = replay.sample(150)
        assert_same(dict(batch), trees.take(rows, batch["t"]))
        for tokens, info, reset_info in zip(batch["tokens"], batch["infos"], batch["reset_infos"], strict=True):
            tokens[:] = reset_info["changed"] = -1
            info.setdefault("seen", []).append(-1)
        for leaf in trees.leaves(batch):
            leaf[...] = 0


def test_nested_columns_come_in_spans_and_windows(mixed):
    replay, rows = rolloutd.Replay(mixed), mixed.read()
    batch = replay.sample(30, n_step=4)
    assert_same(batch["new_obs"], trees.take(rows["new_obs"], np.minimum(batch["t"] + 3, 24)))
    batch = replay.windows(5, 12)
    assert_same(dict(batch), trees.take(rows, batch["t"][:, :1] + np.arange(12)))


def test_columns_narrows_a_batch_and_spans_still_work(mixed):
    batch = rolloutd.Replay(mixed, columns=["weights", "text"]).sample(99, n_step=3)
    assert list(batch) == ["weights", "text"]
    assert batch.steps.tolist() == np.minimum(3, 25 - batch["weights"]).tolist()


def kept_by(action):
    """What the action returns, and the bytes that it leaves allocated."""
    tracemalloc.start()
    try:
        result = action()
        gc.collect()
        return result, tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("envs", [0, 1, 12])
def test_an_image_is_held_once_across_files(daemon, stream, envs):
    """Noise does not compress, so a second copy would show. With no envs there are no episodes either."""
    index = np.arange(120)
    steps = {"eps_id": index % envs, "t": index // envs} if envs else {}
    with daemon.writer(f"ten/{stream}") as writer:
        writer.write({"obs": NOISE[index], "new_obs": NOISE[index + max(envs, 1)], **steps})
    dataset = daemon.dataset(f"ten/{stream}")
    batch = rolloutd.Replay(dataset).sample(50)
    assert_same(batch["new_obs"], NOISE[batch.ids + max(envs, 1)])
    assert kept_by(lambda: rolloutd.Replay(dataset))[1] < (120 + envs + 8) * FRAME


def test_images_are_held_compressed(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write({"obs": np.broadcast_to(NOISE[:, :1], NOISE.shape)})
    dataset = daemon.dataset(stream)
    rolloutd.Replay(dataset)
    assert kept_by(lambda: rolloutd.Replay(dataset))[1] < NOISE.nbytes / 10


def test_memory_is_bounded_by_the_capacity_though_no_episode_ever_ends(daemon, stream):
    replay = rolloutd.Replay(rolloutd.Dataset(daemon.output / stream, allow_empty=True), 50, alpha=0.5)
    with daemon.writer(stream) as writer:
        for start in range(0, 4000, 100):
            index = start + np.arange(100)
            writer.write({"obs": np.zeros((100, 64)), "eps_id": index, "t": index})
            if start % 500 == 400:
                writer.publish()
    rolloutd.Replay(daemon.dataset(stream), 1)
    taken, size = kept_by(replay.refresh)
    assert (taken, len(replay)) == (4000, 50)
    assert size < 150_000
