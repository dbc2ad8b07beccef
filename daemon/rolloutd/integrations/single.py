"""The recorder for a `gymnasium.Env`."""

from collections.abc import Collection, Mapping
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import Autoreset

from rolloutd.integrations.recording import EnvRecorder, Recording
from rolloutd.integrations.stepping import Stepper
from rolloutd.integrations.wrapping import Transparent, layers


class RecordedEnv(EnvRecorder, Transparent, gymnasium.Wrapper[Any, Any, Any, Any]):
    """Each step is queued before it returns, so a reset or a close in mid-episode has none to lose."""

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        stream: str,
        infos: bool | Collection[Any],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(env)
        self._recording = Recording(stream, env.spec, infos, options, env.observation_space, env.action_space)
        self._stepper = Stepper(self._recording, any(isinstance(layer, Autoreset) for layer in layers(env)))

    @property
    def episode_id(self) -> int | None:
        """The `eps_id` of the episode that the last reset began, for `writer.label`."""
        return self._stepper.episode_id

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The spec leaves out the recorder, which `gymnasium.make` could not build again."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        stepper = self._stepper
        stepper.suspend()
        result = self.env.reset(seed=seed, options=options)
        stepper.after_reset(result)
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result: tuple[Any, SupportsFloat, bool, bool, dict[str, Any]] = self._stepper.step(self.env, action)
        return result
