"""The bytes of a record, and reading them from a segment that may be damaged anywhere."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

MAGIC = b"\xf2RL1"

# The magic and a checksum, and then what that covers: the synced offset, two sizes, two checksums.
_LEAD = struct.Struct("<4sI")
_FIELDS = struct.Struct("<QIIII")
HEADER_SIZE = _LEAD.size + _FIELDS.size

_SEARCH_STEP = 1 << 20


class Position(NamedTuple):
    """A place in a log. Positions compare in log order."""

    segment: str
    offset: int


@dataclass(frozen=True, slots=True)
class Payload:
    """Bytes and their checksum, which is worked out apart so that it can be done in parallel."""

    data: Any
    checksum: int

    @classmethod
    def of(cls, data: Any) -> "Payload":
        return cls(data, crc32(data))


NO_PAYLOAD = Payload.of(b"")


@dataclass(frozen=True, slots=True)
class Record:
    """A record whose header and entry are intact. Its payload is checked when it is read.

    All of the segment before `synced` was on disk when the record was written. A record with no
    entry, a *mark*, says only that.
    """

    position: Position
    end: int
    synced: int
    entry: bytes
    payload_size: int
    payload_checksum: int


@dataclass(frozen=True, slots=True)
class Damage:
    position: Position
    end: int


def header(position: Position, synced: int, entry: bytes, payload: Payload) -> bytes:
    fields = _FIELDS.pack(synced, len(entry), len(payload.data), crc32(entry), payload.checksum)
    return _LEAD.pack(MAGIC, _header_checksum(position, fields)) + fields


def _header_checksum(position: Position, fields: bytes) -> int:
    # The checksum covers the position, so a copy of a record in a payload or a reused block does not pass.
    return crc32(fields, crc32(f"{position.segment}:{position.offset}".encode()))


class SegmentReader:
    """Reads the first `size` bytes of a segment, or all of it."""

    def __init__(self, path: str, size: int | None = None) -> None:
        self._name = os.path.basename(path)
        self._fd = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self._fd).st_size if size is None else size

    def close(self) -> None:
        os.close(self._fd)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._fd, size, offset)

    def scan(self, offset: int = 0) -> Iterator[Record | Damage]:
        """Every byte from `offset` on, as records and as the damage between them."""
        while offset < self.size:
            item = self._record(offset) or Damage(Position(self._name, offset), self._next_record(offset + 1))
            yield item
            offset = item.end

    def payload(self, record: Record) -> bytes | None:
        """The record's payload, or None if it is damaged."""
        data = self.read(record.end - record.payload_size, record.payload_size)
        return data if len(data) == record.payload_size and crc32(data) == record.payload_checksum else None

    def _record(self, offset: int) -> Record | None:
        position = Position(self._name, offset)
        data = self.read(offset, HEADER_SIZE)
        fields = data[_LEAD.size :]
        if len(data) < HEADER_SIZE or _LEAD.unpack_from(data) != (MAGIC, _header_checksum(position, fields)):
            return None
        synced, entry_size, payload_size, entry_checksum, payload_checksum = _FIELDS.unpack(fields)
        end = offset + HEADER_SIZE + entry_size + payload_size
        if end > self.size:
            return None
        entry = self.read(offset + HEADER_SIZE, entry_size) if entry_size else b""
        if crc32(entry) != entry_checksum:
            return None
        return Record(position, end, synced, entry, payload_size, payload_checksum)

    def _next_record(self, offset: int) -> int:
        for start in range(offset, self.size, _SEARCH_STEP):
            chunk = self.read(start, _SEARCH_STEP + len(MAGIC) - 1)
            found = chunk.find(MAGIC)
            while found >= 0:
                if self._record(start + found):
                    return start + found
                found = chunk.find(MAGIC, found + 1)
        return self.size
