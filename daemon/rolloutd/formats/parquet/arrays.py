"""Reading plain arrays from pages that we wrote. Their levels say nothing new, and pyarrow would decode them all.

Whatever is not just as the writer leaves it gives None, and is for pyarrow to read or to call damaged.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from rolloutd.columns.arrow import allocate, stored_fields
from rolloutd.columns.batch import Flat, flat, is_weightless
from rolloutd.columns.layout import Array, Layout, Node, Optional, Ragged, Struct, walk

_NUMBER = rb"\x15([\x80-\xff]{0,4}[\x00-\x7f])"
# A data page's two sizes, checksum and slots, and then its encodings.
_HEADER = re.compile(rb"\x15\x00%b%b%b\x1c%b\x15\x00\x15\x06\x15\x06\x00\x00" % ((_NUMBER,) * 4))
_CODECS = {"ZSTD": "zstd", "LZ4": "lz4_raw", "LZ4_RAW": "lz4_raw", "UNCOMPRESSED": None}


@lru_cache(maxsize=1024)
def places(layout: Layout) -> dict[str | int, list[tuple[int, Array]]]:
    """For each column of nothing but arrays, their leaves' numbers in the file."""
    found, first = {}, 0
    for field in stored_fields(layout):
        nodes = list(walk(field.node))
        if all(isinstance(node, Array | Struct) and not is_weightless(node) for node in nodes):
            found[field.key] = list(enumerate((node for node in nodes if isinstance(node, Array)), first))
        first += leaf_count(field.node)
    return found


def leaf_count(node: Node) -> int:
    if isinstance(node, Struct):
        return max(1, sum(leaf_count(field.node) for field in stored_fields(node)))
    return leaf_count(node.item) if isinstance(node, Optional | Ragged) else 1


def read_array(source: pa.NativeFile, chunk: Any, node: Array, rows: int) -> Flat | None:
    """`chunk` is the footer's entry for the leaf in one row group."""
    start, size = chunk.data_page_offset, chunk.total_compressed_size
    if chunk.compression not in _CODECS or not 0 < start < start + size <= source.size():
        return None
    source.seek(start)
    codec = _CODECS[chunk.compression]
    parts = list(_pages(memoryview(source.read_buffer(size)), codec, node))
    values = [part for part in parts if part is not None]
    if len(values) < len(parts) or sum(map(len, values)) != rows * node.nbytes:
        return None
    if len(values) == 1 and (node.cell or not node.shape) and codec:
        return values[0]
    # Behind a header or levels, they are not aligned.
    return np.concatenate(values, out=allocate(rows * node.nbytes))


def _pages(data: memoryview, codec: str | None, node: Array) -> Iterator[Flat | None]:
    while header := _HEADER.match(data):
        plain_size, size, checksum, slots = map(_signed, header.groups())
        body, data = data[header.end() :][:size], data[header.end() + size :]
        if min(plain_size, size, slots) <= 0 or crc32(body) != checksum & 0xFFFFFFFF:
            yield None
            return
        plain = pa.Codec(codec).decompress(body, plain_size) if codec else body
        yield _values(flat(plain), node, slots)
    if data:
        yield None


def _signed(varint: Sequence[int]) -> int:
    number = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))
    return number >> 1 ^ -(number & 1)


def _values(page: Flat, node: Array, slots: int) -> Flat | None:
    if node.cell:
        return page if len(page) == slots * node.nbytes else None
    for _ in range(2 if node.shape else 0):
        page = page[4 + int.from_bytes(page[:4].data, "little") :]
    dtype = np.dtype(node.dtype)
    if dtype.kind == "b":
        return np.unpackbits(page, count=slots, bitorder="little") if len(page) == -(-slots // 8) else None
    if dtype.kind in "iu" and dtype.itemsize < 4:
        return flat(page.view(np.int32).astype(dtype)) if len(page) == 4 * slots else None
    return page if len(page) == slots * dtype.itemsize else None
