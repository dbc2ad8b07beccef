"""Writing a Parquet file. Its row groups are encoded apart, so many threads can work for one file.

The numbers in structs are the field ids of `parquet.thrift`.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from rolloutd.columns import arrow
from rolloutd.columns.batch import Batch, Flat, flat
from rolloutd.columns.layout import Field, Layout
from rolloutd.formats.footers import MAGIC
from rolloutd.formats.parquet.levels import Levels
from rolloutd.formats.parquet.pages import Page, extremes, has_statistics, pages
from rolloutd.formats.parquet.schema import SchemaLeaf, schema
from rolloutd.formats.parquet.thrift import Value, binary, i32, i64, list_of, struct
from rolloutd.formats.seal import UNSEALED, seal

# From this size, joining a column's part with others costs more than a page of its own.
_PAGE_BYTES = 256 << 10

_CODEC_IDS = {"none": i32(0), "zstd": i32(6), "lz4": i32(7)}
_DATA_PAGE, _PLAIN, _RLE = i32(0), i32(0), i32(3)
_ENCODINGS = list_of([_RLE, _PLAIN])
_TYPE_DEFINED_ORDER = struct({1: struct({})})
_NONE = i64(0)


class _Chunk(NamedTuple):
    """One leaf of a row group. `parts` are its pages' headers and bodies."""

    parts: list[Any]
    codec: str
    slots: int
    size: int
    plain_size: int
    statistics: Value | None


class RowGroup(NamedTuple):
    rows: int
    chunks: list[_Chunk]


class ParquetWriter:
    """A `FileWriter`. `columns` are those to compress, or None for all."""

    def __init__(self, layout: Layout, compression: str, columns: tuple[str, ...] | None) -> None:
        self._layout = layout
        self._fields = arrow.stored_fields(layout)
        self._compression = compression
        self._compressed = columns
        self._groups: list[Value] = []
        self._rows = self._size = 0

    def encode(self, *batches: Batch) -> RowGroup:
        tables, counts = [batch.columns() for batch in batches], [batch.rows for batch in batches]
        chunks = [
            self._chunk(field, column)
            for field in self._fields
            for column in _leaf_columns(field, [table[field.key] for table in tables], counts)
        ]
        return RowGroup(sum(counts), chunks)

    def _chunk(self, field: Field, column: Sequence[Page]) -> _Chunk:
        codec = self._compression if self._compressed is None or field.key in self._compressed else "none"
        if codec == "auto":
            codec = "zstd" if column[0].is_cell else "lz4"
        parts: list[Any] = []
        plain_size = 0
        for page in column:
            plain = page.plain()
            if page.levels.height:
                plain = _joined([flat(page.levels.encoded), plain])
            body = _compress(codec, plain)
            parts += (header := _page_header(page, len(plain), body), body)
            plain_size += len(header) + len(plain)
        slots = sum(page.levels.slots for page in column)
        statistics = _statistics(column, slots) if has_statistics(column[0]) else None
        return _Chunk(parts, codec, slots, sum(map(len, parts)), plain_size, statistics)

    def add(self, sink: BinaryIO, group: RowGroup) -> None:
        self._size = self._size or sink.write(MAGIC)
        start, entries = self._size, []
        for leaf, chunk in zip(schema(self._layout).leaves, group.chunks, strict=True):
            sink.writelines(chunk.parts)
            entries.append(_chunk_entry(leaf, chunk, self._size))
            self._size += chunk.size
        plain_size = sum(chunk.plain_size for chunk in group.chunks)
        sizes = {2: i64(plain_size), 3: i64(group.rows), 5: i64(start), 6: i64(self._size - start)}
        self._groups.append(struct({1: list_of(entries), **sizes}))
        self._rows += group.rows

    def finish(self, sink: BinaryIO, pairs: Mapping[bytes, bytes]) -> None:
        elements, leaves, for_arrow = schema(self._layout)
        pairs = {b"ARROW:schema": for_arrow, **pairs}
        _, footer = struct(
            {
                1: i32(2),
                2: elements,
                3: i64(self._rows),
                4: list_of(self._groups),
                5: list_of([struct({1: binary(key), 2: binary(value)}) for key, value in pairs.items()]),
                6: binary(UNSEALED),
                7: list_of([_TYPE_DEFINED_ORDER] * len(leaves)),
            }
        )
        sink.writelines([seal(footer), len(footer).to_bytes(4, "little"), MAGIC])


def _leaf_columns(field: Field, parts: list[list[Flat]], counts: list[int]) -> Iterator[tuple[Page, ...]]:
    """The pages of each leaf, from the buffers that each batch has of one column."""
    if parts[1:] and sum(len(buffer) for part in parts for buffer in part) < _PAGE_BYTES * len(parts):
        parts, counts = [list(map(np.concatenate, zip(*parts, strict=True)))], [sum(counts)]
    each = [pages(field.node, iter(part), Levels(rows)) for part, rows in zip(parts, counts, strict=True)]
    return zip(*each, strict=True)


def _joined(parts: list[Flat]) -> Flat:
    return np.concatenate(parts, out=arrow.allocate(sum(map(len, parts))))


def _compress(codec: str, data: Flat) -> Any:
    if codec == "none":
        return data
    return (pa.Codec("zstd", 1) if codec == "zstd" else pa.Codec("lz4_raw")).compress(data)


def _page_header(page: Page, plain_size: int, body: Any) -> bytes:
    checksum = crc32(body)
    signed = checksum - (checksum >> 31 << 32)
    return struct(
        {1: _DATA_PAGE, 2: i32(plain_size), 3: i32(len(body)), 4: i32(signed), 5: _data_header(page.levels.slots)}
    )[1]


@lru_cache(maxsize=256)
def _data_header(slots: int) -> Value:
    return struct({1: i32(slots), 2: _PLAIN, 3: _RLE, 4: _RLE})


def _statistics(column: Sequence[Page], slots: int) -> Value:
    nulls = i64(slots - sum(page.levels.values for page in column))
    bounds = extremes(column)
    return struct({3: nulls, 5: binary(bounds[1]), 6: binary(bounds[0])} if bounds else {3: nulls})


def _chunk_entry(leaf: SchemaLeaf, chunk: _Chunk, offset: int) -> Value:
    metadata = {
        1: leaf.physical_type,
        2: _ENCODINGS,
        3: leaf.path,
        4: _CODEC_IDS[chunk.codec],
        5: i64(chunk.slots),
        6: i64(chunk.plain_size),
        7: i64(chunk.size),
        9: i64(offset),
        12: chunk.statistics,
    }
    return struct({2: _NONE, 3: struct(metadata)})
