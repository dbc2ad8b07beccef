"""Writing a table's rows into files of any format, and the limits at which a file is cut.

`FileSeries` is for a caller that has its rows at hand, such as an import. The daemon drives each `OpenFile` itself,
because it also cuts files by age and by the room in its spool.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutd import names
from rolloutd.columns import sparse
from rolloutd.columns.arrow import allocate
from rolloutd.columns.batch import Batch, concat, split
from rolloutd.columns.images import lossy_names
from rolloutd.columns.layout import Layout, buffer_count, fingerprint
from rolloutd.config import Output
from rolloutd.formats.metadata import (
    FileMetadata,
    RowRange,
    Run,
    by_run,
    stored_layout,
    version_for,
    with_added_columns,
)
from rolloutd.formats.registry import FORMATS
from rolloutd.table.names import FileName

# This many raw bytes compress well, and are still few enough to stay in cache and to be read at random.
ROW_GROUP_BYTES = 4 << 20

# Run entries go in the footer and wait in memory until then, so many short runs cut a file too.
_MAX_RUN_BYTES = 2 << 20
# A reader keeps about a kilobyte for each column of each row group, so many of those cut a file too.
_MAX_COLUMN_CHUNKS = 32_000
# Writes below this size are gathered, since each one has to take the GIL again.
_SMALL_WRITES = 64 << 10
# A file's pages are given back to the kernel each time that it has grown by this much.
_RELEASE_BYTES = 2 << 20


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive rows of one log record. `run` is a `Run` as JSON, and `record` identifies the record."""

    batch: Batch
    log: str
    first_row: int
    run_id: int
    run: bytes
    # This is one time for all the rows, or one for each.
    written_at: int | NDArray[np.int64]
    record: bytes


@dataclass(frozen=True, slots=True)
class EncodedGroup:
    """A row group that is ready to be added. `data` is what the format's writer has made of it."""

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
    # The rows take this many bytes as arrays.
    raw_size: int

    @property
    def format(self) -> str:
        return self.name.rpartition(".")[2]


def is_sparse(layout: Layout, output: Output) -> bool:
    """Whether a table's files leave out each `new_obs` that repeats the next `obs`."""
    return output.new_obs == "sparse" and FORMATS[output.format].holds_sparse and sparse.observation_bytes(layout) > 0


def keeps_pages(output: Output) -> bool:
    """Whether files take an image's compressed pages as they are."""
    is_zstd = output.compression in ("auto", "zstd") and output.compress_columns is None
    return is_zstd and FORMATS[output.format].holds_pages


class OpenFile:
    """Takes row groups of `layout`, full or sparse, until `is_full`. The caller ends it with `finish` or `discard`."""

    def __init__(self, path: str, layout: Layout, output: Output, table: str = names.MAIN) -> None:
        self.layout = layout
        self._path = path
        self._output = output
        self._format = FORMATS[output.format]
        self.is_sparse = is_sparse(layout, output)
        self.keeps_pages = keeps_pages(output)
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
        """The log of the first row, whose id is in the file's name. The daemon adds no other log's rows."""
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

    def encode(self, pieces: list[Piece]) -> EncodedGroup:
        """Encode one row group. Other threads may be encoding or adding theirs meanwhile."""
        batch = self._joined(pieces)
        raw_size = batch.nbytes
        if self.is_sparse:
            stored = sum(map(len, batch.columns()[sparse.NEW_OBS]))
            raw_size += batch.rows * sparse.observation_bytes(self.layout) - stored
        return EncodedGroup(pieces, self._writer.encode(batch), batch.rows, raw_size)

    def add(self, group: EncodedGroup) -> None:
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
            self._account(piece)

    def _joined(self, pieces: list[Piece]) -> Batch:
        batches = [piece.batch for piece in pieces]
        if len({batch.layout for batch in batches}) > 1:
            batches = [self._convert(batch) for batch in batches]
        if len(batches) == 1:
            joined = self._convert(batches[0])
        elif batches[0].layout == self.layout:
            joined = self._convert(concat(batches, allocate))
        else:
            joined = self._convert(sparse.join(batches, self.layout, allocate))
        run_ids, times, counts = zip(*((p.run_id, p.written_at, p.batch.rows) for p in pieces), strict=True)
        return with_added_columns(joined, run_ids, times, counts)

    def _convert(self, batch: Batch) -> Batch:
        """Make a batch sparse or full, as the file is. Producers send both kinds."""
        is_sparse = batch.layout != self.layout
        if is_sparse == self.is_sparse:
            return batch
        return sparse.restore(batch, self.layout, allocate) if is_sparse else sparse.elide(batch)

    def _account(self, piece: Piece) -> None:
        start, stop = piece.first_row, piece.first_row + piece.batch.rows
        if self._ranges and (self._ranges[-1].log, self._ranges[-1].stop) == (piece.log, start):
            start = self._ranges.pop().start
        self._ranges.append(RowRange(piece.log, start, stop))
        if piece.run_id not in self._runs:
            self._runs[piece.run_id] = piece.run
            self._run_bytes += len(piece.run)
        # Each record is hashed once, so that the digest does not depend on where row groups end.
        if piece.record != self._last_record:
            self._digest.update(piece.record)
            self._last_record = piece.record

    def finish(
        self,
        stream: str,
        table: str,
        spaces: dict[str, dict[str, object]],
        previous: str | None,
        evolves: bool = False,
        cut_at: int | None = None,
    ) -> StagedFile:
        assert self._sink is not None, "no file is empty"
        self._digest.update(msgspec.json.encode(self._ranges))
        metadata = FileMetadata(
            version=version_for(self.layout),
            stream=stream,
            table=table,
            layout=self.layout,
            layout_hash=fingerprint(self.layout),
            sparse=self.is_sparse,
            spaces=spaces,
            runs=[msgspec.json.decode(run, type=Run) for run in self._runs.values()],
            ranges=self._ranges,
            previous=previous,
            cut_at=time.time_ns() if cut_at is None else cut_at,
            digest=self._digest.hexdigest()[:32],
            evolves=evolves,
            lossy=lossy_names(self.layout),
        )
        self._writer.finish(self._sink, metadata.to_pairs())
        size = self._sink.tell()
        self._sink.close()
        name = FileName.of(metadata, self._format.name)
        return StagedFile(self._path, str(name), size, metadata, self._raw_size)

    def discard(self) -> None:
        if self._sink is not None:
            # Closing writes what is buffered, which fails again on a full disk. The file is going anyway.
            with contextlib.suppress(OSError):
                self._sink.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)


@dataclass
class FileSeries:
    """Writes one table's rows, from any number of logs, into files of full size.

    Each file is staged at `path`, and removed after `publish` has returned. The caller ends the series with `finish`,
    and in any case with `discard`. Files that replace others take over their `previous`, `evolves` and `cut_at`.
    """

    path: str
    layout: Layout
    output: Output
    stream: str
    table: str
    spaces: dict[str, dict[str, object]]
    publish: Callable[[StagedFile], None]
    previous: str | None = None
    evolves: bool = False
    cut_at: int | None = None

    def __post_init__(self) -> None:
        self._file = OpenFile(self.path, self.layout, self.output, self.table)
        self._waiting: list[Piece] = []
        self._rows = self._bytes = 0
        self._last: StagedFile | None = None
        self.files = 0

    def add(self, piece: Piece) -> None:
        row = piece.first_row
        for batch in split(piece.batch, self._file.group_bytes):
            if self._bytes + batch.encoded_size > self._file.group_bytes:
                self._end_group()
            done = 0
            while done < batch.rows:
                count = min(batch.rows - done, self._file.rows_left - self._rows)
                part, times = batch.select(slice(done, done + count)), piece.written_at
                if isinstance(times, np.ndarray):
                    times = times[row - piece.first_row :][:count]
                self._hold(replace(piece, batch=part, first_row=row, written_at=times))
                done, row = done + count, row + count

    def add_stored(self, batch: Batch, log: str, first_row: int, runs: Mapping[int, bytes]) -> None:
        """Add rows as a reader gives them, with `run_id` and `written_at` last. `runs` has each `Run` as JSON."""
        rows, times = Batch(self.layout, batch.rows, batch.buffers[:-2]), batch.buffers[-1].view(np.int64)
        for run, part in by_run(batch):
            self.add(Piece(rows.select(part), log, first_row + part.start, run, runs[run], times[part], b""))

    def _hold(self, piece: Piece) -> None:
        is_new_run = not self._waiting or self._waiting[-1].run_id != piece.run_id
        self._waiting.append(piece)
        self._rows += piece.batch.rows
        self._bytes += piece.batch.encoded_size + len(piece.run) * is_new_run
        if self._rows >= self._file.rows_left or self._bytes >= self._file.group_bytes:
            self._end_group()

    def _end_group(self) -> None:
        self._write()
        if self._file.is_full:
            self.finish()

    def _write(self) -> None:
        if self._waiting:
            self._file.add(self._file.encode(self._waiting))
            self._waiting, self._rows, self._bytes = [], 0, 0

    def finish(self) -> None:
        """Publish the open file, if it has rows."""
        self._write()
        if not self._file.rows:
            return
        # `verify` looks in `previous` for the earlier rows of a file's first log, so another log's file is not named.
        follows = self._last is not None and self._last.metadata.ranges[0].log == self._file.log
        previous = self._last.name if self._last and follows else None if self._last else self.previous
        self._last = self._file.finish(self.stream, self.table, self.spaces, previous, self.evolves, self.cut_at)
        self.publish(self._last)
        Path(self.path).unlink(missing_ok=True)
        self.files += 1
        self._file = OpenFile(self.path, self.layout, self.output, self.table)

    def discard(self) -> None:
        self._file.discard()


def encoded_runs(files: Iterable[FileMetadata]) -> dict[int, bytes]:
    """The runs of these files, as `FileSeries.add_stored` takes them."""
    return {run.id: msgspec.json.encode(run) for file in files for run in file.runs}
