"""Copies the rows of each call, and packs them into batches that are large enough for a frame each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from rolloutd import names
from rolloutd.client.compressing import LARGE_BYTES, Compressor
from rolloutd.columns import paged, sparse
from rolloutd.columns.batch import MAX_ROWS, Batch, concat, flat, split
from rolloutd.columns.layout import Layout, holds, image_leaves
from rolloutd.columns.paged import MIN_PAGE_BYTES, PagedBuffer

# From this size, comparing an observation with the next costs less than carrying it to the spool.
ELIDE_BYTES = 16


class QueuedRows(NamedTuple):
    """One call's rows, copied into `buffers`. `wire_layout` is `layout` or its sparse form."""

    layout: Layout
    wire_layout: Layout
    rows: int
    # These are `bytes` or arrays, and with `is_paged` also `PagedBuffer`s.
    buffers: list[Any]
    # The memory that they take.
    size: int
    written_at: int
    # The rows' lanes, or None to keep them where they are.
    lanes: Any = None
    is_paged: bool = False

    def batch(self) -> Batch:
        return Batch(self.wire_layout, self.rows, self.buffers if self.is_paged else list(map(flat, self.buffers)))


@dataclass(slots=True)
class PendingBatch:
    """A batch that the writer keeps until it is acknowledged. `body` has `layout` or its sparse form."""

    table: str
    layout: Layout
    body: Batch
    written_at: int
    # For labels, each row's time after `written_at`.
    delays: list[int] = field(default_factory=list)
    # The memory that it takes.
    size: int = 0
    sequence: int = 0
    # The outbox's round in which it was packed.
    round: int = 0

    def __post_init__(self) -> None:
        self.size = sum(map(paged.memory, self.body.buffers))

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.body.buffers))

    def full_batch(self) -> Batch:
        body = self.body.plain()
        return body if body.layout == self.layout else sparse.restore(body, self.layout)


def _elided(batch: Batch) -> Batch:
    return sparse.elide(batch) if batch.rows > 1 and sparse.observation_bytes(batch.layout) >= ELIDE_BYTES else batch


def copied(batch: Batch, written_at: int, lanes: Any = None) -> QueuedRows:
    buffers = list(map(np.ndarray.tobytes, batch.buffers))
    return QueuedRows(batch.layout, batch.layout, batch.rows, buffers, sum(map(len, buffers)), written_at, lanes)


def widened(part: QueuedRows, layout: Layout) -> QueuedRows:
    """Rows in their table's `layout`, if that has evolved. They are widened early, to be compressed only once."""
    if layout == part.layout or not holds(layout, part.layout):
        return part
    return copied(sparse.conform(part.batch(), part.layout, layout), part.written_at)._replace(layout=layout)


class Packer:
    """Callers use `copy`, and the sending thread uses `pack`."""

    def __init__(self) -> None:
        self._compressor = Compressor()

    def copy(self, table: str, batch: Batch, batch_size: int, written_at: int, lanes: Any) -> list[QueuedRows]:
        """Copy the caller's rows out of its arrays. Of a large batch, only what will be sent is copied."""
        if lanes is not None or (batch.nbytes < min(LARGE_BYTES, batch_size) and batch.rows <= MAX_ROWS):
            return [copied(batch, written_at, lanes)]
        parts = []
        for part in map(_elided, split(batch, batch_size)):
            if image_leaves(batch.layout):
                part = self._compressor.compress(table, part, MIN_PAGE_BYTES)
            if PagedBuffer in map(type, part.buffers):
                buffers = [buffer if type(buffer) is PagedBuffer else buffer.copy() for buffer in part.buffers]
                size = sum(map(paged.memory, buffers))
                parts.append(QueuedRows(batch.layout, part.layout, part.rows, buffers, size, written_at, is_paged=True))
            else:
                parts.append(copied(part, written_at)._replace(layout=batch.layout))
        return parts

    def with_pages(self, table: str, part: QueuedRows, starts: Sequence[int]) -> QueuedRows:
        """Compress a part's images now, so that the next part can use their memory. See `Compressor.compress`."""
        buffers = self._compressor.compress(table, part.batch(), MIN_PAGE_BYTES, starts).buffers
        is_paged = PagedBuffer in map(type, buffers)
        return part._replace(buffers=buffers, size=sum(map(paged.memory, buffers)), is_paged=is_paged)

    def pack(self, table: str, parts: Sequence[QueuedRows], batch_size: int, paged_size: int) -> Iterator[PendingBatch]:
        for (layout, wire_layout, has_lanes, is_paged), alike in groupby(parts, _kind):
            for bundle in [list(alike)] if has_lanes else _bundles(alike, batch_size, paged_size):
                batch = _join(bundle)
                if has_lanes:
                    lanes = np.concatenate([np.ravel(part.lanes) for part in bundle])
                    batch = batch.select(np.argsort(lanes, kind="stable"))
                # Labels are ordered by their times, so each keeps its own. Joined parts are too small to be split.
                has_delays = table == names.LABELS and len(bundle) > 1
                written_at = min(part.written_at for part in bundle) if has_delays else bundle[0].written_at
                delays = [p.written_at - written_at for p in bundle for _ in range(p.rows)] if has_delays else []
                is_ready = is_paged or wire_layout is not layout
                for part in [batch] if is_ready else map(_elided, split(batch, batch_size)):
                    body = self._compressor.compress(table, part, LARGE_BYTES)
                    yield PendingBatch(table, layout, body, written_at, delays)


def _kind(part: QueuedRows) -> tuple[Layout, Layout, bool, bool]:
    return part.layout, part.wire_layout, part.lanes is not None, part.is_paged


def _bundles(parts: Iterator[QueuedRows], batch_size: int, paged_size: int) -> Iterator[list[QueuedRows]]:
    """Group small parts for joining. A large one stays alone, so that it is not copied again."""
    bundle: list[QueuedRows] = []
    size = rows = 0
    for part in parts:
        share = part.size
        if part.is_paged:
            share = max(share, sum(map(len, part.buffers)) * batch_size // paged_size)
        size, rows = size + share, rows + part.rows
        if bundle and (size > batch_size or rows > MAX_ROWS):
            yield bundle
            bundle, size, rows = [], share, part.rows
        bundle.append(part)
    yield bundle


def _join(parts: list[QueuedRows]) -> Batch:
    first = parts[0]
    if len(parts) == 1:
        return first.batch()
    if first.wire_layout is not first.layout:
        return sparse.join([part.batch() for part in parts], first.layout)
    if first.is_paged:
        return concat([part.batch() for part in parts])
    buffers = [flat(b"".join(chunks)) for chunks in zip(*(part.buffers for part in parts), strict=True)]
    return Batch(first.layout, sum(part.rows for part in parts), buffers)
