"""The one reader of a stream's log, which sorts its batches into a queue for each table, and gives them to subscribers.

A queue holds only positions, four bytes each, and has a bound. While a table keeps up, each commit adds to its
queue directly. When the queue is full, or after a restart, the table is *behind*, and the tail scans the log for it.
One scan serves every table that is behind, so publishing costs the same however many tables share the log.
"""

import threading
from array import array
from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field

from rolloutd.server.commit.entries import Stored, decode_entry
from rolloutd.spool.log import Log
from rolloutd.spool.records import Position, Record, SegmentReader

# A scan finds this many batches for the table that is furthest behind. The others may have more in the same stretch.
SCAN_BATCHES = 4096
_SCANS_A_QUEUE = 4


@dataclass(frozen=True, slots=True)
class Cursor:
    """The next row to read, and a position that is not past its record."""

    row: int
    position: Position


@dataclass(slots=True)
class _Queue:
    """The positions of a table's batches from row `first_row` on, up to `behind_from` if that is set."""

    first_row: int
    behind_from: Position | None
    offsets: "dict[str, array[int]]" = field(default_factory=dict)
    length: int = 0

    def push(self, position: Position) -> bool:
        """False if the queue is full."""
        if self.length >= _SCANS_A_QUEUE * SCAN_BATCHES:
            return False
        self.offsets.setdefault(position.segment, array("I")).append(position.offset)
        self.length += 1
        return True

    def drop_before(self, position: Position) -> None:
        for segment, offsets in list(self.offsets.items()):
            if segment > position.segment:
                return
            count = len(offsets) if segment < position.segment else bisect_left(offsets, position.offset)
            del offsets[:count]
            self.length -= count
            if not offsets:
                del self.offsets[segment]


class LogTail:
    """The loop calls `follow` and `add`, which never block. Each table calls `batches`, from one thread at a time."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self._queues: dict[str, _Queue] = {}
        # The batches before this position were recovered, or have been through `add`.
        self._end = log.end
        self._lock = threading.Lock()
        self._scanning = threading.Lock()

    def follow(self, table: str, start: Cursor, has_rows: bool) -> None:
        """Begin a queue for a table, which `has_rows` if some from `start` on are in the log already."""
        with self._lock:
            self._queues[table] = _Queue(start.row, start.position if has_rows else None)

    def add(self, table: str, position: Position) -> None:
        """Take a batch that has just been synced."""
        with self._lock:
            queue = self._queues[table]
            if queue.behind_from is None and not queue.push(position):
                queue.behind_from = position
            self._end = _after(position)

    def batches(self, table: str, cursor: Cursor) -> Iterator[tuple[SegmentReader, Record, Stored]]:
        """The table's batches that have rows from `cursor` on. Damage is reported and passed over. It blocks."""
        if cursor.row < self._queues[table].first_row:
            self.follow(table, cursor, has_rows=True)
        queue, position = self._queues[table], cursor.position
        queue.first_row = cursor.row
        while found := self._next_offsets(queue, position):
            segment, offsets = found
            for reader, record, entry in self._decoded(self.log.read_at(segment, offsets)):
                if entry.first_row + entry.rows > cursor.row:
                    yield reader, record, entry
                    queue.first_row = entry.first_row + entry.rows
            position = _after(Position(segment, offsets[-1]))

    def since(self, start: Position, end: Position) -> Generator[tuple[SegmentReader, Record, Stored], None, None]:
        """Every table's batches in between, for a subscriber. It gets no queue, so that it holds on to nothing."""
        yield from self._decoded(self.log.read(start, end))

    def _next_offsets(self, queue: _Queue, start: Position) -> "tuple[str, array[int]] | None":
        """The queue's first positions from `start` on, all in one segment. It lets go of those before `start`."""
        while True:
            with self._lock:
                queue.drop_before(start)
                for segment, offsets in queue.offsets.items():
                    return segment, offsets[:]
                if queue.behind_from is None:
                    return None
            with self._scanning:
                if not queue.length:
                    self._scan()

    def _scan(self) -> None:
        """Read on from the table that is furthest behind, among those that will soon need more."""
        with self._lock:
            end = self._end
            places = {table: queue.behind_from for table, queue in self._queues.items() if queue.behind_from}
            wanting = [table for table in places if self._queues[table].length < SCAN_BATCHES]
            if not wanting:
                return
            leader = min(wanting, key=places.__getitem__)
            served = {table: self._queues[table] for table in places if places[table] >= places[leader]}
        found, reached = 0, self.log.end
        for _, record, entry in self._decoded(self.log.read(places[leader], reached)):
            if record.position >= end or found == SCAN_BATCHES:
                reached = record.position
                break
            if (queue := served.get(entry.table)) and record.position >= places[entry.table]:
                found += entry.table == leader
                with self._lock:
                    if entry.first_row + entry.rows <= queue.first_row or queue.push(record.position):
                        queue.behind_from = Position(record.position.segment, record.end)
                    else:
                        served.pop(entry.table).behind_from = record.position
        with self._lock:
            is_level = self._end == end <= reached
            for table, queue in served.items():
                queue.behind_from = None if is_level else max(reached, places[table])

    def _decoded(
        self, records: Iterable[tuple[SegmentReader, Record]]
    ) -> Iterator[tuple[SegmentReader, Record, Stored]]:
        for reader, record in records:
            if (entry := decode_entry(record.entry)) is None:
                self.log.report(reader, record)
            elif isinstance(entry, Stored):
                yield reader, record, entry


def _after(position: Position) -> Position:
    """A position that sorts between a record and the next."""
    return Position(position.segment, position.offset + 1)
