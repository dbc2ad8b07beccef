"""Reading plain arrays from pages that we wrote. Their levels say nothing new, and pyarrow would decode them all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rolloutd.columns.arrow import allocate
from rolloutd.columns.batch import Flat, flat
from rolloutd.columns.layout import Array
from rolloutd.formats.parquet.chunks import StoredPage


def read_array(pages: Sequence[StoredPage], compression: str, node: Array, rows: int) -> Any:
    """`compression` is the chunk's, as pyarrow names it. Raises `ValueError` on damage."""
    codec = None if compression == "UNCOMPRESSED" else pa.Codec("zstd" if compression == "ZSTD" else "lz4_raw")
    for page in pages:
        page.check()
    if node.cell and sum(page.plain_size for page in pages) != rows * node.nbytes:
        raise ValueError(f"a column does not have the {rows} rows of its group")
    if node.cell and compression == "ZSTD" and len(pages) > 1:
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
