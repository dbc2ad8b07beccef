"""One stream's log: appending, recovery, the checkpoint, and deleting what is no longer needed."""

import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from logging import getLogger

from rolloutd.disk import Disk
from rolloutd.spool.records import (
    HEADER_SIZE,
    NO_PAYLOAD,
    Damage,
    Payload,
    Position,
    Record,
    SegmentReader,
    header,
)

logger = getLogger(__name__)

_SEGMENT = re.compile(r"[0-9a-f]{20}-\d{8,}\.seg")
_CHECKPOINT = "checkpoint"

START = Position("", 0)


def next_log_id(previous: str) -> str:
    """Milliseconds and 36 random bits. It sorts after `previous` even if the clock has gone back."""
    milliseconds = max(time.time_ns() // 1_000_000, int(previous[:11] or "0", 16) + 1)
    return f"{milliseconds:011x}{secrets.randbits(36):09x}"


def log_id_of(segment: str) -> str:
    return segment.partition("-")[0]


def _segments_in(folder: str) -> list[str]:
    return sorted(filter(_SEGMENT.fullmatch, os.listdir(folder))) if os.path.isdir(folder) else []


class Log:
    """The caller runs `recover` to its end before anything else, and makes one call at a time.

    Only `segments`, `end` and `report` are for other threads. `on_damage` gets each damage once,
    with its bytes.
    """

    def __init__(
        self,
        disk: Disk,
        folder: str,
        log_id: str,
        segment_size: int,
        on_damage: Callable[[Damage, bytes], None],
    ) -> None:
        self.folder = folder
        self._disk = disk
        self._log_id = log_id
        self.segment_size = segment_size
        self._on_damage = on_damage
        self._reported: set[Position] = set()
        # This has each segment's size, oldest first. It is replaced and never changed, so readers need no lock.
        self.segments: dict[str, int] = {}
        # Everything before this is on disk.
        self.end = START
        self.checkpoint_size = 0
        self._count = 0
        # Whether `end` is in a segment that takes more records. No descriptor is kept, so idle streams cost none.
        self._is_open = False
        self._failed = False

    @property
    def size(self) -> int:
        return sum(self.segments.values())

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def recover(self, known: Position) -> Iterator[tuple[Record, bool]]:
        """Each record, and whether its payload is intact. Trims a torn tail, reports other damage, syncs the rest.

        `known` is a position that the log has reached, in a segment that may be gone.
        """
        names = _segments_in(self.folder)
        # New segments must sort last, whatever has become of the clock and of the spool's own note.
        if (newest := log_id_of(max([known.segment, *names]))) >= self._log_id:
            self._log_id = next_log_id(newest)
        self.end = known
        for name in names:
            with closing(SegmentReader(self.path(name))) as reader:
                yield from self._recover_segment(name, reader, is_last=name == names[-1])

    def _recover_segment(self, name: str, reader: SegmentReader, is_last: bool) -> Iterator[tuple[Record, bool]]:
        end = synced = 0
        for item in reader.scan():
            if isinstance(item, Record) and reader.payload(item) is not None:
                synced = max(synced, item.synced)
                if item.entry:
                    yield item, True
            elif self._is_torn(reader, item, is_last):
                logger.info("trimmed a torn tail of %d bytes from %s", reader.size - end, self.path(name))
                break
            else:
                self.report(reader, item)
                if isinstance(item, Record):
                    yield item, False
            end = item.end
        if end < reader.size or synced < end - HEADER_SIZE:
            self._sync_tail(name, reader, synced, end)
        self.segments = self.segments | {name: end}
        self.end = max(self.end, Position(name, end))

    @staticmethod
    def _is_torn(reader: SegmentReader, damage: Record | Damage, is_last: bool) -> bool:
        """Bad bytes are a torn tail, unless a later record or segment shows that they had been synced."""
        offset = damage.position.offset
        if not is_last:
            return reader.size - offset <= HEADER_SIZE  # a segment is synced to its end, but for the last mark
        return not any(isinstance(later, Record) and later.synced > offset for later in reader.scan(damage.end))

    def _sync_tail(self, name: str, reader: SegmentReader, synced: int, end: int) -> None:
        """Make the records that follow the last mark durable, since they count as stored from now on."""
        with self._opened(name) as fd:
            self._disk.truncate(fd, end)
            # After a failed sync the kernel shows bytes that it will never write. Writing them again mends that.
            self._disk.write(fd, synced, [reader.read(synced, end - synced)])
            self._disk.sync(fd)

    def report(self, reader: SegmentReader, damage: Record | Damage) -> None:
        position = damage.position
        if position not in self._reported:
            self._on_damage(Damage(position, damage.end), reader.read(position.offset, damage.end - position.offset))
            self._reported.add(position)

    def append(self, records: Sequence[tuple[bytes, Payload]], opening: Callable[[], bytes]) -> list[Position]:
        """Add records and sync them. If that raises, none of them counts, and the call may be repeated.

        `opening` gives the entry with which a new segment starts.
        """
        self._repair()
        is_new = not self._is_open or self.end.offset >= self.segment_size
        name, offset = (f"{self._log_id}-{self._count:08d}.seg", 0) if is_new else self.end
        start, synced = offset, self._synced(offset)
        parts: list[object] = []
        positions = []
        for entry, payload in [(opening(), NO_PAYLOAD), *records] if is_new else records:
            positions.append(Position(name, offset))
            parts += (header(positions[-1], synced, entry, payload), entry, payload.data)
            offset += HEADER_SIZE + len(entry) + len(payload.data)
        if is_new:
            self._disk.make_folder(self.folder)
            os.close(self._disk.create(self.path(name)))
            self._count += 1
            self._is_open = True
            self._advance(Position(name, 0))
        self._failed = True
        with self._opened(name) as fd:
            self._disk.write(fd, start, parts)
            self._disk.sync(fd)
            if is_new:
                self._disk.sync_folder(self.folder)
            # The mark is not synced. It lets recovery tell damage to these records from a torn tail.
            self._disk.write(fd, offset, [header(Position(name, offset), offset, b"", NO_PAYLOAD)])
        self._failed = False
        self._advance(Position(name, offset + HEADER_SIZE))
        return positions[is_new:]

    @staticmethod
    def _synced(end: int) -> int:
        """How much of the open segment is on disk: all but its last mark."""
        return max(0, end - HEADER_SIZE)

    def _advance(self, end: Position) -> None:
        self.segments = self.segments | {end.segment: end.offset}
        self.end = end

    def _repair(self) -> None:
        """After a failure, cut the segment back to what was synced and go on in a new one.

        A sync that has failed once proves nothing when it passes later, so this file takes no more records.
        """
        if self._failed:
            name, size = self.end.segment, self._synced(self.end.offset)
            # A segment that someone has deleted needs no repair. Its readers count its rows as lost.
            with suppress(FileNotFoundError), self._opened(name) as fd:
                self._disk.truncate(fd, size)
                self._disk.sync(fd)
            self._failed = self._is_open = False
            self._advance(Position(name, size))
            if not size:
                self.delete(name)

    @contextmanager
    def _opened(self, segment: str) -> Iterator[int]:
        fd = self._disk.open(self.path(segment))
        try:
            yield fd
        finally:
            os.close(fd)

    def delete(self, segment: str) -> None:
        """The caller has written a checkpoint that makes the segment needless, should a crash bring it back."""
        if segment == self.end.segment:
            self._repair()
            self._is_open = False
        self._disk.unlink(self.path(segment))
        self.segments = {name: size for name, size in self.segments.items() if name != segment}

    def read_checkpoint(self) -> bytes | None:
        """The checkpoint's entry. It is None if there is none or if it is damaged, which is reported."""
        if not os.path.exists(self.path(_CHECKPOINT)):
            return None
        with closing(SegmentReader(self.path(_CHECKPOINT))) as reader:
            self.checkpoint_size = reader.size
            item = next(reader.scan(), None)
            if isinstance(item, Record):
                return item.entry
            self.report(reader, Damage(Position(_CHECKPOINT, 0), reader.size))
            return None

    def write_checkpoint(self, entry: bytes) -> None:
        self._disk.make_folder(self.folder)
        self._disk.replace(self.path(_CHECKPOINT), [header(Position(_CHECKPOINT, 0), 0, entry, NO_PAYLOAD), entry])
        self.checkpoint_size = HEADER_SIZE + len(entry)

    def remove(self) -> None:
        """Delete all of the log, the checkpoint last."""
        if os.path.isdir(self.folder):
            for name in sorted(os.listdir(self.folder), key=lambda name: (name == _CHECKPOINT, name)):
                self._disk.unlink(self.path(name))
            self._disk.rmdir(self.folder)
        self.segments = {}

    def read(self, start: Position, end: Position) -> Iterator[tuple[SegmentReader, Record]]:
        """The records in between, from any thread. Damage is reported and passed over."""
        for name, size in self.segments.items():
            if start.segment <= name <= end.segment:
                for reader in self._reader(name, min(size, end.offset) if name == end.segment else size):
                    yield from self._intact(reader, reader.scan(start.offset if name == start.segment else 0))

    def read_at(self, segment: str, offsets: Iterable[int]) -> Iterator[tuple[SegmentReader, Record]]:
        """The same for the records that start at these offsets."""
        for reader in self._reader(segment, self.segments.get(segment, 0)):
            yield from self._intact(reader, (item for offset in offsets for item in islice(reader.scan(offset), 1)))

    def read_bytes(self, segment: str, offset: int, size: int) -> bytes:
        """A part of a record. It is empty if the segment is gone."""
        return b"".join(reader.read(offset, size) for reader in self._reader(segment, 0))

    def _reader(self, segment: str, size: int) -> Iterator[SegmentReader]:
        """Gives none for a segment that is gone. Either no table needs it, or its rows are counted as lost."""
        try:
            reader = SegmentReader(self.path(segment), size)
        except FileNotFoundError:
            return
        with closing(reader):
            yield reader

    def _intact(
        self, reader: SegmentReader, items: Iterable[Record | Damage]
    ) -> Iterator[tuple[SegmentReader, Record]]:
        for item in items:
            if isinstance(item, Damage):
                self.report(reader, item)
            elif item.entry:
                yield reader, item
