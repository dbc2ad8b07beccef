"""Real rollouts under a random policy, played once and kept, so that every contender writes the same arrays."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

_KEPT = Path(__file__).parents[2] / ".tools" / "rollouts"
COLUMNS = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")


class Data(NamedTuple):
    """A producer repeats its `steps`, which are more than a row group, so that no codec sees them twice."""

    title: str
    env: str
    steps: int
    # None is a step a call.
    batch_rows: int | None


DATA = {
    "cartpole": Data("CartPole, batches of 200", "CartPole-v1", 200_000, 200),
    "cheetah": Data("HalfCheetah, batches of 200", "HalfCheetah-v5", 50_000, 200),
    "atari": Data("Ms. Pac-Man, batches of 64", "ALE/MsPacman-v5", 2_048, 64),
    "seaquest": Data("Seaquest, batches of 64", "ALE/Seaquest-v5", 2_048, 64),
    "steps": Data("CartPole, a step a call", "CartPole-v1", 200_000, None),
}


def make_env(name):
    import gymnasium as gym

    if name.startswith("HalfCheetah"):
        import mujoco

        # Its model has a deprecated attribute, of which MuJoCo tells on standard output and in a file.
        mujoco.set_mju_user_warning(lambda text: None)
    if not name.startswith("ALE/"):
        return gym.make(name)
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(gym.make(name, frameskip=1)), 4)


def _play(data, seed):
    rows = []
    with make_env(data.env) as env:
        env.action_space.seed(seed)
        obs, _ = env.reset(seed=seed)
        for _ in range(data.steps):
            action = env.action_space.sample()
            new_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, np.float32(reward), new_obs, terminated, truncated))
            obs = env.reset()[0] if terminated or truncated else new_obs
    return dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))


def load(name, seed):
    """One of two rollouts, by the seed."""
    data = DATA[name]
    path = _KEPT / f"{data.env.replace('/', '-')}-{data.steps}-{seed % 2}.npz"
    if not path.exists():
        _KEPT.mkdir(parents=True, exist_ok=True)
        np.savez(path.with_suffix(".tmp.npz"), **_play(data, seed % 2))
        path.with_suffix(".tmp.npz").rename(path)
    with np.load(path) as kept:
        return dict(kept)


def calls(name, seed):
    """What a producer hands over, call by call. A step has Python's numbers, as an environment gives them."""
    columns, size = load(name, seed), DATA[name].batch_rows
    if size is None:
        values = [list(column) if column.ndim > 1 else column.tolist() for column in columns.values()]
        return [dict(zip(columns, step, strict=True)) for step in zip(*values, strict=True)]
    return [{key: column[i : i + size] for key, column in columns.items()} for i in range(0, DATA[name].steps, size)]
