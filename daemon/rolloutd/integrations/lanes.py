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
    "so such rows have new_obs_missing set and zeros for new_obs; Isaac Lab gives one with cfg.compute_final_obs"
)
_OVERWRITTEN = (
    "an environment's reset() overwrites the final observation that its step() returned, "
    "so such rows have new_obs_missing set; have the environment return copies"
)
_SUSPECT = (
    "a final observation equals the first of the next episode, and is stored as it came; "
    "if reset() overwrites the array that step() returned, it is wrong: have the environment return copies"
)
_ROUNDED = (
    "a final observation came in a wider dtype than the vector environment gives its others, and is rounded like "
    "them; declare that dtype in the observation space"
)
_RESET_REWARD = "a step that only resets an environment gave a reward, which is in no row"
_UNSEEN_RESET = (
    "an environment was reset without the recorder, which has not seen its first observation; its next episode is "
    "recorded. Call reset() on the recorder, and not on the environment beneath it"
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
    #: What could not be read for certain. It is told once the rows are queued.
    problems: list[str] = field(default_factory=list)


class Lanes:
    """A lane is live while its episode and its last observation are known. Only live lanes give rows.

    Call `suspend` before the environment is touched. Should it then raise, some of its
    environments may have moved and others not, and no lane is live again before its next episode.
    """

    # The episodes that were under way when their lanes stopped being live.
    _cut: frozenset[int] = frozenset()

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
        if self._live is self._none:
            self._cut_off(self._was_live)  # the call before this one has raised
        self._was_live, self._live = self._live, self._none

    def _cut_off(self, which: Mask) -> None:
        self._cut = self._cut.intersection(self._ids.tolist()).union(self._ids[which].tolist())

    def are_under_way(self) -> Mask:
        """While suspended, the environments whose episodes have had a step and have not ended."""
        return self._was_live & (self._t > 0)

    def notice_resets(self, at_start: Mask) -> None:
        """While suspended, give up the episodes of environments that have been reset without the recorder."""
        if (unseen := at_start & self.are_under_way()).any():
            self._was_live = self._was_live & ~unseen
            self._recording.warn_once(_UNSEEN_RESET)

    def abandon(self, error: Exception, stepped: int = 0) -> None:
        """Recording has failed while the lanes were suspended, and has lost a step of `stepped` environments."""
        episodes = self._ids[self._was_live].tolist()
        self._cut_off(self._was_live)
        self._was_live = self._none
        self._recording.errors.handle(error, "the episodes under way are recorded no further", stepped, episodes)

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
        """`actions` is a batch of our own, because environments clip theirs in place. Call `suspend` first."""
        self._given = {"actions": actions, **self._recording.take_extras()}
        self._reuse.before_step()

    def after_step(self, step: Step) -> None:
        self._require_reset()
        self._follow_fork()
        done = step.terminated | step.truncated
        only_reset = step.restarted & ~done
        rows = self._was_live & ~only_reset
        accounted, problems = self._was_live | only_reset, step.problems
        obs = batches.copy_batch(step.obs, self._space)
        new_obs, missing = self._new_obs(obs, step, rows & step.restarted, problems)
        extras, self._given = self._given, {}
        actions, rewards, ids = extras.pop("actions", None), batches.copy_batch(step.rewards), self._ids
        columns = transition(
            self._obs, actions, rewards, new_obs, step.terminated, step.truncated, ids, self._t, missing
        )
        if self._recording.has_infos:
            columns["infos"], columns["reset_infos"] = step.infos or self._no_infos, self._reset_infos
        columns.update(extras)
        is_whole = rows.all()
        if not is_whole and batches.has_nonzero(rewards, only_reset):
            problems.append(_RESET_REWARD)

        # The state moves on before the write, so a write that raises leaves a gap in `t` and no wrong row after it.
        self._obs, self._t, self._reset_infos = obs, self._t + 1, self._no_infos
        self._last_ids = ids
        if step.restarted.any():
            self._restart(step.restarted, step.reset_infos)
            self._last_ids = np.where(done, ids, self._ids)
        self._live = (self._was_live & ~done) | step.restarted

        try:
            if is_whole:
                self._recording.writer.write(columns, lanes=self._all)
            elif len(indices := np.flatnonzero(rows)):
                self._recording.writer.write(batches.select(columns, indices), lanes=indices)
        except Exception as error:  # noqa: BLE001
            self._recording.errors.handle(error, samples=int(rows.sum()), episodes=ids[rows].tolist())
        if not (is_whole or accounted.all()):
            skipped = ids[~accounted].tolist()
            self._recording.skip(_SKIPPED, len(skipped), self._cut.intersection(skipped))
        for problem in problems:
            self._recording.warn_once(problem)

    def _new_obs(self, obs: Any, step: Step, replaced: Mask, problems: list[str]) -> tuple[Any, Mask]:
        """`obs` with final observations where the next episode has taken their place, and which are missing."""
        if not replaced.any():
            return obs, self._none
        new_obs, missing = batches.select(obs, self._all), self._none.copy()
        for index in np.flatnonzero(replaced).tolist():
            given, first = step.finals.get(index), batches.entry(obs, index)
            if given is None or not batches.put(new_obs, index, final := snapshot(given)):
                batches.put(new_obs, index, batches.blank(first, self._space))
                missing[index] = True
                problems.append(_NO_FINAL)
                continue
            stored, previous = batches.entry(new_obs, index), batches.entry(self._obs, index)
            if batches.is_rounded(stored, final):
                problems.append(_ROUNDED)
            if self._reuse.is_overwritten(index, given, previous):
                missing[index] = True
                problems.append(_OVERWRITTEN)
            elif self._reuse.is_suspect(given, stored, first, previous):
                problems.append(_SUSPECT)
        return new_obs, missing

    def _restart(self, which: Mask, infos: Sequence[Any] | None) -> None:
        ids, reset_infos = self._ids.copy(), list(self._reset_infos)
        for index in np.flatnonzero(which).tolist():
            ids[index] = self._recording.writer.new_episode_id()
            reset_infos[index] = snapshot(infos[index]) if infos else {}
        self._ids, self._reset_infos, self._t = ids, reset_infos, np.where(which, 0, self._t)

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

    def _as_extras(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {name: batches.spread(name, value, self.num_envs) for name, value in columns.items()}


def as_mask(flags: Any) -> Mask:
    """Copy the environments' flags out of any library's array."""
    return np.asarray(snapshot(flags), bool).reshape(-1)
