"""Trying a layout through Parquet, before any row of it is acknowledged."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.columns import arrow
from rolloutd.columns.batch import Batch, flat
from rolloutd.columns.frames import Frames
from rolloutd.columns.layout import Array, Image, Layout, Node, Optional, Ragged, Struct, walk
from rolloutd.columns.paged import are_equal
from rolloutd.errors import ColumnError
from rolloutd.formats.metadata import stored_layout
from rolloutd.formats.parquet.writing import ParquetWriter


def check_round_trip(layout: Layout) -> None:
    """Refuse a layout of which one full row does not come back from Parquet as it went in."""
    stored = stored_layout(layout, sparse=False)
    row = Batch(stored, 1, list(_example(stored)))
    try:
        sink = io.BytesIO()
        writer = ParquetWriter(stored, "lz4", None)
        writer.add(sink, writer.encode(row))
        writer.finish(sink, {})
        back = arrow.from_arrow(stored, pq.ParquetFile(pa.BufferReader(sink.getvalue())).read(use_threads=False))
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise ColumnError(f"Parquet cannot hold these columns ({error}); flatten or rename them") from error
    for (name, ours), theirs in zip(row.columns().items(), back.columns().values(), strict=True):
        if not all(map(are_equal, ours, theirs)):
            raise ColumnError(f"column {name!r} does not come back from Parquet as it went in; flatten it")


def _example(node: Node) -> Iterator[Any]:
    """One value, with every list one item long and every optional there."""
    one = flat(np.ones(1, "<u4"))
    for part in walk(node):
        if isinstance(part, Image):
            yield Frames.of(part, [b"1"])
        elif isinstance(part, Array):
            yield np.ones(part.nbytes, np.uint8)
        elif isinstance(part, Optional | Ragged):
            yield one[:1] if isinstance(part, Optional) else one
        elif not isinstance(part, Struct):
            yield from (one, flat(b"1"))
