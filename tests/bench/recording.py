"""What recording costs the process that steps an environment."""

import itertools
import time

import numpy as np

import rolloutd
from tests.bench import rounds
from tests.bench.rollouts import DATA, make_env

# One environment plays the same steps bare and recorded in turns, since the machine's speed drifts.
_TURNS = 15
_STEPS = {"cartpole": 40_000, "atari": 1_000}
# A few cuts a second.
_FILE_ROWS = {"cartpole": 20_000, "atari": 500}
_CAMERA_STEPS = 300


def _step_times(env, actions):
    env.reset(seed=0)
    stamps = [time.perf_counter()]
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
        stamps.append(time.perf_counter())
    return np.diff(stamps)


def _seconds(env, actions):
    """With a flush at the end. The daemon finishes afterwards, or it would slow the bare turn too."""
    env.reset(seed=0)
    began = time.perf_counter()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    if not hasattr(env, "writer"):
        return time.perf_counter() - began
    env.writer.flush()
    seconds = time.perf_counter() - began
    env.writer.publish()
    return seconds


def _overhead(name):
    with rounds.scratch() as root, rounds.daemon_in(root, f"--max-num-samples-per-file={_FILE_ROWS[name]}") as daemon:
        with rolloutd.record(bare := make_env(DATA[name].env), "bench", address=daemon.address) as recorded:
            actions = np.random.default_rng(0).integers(0, bare.action_space.n, _STEPS[name]).tolist()
            for env in (bare, recorded):
                _seconds(env, actions[:100])
            turns = np.array([[_seconds(env, actions) for env in (bare, recorded)] for _ in range(_TURNS)])
            tails = [np.percentile(_step_times(env, actions * 5), 99) * 1e6 for env in (bare, recorded)]
        daemon.publish()
        assert len(rolloutd.Dataset(f"{root}/output/bench")) == 100 + (_TURNS + 5) * len(actions)
    return {
        "bare": len(actions) / np.median(turns[:, 0]),
        "kept": np.median(turns[:, 0] / turns[:, 1]),
        "bare_p99": tails[0],
        "p99": tails[1],
    }


def _cameras():
    """Noise does not compress, so the spool and the files both take all 55 MB a second."""
    frames = itertools.cycle(np.random.default_rng(0).integers(0, 256, (31, 480, 640, 3), np.uint8))
    times = []
    with rounds.scratch() as root, rounds.daemon_in(root, "--max-file-size=128MiB") as daemon:
        with rolloutd.Writer("bench", daemon.address) as writer:
            start = time.perf_counter()
            for step in range(_CAMERA_STEPS):
                time.sleep(max(0, start + step / 30 - time.perf_counter()))
                sample = {"obs": {"front": next(frames), "wrist": next(frames)}, "actions": np.zeros(7, np.float32)}
                began = time.perf_counter()
                writer.append(sample)
                times.append(time.perf_counter() - began)
        daemon.publish()
        assert len(rolloutd.Dataset(f"{root}/output/bench")) == _CAMERA_STEPS
    # The first call connects and agrees the layout.
    return dict(zip(("p50", "p99"), np.percentile(times[1:], [50, 99]) * 1e3, strict=True))


def main(count):
    for name in _STEPS:
        f = rounds.medians([_overhead(name) for _ in range(count)])
        print(
            f"record, {DATA[name].env}: keeps {f['kept']:.1%} of {f['bare']:,.0f} steps/s; "
            f"p99 of a step during rotation {f['p99']:,.0f} µs, bare {f['bare_p99']:,.0f} µs"
        )
    f = rounds.medians([_cameras() for _ in range(count)])
    print(f"append, two noisy 480x640 cameras at 30 Hz: p50 {f['p50']:.2f} ms, p99 {f['p99']:.2f} ms")
