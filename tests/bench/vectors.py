"""What recording costs the process that steps a vector environment or a simulator. The method is `recording.py`'s."""

import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np

import rolloutd
from tests.bench import rounds
from tests.bench.rollouts import make_env

_TURNS = 15
_WARM_STEPS = 10


class Simulator(gymnasium.Env):
    """A batch with the shapes of a legged robot, whose steps are drawn beforehand and so cost next to nothing.

    Its episodes last 200 steps and are staggered, so about 20 end in each step.
    """

    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012
    num_envs = 4096
    observation_space = single_observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (48,), np.float32)
    single_action_space = gymnasium.spaces.Box(-1, 1, (12,), np.float32)
    action_space = gymnasium.vector.utils.batch_space(single_action_space, num_envs)

    def __init__(self, has_infos):
        rng, count = np.random.default_rng(0), self.num_envs
        frames = rng.standard_normal((51, count, 48), np.float32)
        self.first, self.steps, self._next = frames[0], [], 0
        for step in range(200):
            elapsed = (np.arange(count) + step) % 200 + 1
            distance = rng.random(count, np.float32)
            own = {"success": distance < 0.1, "distance": distance, "elapsed_steps": elapsed} if has_infos else {}
            info = own | {"final_obs": frames[(step + 25) % 51], "final_info": own}
            ended = elapsed == 200
            self.steps.append((frames[(step + 1) % 51], -distance, ended & (distance < 0.5), ended, info))

    def reset(self, *, seed=None, options=None):
        self._next = 0
        return self.first, {}

    def step(self, actions):
        self._next += 1
        return self.steps[self._next - 1]


def _sync(name, count):
    return gymnasium.vector.SyncVectorEnv([partial(make_env, name)] * count)


def _ale():
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return ale_py.vector_env.AtariVectorEnv("ms_pacman", num_envs=8)


class Case(NamedTuple):
    make: Callable
    steps: int
    # A few cuts a second.
    file_rows: int
    # So few that the writer sends none of them unasked.
    held_steps: int


_ENVIRONMENTS = {
    "HalfCheetah x 8, sync": Case(partial(_sync, "HalfCheetah-v5", 8), 1_200, 5_000, 120),
    "CartPole x 64, sync": Case(partial(_sync, "CartPole-v1", 64), 1_000, 20_000, 120),
    "ALE's own vector environment x 8": Case(_ale, 200, 500, 60),
}
_SIMULATORS = {
    "simulator x 4,096": Case(partial(Simulator, False), 100, 300_000, 10),
    "simulator x 4,096, three info arrays": Case(partial(Simulator, True), 100, 300_000, 10),
}


def _draw_actions(env, steps):
    env.action_space.seed(0)
    return [env.action_space.sample() for _ in range(steps)]


def _seconds(call, arguments, writer=None):
    """With a flush at the end. The daemon finishes afterwards, or it would slow the next turn too."""
    began = time.perf_counter()
    for argument in arguments:
        call(argument)
    if writer is None:
        return time.perf_counter() - began
    writer.flush()
    seconds = time.perf_counter() - began
    writer.publish()
    return seconds


def _play(env, actions, writer=None):
    env.reset(seed=0)
    return _seconds(env.step, actions, writer)


def _count_rows(env, actions):
    """Under next-step autoreset, the step after an episode's end makes no row."""
    env.reset(seed=0)
    ends = [np.count_nonzero(np.logical_or(*env.step(action)[2:4])) for action in actions]
    return len(actions) * env.num_envs - sum(ends[:-1])


def _overhead(case):
    with rounds.scratch() as root, rounds.daemon_in(root, f"--max-num-samples-per-file={case.file_rows}") as daemon:
        with rolloutd.record(bare := case.make(), "bench", address=daemon.address) as recorded:
            actions = _draw_actions(bare, case.steps)
            rows = _count_rows(bare, actions[:_WARM_STEPS]) + _TURNS * _count_rows(bare, actions)
            _play(recorded, actions[:_WARM_STEPS], recorded.writer)
            turns = np.array([[_play(bare, actions), _play(recorded, actions, recorded.writer)] for _ in range(_TURNS)])
        assert len(rolloutd.Dataset(f"{root}/output/bench")) == rows
    return {"bare": len(actions) / np.median(turns[:, 0]), "kept": np.median(turns[:, 0] / turns[:, 1])}


def _as_columns(simulator, actions):
    """Each step as the recorder's columns, with the info's arrays as columns of numbers."""
    obs, ids, t = simulator.first, np.arange(simulator.num_envs), np.zeros(simulator.num_envs, np.int64)
    for action, (following, rewards, terminated, truncated, info) in zip(actions, simulator.steps, strict=False):
        new_obs = np.where(truncated[:, None], info["final_obs"], following)
        columns = {"obs": obs, "actions": action, "rewards": rewards.astype(np.float64), "new_obs": new_obs}
        columns |= {"terminateds": terminated, "truncateds": truncated, "eps_id": ids, "t": t}
        yield columns | {"new_obs_missing": np.zeros_like(truncated)} | info["final_info"]
        obs, ids, t = following, ids + truncated * len(ids), np.where(truncated, 0, t + 1)


def _against_write(case):
    """The recorder takes turns with `Writer.write`, without lanes and with them, each on a stream of its own."""
    with rounds.scratch() as root, rounds.daemon_in(root, f"--max-num-samples-per-file={case.file_rows}") as daemon:
        with (
            rolloutd.record(bare := case.make(), "record", address=daemon.address) as recorded,
            rolloutd.Writer("write", daemon.address) as plain,
            rolloutd.Writer("lanes", daemon.address, linger=1) as laned,
        ):
            actions = _draw_actions(bare, case.steps)
            batches, in_lanes = list(_as_columns(bare, actions)), partial(laned.write, lanes=np.arange(bare.num_envs))

            def turn(steps):
                return [
                    _play(recorded, actions[:steps], recorded.writer),
                    _seconds(plain.write, batches[:steps], plain),
                    _seconds(in_lanes, batches[:steps], laned),
                ]

            turn(_WARM_STEPS)
            # A turn of all three leaves half a gigabyte, so there are fewer.
            turns = np.array([turn(case.steps) for _ in range(_TURNS // 3)])
        for stream in ("record", "write", "lanes"):
            assert len(rolloutd.Dataset(f"{root}/output/{stream}")) == (_WARM_STEPS + len(turns) * case.steps) * 4096
    rates = case.steps * bare.num_envs / np.median(turns, axis=0)
    ratios = np.median(turns[:, 1:] / turns[:, :1], axis=0)
    return dict(zip(("record", "write", "lanes", "to_write", "to_lanes"), (*rates, *ratios), strict=True))


def _runnable_seconds():
    """The time that this thread has spent on a core or waiting for one."""
    return time.thread_time() + int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def _stalls(work):
    """Spin in Python while another thread does `work`. A thread that is not runnable then is waiting for the GIL."""
    thread, longest = threading.Thread(target=work), 0.0
    runnable = _runnable_seconds()
    began = last = time.perf_counter()
    thread.start()
    while True:
        is_over, now = not thread.is_alive(), time.perf_counter()
        longest, last = max(longest, now - last), now
        if is_over:
            return now - began - (_runnable_seconds() - runnable), longest


def _gil(case):
    """Steps are held back, and then sent while the stepping thread spins."""
    with (
        rounds.scratch() as root,
        rounds.daemon_in(root) as daemon,
        rolloutd.record(bare := case.make(), "bench", address=daemon.address, linger=3600) as recorded,
    ):
        actions, turns = _draw_actions(bare, case.held_steps), []
        _play(recorded, actions[:_WARM_STEPS], recorded.writer)
        for _ in range(_TURNS // 3):
            _play(recorded, actions)
            turns.append(_stalls(recorded.writer.flush))
            recorded.writer.publish()
    held, longest = np.median(turns, axis=0)
    return {"held_us": held / len(actions) * 1e6, "longest_ms": longest * 1e3}


def main(count):
    for name, case in (_ENVIRONMENTS | _SIMULATORS).items():
        measure = _overhead if name in _ENVIRONMENTS else _against_write
        f = rounds.medians([measure(case) | _gil(case) for _ in range(count)])
        if name in _ENVIRONMENTS:
            rate = f"keeps {f['kept']:.1%} of {f['bare']:,.0f} steps/s"
        else:
            rate = (
                f"{f['record']:,.0f} rows/s, {f['to_write']:.2f} of Writer.write's {f['write']:,.0f} "
                f"and {f['to_lanes']:.2f} of its {f['lanes']:,.0f} with lanes"
            )
        gil = f"the sending thread holds the GIL {f['held_us']:,.1f} µs a step, and {f['longest_ms']:.1f} ms at most"
        print(f"record, {name}: {rate}; {gil}", flush=True)
