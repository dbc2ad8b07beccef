"""Reading a column of fixed-size values straight from its pages.

Such a page is its levels and then its values, which are the very bytes that NumPy wants. pyarrow decodes the
levels and builds lists from them, which takes most of a scan's time and tells nothing that the layout does not.
This takes only what our writer makes. On anything else it gives up, and pyarrow reads or refuses the column.
"""

import zlib
from typing import Any

import numpy as np
import pyarrow as pa

from rolloutd.columns.batch import Flat, flat
from rolloutd.columns.layout import Array

_CODECS = {"LZ4": "lz4_raw", "LZ4_RAW": "lz4_raw", "ZSTD": "zstd"}

# Field numbers and values of Parquet's PageHeader and DataPageHeader.
_TYPE, _RAW_SIZE, _STORED_SIZE, _CHECKSUM, _DATA_PAGE = 1, 2, 3, 4, 5
_VALUE_COUNT, _ENCODING = 1, 2
_PLAIN_DATA_PAGE = 0, 0

# Types of Thrift's compact protocol.
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12


def read_values(source: pa.NativeFile, chunk: Any, node: Array, rows: int) -> list[Flat] | None:
    """The parts of the node's buffer, a page each, from a column chunk's metadata. Checksums are checked."""
    try:
        return _read(source, chunk, node, rows)
    except (ValueError, TypeError, LookupError, OSError, RecursionError, pa.ArrowException):
        return None


def _read(source: pa.NativeFile, chunk: Any, node: Array, rows: int) -> list[Flat]:
    is_list = bool(node.shape) and not node.cell
    dtype = np.dtype(f"V{node.nbytes}" if node.cell else node.dtype)
    left = rows * node.size if is_list else rows
    size, compression = chunk.total_compressed_size, chunk.compression
    if chunk.data_page_offset + size > source.size():
        raise ValueError("the chunk lies past the file's end")
    source.seek(chunk.data_page_offset)
    # Into Arrow's memory, which is reused, where malloc would fault in new pages for each chunk.
    data = memoryview(source.read_buffer(size)).cast("B")
    parts, offset = [], 0
    while left:
        header, offset = _struct(data, offset)
        count, stored = header[_DATA_PAGE][_VALUE_COUNT], data[offset : offset + header[_STORED_SIZE]]
        offset += len(stored)
        is_plain = (header[_TYPE], header[_DATA_PAGE][_ENCODING]) == _PLAIN_DATA_PAGE
        # The header has no checksum, and its size must not make us allocate at will.
        is_sound = 0 < count <= left and 0 < header[_RAW_SIZE] <= count * (dtype.itemsize + 8) + 64
        if not (is_plain and is_sound) or zlib.crc32(stored) != header[_CHECKSUM] & 0xFFFFFFFF:
            raise ValueError("the page is not one of ours")
        if compression != "UNCOMPRESSED":
            stored = pa.decompress(stored, header[_RAW_SIZE], _CODECS[compression])
        page = flat(stored)
        for _ in range(2 * is_list):  # repetition and definition levels, each after its length
            page = page[4 + int.from_bytes(page[:4].data, "little") :]
        parts.append(_values(page, dtype, count))
        left -= count
    return parts


def _values(page: Flat, dtype: np.dtype[Any], count: int) -> Flat:
    is_widened = dtype.kind in "iu" and dtype.itemsize < 4
    if len(page) != (-(-count // 8) if dtype.kind == "b" else count * (4 if is_widened else dtype.itemsize)):
        raise ValueError("the page has nulls, or values of another size")
    if dtype.kind == "b":
        return np.unpackbits(page, count=count, bitorder="little")
    return flat(page.view("<i4").astype(dtype)) if is_widened else page


def _struct(data: memoryview, offset: int) -> tuple[dict[int, Any], int]:
    fields: dict[int, Any] = {}
    number = 0
    while head := data[offset]:
        number, kind, offset = number + (head >> 4), head & 15, offset + 1
        if head < 16 or kind not in (_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT):
            raise ValueError("no page header has such a field")
        if kind == _STRUCT:
            fields[number], offset = _struct(data, offset)
        elif kind not in (_TRUE, _FALSE):
            value = shift = 0
            while (byte := data[offset]) > 127 and shift < 64:
                value, shift, offset = value | (byte & 127) << shift, shift + 7, offset + 1
            value, offset = value | byte << shift, offset + 1
            if kind == _BINARY:
                offset += value
            else:
                fields[number] = (value >> 1) ^ -(value & 1)
    return fields, offset + 1
