"""The recorder for a `gymnasium.Env`."""

from collections.abc import Collection, Mapping
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import Autoreset

from rolloutd.client.writer import Writer
from rolloutd.errors import UsageError
from rolloutd.integrations.recording import Recording, snapshot
from rolloutd.integrations.wrapping import Transparent, layers


class RecordedEnv(Transparent, gymnasium.Wrapper[Any, Any, Any, Any]):
    """Each step is queued before it returns, so a reset or a close in mid-episode has none to lose."""

    #: The `eps_id` of the episode that the last reset began, for `writer.label`.
    episode_id: int | None = None

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        stream: str,
        infos: bool | Collection[Any],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(env)
        self._recording = Recording(stream, env.spec, infos, options, env.observation_space, env.action_space)
        self._resets_itself = any(isinstance(layer, Autoreset) for layer in layers(env))
        self._has_ended = False
        self._run_id = 0
        self._obs: Any = None
        self._reset_info: Any = {}
        self._t = 0

    @property
    def writer(self) -> Writer:
        return self._recording.writer

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """Without the recorder, which `gymnasium.make` could not build again."""
        return self.env.spec

    def add(self, **columns: Any) -> None:
        """Extra columns for the next step."""
        self._recording.add(columns)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        # A reset that raises may have done half its work, so the old episode is over either way.
        self.episode_id = None
        obs, info = self.env.reset(seed=seed, options=options)
        self._begin(obs, info)
        return obs, info

    def _begin(self, obs: Any, info: Any) -> None:
        self._obs, self._t, self._has_ended = snapshot(obs), 0, False
        self._reset_info = snapshot(self._recording.narrow(info)) if self._recording.has_infos else {}
        self.episode_id, self._run_id = self.writer.new_episode_id(), self.writer.run_id

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        recording, writer = self._recording, self.writer
        # Environments clip actions in place.
        taken = snapshot(action)
        result = obs, reward, terminated, truncated, info = self.env.step(action)
        if self.episode_id is None:
            raise UsageError("reset the recorded environment before its first step, so that it sees the first obs")
        extras = recording.take_extras()
        if self._has_ended:
            if self._resets_itself:
                self._begin(obs, info)
            else:
                recording.warn_once("steps after an episode's end are not recorded; reset the environment")
            return result
        if self._run_id != writer.run_id:
            # A forked or unpickled copy goes on from here as an episode of its own.
            self.episode_id, self._run_id = writer.new_episode_id(), writer.run_id
        sample = {
            "obs": self._obs,
            "actions": taken,
            "rewards": reward,
            "new_obs": snapshot(obs),
            "terminateds": terminated,
            "truncateds": truncated,
            "eps_id": self.episode_id,
            "t": self._t,
            "new_obs_missing": False,
        }
        if recording.has_infos:
            sample["infos"], sample["reset_infos"] = recording.narrow(info), self._reset_info
        sample.update(extras)
        # Before the write, so that one that raises leaves a hole in `t` and no wrong row after it.
        self._obs, self._t, self._reset_info = sample["new_obs"], self._t + 1, {}
        self._has_ended = bool(terminated or truncated)
        writer.append(sample)
        return result

    def close(self) -> None:
        try:
            self.writer.close()
        finally:
            self.env.close()
