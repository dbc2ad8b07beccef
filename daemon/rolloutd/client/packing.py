"""From what single calls have queued to batches that are worth a frame each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from rolloutd.columns import sparse
from rolloutd.columns.batch import MAX_ROWS, Batch, flat, split
from rolloutd.columns.layout import Layout

# From this size, comparing an observation with the next costs less than carrying it to the spool.
_ELIDE_BYTES = 512


class Piece(NamedTuple):
    """The rows of one call, copied. `form` is `layout` or its sparse form."""

    layout: Layout
    form: Layout
    rows: int
    buffers: list[bytes]
    size: int
    written_at: int
    # The rows' lanes, or None to keep them where they are.
    lanes: Any


@dataclass(slots=True)
class Parcel:
    """A batch that the writer keeps until it is acknowledged."""

    table: str
    layout: Layout
    batch: Batch
    written_at: int
    sequence: int = 0
    # Which of the outbox's takes it came from.
    take: int = 0
    size: int = 0


def _shrink(batch: Batch) -> Batch:
    return sparse.elide(batch) if batch.rows > 1 and sparse.observation_bytes(batch.layout) >= _ELIDE_BYTES else batch


def pieces_of(batch: Batch, batch_size: int, written_at: int, lanes: Any) -> list[Piece]:
    """Copies of the caller's rows. A `new_obs` that repeats the next `obs` is never copied."""
    parts = [batch] if lanes is not None else [_shrink(part) for part in split(batch, batch_size)]
    return [
        Piece(batch.layout, p.layout, p.rows, [b.tobytes() for b in p.buffers], p.nbytes, written_at, lanes)
        for p in parts
    ]


def pack(table: str, pieces: Sequence[Piece], batch_size: int) -> Iterator[Parcel]:
    for (layout, form, has_lanes), alike in groupby(pieces, lambda p: (p.layout, p.form, p.lanes is not None)):
        for bundle in [list(alike)] if has_lanes else _bundles(alike, batch_size):
            batch = _join(form, bundle)
            if has_lanes:
                lanes = np.concatenate([np.ravel(piece.lanes) for piece in bundle])
                batch = batch.select(np.argsort(lanes, kind="stable"))
            for part in [batch] if form is not layout else map(_shrink, split(batch, batch_size)):
                yield Parcel(table, layout, part, bundle[0].written_at, size=part.nbytes)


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
