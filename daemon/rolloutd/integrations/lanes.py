"""What the recorders of vector environments share. Each environment is a *lane*, and a step is one write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.steps import Mask
from rolloutd.errors import UsageError
from rolloutd.integrations import batches
from rolloutd.integrations.recording import EnvRecorder, Recording, snapshot, transition
from rolloutd.integrations.reuse import Reuse

_NO_FINAL = (
    "an environment reset itself and gave no final observation that is like its others, "
    "so such rows have new_obs_missing set and zeros for new_obs"
)
_OVERWRITTEN = (
    "an environment's reset() overwrites the final observation that its step() returned, "
    "so such rows have new_obs_missing set; have the environment return copies"
)
_SUSPECT = (
    "a final observation equals the first of the next episode, and is stored as it came; "
    "if reset() overwrites the array that step() returned, it is wrong: have the environment return copies"
)
_SKIPPED = "an environment was stepped after its episode had ended or a call had raised; its next episode is recorded"


@dataclass(slots=True)
class Step:
    """What a step gave, in terms that no longer depend on the library. Infos are None where all are empty."""

    obs: Any
    rewards: Any
    terminated: Mask
    truncated: Mask
    #: The environments whose entry in `obs` is the first of an episode.
    restarted: Mask
    infos: Sequence[Any] | None = None
    reset_infos: Sequence[Any] | None = None
    #: By environment, the last observation of an episode that both ended and restarted in this step.
    finals: Mapping[int, Any] = field(default_factory=dict)
    #: Whether `finals` are the environments' own objects, which their resets may have written to.
    finals_are_borrowed: bool = True


class Lanes:
    """A lane is live while its episode and its last observation are known. Only live lanes give rows.

    Call `suspend` or `before_step` before the environment is touched. Should it then raise, some of its
    environments may have moved and others not, and no lane is live again before its next episode.
    """

    def __init__(self, recording: Recording, count: int, observation_space: Any, base: Any = None) -> None:
        """`base` is the unwrapped environment, where it resets in the step that ends an episode."""
        self._recording = recording
        self._count = count
        self._space = observation_space
        self._all = np.arange(count)
        self._none = np.zeros(count, bool)
        self._no_infos: list[Any] = [{}] * count
        self._live = self._was_live = self._none
        self._obs: Any = None
        self._given: dict[str, Any] = {}
        self._reset_infos = self._no_infos
        self._t = np.zeros(count, np.int64)
        # These are replaced and never changed, since rows and `episode_ids` keep the ids from before a restart.
        self._ids = self._last_ids = np.zeros(count, np.int64)
        self._run_id = recording.writer.run_id
        self._reuse = Reuse(base)

    @property
    def episode_ids(self) -> NDArray[np.int64]:
        self._require_reset()
        return self._last_ids.copy()

    def suspend(self) -> None:
        self._was_live, self._live = self._live, self._none

    def has_moved(self, obs: Any, which: Mask) -> bool:
        """Whether `obs` differs, for these environments, from the observations before it."""
        indices = np.flatnonzero(which)
        now = batches.select(batches.copy_batch(obs, self._space), indices)
        return self._obs is not None and not batches.are_equal(now, batches.select(self._obs, indices))

    def after_reset(self, obs: Any, infos: Sequence[Any] | None, which: Mask) -> None:
        self._follow_fork()
        self._obs = batches.copy_batch(obs, self._space)
        self._restart(which, infos)
        self._last_ids, self._live = self._ids, self._was_live | which

    def before_step(self, actions: Any) -> None:
        """`actions` is a batch of our own, because environments clip theirs in place."""
        self._given = {"actions": actions, **self._recording.take_extras()}
        self._reuse.before_step()
        self.suspend()

    def after_step(self, step: Step) -> None:
        self._require_reset()
        self._follow_fork()
        done = step.terminated | step.truncated
        only_reset = step.restarted & ~done
        rows = self._was_live & ~only_reset
        problems = [] if (self._was_live | only_reset).all() else [_SKIPPED]
        obs = batches.copy_batch(step.obs, self._space)
        new_obs, missing = self._new_obs(obs, step, rows & step.restarted, problems)
        extras, self._given = self._given, {}
        actions, rewards, ids = extras.pop("actions"), batches.copy_batch(step.rewards), self._ids
        columns = transition(
            self._obs, actions, rewards, new_obs, step.terminated, step.truncated, ids, self._t, missing
        )
        if self._recording.has_infos:
            columns["infos"], columns["reset_infos"] = step.infos or self._no_infos, self._reset_infos
        columns.update(extras)

        # The state moves on before the write, so a write that raises leaves a gap in `t` and no wrong row after it.
        self._obs, self._t, self._reset_infos = obs, self._t + 1, self._no_infos
        self._last_ids = ids
        if step.restarted.any():
            self._restart(step.restarted, step.reset_infos)
            self._last_ids = np.where(done, ids, self._ids)
        self._live = (self._was_live & ~done) | step.restarted

        if rows.all():
            self._recording.writer.write(columns, lanes=self._all)
        elif len(indices := np.flatnonzero(rows)):
            self._recording.writer.write(batches.select(columns, indices), lanes=indices)
        for problem in problems:
            self._recording.warn_once(problem)

    def _new_obs(self, obs: Any, step: Step, replaced: Mask, problems: list[str]) -> tuple[Any, Mask]:
        """`obs` with final observations where the next episode has taken their place, and which are missing."""
        if not replaced.any():
            return obs, self._none
        new_obs, missing = batches.select(obs, self._all), self._none.copy()
        for index in np.flatnonzero(replaced).tolist():
            given, first = step.finals.get(index), batches.entry(obs, index)
            if given is None or not batches.put(new_obs, index, snapshot(given)):
                batches.put(new_obs, index, batches.blank(first, self._space))
                missing[index] = True
                problems.append(_NO_FINAL)
            elif step.finals_are_borrowed:
                previous = batches.entry(self._obs, index)
                if self._reuse.is_overwritten(index, given, previous):
                    missing[index] = True
                    problems.append(_OVERWRITTEN)
                elif self._reuse.is_suspect(given, batches.entry(new_obs, index), first, previous):
                    problems.append(_SUSPECT)
        return new_obs, missing

    def _restart(self, which: Mask, infos: Sequence[Any] | None) -> None:
        self._ids, self._reset_infos = self._ids.copy(), list(self._reset_infos)
        self._t = np.where(which, 0, self._t)
        for index in np.flatnonzero(which).tolist():
            self._ids[index] = self._recording.writer.new_episode_id()
            self._reset_infos[index] = snapshot(infos[index]) if infos else {}

    def _follow_fork(self) -> None:
        """A forked or unpickled copy goes on with episodes of its own."""
        writer = self._recording.writer
        if self._run_id != writer.run_id:
            self._ids = np.array([writer.new_episode_id() for _ in range(self._count)], np.int64)
            self._run_id = writer.run_id

    def _require_reset(self) -> None:
        if self._obs is None:
            raise UsageError("reset the recorded environment first, so that it sees the first obs")


class LaneRecorder(EnvRecorder):
    """What every recorder of a vector environment shows its callers."""

    num_envs: int
    _lanes: Lanes

    @property
    def episode_ids(self) -> NDArray[np.int64]:
        """For each environment, the `eps_id` of its last step or reset: after an end, the episode that has ended."""
        return self._lanes.episode_ids

    def add(self, **columns: Any) -> None:
        """Give extra columns for the next step. Each has a value for every environment, or one scalar for all."""
        self._recording.add({name: batches.spread(name, value, self.num_envs) for name, value in columns.items()})


def as_mask(flags: Any) -> Mask:
    """Copy the environments' flags out of any library's array."""
    return np.asarray(snapshot(flags), bool).reshape(-1)
