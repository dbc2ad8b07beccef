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
        self._lanes.after_reset(obs, self._read_reset_infos(), np.ones(self.num_envs, bool))
        return obs

    def step_async(self, actions: Any) -> None:
        # No space is given, because SB3 takes a list with an action for each environment, even for tuple actions.
        self._lanes.before_step(copy_batch(actions))
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        result = obs, rewards, dones, infos = self.venv.step_wait()
        self.reset_infos = self.venv.reset_infos
        done = as_mask(dones)
        ended = np.flatnonzero(done).tolist()
        truncated = np.zeros_like(done)
        truncated[ended] = [bool(infos[index].get(_TRUNCATED)) for index in ended]
        step = Step(obs, rewards, done & ~truncated, truncated, done, self._narrow(infos))
        if ended:
            step.finals = {index: infos[index].get(_FINAL_OBS) for index in ended}
            step.reset_infos = self._read_reset_infos()
        self._lanes.after_step(step)
        return result

    def _read_reset_infos(self) -> list[Any] | None:
        # Each wrapper has a `reset_infos` of its own, which stays empty.
        return self._narrow(self.venv.unwrapped.reset_infos)

    def _narrow(self, infos: Sequence[Mapping[Any, Any]]) -> list[Any] | None:
        """Select the keys to store. That leaves out the two that SB3 adds, which are columns here."""
        if not self._recording.has_infos:
            return None
        keeps = self._recording.keeps
        return [{k: v for k, v in info.items() if k not in (_FINAL_OBS, _TRUNCATED) and keeps(k)} for info in infos]
