"""The queue between a writer's callers and its sending thread. There is no I/O here.

Callers only add to it, each in one step, so Ctrl-C finds a call either done or not begun. The sending thread, which no
signal interrupts, does all that takes several steps. In each *round* it empties the queue and packs it into batches.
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
from rolloutd.client.packing import Packer, PendingBatch, QueuedRows
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.layout import Layout
from rolloutd.errors import Error

# A round begins at once when this many bytes are queued. Fewer would take the GIL from the caller too often. Rows in
# lanes wait for more, so that each lane has a longer run to compress: for `_LANE_STEPS`, if a step's size is known.
_SEND_BYTES = 3 << 20
_SEND_LANE_BYTES = 32 << 20
_LANE_STEPS = 192
# The memory that Python adds to each buffer that a call has queued.
BUFFER_OVERHEAD = 64
# Single rows are queued without the lock while there is *credit*: bytes that were counted ahead, up to this many.
_CREDIT_BYTES = 256 << 10

# One sample, in any format. Its first item is the key that `register` returned for that format's converter. In a
# format of steps it is one step of many environments, and its second item is the number of its samples.
Row: TypeAlias = Sequence[Any]
# A table's name, one call's rows for it, and the memory that those take.
TableRows: TypeAlias = tuple[str, list[QueuedRows], int]
# The arguments are the rows, the batch size and the rows' `written_at`.
RowConverter: TypeAlias = Callable[[Sequence[Row], int, int], Iterable[QueuedRows]]


@dataclass(slots=True)
class Declaration:
    """A request to the daemon for a table's layout, and its outcome."""

    table: str
    proposal: Layout | None
    spaces: dict[str, dict[str, object]]
    # Whether the table has a layout for this writer already, which stays if the proposal is refused.
    is_change: bool = False
    is_answered: bool = False
    error: Error | None = None


class Outbox:
    def __init__(self, limit: int, linger: float, wake: Callable[[], None], evolves: bool = False) -> None:
        # The lock is reentrant, so that a signal handler may flush or close.
        self.lock = InterruptSafeLock()
        self.changed = InterruptSafeCondition(self.lock)
        self.wake = wake
        self.packer = Packer()
        self._limit = limit
        self._linger = linger

        # Each entry is a `Row` or a `TableRows`.
        self._queue: deque[Row] = deque()
        self._converters: list[tuple[str, RowConverter]] = []
        # For each format of steps, the queued bytes from which they are sent.
        self._step_thresholds: dict[int, int] = {}
        self._credit = self._queued_at_ns = 0
        self._queued_bytes = 0
        self._queued_at: float | None = None
        self._is_urgent = False
        self._rounds_begun = self._rounds_packed = 0
        # The samples of the round that is being packed, and the bytes of that round and of the pending batches.
        self._packing_samples = self._held_bytes = 0
        self.pending: deque[PendingBatch] = deque()

        self.declarations: deque[Declaration] = deque()
        self.encoders: dict[str, TableEncoder] = {}
        # Refusals that came after their call had returned. The next call raises the first.
        self.late_errors: deque[Error] = deque()
        self.dropped = 0
        # These episodes have been labelled as having lost steps.
        self.incomplete: set[int] = set()
        # The sequence number of the last batch that is resolved.
        self.resolved = 0
        # Whether the daemon lets this writer evolve its tables. Until it has answered, this is what the writer asks.
        self.evolves = evolves

        # These are the daemon's defaults, which hold until its welcome gives its own.
        self.batch_size = self.paged_batch_size = 4 << 20
        self.max_frame_size = 128 << 20
        self.address: str | None = None
        # Where a daemon last took a connection, though it may not have answered yet.
        self.reached: str | None = None
        # The stream's full name at the daemon.
        self.stream = ""
        # When, by `clock`, the connection was lost, and why. `refusal` is set if the daemon itself refuses the writer.
        self.offline_since: float | None = clock.now()
        self.problem = "no daemon has answered yet"
        self.refusal: Error | None = None
        self.is_closing = False
        self.is_finished = False

    def has_room(self, spare: int = 0) -> bool:
        return self._queued_bytes + self._held_bytes < self._limit + spare

    def offline_for(self) -> float:
        """Seconds that there has been no connection; 0 while there is one."""
        since = self.offline_since
        return 0.0 if since is None else clock.now() - since

    def can_queue(self) -> bool:
        """Whether a call can be queued at once, with no wait and no error."""
        return self.offline_since is None and not (self.late_errors or self.is_closing) and self.has_room()

    def put(self, tables: list[TableRows]) -> None:
        """The caller holds the lock. A signal handler may flush between any two lines, so this counts twice."""
        for entry in tables:
            threshold = _SEND_BYTES if entry[1][0].lanes is None else _SEND_LANE_BYTES
            self._count(entry[2], threshold)
            self._queue.append(entry)
            self._count(0, threshold)

    def _count(self, size: int, threshold: int) -> None:
        self._queued_bytes += size
        if self._queued_at is None:
            self.wake()
            self._queued_at_ns, self._queued_at = time_ns(), monotonic()
        if not self._is_urgent and self._queued_bytes >= min(threshold, self._limit // 4):
            self.wake()
            self._is_urgent = True

    def register(self, table: str, convert: RowConverter, step_bytes: int | None = None) -> int:
        """A format of steps gives the usual size of one."""
        with self.lock:
            self._converters.append(converter := (table, convert))
            key = self._converters.index(converter)
            if step_bytes is not None:
                self._step_thresholds[key] = min(max(_LANE_STEPS * step_bytes, _SEND_BYTES // 3), _SEND_LANE_BYTES)
            return key

    def convert(self, row: Row) -> Iterable[QueuedRows]:
        return self._converters[row[0]][1]([row], self.batch_size, 0)

    def put_row(self, row: Row, size: int) -> bool:
        """Queue a row without the lock. Returns False if there is no credit, and the row needs `put_row_locked`."""
        if self._credit < size:
            return False
        self._credit -= size
        self._queue.append(row)
        # A round unsets `_queued_at` before it empties the queue. So either that round has the row, or we see None.
        if self._queued_at is None or self.is_closing:
            return self._after_race(row, size)
        return True

    def _after_race(self, row: Row, size: int) -> bool:
        with self.lock:
            if self.is_closing:
                with contextlib.suppress(StopIteration):
                    del self._queue[next(index for index, entry in enumerate(list(self._queue)) if entry is row)]
                    return False
            self._count(size, self._step_thresholds.get(row[0], _SEND_BYTES))
            return True

    def put_row_locked(self, row: Row, size: int) -> None:
        """Queue a row as `put` does. Unless there is trouble, the rows that follow get credit."""
        credit = min(_CREDIT_BYTES, self._limit // 16, self.max_frame_size // 2) if self.can_queue() else 0
        threshold = self._step_thresholds.get(row[0], _SEND_BYTES)
        self._count(size + credit, threshold)
        self._credit = credit
        self._queue.append(row)
        self._count(0, threshold)

    def end_credit(self) -> None:
        """Send the next row through `put_row_locked`, whose caller can wait or raise."""
        self._credit = 0

    def request_flush(self) -> Callable[[], bool]:
        """Have all that is queued sent now. Returns a function that tells whether all of that is resolved."""
        with self.lock:
            last = self._rounds_begun
            if self._queue:
                last += 1
                self._is_urgent = True
                self.wake()
        return lambda: self._rounds_packed >= last and not (self.pending and self.pending[0].round <= last)

    def unacknowledged(self) -> int:
        with self.lock:
            queued = self._queued_samples(_runs(list(self._queue)))
            return self._packing_samples + queued + _samples_in(list(self.pending))

    def _queued_samples(self, runs: list[tuple[str | int, list[Row]]]) -> int:
        samples = 0
        for key, run in runs:
            if isinstance(key, int):
                samples += sum(map(itemgetter(1), run)) if key in self._step_thresholds else len(run)
            elif key != names.LABELS:
                samples += sum(part.rows for _, parts, _ in run for part in parts)
        return samples

    def is_done(self) -> bool:
        """Whether the writer is closing and has nothing left to send."""
        return self.is_closing and not self._queue and self._rounds_packed == self._rounds_begun and not self.pending

    # The rest is for the sending thread.

    def due_in(self) -> float | None:
        """Seconds until the next round. Rows that are not urgent wait for pending batches, and so form larger ones."""
        with self.lock:
            if not self._queue and self._queued_at is None:
                return None
            if self._is_urgent or self.is_closing or self._queued_at is None:
                return 0.0
            return None if self.pending else max(0.0, self._queued_at + self._linger - monotonic())

    def pack(self, next_sequence: Callable[[], int]) -> list[PendingBatch]:
        """Do a round, and return its batches. Callers can go on queueing while they are packed."""
        with self.lock:
            written_at = self._queued_at_ns if self._queued_at is not None else time_ns()
            self._queued_at, self._credit = None, 0
            # `clear` would lose the rows that callers add meanwhile without the lock.
            runs = _runs(list(starmap(self._queue.popleft, repeat((), len(self._queue)))))
            self._packing_samples = self._queued_samples(runs)
            self._rounds_begun += 1
            packing_bytes = self._queued_bytes
            self._held_bytes += packing_bytes
            self._queued_bytes, self._is_urgent = 0, False
        by_table: dict[str, list[QueuedRows]] = {}
        for key, run in runs:
            if isinstance(key, str):
                by_table.setdefault(key, []).extend(part for _, parts, _ in run for part in parts)
            else:
                table, convert = self._converters[key]
                by_table.setdefault(table, []).extend(convert(run, self.batch_size, written_at))
        sizes = self.batch_size, self.paged_batch_size
        batches = [batch for table, parts in by_table.items() for batch in self.packer.pack(table, parts, *sizes)]
        with self.lock:
            for batch in batches:
                batch.sequence, batch.round = next_sequence(), self._rounds_begun
                batch.size += BUFFER_OVERHEAD * 4 * len(batch.sizes)
            self.pending += batches
            self._held_bytes += sum(batch.size for batch in batches) - packing_bytes
            self._rounds_packed, self._packing_samples = self._rounds_begun, 0
            self.changed.notify_all()
        return batches

    def release(self, sequence: int, error: Callable[[int], Error] | None = None) -> None:
        """Free the batches up to `sequence`. If they were not stored, `error` makes an error of their sample count."""
        with self.lock:
            freed, self.resolved = [], sequence
            while self.pending and self.pending[0].sequence <= sequence:
                freed.append(self.pending.popleft())
                self._held_bytes -= freed[-1].size
            if error and freed:
                self.late_errors.append(error(_samples_in(freed)))
                self.end_credit()
            self.changed.notify_all()


def _runs(entries: list[Row]) -> list[tuple[str | int, list[Row]]]:
    return [(key, list(run)) for key, run in groupby(entries, itemgetter(0))]


def _samples_in(pending: list[PendingBatch]) -> int:
    return sum(batch.body.rows for batch in pending if batch.table != names.LABELS)
