"""Reading plain arrays from pages that we wrote. Their levels say nothing new, and pyarrow would decode them all."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from rolloutd.columns.arrow import allocate, stored_fields
from rolloutd.columns.batch import Flat, flat
from rolloutd.columns.layout import Array, Layout, Node, Optional, Ragged, fixed_arrays, has_no_elements, leaves, walk
from rolloutd.columns.paged import CompressedPage, PagedBuffer
from rolloutd.formats.parquet.chunks import StoredPage


class StoredColumn(NamedTuple):
    """A column's leaves by their numbers in the file, and their nodes if it has nothing but arrays."""

    leaves: range
    arrays: list[Array] | None


@lru_cache(maxsize=1024)
def stored_columns(layout: Layout) -> dict[str | int, StoredColumn]:
    found, first = {}, 0
    for field in stored_fields(layout):
        numbers = range(first, first + leaf_count(field.node))
        lacks_leaves = any(map(has_no_elements, walk(field.node)))
        found[field.key] = StoredColumn(numbers, None if lacks_leaves else fixed_arrays(field.node))
        first = numbers.stop
    return found


def leaf_count(node: Node) -> int:
    """How many Parquet columns hold a node. What has no elements takes one only as the item of a list or optional."""
    count = sum(not has_no_elements(at.node) for at in leaves(node))
    placeholders = sum(isinstance(part, Optional | Ragged) and has_no_elements(part.item) for part in walk(node))
    return max(1, count + placeholders)


def read_array(pages: Sequence[StoredPage], compression: str, node: Array, rows: int, is_lazy: bool) -> Any:
    """`compression` is the chunk's, as pyarrow names it. Raises `ValueError` on damage.

    With `is_lazy`, an image of several pages becomes a `PagedBuffer`.
    """
    codec = None if compression == "UNCOMPRESSED" else pa.Codec("zstd" if compression == "ZSTD" else "lz4_raw")
    if any(crc32(page.body) != page.checksum for page in pages):
        raise ValueError("a page does not match its CRC checksum")
    if node.cell and sum(page.plain_size for page in pages) != rows * node.nbytes:
        raise ValueError(f"a column does not have the {rows} rows of its group")
    if node.cell and compression == "ZSTD" and len(pages) > 1:
        if is_lazy:
            return PagedBuffer([CompressedPage(page.body, page.plain_size) for page in pages])
        # zstd decodes frames that follow each other into one buffer, which spares joining the values.
        body, size = memoryview(b"".join(page.body for page in pages)), sum(page.plain_size for page in pages)
        pages = [pages[0]._replace(body=body, plain_size=size)]
    values = []
    for page in pages:
        plain = codec.decompress(page.body, page.plain_size) if codec else page.body
        values.append(_values(flat(plain), node, page.slots))
    if sum(map(len, values)) != rows * node.nbytes:
        raise ValueError(f"a column does not have the {rows} rows of its group")
    if len(values) == 1 and (node.cell or not node.shape) and codec:
        return values[0]
    # The values are copied, because they are not aligned where they follow a header or levels.
    return np.concatenate(values, out=allocate(rows * node.nbytes))


def _values(page: Flat, node: Array, slots: int) -> Flat:
    if node.cell:
        return page
    for _ in range(2 if node.shape else 0):
        page = page[4 + int.from_bytes(page[:4].data, "little") :]
    dtype = np.dtype(node.dtype)
    if dtype.kind == "b":
        return np.unpackbits(page, bitorder="little")[:slots]
    return flat(page.view(np.int32).astype(dtype)) if dtype.kind in "iu" and dtype.itemsize < 4 else page
