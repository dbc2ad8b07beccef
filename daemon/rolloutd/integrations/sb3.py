"""The recorder for a Stable-Baselines3 `VecEnv`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from rolloutd.integrations.batches import copy_batch
from rolloutd.integrations.lanes import LaneRecorder, Lanes, Step, as_mask
from rolloutd.integrations.recording import Recording
from rolloutd.integrations.wrapping import printed_id

_FINAL_OBS = "terminal_observation"
_TRUNCATED = "TimeLimit.truncated"


class RecordedVecEnv(LaneRecorder, VecEnvWrapper):  # type: ignore[misc]
    """A `VecEnv` resets in the step that ends an episode.

    SB3's wrappers normalise, stack and transpose the final observation as they do the others, so it is taken
    from the info as it arrives here.
    """

    def __init__(self, venv: VecEnv, stream: str, infos: bool | Collection[Any], options: Mapping[str, Any]) -> None:
        super().__init__(venv)
        self.metadata, self.reset_infos = venv.metadata, venv.reset_infos
        base = venv.unwrapped
        spec = base.envs[0].spec if isinstance(base, DummyVecEnv) else getattr(base, "spec", None)
        if isinstance(base, SubprocVecEnv):
            spec = printed_id(base.env_method("__str__", indices=0)[0])
        self._recording = Recording(stream, spec, infos, options, venv.observation_space, venv.action_space)
        self._lanes = Lanes(self._recording, venv.num_envs, venv.observation_space)

    def __setattr__(self, name: str, value: Any) -> None:
        # `env.training = False` has to reach a `VecNormalize` beneath, as it did without the recorder.
        is_ready = "_lanes" in vars(self)
        if is_ready and name not in vars(self) and not hasattr(type(self), name) and hasattr(self.venv, name):
            setattr(self.venv, name, value)
        else:
            super().__setattr__(name, value)

    def reset(self) -> Any:
        self._lanes.suspend()
        obs = self.venv.reset()
        self.reset_infos = self.venv.reset_infos
        try:
            self._lanes.after_reset(obs, self._read_reset_infos(), np.ones(self.num_envs, bool))
        except Exception as error:  # noqa: BLE001
            self._lanes.abandon(error)
        return obs

    def step_async(self, actions: Any) -> None:
        self._lanes.suspend()
        try:
            # No space is given, because SB3 takes a list with an action for each environment, even for tuple actions.
            self._lanes.before_step(copy_batch(actions))
        except Exception as error:  # noqa: BLE001
            self._lanes.abandon(error)
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        result = self.venv.step_wait()
        self.reset_infos = self.venv.reset_infos
        try:
            self._lanes.after_step(self._read_step(*result))
        except Exception as error:  # noqa: BLE001
            self._lanes.abandon(error, self.num_envs)
        return result

    def _read_step(self, obs: Any, rewards: Any, dones: Any, infos: Sequence[Mapping[Any, Any]]) -> Step:
        done = as_mask(dones)
        ended = np.flatnonzero(done).tolist()
        truncated = np.zeros_like(done)
        truncated[ended] = [bool(infos[index].get(_TRUNCATED)) for index in ended]
        step = Step(obs, rewards, done & ~truncated, truncated, infos=self._narrow(infos, done.tolist()))
        if ended:
            step.done, step.resets_at_once = done, True
            step.finals = {index: infos[index].get(_FINAL_OBS) for index in ended}
            step.reset_infos = self._read_reset_infos()
        return step

    def _read_reset_infos(self) -> list[Any] | None:
        # Each wrapper has a `reset_infos` of its own, which stays empty.
        return self._narrow(self.venv.unwrapped.reset_infos, [False] * self.num_envs)

    def _narrow(self, infos: Sequence[Mapping[Any, Any]], ended: list[bool]) -> list[Any] | None:
        """Select the keys to store. The two that SB3 adds are left out wherever the row's columns say the same."""
        if not (self._recording.has_infos or self._recording.info_columns):
            return None
        keeps = self._recording.keeps
        return [
            {
                key: value
                for key, value in info.items()
                if (key not in (_FINAL_OBS, _TRUNCATED) or (not is_end and _is_given(value))) and keeps(key)
            }
            for info, is_end in zip(infos, ended, strict=False)
        ]


def _is_given(value: Any) -> bool:
    return value is not None and value is not False and value is not np.False_
