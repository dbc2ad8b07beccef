"""Group commit: one task a stream takes whatever waits, has it synced in a thread, and reports back."""

from collections import deque
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import chain
from logging import getLogger
from time import monotonic

import anyio

from rolloutd.disk import NO_ROOM
from rolloutd.errors import InUseError
from rolloutd.server.commit.entries import Change, Declared, Left, Published, needs_version_2
from rolloutd.server.commit.payloads import IncomingBatch
from rolloutd.server.commit.stream_log import StreamLog
from rolloutd.server.context import StreamContext
from rolloutd.server.intake.budget import Claim
from rolloutd.server.shared import in_thread
from rolloutd.server.waiting import Signal, backoff

logger = getLogger(__name__)

# Batches wait this long for room. Then their connections are closed, which frees their memory, and writers resend.
_HOLD_SECONDS = 1.0
# Writers stay paused this long for a batch of the size that was refused. Its own writer may be gone by then.
_PAUSE_SECONDS = 5.0
# A spool that hovers at its limit says so this often.
_REPEAT_SECONDS = 30.0


@dataclass(slots=True)
class Submission:
    """A batch to commit. The loop calls `answer` once it has its outcome, or `turn_back` if it found no room."""

    arrival: IncomingBatch
    claim: Claim
    answer: Callable[[IncomingBatch], None]
    turn_back: Callable[[], None]


class Committer:
    """Owns the log. Changes are written even when the spool is full, because `Published` is what frees segments.

    `can_pass_through` tells whether the stream has no rows waiting and an output that answers.
    """

    def __init__(
        self,
        context: StreamContext,
        log: StreamLog,
        connected: Callable[[], Collection[int]],
        on_stored: Callable[[IncomingBatch], None],
        can_pass_through: Callable[[], Awaitable[bool]],
    ) -> None:
        self._stream = context.stream
        self._log = log
        self._shared = context.shared
        self._metrics = context.metrics
        self._connected = connected
        self._on_stored = on_stored
        self._quota = context.quota
        self._can_pass_through = can_pass_through
        # For the last group that found no room, this has its size, that of its largest row, and the time.
        self._refused = 0, 0, -_PAUSE_SECONDS
        # Each change waits with the function to call once it is on disk.
        self._changes: list[tuple[Change, Callable[[], None]]] = []
        self._batches: deque[Submission] = deque()
        self._checkpoint_due = bool(log.needless_segments())
        self._wake = Signal()
        self._warned_at = -_REPEAT_SECONDS
        self._is_announced = False
        self._has_failed = False
        # While batches cannot be stored, this says why.
        self.trouble: str | None = None
        self.is_idle = False
        # This is notified when `trouble` ends and when the committer falls idle.
        self.changed = Signal()
        self._note_size()

    def submit(self, submission: Submission) -> None:
        self._batches.append(submission)
        self._poke()

    def submit_change(self, change: Change, on_logged: Callable[[], None]) -> None:
        """Changes are logged in the order of these calls."""
        self._changes.append((change, on_logged))
        self._poke()

    async def record(self, change: Change) -> None:
        """Returns once the change is on disk and in the state."""
        done = anyio.Event()
        self.submit_change(change, done.set)
        await done.wait()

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
            size = self._log.wal.size
            if self._checkpoint_due:
                await self._checkpoint()
            self._set_trouble(trouble)
            has_freed_room = self._log.wal.size < size
            if has_freed_room or not (trouble or self._checkpoint_due):
                pauses = backoff(1.0)
            elif not (self._changes and is_writable):
                self._quota.cut_early()
                self._quota.total.cut_larger()
                await self._wake.wait(next(pauses), also=self._shared.published)

    async def _try_batches(self) -> str | None:
        """Store the next group or, with none, find out whether one could be stored."""
        quota, total = self._quota, self._quota.total
        if total.is_stale or self.trouble:
            await self._shared.measure_disk()
        group = self._next_group()
        size, row_size, refused_at = self._refused
        if group:
            size = sum(item.arrival.record_size for item in group)
            row_size = max(item.arrival.size // max(item.arrival.message.rows, 1) for item in group)
            refused_at = monotonic()
        elif monotonic() - refused_at > _PAUSE_SECONDS:
            size = row_size = 0
        fits = total.fits_on_disk(size, row_size)
        if not (fits and (quota.may_store(size) or (quota.may_pass_through(size) and await self._can_pass_through()))):
            self._refused = size, row_size, refused_at
            if not fits:
                self._metrics.spool_errors.add()
            return total.why_full(is_disk=not fits)
        quota.reserve(size if group else 0)
        return await self._commit(group, is_probe=not group)

    def _next_group(self) -> list[Submission]:
        group: list[Submission] = []
        room = self._quota.total.group_bytes
        for submission in self._batches:
            room -= max(submission.arrival.work, submission.arrival.record_size)
            if group and room < 0:
                break
            group.append(submission)
        # A producer's batches go side by side, because frames that follow each other compress better and only once.
        by_producer: dict[int, list[Submission]] = {}
        for submission in group:
            by_producer.setdefault(submission.arrival.producer, []).append(submission)
        return list(chain.from_iterable(by_producer.values()))

    async def _commit(self, group: list[Submission], is_probe: bool = False) -> str | None:
        """Store the waiting changes and `group`. On failure it returns the reason, and they go on waiting."""
        changes = list(self._changes)
        work = partial(self._write, [change for change, _ in changes], [item.arrival for item in group], is_probe)
        try:
            await self._on_disk(work)
        except (OSError, InUseError) as error:
            self._metrics.spool_errors.add()
            if isinstance(error, OSError) and error.errno in NO_ROOM:
                self._shared.health.failures.pop(self._stream, None)
                self._quota.total.found_no_room()
                self._quota.log_has_no_room = True
                return self._quota.total.why_full(is_disk=True, error=error)
            trouble = f"the spool cannot be written ({error})"
            self._shared.health.failed(self._stream, trouble)
            return trouble
        finally:
            self._note_size()
        self._shared.health.wrote(self._stream)
        self._quota.log_has_no_room = False
        for submission in group:
            self._batches.popleft()
            self._finish(submission)
        del self._changes[: len(changes)]
        for change, on_logged in changes:
            on_logged()
            # A checkpoint holds a second copy of each layout, and must be written before segments are deleted.
            self._checkpoint_due |= isinstance(change, Declared) or (
                isinstance(change, Published | Left) and bool(self._log.needless_segments())
            )
        return None

    async def _on_disk(self, work: Callable[[], None]) -> None:
        def change_log() -> None:
            self._shared.spool.restore()
            try:
                work()
            finally:
                self._quota.total.measure()

        await in_thread(self._shared.syncs, partial(self._shared.health.watched, change_log))

    def _write(self, changes: list[Change], arrivals: list[IncomingBatch], is_probe: bool) -> None:
        if is_probe and self._has_failed:
            self._log.probe()
        self._has_failed = True
        is_newer = any(isinstance(change, Declared) and needs_version_2(change) for change in changes)
        if is_newer or any(arrival.message.pages for arrival in arrivals):
            # The first release would misread these entries, so it must refuse this spool.
            self._shared.spool.upgrade()
        self._log.commit(changes, arrivals)
        self._has_failed = False

    def _finish(self, submission: Submission) -> None:
        arrival = submission.arrival
        if arrival.position is not None:
            self._shared.metrics.ack_seconds.observe(monotonic() - arrival.received_at)
            if arrival.is_worth_keeping:
                self._shared.cache.put(self._log.wal.folder, arrival.position, arrival.body)
            self._on_stored(arrival)
        elif arrival.refusal is None:
            self._metrics.resent_batches.add()
        submission.claim.release()
        submission.answer(arrival)

    async def _checkpoint(self) -> None:
        try:
            await self._on_disk(partial(self._log.checkpoint, set(self._connected())))
        except (OSError, InUseError) as error:
            self._metrics.spool_errors.add()
            self._warn("stream %r: cannot write its checkpoint (%s); trying again", self._stream, error)
        else:
            self._checkpoint_due = False
        self._note_size()
        self._shared.published.notify()

    def _note_size(self) -> None:
        log = self._log.wal
        self._quota.update(log.size, log.checkpoint_size, self._log.largest_row)
        log.segment_size = self._quota.total.segment_size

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
