"""The recorder for a `gymnasium.vector.VectorEnv`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from rolloutd.columns.steps import Mask
from rolloutd.errors import UsageError
from rolloutd.integrations import autoreset
from rolloutd.integrations.batches import copy_batch
from rolloutd.integrations.lanes import LaneRecorder, Lanes, Step, as_mask
from rolloutd.integrations.recording import Recording
from rolloutd.integrations.vector_infos import FINAL_KEYS, final_infos, final_observations, split_infos
from rolloutd.integrations.wrapping import Transparent, layers, printed_id

# Some environments offer a step or a reset in two calls. The recorder has to intercept those too.
_FIRST_HALVES = {"step_async": "_before_step", "send": "_before_step", "reset_async": "_before_reset"}
_SECOND_HALVES = {"step_wait": "_after_step", "recv": "_after_step", "reset_wait": "_after_reset"}


class RecordedVectorEnv(LaneRecorder, Transparent, VectorWrapper):
    """Each step is queued before it returns, so a reset or a close in mid-episode has none to lose."""

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        stream: str,
        infos: bool | Collection[Any],
        options: Mapping[str, Any],
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        super().__init__(env)
        base, count = env.unwrapped, env.num_envs
        spec: Any = env.spec
        if getattr(base, "batch_size", count) != count and hasattr(base, "recv"):
            raise UsageError("cannot record an environment that steps only some of its environments; drop batch_size")
        self._mode = autoreset.mode_of(env, autoreset_mode)
        if spec is None and isinstance(base, SyncVectorEnv):
            spec = base.envs[0].spec
        elif spec is None and isinstance(base, AsyncVectorEnv):
            spec = printed_id(base.call("__str__")[0])
        self._recording = Recording(stream, spec, infos, options, env.single_observation_space, env.single_action_space)
        resets_at_once = self._mode is AutoresetMode.SAME_STEP
        self._lanes = Lanes(self._recording, count, env.single_observation_space, base if resets_at_once else None)
        # `RecordEpisodeStatistics` puts its figures beside the next episode's reset info, not into `final_info`.
        self._statistics_keys = {vars(layer)["_stats_key"] for layer in layers(env) if "_stats_key" in vars(layer)}
        self._none = np.zeros(count, bool)
        # The environments for which the next step is a reset, and the same as it was before the call under way.
        self._due = self._was_due = self._none
        self._reset_request: tuple[Mask, Mapping[str, Any]] = ~self._none, {}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._before_reset(seed, options)
        return self._after_reset(self.env.reset(seed=seed, options=options))

    def step(self, actions: Any) -> Any:
        self._before_step(actions)
        return self._after_step(self.env.step(actions))

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)

        def first_half(*args: Any, **kwargs: Any) -> Any:
            getattr(self, _FIRST_HALVES[name])(*args, **kwargs)
            return found(*args, **kwargs)

        def second_half(*args: Any, **kwargs: Any) -> Any:
            return getattr(self, _SECOND_HALVES[name])(found(*args, **kwargs))

        return first_half if name in _FIRST_HALVES else second_half if name in _SECOND_HALVES else found

    def _before_reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        # The mask is read before the reset, because the environment pops it from the options.
        mask = (options or {}).get("reset_mask")
        self._reset_request = ~self._none if mask is None else as_mask(mask), options or {}
        self._lanes.suspend()
        self._was_due, self._due = self._due, self._none

    def _after_reset(self, result: Any) -> Any:
        obs, infos = result
        which, options = self._reset_request
        # Some, such as CartPole's own vector environment, know no mask and reset all.
        if "reset_mask" in options and self._lanes.has_moved(obs, ~which):
            which = ~self._none
        self._lanes.after_reset(obs, split_infos(infos, self.num_envs, self._recording.keeps), which)
        self._due = self._was_due if autoreset.survives_reset(self.env) else self._was_due & ~which
        return result

    def _before_step(self, actions: Any) -> None:
        self._lanes.before_step(copy_batch(actions, self.single_action_space))
        self._was_due, self._due = self._due, self._none

    def _after_step(self, result: Any) -> Any:
        obs, rewards, terminated, truncated, infos = result
        step = Step(obs, rewards, as_mask(terminated), as_mask(truncated), self._none)
        done = step.terminated | step.truncated
        if self._mode is AutoresetMode.SAME_STEP and done.any():
            self._read_same_step(step, infos, done)
        else:
            step.infos = step.reset_infos = split_infos(infos, self.num_envs, self._keeps)
        if self._mode is AutoresetMode.NEXT_STEP:
            step.restarted, self._due = self._was_due & ~done, done
        self._lanes.after_step(step)
        return result

    def _read_same_step(self, step: Step, infos: Any, done: Mask) -> None:
        """Where an episode has ended, the observation and the info at the top are those of the next."""
        step.restarted = done
        step.finals, step.finals_are_borrowed = final_observations(infos, done, self.single_observation_space)
        top = split_infos(infos, self.num_envs, self._keeps)
        last = final_infos(infos, self.num_envs, self._recording.keeps)
        if top is None and last is None:
            return
        step.reset_infos = top = top or [{}] * self.num_envs
        step.infos = own = list(top)
        for index in np.flatnonzero(done).tolist():
            statistics = {key: top[index].pop(key) for key in self._statistics_keys if key in top[index]}
            own[index] = (last[index] if last else {}) | statistics

    def _keeps(self, key: Any) -> bool:
        return self._recording.keeps(key) and not (self._mode is AutoresetMode.SAME_STEP and key in FINAL_KEYS)
