"""Writing a Parquet file. Its row groups are encoded apart, so many threads can work for one file.

The numbers in structs are the field ids of `parquet.thrift`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from rolloutd.columns import arrow, paged
from rolloutd.columns.batch import Batch, flat
from rolloutd.columns.layout import Image, Layout
from rolloutd.columns.paged import CompressedPage
from rolloutd.formats.footers import MAGIC
from rolloutd.formats.parquet import frame_pages, page_index
from rolloutd.formats.parquet.levels import Levels
from rolloutd.formats.parquet.pages import Page, extremes, has_statistics, pages
from rolloutd.formats.parquet.schema import SchemaLeaf, schema
from rolloutd.formats.parquet.thrift import Value, binary, i32, i64, list_of, struct
from rolloutd.formats.seal import UNSEALED, seal

_CODECS: dict[str, Callable[[Any], Any]] = {
    "none": lambda plain: plain,
    "zstd": paged.compress,
    "lz4": pa.Codec("lz4_raw").compress,
}
_CODEC_IDS = {"none": i32(0), "zstd": i32(6), "lz4": i32(7)}
_DATA_PAGE, _PLAIN, _RLE = i32(0), i32(0), i32(3)
_ENCODINGS = list_of([_RLE, _PLAIN])
_TYPE_DEFINED_ORDER = struct({1: struct({})})
_NONE = i64(0)
# An image of this size gains little from its neighbours, and gets a page of its own, to be read alone.
_LARGE_IMAGE_BYTES = 256 << 10


class _Chunk(NamedTuple):
    """One leaf of a row group. `parts` are its pages' headers and bodies."""

    parts: list[Any]
    codec: str
    slots: int
    size: int
    plain_size: int
    statistics: Value | None
    # This is for the page index, if a reader may want only some of the pages.
    pages: list[tuple[int, int]] | None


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
        self._pages: list[page_index.GroupPages] = []
        self._rows = self._size = 0

    def encode(self, batch: Batch) -> RowGroup:
        columns, chunks = batch.columns(), []
        for field in self._fields:
            compression = self._compression if self._compressed is None or field.key in self._compressed else "none"
            leaves = pages(
                field.node, iter(columns[field.key]), Levels(batch.rows), arrow.is_loose(self._layout, field.node)
            )
            chunks += [_chunk(page, compression) for page in leaves]
        return RowGroup(batch.rows, chunks)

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
        self._pages.append({leaf: chunk.pages for leaf, chunk in enumerate(group.chunks) if chunk.pages})
        self._rows += group.rows

    def finish(self, sink: BinaryIO, pairs: Mapping[bytes, bytes]) -> None:
        elements, leaves, for_arrow = schema(self._layout)
        pairs = {b"ARROW:schema": for_arrow, **pairs, **page_index.to_pairs(self._pages)}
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


def _chunk(page: Page, compression: str) -> _Chunk:
    codec = compression if compression != "auto" else "zstd" if page.is_cell else "lz4"
    # Each page has its plain bytes, its slots and its images.
    contents: Iterable[tuple[Any, int, int]]
    if isinstance(page.node, Image):
        codec, files = "none", page.data.items.tolist() if len(page.data) else []
        contents = ((plain, own.slots, own.values) for plain, own in frame_pages.split(files, page.levels))
    elif codec == "zstd" and page.is_cell and not page.levels.height:
        contents = _cell_pages(page.data, len(page.data) // page.levels.slots)
    else:
        plain = page.plain()
        if page.levels.height:
            plain = paged.join([flat(page.levels.encoded), plain], arrow.allocate)
        contents = [(plain, page.levels.slots, 0)]
    parts: list[Any] = []
    plain_size, sizes = 0, []
    for content, slots, images in contents:
        body = content.data if isinstance(content, CompressedPage) else _CODECS[codec](content)
        parts += (header := _page_header(slots, len(content), body)), body
        plain_size += len(header) + len(content)
        sizes.append((images, len(header) + len(body)))
    statistics = _statistics(page) if has_statistics(page) else None
    index = sizes if len(sizes) > 1 or isinstance(page.node, Image) else None
    return _Chunk(parts, codec, page.levels.slots, sum(map(len, parts)), plain_size, statistics, index)


def _cell_pages(buffer: Any, width: int) -> Iterator[tuple[Any, int, int]]:
    for run in paged.runs(buffer, arrow.allocate):
        is_split = width >= _LARGE_IMAGE_BYTES and not isinstance(run, CompressedPage)
        for content in run.reshape(-1, width) if is_split else [run]:
            yield content, len(content) // width, len(content) // width


def _page_header(slots: int, plain_size: int, body: Any) -> bytes:
    checksum = crc32(body)
    signed = checksum - (checksum >> 31 << 32)
    return struct({1: _DATA_PAGE, 2: i32(plain_size), 3: i32(len(body)), 4: i32(signed), 5: _data_header(slots)})[1]


@lru_cache(maxsize=256)
def _data_header(slots: int) -> Value:
    return struct({1: i32(slots), 2: _PLAIN, 3: _RLE, 4: _RLE})


def _statistics(page: Page) -> Value:
    nulls, bounds = i64(page.levels.slots - page.levels.values), extremes(page)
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
