"""A file in the making, in the spool's staging folder, and the limits at which it is cut."""

import contextlib
import hashlib
import os
import time
from dataclasses import dataclass
from itertools import accumulate
from typing import BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutd import names
from rolloutd.columns import sparse
from rolloutd.columns.arrow import allocate
from rolloutd.columns.batch import Batch, concat, flat
from rolloutd.columns.layout import Layout, buffer_count, fingerprint
from rolloutd.config import Output
from rolloutd.formats.metadata import FORMAT_VERSION, FileMetadata, RowRange, Run, stored_layout
from rolloutd.formats.registry import FORMATS

# Raw bytes. Large enough to compress well, small enough to stay in cache and to read at random.
ROW_GROUP_BYTES = 4 << 20

# Run entries go in the footer and wait in memory until then, so many short runs cut a file too.
_MAX_RUN_BYTES = 2 << 20
# A reader keeps about a kilobyte for each column of each row group.
_MAX_COLUMN_CHUNKS = 32_000
# From this size, joining a piece with others costs more than giving it to the writer apart.
_APART_BYTES = 512 << 10
# Writes below this size are gathered, since each costs a turn of the GIL.
_SMALL_WRITES = 64 << 10
_RELEASE_BYTES = 2 << 20


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive rows of one log record. `record` tells that record from every other."""

    batch: Batch
    log: str
    first_row: int
    run_id: int
    run: bytes
    # One time for all its rows, or one for each.
    written_at: int | NDArray[np.int64]
    record: bytes


@dataclass(frozen=True, slots=True)
class Encoded:
    """A row group that is ready to be added. `data` is the writer's own."""

    pieces: list[Piece]
    data: object
    rows: int
    raw_size: int


@dataclass(frozen=True, slots=True)
class StagedFile:
    path: str
    name: str
    size: int
    metadata: FileMetadata
    # What its rows take as arrays.
    raw_size: int

    @property
    def format(self) -> str:
        return self.name.rpartition(".")[2]


def file_name(metadata: FileMetadata, file_format: str) -> str:
    first = metadata.ranges[0]
    return f"{first.log}-{first.start:012d}.{file_format}"


def is_sparse(layout: Layout, output: Output) -> bool:
    """Whether a table's files leave out each `new_obs` that repeats the next `obs`."""
    return output.new_obs == "sparse" and FORMATS[output.format].holds_sparse and sparse.observation_bytes(layout) > 0


class OpenFile:
    """Takes row groups until `is_full`. The caller ends it with `finish` or `discard`."""

    def __init__(self, path: str, layout: Layout, output: Output, table: str = names.MAIN) -> None:
        self._path = path
        self._layout = layout
        self._output = output
        self._format = FORMATS[output.format]
        self.is_sparse = is_sparse(layout, output)
        self._stored = stored_layout(layout, self.is_sparse)
        self._writer = self._format.writer(self._stored, table, output.compression, output.compress_columns)
        self._sink: BinaryIO | None = None
        self._ranges: list[RowRange] = []
        self._runs: dict[int, bytes] = {}
        self._run_bytes = 0
        self._chunks = 0
        self._digest = hashlib.sha256()
        self._last_record = b""
        self._row_bytes = self._raw_size = self._released = 0
        self.rows = 0
        self.size = 0

    @property
    def log(self) -> str | None:
        """A file holds the rows of one log, because its name has that log's id."""
        return self._ranges[0].log if self._ranges else None

    @property
    def rows_left(self) -> int:
        return self._output.max_num_samples_per_file - self.rows

    @property
    def group_bytes(self) -> int:
        """How many raw bytes the next row group may have."""
        limit = self._output.max_file_size
        return min(ROW_GROUP_BYTES, max(limit - self.size, limit // 16))

    @property
    def is_full(self) -> bool:
        limit = self._output.max_file_size
        too_large = limit - self.size < max(limit // 16, self._row_bytes)
        footer_too_large = self._run_bytes >= _MAX_RUN_BYTES or self._chunks >= _MAX_COLUMN_CHUNKS
        return self.rows_left <= 0 or too_large or footer_too_large

    def has_room_beyond(self, raw_size: int) -> bool:
        """Whether a full row group still fits after `raw_size` more raw bytes, however badly those compress."""
        limit, growth = self._output.max_file_size, self._format.max_growth
        return growth is not None and limit - self.size - growth * raw_size > max(ROW_GROUP_BYTES, limit // 16)

    def encode(self, pieces: list[Piece]) -> Encoded:
        """One row group. Other threads may be encoding too, or adding."""
        is_large = sum(piece.batch.nbytes for piece in pieces) >= _APART_BYTES * len(pieces)
        parts = [self._joined([piece]) for piece in pieces] if is_large else [self._joined(pieces)]
        rows, raw_size = sum(part.rows for part in parts), sum(part.nbytes for part in parts)
        if self.is_sparse:
            stored = sum(len(buffer) for part in parts for buffer in part.columns()[sparse.NEW_OBS])
            raw_size += rows * sparse.observation_bytes(self._layout) - stored
        return Encoded(pieces, self._writer.encode(*parts), rows, raw_size)

    def add(self, group: Encoded) -> None:
        if self._sink is None:
            self._sink = open(self._path, "wb", _SMALL_WRITES)  # noqa: SIM115
        self._writer.add(self._sink, group.data)
        size = self._sink.tell()
        self._row_bytes, self.size = (size - self.size) // group.rows, size
        if size - self._released >= _RELEASE_BYTES:
            # This starts writing what is new, so that the sync at the end is short. And it frees the pages that
            # are written, for the next ones: fresh pages cost more than the copy into them.
            os.posix_fadvise(self._sink.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._released = size
        self.rows += group.rows
        self._chunks += buffer_count(self._stored)
        self._raw_size += group.raw_size
        for piece in group.pieces:
            self._note(piece)

    def _joined(self, pieces: list[Piece]) -> Batch:
        batches = [piece.batch for piece in pieces]
        if len({batch.layout for batch in batches}) > 1:
            batches = [self._convert(batch) for batch in batches]
        joined = self._convert(batches[0] if len(batches) == 1 else concat(batches, allocate))
        counts = [piece.batch.rows for piece in pieces]
        run_ids = np.repeat(np.array([piece.run_id for piece in pieces], np.int64), counts)
        times = np.empty(joined.rows, np.int64)
        for piece, stop in zip(pieces, accumulate(counts), strict=True):
            times[stop - piece.batch.rows : stop] = piece.written_at
        return Batch(self._stored, joined.rows, [*joined.buffers, flat(run_ids), flat(times)])

    def _convert(self, batch: Batch) -> Batch:
        """Producers send either form, whatever the file's."""
        is_sparse = batch.layout != self._layout
        if is_sparse == self.is_sparse:
            return batch
        return sparse.restore(batch, self._layout, allocate) if is_sparse else sparse.elide(batch)

    def _note(self, piece: Piece) -> None:
        start, stop = piece.first_row, piece.first_row + piece.batch.rows
        if self._ranges and (self._ranges[-1].log, self._ranges[-1].stop) == (piece.log, start):
            start = self._ranges.pop().start
        self._ranges.append(RowRange(piece.log, start, stop))
        if piece.run_id not in self._runs:
            self._runs[piece.run_id] = piece.run
            self._run_bytes += len(piece.run)
        # Once a record, so that the digest does not depend on where row groups end.
        if piece.record != self._last_record:
            self._digest.update(piece.record)
            self._last_record = piece.record

    def finish(self, stream: str, table: str, spaces: dict[str, dict[str, object]], previous: str | None) -> StagedFile:
        assert self._sink is not None, "no file is empty"
        self._digest.update(msgspec.json.encode(self._ranges))
        metadata = FileMetadata(
            version=FORMAT_VERSION,
            stream=stream,
            table=table,
            layout=self._layout,
            layout_hash=fingerprint(self._layout),
            sparse=self.is_sparse,
            spaces=spaces,
            runs=[msgspec.json.decode(run, type=Run) for run in self._runs.values()],
            ranges=self._ranges,
            previous=previous,
            cut_at=time.time_ns(),
            digest=self._digest.hexdigest()[:32],
        )
        self._writer.finish(self._sink, metadata.to_pairs())
        size = self._sink.tell()
        self._sink.close()
        return StagedFile(self._path, file_name(metadata, self._output.format), size, metadata, self._raw_size)

    def discard(self) -> None:
        if self._sink is not None:
            # Closing writes what is buffered, which fails again on a full disk. The file is going anyway.
            with contextlib.suppress(OSError):
                self._sink.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
