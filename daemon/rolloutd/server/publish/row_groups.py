"""A table's acknowledged rows, read back from the log in order, a row group at a time."""

import struct
from dataclasses import dataclass

import numpy as np

from rolloutd.columns import sparse
from rolloutd.columns.batch import Batch, Flat
from rolloutd.columns.layout import Layout, holds
from rolloutd.output.file import Piece
from rolloutd.server.commit import payloads
from rolloutd.server.commit.cache import BodyCache
from rolloutd.server.commit.entries import Stored, TableState
from rolloutd.server.commit.tail import Cursor, LogTail
from rolloutd.spool.log import log_id_of
from rolloutd.spool.records import Record, SegmentReader

_record_identity = struct.Struct("<qqqqI").pack

# A batch takes about this much memory beside its bytes, however few rows it has.
BATCH_OVERHEAD = 2048


@dataclass(slots=True)
class PendingGroup:
    pieces: list[Piece]
    cursor: Cursor
    size: int = 0
    # Whether the rows that follow are of another log, or need a wider layout.
    ends_file: bool = False


@dataclass(frozen=True, slots=True)
class GroupBounds:
    """A row group may hold rows before `stop`, of `log` if one is named, up to `rows` rows and `size` raw bytes."""

    layout: Layout
    stop: int
    log: str | None
    rows: int
    size: int
    # Whether the file is sparse, so that a sparse batch keeps its size in it.
    is_sparse: bool = False
    keeps_pages: bool = False


class RowGroupReader:
    def __init__(self, tail: LogTail, table: str, state: TableState, cache: BodyCache) -> None:
        self._tail = tail
        self._log = tail.log
        self._table = table
        self._state = state
        self._cache = cache

    def read(self, cursor: Cursor, bounds: GroupBounds) -> PendingGroup:
        """Read the next rows, which blocks. Damaged records are skipped, so the group may be empty."""
        group = PendingGroup([], cursor)
        rows_left, log = bounds.rows, bounds.log
        for reader, record, entry in self._tail.batches(self._table, cursor):
            if entry.first_row >= bounds.stop:
                break
            layout = self._state.unpack(entry.layout)
            is_held = layout is bounds.layout or holds(bounds.layout, layout)
            if log not in (None, log_id_of(record.position.segment)) or not is_held:
                group.ends_file = True
                return group
            start = max(0, group.cursor.row - entry.first_row)
            available = min(entry.rows, bounds.stop - entry.first_row) - start
            size = payloads.encoded_size(
                entry, layout, bounds.is_sparse, bounds.keeps_pages and layout == bounds.layout
            )
            row_size = (size + payloads.added_size(entry, layout, bounds.layout, bounds.is_sparse)) / entry.rows
            fitting = int((bounds.size - group.size) / row_size)
            # A batch is split to fill a group, unless that would decode its pages.
            if group.pieces and fitting < (min(available, rows_left) if entry.pages else 1):
                return group
            if (body := self._body(reader, record, entry)) is None:
                continue
            count = max(1, min(available, rows_left, fitting))
            log = log_id_of(record.position.segment)
            group.pieces.append(self._piece(record, entry, body, start, count, bounds.layout))
            group.size += round(count * row_size) + BATCH_OVERHEAD
            group.cursor = Cursor(entry.first_row + start + count, record.position)
            rows_left -= count
            if start + count < entry.rows:
                self._cache.put(self._log.folder, record.position, body, is_next=True)
            if count < available or not rows_left or group.cursor.row == bounds.stop:
                return group
        group.cursor = Cursor(bounds.stop, group.cursor.position)
        return group

    def _body(self, reader: SegmentReader, record: Record, entry: Stored) -> Flat | None:
        body = self._cache.take(self._log.folder, record.position)
        if body is not None:
            return body
        if (payload := reader.payload(record)) is None:
            self._log.report(reader, record)
            return None
        return payloads.body_of(entry, payload)

    def _piece(self, record: Record, entry: Stored, body: Flat, start: int, count: int, layout: Layout) -> Piece:
        own = self._state.unpack(entry.layout)
        batch: Batch = payloads.unpack(body, entry, own)
        if start:
            batch = batch.select(slice(start, batch.rows))
        if count < batch.rows:
            batch = sparse.head(batch, count) if entry.sparse else batch.select(slice(0, count))
        batch = sparse.conform(batch, own, layout)
        identity = _record_identity(
            entry.first_row, entry.rows, entry.producer, entry.sequence, record.payload_checksum
        )
        log = log_id_of(record.position.segment)
        times = entry.written_at + np.array(entry.delays[start : start + count]) if entry.delays else entry.written_at
        return Piece(batch, log, entry.first_row + start, entry.producer, entry.run, times, identity)
