"""From what single calls have queued to batches that are worth a frame each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from rolloutd import names
from rolloutd.client.compressing import Compressed, Compressor
from rolloutd.columns import sparse
from rolloutd.columns.batch import MAX_ROWS, Batch, flat, split
from rolloutd.columns.layout import Layout

# From this size, comparing an observation with the next costs less than carrying it to the spool.
ELIDE_BYTES = 64
# From this size a batch is worth a frame of its own, and the fixed costs of eliding and compressing.
_LARGE_BYTES = 256 << 10


class Piece(NamedTuple):
    """The rows of one call, copied into `buffers` or else `compressed`. `form` is `layout` or its sparse form."""

    layout: Layout
    form: Layout
    rows: int
    buffers: list[bytes]
    size: int
    written_at: int
    # The rows' lanes, or None to keep them where they are.
    lanes: Any = None
    compressed: Compressed | None = None


@dataclass(slots=True)
class Parcel:
    """A batch that the writer keeps until it is acknowledged. `size` is the memory that it takes."""

    table: str
    layout: Layout
    form: Layout
    rows: int
    body: Batch | Compressed
    written_at: int
    size: int
    # Each row's time after `written_at`, where that matters.
    delays: list[int] = field(default_factory=list)
    sequence: int = 0
    # Which of the outbox's takes it came from.
    take: int = 0

    @property
    def sizes(self) -> list[int]:
        return self.body.sizes if isinstance(self.body, Compressed) else list(map(len, self.body.buffers))

    def full_batch(self) -> Batch:
        batch = self.body.batch(self.form, self.rows) if isinstance(self.body, Compressed) else self.body
        return batch if self.form == self.layout else sparse.restore(batch, self.layout)


def _elided(batch: Batch) -> Batch:
    return sparse.elide(batch) if batch.rows > 1 and sparse.observation_bytes(batch.layout) >= ELIDE_BYTES else batch


def copied(batch: Batch, written_at: int, lanes: Any = None) -> Piece:
    buffers = [buffer.tobytes() for buffer in batch.buffers]
    return Piece(batch.layout, batch.layout, batch.rows, buffers, sum(map(len, buffers)), written_at, lanes)


class Packer:
    """`pieces` is for callers, and `parcels` for the sending thread."""

    def __init__(self) -> None:
        self._compressor = Compressor()

    def pieces(self, table: str, batch: Batch, batch_size: int, written_at: int, lanes: Any) -> list[Piece]:
        """The caller's rows, free of its arrays. Of a large batch, nothing is copied that need not be sent."""
        if lanes is not None or (batch.nbytes < min(_LARGE_BYTES, batch_size) and batch.rows <= MAX_ROWS):
            return [copied(batch, written_at, lanes)]
        pieces = []
        for part in map(_elided, split(batch, batch_size)):
            if body := self._compressed(table, part):
                pieces.append(Piece(batch.layout, part.layout, part.rows, [], part.nbytes, written_at, None, body))
            else:
                pieces.append(copied(part, written_at)._replace(layout=batch.layout))
        return pieces

    def _compressed(self, table: str, batch: Batch) -> Compressed | None:
        return self._compressor.compress(table, batch.buffers) if batch.nbytes >= _LARGE_BYTES else None

    def parcels(self, table: str, pieces: Sequence[Piece], batch_size: int) -> Iterator[Parcel]:
        for (layout, form, has_lanes, is_compressed), alike in groupby(pieces, _kind):
            if is_compressed:
                for p in alike:
                    assert p.compressed is not None
                    yield Parcel(table, layout, form, p.rows, p.compressed, p.written_at, len(p.compressed.data))
                continue
            for bundle in [list(alike)] if has_lanes else _bundles(alike, batch_size):
                batch = _join(form, bundle)
                if has_lanes:
                    lanes = np.concatenate([np.ravel(piece.lanes) for piece in bundle])
                    batch = batch.select(np.argsort(lanes, kind="stable"))
                # Labels are ordered by their times, so each keeps its own. Joined pieces are too small to be split.
                has_delays = table == names.LABELS and len(bundle) > 1
                written_at = min(piece.written_at for piece in bundle) if has_delays else bundle[0].written_at
                delays = [p.written_at - written_at for p in bundle for _ in range(p.rows)] if has_delays else []
                for part in [batch] if form is not layout else map(_elided, split(batch, batch_size)):
                    body = self._compressed(table, part)
                    size = len(body.data) if body else part.nbytes
                    yield Parcel(table, layout, part.layout, part.rows, body or part, written_at, size, delays)


def _kind(piece: Piece) -> tuple[Layout, Layout, bool, bool]:
    return piece.layout, piece.form, piece.lanes is not None, piece.compressed is not None


def _bundles(pieces: Iterator[Piece], batch_size: int) -> Iterator[list[Piece]]:
    """Small pieces are joined. A large one goes alone, which spares it a copy."""
    bundle: list[Piece] = []
    size = rows = 0
    for piece in pieces:
        size, rows = size + piece.size, rows + piece.rows
        if bundle and (size > batch_size // 2 or rows > MAX_ROWS):
            yield bundle
            bundle, size, rows = [], piece.size, piece.rows
        bundle.append(piece)
    yield bundle


def _join(form: Layout, pieces: list[Piece]) -> Batch:
    buffers = [flat(b"".join(parts)) for parts in zip(*(piece.buffers for piece in pieces), strict=True)]
    return Batch(form, sum(piece.rows for piece in pieces), buffers)
