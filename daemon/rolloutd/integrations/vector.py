"""The recorder for a `gymnasium.vector.VectorEnv`, and what a batched `gymnasium.Env` shares with it."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from rolloutd.columns.steps import Mask
from rolloutd.errors import UsageError
from rolloutd.integrations import autoreset, simulators, vector_infos
from rolloutd.integrations.batches import copy_batch
from rolloutd.integrations.lanes import LaneRecorder, Lanes, Step, as_mask, without
from rolloutd.integrations.recording import Recording, snapshot
from rolloutd.integrations.vector_infos import FINAL_KEYS, split_infos
from rolloutd.integrations.wrapping import Transparent, layers, printed_id
from rolloutd.names import shorten

# Some environments offer a step or a reset in two calls. The recorder has to intercept those too.
_FIRST_HALVES = {"step_async": "_before_step", "send": "_before_step", "reset_async": "_before_reset"}
_SECOND_HALVES = {"step_wait": "_after_step", "recv": "_after_step", "reset_wait": "_after_reset"}

_UNSURE_RESET = (
    "the recorder cannot tell which environments reset() has reset, and begins a new episode in all; "
    "if one of its options selects environments, name that one, as in record(..., reset_option='indices')"
)
_UNSURE_INFO = (
    "an environment reset itself and gave no final_info, so the info of that step may be the last of the old episode "
    "or the first of the new; it is stored in the last row's infos"
)
_IDLE_INFO = "a reset of some environments also gave infos for the others, and those are in no row"
_STRAY_FINAL = "an environment gave a final observation and no end flag; it is in no row, and the episode goes on"


class VectorRecorder(LaneRecorder, Transparent):
    """Each step is queued before it returns, so a reset or a close in mid-episode has none to lose."""

    env: Any
    single_observation_space: Any
    single_action_space: Any
    # Version 1's pickles have none.
    _habits = simulators.UNKNOWN
    _may_be_steady = False

    def __init__(self, env: Any, stream: str, infos: bool | Collection[Any], options: Mapping[str, Any]) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        options = dict(options)
        base, count = env.unwrapped, self.num_envs
        spec: Any = env.spec
        if getattr(base, "batch_size", count) != count and hasattr(base, "recv"):
            raise UsageError("cannot record an environment that steps only some of its environments; drop batch_size")
        self._mode = autoreset.mode_of(env, options.pop("autoreset_mode", None))
        self._habits = simulators.habits_of(env)
        if (key := options.pop("reset_option", None)) is not None:
            if not isinstance(key, str):
                raise UsageError(f"reset_option is the name of one of reset's options; got {shorten(key)}")
            self._habits = dataclasses.replace(self._habits, is_known=True, reset_keys=(key,))
        if spec is None and isinstance(base, SyncVectorEnv):
            spec = base.envs[0].spec
        elif spec is None and isinstance(base, AsyncVectorEnv):
            spec = printed_id(base.call("__str__")[0])
        self._recording = Recording(
            stream, spec, infos, options, self.single_observation_space, self.single_action_space
        )
        resets_at_once = self._mode is AutoresetMode.SAME_STEP
        self._lanes = Lanes(self._recording, count, self.single_observation_space, base if resets_at_once else None)
        # `RecordEpisodeStatistics` puts its figures beside the next episode's reset info, not into `final_info`.
        self._statistics_keys = {vars(layer)["_stats_key"] for layer in layers(env) if "_stats_key" in vars(layer)}
        self._none = self._lanes.no_lanes
        recording = self._recording
        takes_infos_whole = recording.keeps_all or not recording.has_infos
        self._may_be_steady = self._mode is AutoresetMode.NEXT_STEP and takes_infos_whole and not recording.info_columns
        # The environments for which the next step is a reset, and the same as it was before the call under way.
        self._due = self._was_due = self._none
        # The key that selects environments for the reset under way, those that it selects, and the reset's options.
        self._selection: tuple[str | None, Mask, Mapping[str, Any]] = None, ~self._none, {}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None, **keywords: Any) -> Any:
        self._before_reset(seed, options, **keywords)
        return self._after_reset(self.env.reset(seed=seed, options=options, **keywords))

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

    def _before_reset(self, seed: Any = None, options: dict[str, Any] | None = None, **keywords: Any) -> None:
        self._lanes.suspend()
        self._was_due, self._due = self._due, self._none
        # The selection is read before the reset, because gymnasium pops it from the options.
        given = {**options, **keywords} if keywords and options else keywords or options or {}
        self._selection = None, ~self._none, given
        try:
            if key := next((key for key in self._habits.reset_keys if given.get(key) is not None), None):
                self._selection = key, _selected(key, given[key], self.num_envs), given
        except Exception as error:  # noqa: BLE001
            self._selection = None, self._none, {}
            self._lanes.abandon(error)

    def _after_reset(self, result: Any) -> Any:
        try:
            self._read_reset(*result)
        except Exception as error:  # noqa: BLE001
            self._lanes.abandon(error)
        return result

    def _read_reset(self, obs: Any, infos: Any) -> None:
        key, which, given = self._selection
        is_known = self._habits.is_known
        is_unsure = not is_known and key is None and bool(given)
        # Some, such as CartPole's own vector environment, know no mask and reset all.
        if key in given and (key == "reset_mask" or not is_known) and self._lanes.has_moved(obs, ~which):
            which, is_unsure = ~self._none, key != "reset_mask"
        is_unsure = is_unsure and bool(self._lanes.are_under_way().any())
        split = split_infos(infos, self.num_envs, self._keeps)
        self._lanes.after_reset(obs, split, which)
        self._due = self._was_due if autoreset.survives_reset(self.env) else self._was_due & ~which
        if is_unsure:
            self._recording.warn_once(_UNSURE_RESET)
        if split and not is_known and any(split[index] for index in np.flatnonzero(~which).tolist()):
            self._recording.warn_once(_IDLE_INFO)

    def _before_step(self, actions: Any) -> None:
        self._lanes.suspend()
        if self._due is not self._none or self._was_due is not self._none:
            self._was_due, self._due = self._due, self._none
        try:
            self._lanes.before_step(self._copy_actions(actions))
            if self._habits.step_counter and (at_start := simulators.at_start(self.env, self._habits)) is not None:
                self._lanes.notice_resets(at_start)
        except Exception as error:  # noqa: BLE001
            self._lanes.abandon(error)

    def _copy_actions(self, actions: Any) -> Any:
        return copy_batch(actions, self.single_action_space)

    def _after_step(self, result: Any) -> Any:
        try:
            if self._may_be_steady and (steady := self._lanes.after_steady_step(result, self._was_due)):
                done, queued = steady
                if done is not self._none:
                    self._due = done
                self._lanes.put(*queued)
            else:
                self._lanes.after_step(self._read_step(*result))
        except Exception as error:  # noqa: BLE001
            self._lanes.abandon(error, int((~self._was_due).sum()))
        return result

    def _read_step(self, obs: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> Step:
        none, mode = self._none, self._mode
        terminated, truncated = self._flags(terminated), self._flags(truncated)
        done = terminated if truncated is none else terminated | truncated
        step = Step(obs, rewards, terminated, truncated, None if done is none else done)
        keeps = None if self._recording.keeps_all else self._keeps
        if mode is AutoresetMode.NEXT_STEP:
            if self._was_due is not none:
                step.only_reset = without(self._was_due, done)
            if done is not none:
                self._due = done
        elif mode is AutoresetMode.SAME_STEP:
            keeps = self._keeps
            if vector_infos.has_stray_finals(infos, done):
                step.problems.append(_STRAY_FINAL)
            if done is not none:
                self._read_same_step(step, infos, done)
                return step
        step.infos = step.reset_infos = split_infos(infos, len(none), keeps)
        return step

    def _flags(self, flags: Any) -> Mask:
        """Most steps set no flag, and get `_none`. Some simulators give one bare flag for all their environments."""
        none = self._none
        if type(flags) is np.ndarray and flags.dtype is none.dtype and flags.shape == none.shape:
            return flags.copy() if flags.tobytes() != none.tobytes() else none
        mask = as_mask(flags)
        mask = mask.repeat(len(none)) if len(mask) == 1 else mask
        return mask if np.count_nonzero(mask) or len(mask) != len(none) else none

    def _read_same_step(self, step: Step, infos: Any, done: Mask) -> None:
        """Where an episode has ended, the observation is the next one's, and by gymnasium's rule the info is too."""
        step.resets_at_once = True
        step.finals = vector_infos.final_observations(infos, done, self.single_observation_space)
        top = split_infos(infos, self.num_envs, self._keeps)
        last = vector_infos.final_infos(infos, self.num_envs, self._recording.keeps) if infos is not None else None
        if top is None and last is None:
            return
        firsts = {index: top[index] if top else {} for index in np.flatnonzero(done).tolist()}
        if self._habits.ending_info != "reset" and not vector_infos.has_final_infos(infos):
            step.infos = top
            if self._habits.ending_info is None and any(
                info.keys() - self._statistics_keys for info in firsts.values()
            ):
                step.problems.append(_UNSURE_INFO)
            return
        step.reset_infos, step.infos = firsts, last if last and self._habits.has_full_final_info else top
        for index, first in firsts.items():
            statistics = {key: first.pop(key) for key in self._statistics_keys if key in first}
            step.last_infos[index] = (last[index] if last else {}) | statistics

    def _keeps(self, key: Any) -> bool:
        return self._recording.keeps(key) and not (self._mode is AutoresetMode.SAME_STEP and key in FINAL_KEYS)


class RecordedVectorEnv(VectorRecorder, VectorWrapper):
    """The recorder for a `VectorEnv`."""


def _selected(key: str, selection: Any, count: int) -> Mask:
    """The mask for an option of `reset`, which is a mask already or else gives indices."""
    if key == "reset_mask":
        return as_mask(selection)
    mask = np.zeros(count, bool)
    try:
        index = selection if isinstance(selection, slice) else np.asarray(snapshot(selection))
        if isinstance(index, slice) or index.size:
            mask[index] = True
    except IndexError as error:
        raise UsageError(f"{key} is neither a mask nor indices of {count} environments: {error}") from None
    return mask
