"""Group commit: one task a stream takes whatever waits, has it synced in a thread, and reports back."""

import errno
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from logging import getLogger
from time import monotonic

import anyio

from rolloutd.config import format_size
from rolloutd.server.budget import Claim
from rolloutd.server.journal import Journal
from rolloutd.server.ledger import Change, Declared, Left, Published
from rolloutd.server.metrics import StreamMetrics
from rolloutd.server.payloads import Arrival
from rolloutd.server.shared import Shared, in_thread
from rolloutd.server.waiting import Signal, backoff

logger = getLogger(__name__)

_MAX_GROUP_BYTES = 16 << 20
# Batches leave this much of the disk free, for the files and entries that drain the spool.
_DISK_RESERVE = 64 << 20
# Batches wait this long for room. Then their writers get them back, so that other streams get their memory.
_HOLD_SECONDS = 1.0
# A spool that hovers at its limit says so this often.
_REPEAT_SECONDS = 30.0


@dataclass(slots=True)
class _Waiting:
    change: Change
    done: anyio.Event = field(default_factory=anyio.Event)


@dataclass(slots=True)
class Submission:
    """One of the two is called, on the loop: `answer` once the arrival has its outcome, or else `turn_back`."""

    arrival: Arrival
    claim: Claim
    answer: Callable[[Arrival], None]
    turn_back: Callable[[], None]


class Committer:
    """Owns the journal. Changes pass while batches wait for room, since changes are how room comes back."""

    def __init__(
        self,
        stream: str,
        journal: Journal,
        shared: Shared,
        metrics: StreamMetrics,
        connected: Callable[[], Collection[int]],
        on_stored: Callable[[Arrival], None],
        cut_early: Callable[[], None],
    ) -> None:
        self._stream = stream
        self._journal = journal
        self._shared = shared
        self._metrics = metrics
        self._connected = connected
        self._on_stored = on_stored
        self._cut_early = cut_early
        self._changes: list[_Waiting] = []
        self._batches: deque[Submission] = deque()
        self._checkpoint_due = bool(journal.needless_segments())
        self._wake = Signal()
        self._warned_at = -_REPEAT_SECONDS
        self._is_announced = False
        self._has_failed = False
        # Why batches are not being stored, while they are not.
        self.trouble: str | None = None
        self.is_idle = False
        # Notified when `trouble` ends and when the committer falls idle.
        self.changed = Signal()
        self._note_size()

    def submit(self, submission: Submission) -> None:
        self._batches.append(submission)
        self._poke()

    async def record(self, change: Change) -> None:
        """Returns once the change is on disk and in the ledger."""
        waiting = _Waiting(change)
        self._changes.append(waiting)
        self._poke()
        await waiting.done.wait()

    def _poke(self) -> None:
        self.is_idle = False
        self._wake.notify()

    async def run(self) -> None:
        pauses = backoff(1.0)
        while True:
            if not (self._changes or self._batches or self._checkpoint_due):
                self.is_idle = True
                self.changed.notify()
                if not self.trouble:
                    await self._wake.wait()
                    continue
            trouble = await self._try_batches() if self._batches or self.trouble else None
            is_writable = True
            if self._changes and (trouble or not self._batches):
                failure = await self._commit([])
                trouble, is_writable = failure or trouble, failure is None
            if self._checkpoint_due:
                await self._checkpoint()
            self._set_trouble(trouble)
            if not (trouble or self._checkpoint_due):
                pauses = backoff(1.0)
            elif not (self._changes and is_writable):
                self._cut_early()
                self._shared.room.cut_larger()
                await self._wake.wait(next(pauses), also=self._shared.published)

    async def _try_batches(self) -> str | None:
        """Store the next group or, with none, find out whether one could be stored."""
        if refusal := self._shared.room.refusal(self._stream):
            return refusal
        return await self._commit(self._next_group(), is_probe=not self._batches)

    def _next_group(self) -> list[Submission]:
        group: list[Submission] = []
        room = min(_MAX_GROUP_BYTES, self._shared.room.max_size // 32)
        for submission in self._batches:
            arrival = submission.arrival
            room -= max(arrival.size, len(arrival.body)) + len(arrival.run)
            if group and room < 0:
                break
            group.append(submission)
        return group

    async def _commit(self, group: list[Submission], is_probe: bool = False) -> str | None:
        """Returns why it failed, if it did. What was not stored still waits then."""
        changes = list(self._changes)
        work = partial(self._write, [waiting.change for waiting in changes], [item.arrival for item in group], is_probe)
        try:
            await self._on_disk(work)
        except OSError as error:
            self._metrics.spool_errors.add()
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._shared.health.failures.pop(self._stream, None)
                return f"the spool's disk is full ({error.strerror})"
            self._shared.health.failures[self._stream] = trouble = f"the spool cannot be written ({error})"
            return trouble
        finally:
            self._note_size()
        self._shared.health.failures.pop(self._stream, None)
        for _ in group:
            self._finish(self._batches.popleft())
        del self._changes[: len(changes)]
        for waiting in changes:
            waiting.done.set()
            # A checkpoint is a layout's second copy, and what lets segments go.
            self._checkpoint_due |= isinstance(waiting.change, Declared) or (
                isinstance(waiting.change, Published | Left) and bool(self._journal.needless_segments())
            )
        return None

    async def _on_disk(self, work: Callable[[], None]) -> None:
        await in_thread(self._shared.syncs, partial(self._shared.health.watched, work))

    def _write(self, changes: list[Change], arrivals: list[Arrival], is_probe: bool) -> None:
        if arrivals or is_probe:
            free, total = self._shared.disk.free_and_total(self._shared.spool.path)
            reserve = min(_DISK_RESERVE, total // 4)
            if free < reserve:
                raise OSError(errno.ENOSPC, f"less than {format_size(reserve)} is free")
        if is_probe and self._has_failed:
            self._journal.probe()
        self._has_failed = True
        self._journal.commit(changes, arrivals)
        self._has_failed = False

    def _finish(self, submission: Submission) -> None:
        arrival = submission.arrival
        if arrival.position is not None:
            self._shared.metrics.ack_seconds.observe(monotonic() - arrival.received_at)
            if arrival.is_worth_keeping:
                self._shared.cache.put(self._journal.log.folder, arrival.position, arrival.body)
            self._on_stored(arrival)
        elif arrival.refusal is None:
            self._metrics.resent_batches.add()
        submission.claim.release()
        submission.answer(arrival)

    async def _checkpoint(self) -> None:
        try:
            await self._on_disk(partial(self._journal.checkpoint, set(self._connected())))
        except OSError as error:
            self._metrics.spool_errors.add()
            self._warn("stream %r: cannot write its checkpoint (%s); trying again", self._stream, error)
        else:
            self._checkpoint_due = False
        self._note_size()
        self._shared.published.notify()

    def _note_size(self) -> None:
        self._shared.room.update(self._stream, self._journal.log.size, self._cut_early)

    def _set_trouble(self, trouble: str | None) -> None:
        if trouble:
            self._metrics.note_error(trouble)
            text = "stream %r: %s; its writers wait, and go on by themselves once there is room"
            self._is_announced |= self._warn(text, self._stream, trouble)
            if self._batches and monotonic() - self._batches[0].arrival.received_at > _HOLD_SECONDS:
                while self._batches:
                    submission = self._batches.popleft()
                    submission.claim.release()
                    submission.turn_back()
        elif self.trouble:
            self.changed.notify()
            if self._is_announced:
                logger.info("stream %r: the spool takes batches again", self._stream)
                self._is_announced = False
        if trouble != self.trouble:
            self.trouble = trouble
            self._metrics.backpressure.set(trouble is not None)

    def _warn(self, text: str, *arguments: object) -> bool:
        is_due = monotonic() - self._warned_at >= _REPEAT_SECONDS
        if is_due:
            self._warned_at = monotonic()
            logger.warning(text, *arguments)
        return is_due
