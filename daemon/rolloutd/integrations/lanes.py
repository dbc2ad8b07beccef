"""What the recorders of vector environments share. Each environment is a *lane*, and a step is one write."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.client.lane_rows import VectorStep
from rolloutd.client.outbox import Row
from rolloutd.client.rows import TRANSITION
from rolloutd.columns.steps import Mask
from rolloutd.errors import UsageError
from rolloutd.integrations import batches, lane_infos
from rolloutd.integrations.recording import EnvRecorder, Recording, snapshot, transition
from rolloutd.integrations.reuse import Reuse

# For masks, this is `a & ~b` in one operation.
without = np.greater
_INVERTED = bytes.maketrans(b"\0\1", b"\1\0")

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
    #: The environments that have either flag, if any, and whether this step has reset them too.
    done: Mask | None = None
    resets_at_once: bool = False
    #: The environments for which the step was nothing but a reset, if any.
    only_reset: Mask | None = None
    #: These two give an info by an environment's index. The second is asked only for those that have restarted.
    infos: Any = None
    reset_infos: Any = None
    #: By environment, an info that takes the place of the one in `infos`.
    last_infos: dict[int, Any] = field(default_factory=dict)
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
    # The environments that the last step has ended, whose episodes are in `_last_ids`.
    _done: Mask | None = None

    def __init__(self, recording: Recording, count: int, observation_space: Any, base: Any = None) -> None:
        """`base` is the unwrapped environment, where it resets in the step that ends an episode."""
        self._recording = recording
        self._count = count
        self._space = observation_space
        self._none = np.zeros(count, bool)
        self._live = self._was_live = self._none
        self._obs: Any = None
        self._given: dict[str, Any] = {}
        # By environment, the infos of the resets that no step has followed yet, where they are not empty.
        self._reset_infos: dict[int, Any] = {}
        self._t = np.zeros(count, np.int64)
        # These are replaced and never changed, since rows and `episode_ids` keep the ids from before a restart.
        self._ids = self._last_ids = np.zeros(count, np.int64)
        self._run_id = recording.writer.run_id
        self._reuse = Reuse(base)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 1's pickles have a list for `_reset_infos`, and every environment's episode in `_last_ids`."""
        vars(self).update(state)
        if isinstance(self._reset_infos, list):
            self._reset_infos, self._done = dict(enumerate(self._reset_infos)), ~self._none

    @property
    def no_lanes(self) -> Mask:
        return self._none

    @property
    def episode_ids(self) -> NDArray[np.int64]:
        self._require_reset()
        return self._ids.copy() if self._done is None else np.where(self._done, self._last_ids, self._ids)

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

    def after_reset(self, obs: Any, infos: Any, which: Mask) -> None:
        self._follow_fork()
        self._obs = batches.copy_batch(obs, self._space)
        self._t = self._t.copy()
        self._restart(which, infos)
        self._done, self._live = None, self._was_live | which

    def before_step(self, actions: Any) -> None:
        """`actions` is a batch of our own, because environments clip theirs in place. Call `suspend` first."""
        recording = self._recording
        self._given = {"actions": actions, **recording.take_extras()} if recording.extras else {"actions": actions}
        self._reuse.before_step()

    def after_steady_step(self, result: Any, due: Mask) -> tuple[Mask, tuple[Row, int]] | None:
        """`after_step` for the usual step under next-step autoreset, at half the cost, and with `put` for its write.

        Every lane is live or else `due` for its reset, and all values are arrays of the same types as the last step's.
        This returns the environments that have ended, which is `no_lanes` for none, and what to `put`. It returns None
        for any other step, and has then changed nothing.
        """
        obs, rewards, terminated, truncated, infos = result
        recording, given, none, ids, t = self._recording, self._given, self._none, self._ids, self._t
        rows, kept = recording.writer._steady_rows, self._was_live.tobytes()
        if not recording.has_infos:
            infos = {}
        if rows is None or type(obs) is not np.ndarray or type(infos) is not dict or len(given) != 1:
            return None
        if self._reset_infos or kept.translate(_INVERTED) != due.tobytes() or (infos and due is not none):
            return None
        obs, samples = obs.copy(), kept.count(1)
        arrays = self._obs, obs, given["actions"], rewards, terminated, truncated, ids, t, none
        if not (samples and (queued := rows.steady_row(kept, samples, arrays, infos))):
            return None
        if due is not none and batches.has_nonzero(rewards, due):
            return None
        quiet = none.tobytes()
        done = none if terminated.tobytes() == quiet == truncated.tobytes() else terminated | truncated
        if done is not none and due is not none and 1 in (done & due).tobytes():
            return None

        self._obs, self._t, self._given, self._done = obs, t + 1, {}, None
        if due is not none:
            self._restart(due, None)
        self._live = self._was_live if done is due else ~done
        return done, queued

    def put(self, row: Row, size: int) -> None:
        try:
            self._recording.writer._put_step(row, size)
        except Exception as error:  # noqa: BLE001
            episodes = self._ids[self._was_live].tolist()
            self._recording.errors.handle(error, samples=len(episodes), episodes=episodes)

    def after_step(self, step: Step) -> None:
        self._require_reset()
        self._follow_fork()
        recording, done, problems, ids = self._recording, step.done, step.problems, self._ids
        restarted = done if step.resets_at_once else step.only_reset
        obs, rewards = batches.copy_batch(step.obs, self._space), batches.copy_batch(step.rewards)
        kept = live = self._was_live
        only_reset, ended, finals, missing = self._none, [], None, self._none
        if done is not None:
            live = without(live, done)
        if restarted is not None:
            live = live | restarted
            if not step.resets_at_once:
                only_reset, kept = restarted, without(kept, restarted)
                if batches.has_nonzero(rewards, only_reset):
                    problems.append(_RESET_REWARD)
            elif ended := (kept & restarted).nonzero()[0].tolist():
                finals, missing = self._finals(obs, step, ended)
        extras, self._given = self._given, {}
        actions = extras.pop("actions", None)
        columns = transition(self._obs, actions, rewards, obs, step.terminated, step.truncated, ids, self._t, missing)
        columns.update(extras)
        samples = kept.tobytes().count(1)
        infos = recording.has_infos, step.infos, step.last_infos, self._reset_infos
        rows = VectorStep(columns.pop("obs"), columns.pop("new_obs"), columns, kept, samples, ended, finals, *infos)

        # The state moves on before the write, so a write that raises leaves a gap in `t` and no wrong row after it.
        self._obs, self._t, self._reset_infos, self._live = obs, self._t + 1, {}, live
        self._last_ids, self._done = ids, done
        if restarted is not None:
            self._restart(restarted, step.reset_infos)

        try:
            if samples:
                if recording.info_columns:
                    lane_infos.add_typed_columns(rows, recording)
                recording.writer._write_step(rows, _as_columns)
        except Exception as error:  # noqa: BLE001
            recording.errors.handle(error, samples=samples, episodes=ids[kept].tolist())
        if samples < self._count and samples + only_reset.tobytes().count(1) < self._count:
            skipped = ids[~(kept | only_reset)].tolist()
            recording.skip(_SKIPPED, len(skipped), self._cut.intersection(skipped))
        for problem in problems:
            self._recording.warn_once(problem)

    def _finals(self, obs: Any, step: Step, ended: list[int]) -> tuple[Any, Mask]:
        """The final observations of the episodes whose place in `obs` the next has taken, and which are missing."""
        finals, missing, problems = batches.select(obs, np.array(ended)), self._none.copy(), step.problems
        for number, index in enumerate(ended):
            given, first = step.finals.get(index), batches.entry(obs, index)
            if given is None or not batches.put(finals, number, final := snapshot(given)):
                batches.put(finals, number, batches.blank(first, self._space))
                missing[index] = True
                problems.append(_NO_FINAL)
                continue
            stored, previous = batches.entry(finals, number), batches.entry(self._obs, index)
            if batches.is_rounded(stored, final):
                problems.append(_ROUNDED)
            if self._reuse.is_overwritten(index, given, previous):
                missing[index] = True
                problems.append(_OVERWRITTEN)
            elif self._reuse.is_suspect(given, stored, first, previous):
                problems.append(_SUSPECT)
        return finals, missing

    def _restart(self, which: Mask, infos: Any) -> None:
        """`_t` must be a new array, since a queued step may have the old one."""
        recording, self._ids = self._recording, self._ids.copy()
        new_episode_id = recording.writer.new_episode_id
        for index in which.nonzero()[0].tolist():
            self._ids[index], self._t[index] = new_episode_id(), 0
            self._reset_infos.pop(index, None)
            if infos and recording.has_infos and (info := recording.narrow(infos[index])):
                self._reset_infos[index] = snapshot(info)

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


def _as_columns(step: VectorStep) -> dict[str, Any]:
    """A step's rows, as `Writer.write` takes them."""
    new_obs, indices = step.new_obs, np.flatnonzero(step.kept)
    if step.ended:
        new_obs = batches.select(new_obs, np.arange(len(step.kept)))
        for number, index in enumerate(step.ended):
            batches.put(new_obs, index, batches.entry(step.finals, number))
    columns = {"obs": step.obs, "new_obs": new_obs, **step.columns}
    if step.rows < len(step.kept):
        columns = batches.select(columns, indices)
    own = {name: columns.pop(name) for name in TRANSITION}
    if step.has_infos:
        own["infos"] = list(map(step.info, indices.tolist()))
        own["reset_infos"] = [step.reset_infos.get(index, {}) for index in indices.tolist()]
    return own | columns


def as_mask(flags: Any) -> Mask:
    """Copy the environments' flags out of any library's array."""
    return np.asarray(flags if type(flags) is np.ndarray else snapshot(flags), bool).flatten()
