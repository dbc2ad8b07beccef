"""Simulators that do their own batching, and what is known of their habits."""

from dataclasses import dataclass
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from rolloutd.columns.steps import Mask
from rolloutd.integrations.recording import snapshot
from rolloutd.integrations.wrapping import derives_from, layers


@dataclass(frozen=True)
class Habits:
    """What gymnasium's interface leaves open. The defaults are those of an environment of which nothing is known."""

    #: Whether `reset_keys` are the only arguments of `reset` that select environments. The info of such a reset then
    #: only restates the state of the others.
    is_known: bool = False
    reset_keys: tuple[str, ...] = ("reset_mask", "env_idx", "env_ids")
    #: Whose info comes with a same-step reset that gives no `final_info`.
    ending_info: Literal["step", "reset"] | None = None
    #: Whether `final_info` is the whole step's info, also for the environments that go on.
    has_full_final_info: bool = False
    #: The attribute that counts the steps of each environment's episode.
    step_counter: str | None = None


UNKNOWN = Habits()
_GYMNASIUM = Habits(is_known=True, reset_keys=("reset_mask",))
_ALE = Habits(is_known=True, reset_keys=("reset_mask",), ending_info="reset")
_ISAAC_LAB = Habits(is_known=True, reset_keys=("env_ids",), ending_info="step", step_counter="episode_length_buf")
_MANISKILL = Habits(is_known=True, reset_keys=("env_idx",), has_full_final_info=True, step_counter="elapsed_steps")


def habits_of(env: Any) -> Habits:
    base = env.unwrapped
    if isinstance(base, gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv):
        return _GYMNASIUM
    known = {"ale_py": _ALE, "isaaclab": _ISAAC_LAB, "omni.isaac.lab": _ISAAC_LAB, "mani_skill": _MANISKILL}
    return next((habits for package, habits in known.items() if derives_from(base, package)), UNKNOWN)


def known_mode(env: Any) -> AutoresetMode | None:
    """Older releases of these simulators declare no mode, and ManiSkill's says "same step" whatever it does."""
    habits = habits_of(env)
    if habits is _MANISKILL:
        resets = any(getattr(layer, "auto_reset", False) is True for layer in layers(env))
        return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED
    return AutoresetMode.SAME_STEP if habits is _ISAAC_LAB else None


def is_batched(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether an `Env` gives and takes a value for each of several environments, or for one in a batch of its own."""
    base: Any = env.unwrapped
    if not all(hasattr(base, name) for name in ("num_envs", "single_observation_space", "single_action_space")):
        return False
    # A wrapper such as ManiSkill's `CPUGymWrapper` makes a plain environment of a batch of one.
    return base.num_envs > 1 or all(layer.observation_space != base.single_observation_space for layer in layers(env))


def at_start(env: Any, habits: Habits) -> Mask | None:
    """The environments that by the simulator's own count have taken no step since a reset, if it keeps a count."""
    steps = getattr(env.unwrapped, habits.step_counter, None) if habits.step_counter else None
    return None if steps is None else np.asarray(snapshot(steps)).reshape(-1) == 0
