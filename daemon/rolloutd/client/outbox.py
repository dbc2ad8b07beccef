"""What a writer's callers and its sending thread share. No I/O.

Callers only ever add to it, each in one step, so Ctrl-C finds a call either done or not begun. All that
takes several steps is done by the sending thread, which no signal interrupts.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat, starmap
from operator import itemgetter
from time import monotonic, time_ns
from typing import Any, TypeAlias

from rolloutd import names
from rolloutd.client import clock
from rolloutd.client.locking import InterruptSafeCondition, InterruptSafeLock
from rolloutd.client.packing import PendingBatch, QueuedRows
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.layout import Layout
from rolloutd.errors import Error

# Queued bytes that are sent without waiting for more: each send takes the GIL from the caller a dozen times.
# Rows in lanes wait for longer runs.
_SEND_BYTES = 3 << 20
_SEND_LANE_BYTES = 32 << 20
# What Python adds to each buffer that a call has queued.
BUFFER_OVERHEAD = 64
# Single rows are queued with no lock, against bytes that are counted ahead in steps of this size.
_CREDIT_BYTES = 256 << 10

# One sample, in a form of its queuer's choosing. It starts with the key that `register` gave for that form.
Row: TypeAlias = Sequence[Any]
# Takes rows, the batch size and their time.
RowConverter: TypeAlias = Callable[[Sequence[Row], int, int], Iterable[QueuedRows]]


@dataclass(slots=True)
class Declaration:
    """A question to the daemon: which layout does this table have?"""

    table: str
    proposal: Layout | None
    spaces: dict[str, dict[str, object]]
    is_answered: bool = False
    error: Error | None = None


class Outbox:
    def __init__(self, limit: int, linger: float, wake: Callable[[], None]) -> None:
        # Reentrant, so that a signal handler may flush or close.
        self.lock = InterruptSafeLock()
        self.changed = InterruptSafeCondition(self.lock)
        self.wake = wake
        self._limit = limit
        self._linger = linger
        self._thresholds = min(_SEND_BYTES, limit // 4), min(_SEND_LANE_BYTES, limit // 4)

        # Rows, and pairs of a table and the pieces of one call.
        self._queue: deque[Row] = deque()
        self._converters: list[tuple[str, RowConverter]] = []
        self._credit = self._queued_at_ns = 0
        self._queued_bytes = 0
        self._queued_at: float | None = None
        self._is_urgent = False
        # Takes begun and takes packed, and the samples and bytes of the one in between.
        self._rounds_begun = self._rounds_packed = 0
        self._packing_samples = 0
        self._held_bytes = self._packing_bytes = 0
        self.pending: deque[PendingBatch] = deque()

        self.declarations: deque[Declaration] = deque()
        self.encoders: dict[str, TableEncoder] = {}
        # Refusals that came after their call had returned. The next call raises the first.
        self.late_errors: deque[Error] = deque()
        self.dropped = 0

        # Until a daemon has said otherwise, its defaults.
        self.batch_size = 4 << 20
        self.max_frame_size = 128 << 20
        self.address: str | None = None
        # Where a daemon last took a connection, though it may not have answered yet.
        self.reached: str | None = None
        # The stream's full name at the daemon.
        self.stream = ""
        # Since when by `clock`, and why, there is no connection. A `refusal` is a daemon's own no.
        self.offline_since: float | None = clock.now()
        self.problem = "no daemon has answered yet"
        self.refusal: Error | None = None
        self.is_closing = False
        self.is_finished = False

    def has_room(self) -> bool:
        return self._queued_bytes + self._held_bytes < self._limit

    def offline_for(self) -> float:
        """Seconds that there has been no connection; 0 while there is one."""
        since = self.offline_since
        return 0.0 if since is None else clock.now() - since

    def can_queue(self) -> bool:
        """Whether a call can be queued with no more ado."""
        return self.offline_since is None and not (self.late_errors or self.is_closing) and self.has_room()

    def put(self, table: str, parts: list[QueuedRows], size: int) -> None:
        """With the lock held. A signal handler may flush between any two lines, so it counts before and after."""
        self._count(size, has_lanes=parts[0].lanes is not None)
        self._queue.append((table, parts))
        self._count(0)

    def _count(self, size: int, has_lanes: bool = False) -> None:
        self._queued_bytes += size
        if self._queued_at is None:
            self.wake()
            self._queued_at_ns, self._queued_at = time_ns(), monotonic()
        if not self._is_urgent and self._queued_bytes >= self._thresholds[has_lanes]:
            self.wake()
            self._is_urgent = True

    def register(self, table: str, convert: RowConverter) -> int:
        with self.lock:
            self._converters.append(converter := (table, convert))
            return self._converters.index(converter)

    def put_row(self, row: Row, size: int) -> bool:
        """Without the lock. False if there is no credit for it, and then it is for `put_row_locked`."""
        if self._credit < size:
            return False
        self._credit -= size
        self._queue.append(row)
        # A take unsets this before it empties the queue. So the row is in that take, or this sees that it is not.
        if self._queued_at is None or self.is_closing:
            return self._after_race(row, size)
        return True

    def _after_race(self, row: Row, size: int) -> bool:
        with self.lock:
            if self.is_closing:
                with contextlib.suppress(StopIteration):
                    del self._queue[next(index for index, entry in enumerate(list(self._queue)) if entry is row)]
                    return False
            self._count(size)
            return True

    def put_row_locked(self, row: Row, size: int) -> None:
        """With the lock held, and like `put`. If there is no trouble, the rows that follow get credit."""
        credit = min(_CREDIT_BYTES, self._limit // 16, self.max_frame_size // 2) if self.can_queue() else 0
        self._count(size + credit)
        self._credit = credit
        self._queue.append(row)
        self._count(0)

    def end_credit(self) -> None:
        """The next row takes the way on which it can be waited for, or refused."""
        self._credit = 0

    def table_of(self, row: Row) -> str:
        return self._converters[row[0]][0]

    def request_flush(self) -> Callable[[], bool]:
        """Have all that is queued sent now. The result tells when that much has been answered."""
        with self.lock:
            last = self._rounds_begun
            if self._queue:
                last += 1
                self._is_urgent = True
                self.wake()
        return lambda: self._rounds_packed >= last and not (self.pending and self.pending[0].round <= last)

    def unacknowledged(self) -> int:
        with self.lock:
            return self._packing_samples + _samples(list(self._queue)) + _samples_in(list(self.pending))

    def is_done(self) -> bool:
        """Whether the writer is closing and has nothing left to send."""
        return self.is_closing and not self._queue and self._rounds_packed == self._rounds_begun and not self.pending

    # The rest is for the sending thread.

    def due_in(self) -> float | None:
        """Seconds until `round` has something. Young rows wait for the batches ahead, and grow meanwhile."""
        with self.lock:
            if not self._queue and self._queued_at is None:
                return None
            if self._is_urgent or self.is_closing or self._queued_at is None:
                return 0.0
            return None if self.pending else max(0.0, self._queued_at + self._linger - monotonic())

    def dequeue(self) -> dict[str, list[QueuedRows]]:
        with self.lock:
            written_at = self._queued_at_ns if self._queued_at is not None else time_ns()
            self._queued_at, self._credit = None, 0
            # Not `clear`, since rows come without the lock.
            entries = list(starmap(self._queue.popleft, repeat((), len(self._queue))))
            runs = [(key, list(run)) for key, run in groupby(entries, itemgetter(0))]
            self._packing_samples = _samples_of(runs)
            self._rounds_begun += 1
            self._packing_bytes = self._queued_bytes
            self._held_bytes += self._queued_bytes
            self._queued_bytes, self._is_urgent = 0, False
        taken: dict[str, list[QueuedRows]] = {}
        for key, run in runs:
            if isinstance(key, str):
                taken.setdefault(key, []).extend(part for _, parts in run for part in parts)
            else:
                table, convert = self._converters[key]
                taken.setdefault(table, []).extend(convert(run, self.batch_size, written_at))
        return taken

    def add(self, pending: list[PendingBatch]) -> None:
        """The batches that the last take has become."""
        with self.lock:
            for batch in pending:
                batch.round = self._rounds_begun
                batch.size += BUFFER_OVERHEAD * 4 * len(batch.sizes)
            self.pending += pending
            self._held_bytes += sum(batch.size for batch in pending) - self._packing_bytes
            self._rounds_packed, self._packing_samples = self._rounds_begun, 0
            self.changed.notify_all()

    def release(self, sequence: int, error: Callable[[int], Error] | None = None) -> None:
        """Let go of the batches up to `sequence`. If they are not stored, `error` says so, given their samples."""
        with self.lock:
            settled = []
            while self.pending and self.pending[0].sequence <= sequence:
                settled.append(self.pending.popleft())
                self._held_bytes -= settled[-1].size
            if error and settled:
                self.late_errors.append(error(_samples_in(settled)))
                self.end_credit()
            self.changed.notify_all()


def _samples(entries: list[Row]) -> int:
    return _samples_of((key, list(run)) for key, run in groupby(entries, itemgetter(0)))


def _samples_of(runs: Iterable[tuple[str | int, list[Row]]]) -> int:
    return sum(
        sum(part.rows for _, parts in run for part in parts) if isinstance(key, str) else len(run)
        for key, run in runs
        if key != names.LABELS
    )


def _samples_in(pending: list[PendingBatch]) -> int:
    return sum(batch.rows for batch in pending if batch.table != names.LABELS)
