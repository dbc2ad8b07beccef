"""Copies the rows of each call, and packs them into batches that are large enough for a frame each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from rolloutd import names
from rolloutd.client.compressing import LARGE_BYTES, Compressed, Compressor
from rolloutd.columns import sparse
from rolloutd.columns.batch import MAX_ROWS, Batch, flat, split
from rolloutd.columns.layout import Layout

# From this size, comparing an observation with the next costs less than carrying it to the spool.
ELIDE_BYTES = 64


class QueuedRows(NamedTuple):
    """One call's rows, copied into `buffers` or else `compressed`. `wire_layout` is `layout` or its sparse form."""

    layout: Layout
    wire_layout: Layout
    rows: int
    buffers: list[bytes]
    size: int
    written_at: int
    # The rows' lanes, or None to keep them where they are.
    lanes: Any = None
    compressed: Compressed | None = None

    def batch(self) -> Batch:
        if self.compressed:
            return self.compressed.batch(self.wire_layout, self.rows)
        return Batch(self.wire_layout, self.rows, list(map(flat, self.buffers)))


@dataclass(slots=True)
class PendingBatch:
    """A batch that the writer keeps until it is acknowledged. `size` is the memory that it takes."""

    table: str
    layout: Layout
    wire_layout: Layout
    rows: int
    body: Batch | Compressed
    written_at: int
    size: int
    # For labels, each row's time after `written_at`.
    delays: list[int] = field(default_factory=list)
    sequence: int = 0
    # The outbox's round in which it was packed.
    round: int = 0

    @property
    def sizes(self) -> list[int]:
        return self.body.sizes if isinstance(self.body, Compressed) else list(map(len, self.body.buffers))

    def batch(self) -> Batch:
        return self.body.batch(self.wire_layout, self.rows) if isinstance(self.body, Compressed) else self.body

    def full_batch(self) -> Batch:
        return self.batch() if self.wire_layout == self.layout else sparse.restore(self.batch(), self.layout)


def _elided(batch: Batch) -> Batch:
    return sparse.elide(batch) if batch.rows > 1 and sparse.observation_bytes(batch.layout) >= ELIDE_BYTES else batch


def copied(batch: Batch, written_at: int, lanes: Any = None) -> QueuedRows:
    buffers = [buffer.tobytes() for buffer in batch.buffers]
    return QueuedRows(batch.layout, batch.layout, batch.rows, buffers, sum(map(len, buffers)), written_at, lanes)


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
            if body := self._compressor.compress(table, part):
                parts.append(QueuedRows(batch.layout, part.layout, part.rows, [], part.nbytes, written_at, None, body))
            else:
                parts.append(copied(part, written_at)._replace(layout=batch.layout))
        return parts

    def pack(self, table: str, parts: Sequence[QueuedRows], batch_size: int) -> Iterator[PendingBatch]:
        for (layout, wire_layout, has_lanes, is_compressed), alike in groupby(parts, _kind):
            if is_compressed:
                for p in alike:
                    assert p.compressed is not None
                    size = len(p.compressed.data)
                    yield PendingBatch(table, layout, wire_layout, p.rows, p.compressed, p.written_at, size)
                continue
            for bundle in [list(alike)] if has_lanes else _bundles(alike, batch_size):
                batch = _join(wire_layout, bundle)
                if has_lanes:
                    lanes = np.concatenate([np.ravel(part.lanes) for part in bundle])
                    batch = batch.select(np.argsort(lanes, kind="stable"))
                # Labels are ordered by their times, so each keeps its own. Joined parts are too small to be split.
                has_delays = table == names.LABELS and len(bundle) > 1
                written_at = min(part.written_at for part in bundle) if has_delays else bundle[0].written_at
                delays = [p.written_at - written_at for p in bundle for _ in range(p.rows)] if has_delays else []
                for part in [batch] if wire_layout is not layout else map(_elided, split(batch, batch_size)):
                    body = self._compressor.compress(table, part)
                    size = len(body.data) if body else part.nbytes
                    yield PendingBatch(table, layout, part.layout, part.rows, body or part, written_at, size, delays)


def _kind(part: QueuedRows) -> tuple[Layout, Layout, bool, bool]:
    return part.layout, part.wire_layout, part.lanes is not None, part.compressed is not None


def _bundles(parts: Iterator[QueuedRows], batch_size: int) -> Iterator[list[QueuedRows]]:
    """Group small parts for joining. A large one stays alone, so that it is not copied again."""
    bundle: list[QueuedRows] = []
    size = rows = 0
    for part in parts:
        size, rows = size + part.size, rows + part.rows
        if bundle and (size > batch_size // 2 or rows > MAX_ROWS):
            yield bundle
            bundle, size, rows = [], part.size, part.rows
        bundle.append(part)
    yield bundle


def _join(wire_layout: Layout, parts: list[QueuedRows]) -> Batch:
    buffers = [flat(b"".join(chunks)) for chunks in zip(*(part.buffers for part in parts), strict=True)]
    return Batch(wire_layout, sum(part.rows for part in parts), buffers)
