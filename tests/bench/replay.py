"""How `Replay` compares with plain NumPy on vectors, and with RLlib's packed rows on Atari.

From the repository's root: python -m tests.bench.replay
"""

import argparse
import base64
import gc
import pickle
import statistics
import tempfile
import time
import tracemalloc

import ale_py
import gymnasium
import lz4.frame
import numpy as np

import rolloutd
from tests.support.daemons import Daemon

BATCH = 256
EPISODE_STEPS = 200


def compare(what, ours, theirs, rounds, calls, target=None):
    """The two take turns, so that a busy moment slows both."""

    def seconds(draw):
        start = time.perf_counter()
        for _ in range(calls):
            draw()
        return (time.perf_counter() - start) / calls

    ours(), theirs()
    times = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    rates = [BATCH / statistics.median(column) for column in zip(*times, strict=True)]
    ratio = statistics.median(other / own for own, other in times)
    wanted = "" if target is None else f" (target: {target} or more)"
    print(f"{what}: {rates[0]:,.0f} against {rates[1]:,.0f} samples/s, ratio {ratio:.2f}{wanted}")


def write_vectors(daemon, stream, samples, width, infos):
    """The columns that a recorder writes."""
    rng = np.random.default_rng(0)
    with daemon.writer(stream) as writer:
        for start in range(0, samples, 50_000):
            index = np.arange(start, min(start + 50_000, samples))
            obs, t = rng.standard_normal((len(index) + 1, width), np.float32), index % EPISODE_STEPS
            never = np.zeros(len(index), bool)
            columns = {"obs": obs[:-1], "actions": index % 2, "rewards": rng.random(len(index)), "new_obs": obs[1:]}
            columns |= {"terminateds": t == EPISODE_STEPS - 1, "truncateds": never, "new_obs_missing": never}
            columns |= {"eps_id": index // EPISODE_STEPS, "t": t}
            writer.write(columns | {name: [{}] * len(index) for name in ("infos", "reset_infos") if infos})
    return daemon.dataset(stream)


def vectors(daemon, samples, rounds, width, infos):
    dataset = write_vectors(daemon, f"vectors-{width}", samples, width, infos)
    columns, rng = dataset.read(), np.random.default_rng(0)

    def indexed():
        indexes = rng.integers(samples, size=BATCH)
        return {name: column[indexes] for name, column in columns.items()}

    print(f"{samples:,} samples of {width} floats, {'with empty' if infos else 'without'} infos, to NumPy indexing")
    replay = rolloutd.Replay(dataset)
    compare("  uniform", lambda: replay.sample(BATCH), indexed, rounds, 200, 0.5)
    compare("  3 steps", lambda: replay.sample(BATCH, n_step=3), indexed, rounds, 50)
    replay = rolloutd.Replay(dataset, alpha=0.6)

    def prioritized():
        replay.update_priorities(replay.sample(BATCH).ids, rng.random(BATCH))

    compare("  prioritized, with updates", prioritized, indexed, rounds, 20)


class Shrunk(gymnasium.ObservationWrapper):
    """84x84 by area averaging, as the usual preprocessing does it with OpenCV."""

    def __init__(self, env):
        super().__init__(env)
        self._rows, self._columns = (
            np.repeat(np.eye(size, dtype=np.float32), 84, axis=0).reshape(84, size, size).mean(axis=1)
            for size in env.observation_space.shape
        )
        self.observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)

    def observation(self, observation):
        return (self._rows @ observation @ self._columns.T).round().astype(np.uint8)


def record_atari(daemon, samples):
    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.FrameStackObservation(Shrunk(gymnasium.make("ALE/MsPacman-v5", obs_type="grayscale")), 4)
    with rolloutd.record(env, "atari", address=daemon.address, infos=False) as env:
        env.action_space.seed(0)
        env.reset(seed=0)
        for _ in range(samples):
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
    return daemon.dataset("atari")


def pack(array):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(array, protocol=5))).decode("ascii")


def unpack(text):
    return pickle.loads(lz4.frame.decompress(base64.b64decode(text)))


def atari(daemon, samples, rounds):
    dataset, rng = record_atari(daemon, samples), np.random.default_rng(0)
    packed, raw = {"obs": [], "new_obs": []}, 0
    for part in dataset.batches(BATCH, columns=list(packed)):
        for name, rows in packed.items():
            rows += map(pack, part[name])
            raw += part[name].nbytes

    def unpacked():
        indexes = rng.integers(samples, size=BATCH).tolist()
        # Straight into the batch, which is faster than stacking a list of rows.
        batch = {name: np.empty((BATCH, 4, 84, 84), np.uint8) for name in packed}
        for name, rows in packed.items():
            for at, index in enumerate(indexes):
                batch[name][at] = unpack(rows[index])
        return batch

    tracemalloc.start()
    replay = rolloutd.Replay(dataset)
    replay.sample(1)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    print(f"{samples:,} samples of Ms. Pac-Man, 4x84x84, to unpacking RLlib's rows")
    compare("  uniform", lambda: replay.sample(BATCH), unpacked, rounds, 3, 1.5)
    print(
        f"  memory: {held / samples:,.0f} bytes a sample, {held / raw:.3f} of raw obs and new_obs (target: under 0.1)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=int, default=1_000_000, help="samples; 0 leaves these out")
    parser.add_argument("--atari", type=int, default=5000, help="samples; 0 leaves these out")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        daemon = Daemon(root)
        try:
            daemon.start()
            if options.vectors:
                vectors(daemon, options.vectors, options.rounds, width=4, infos=True)
                vectors(daemon, options.vectors, options.rounds, width=17, infos=False)
            if options.atari:
                atari(daemon, options.atari, options.rounds)
        finally:
            daemon.close()


if __name__ == "__main__":
    main()
