"""Opening a Parquet file, whoever wrote it, so that no extension type unpickles what it holds.

pyarrow hands a file's bytes to whichever class is registered under a type's name, already on opening, and
importing Ray registers classes that unpickle. So those names are changed in our copy of the footer. The column
then comes as its plain storage, with the changed name and the type's parameters in the field's metadata.
"""

import base64
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.formats.seal import check_seal

# What Ray's types are called once they are read from here.
RAY_TYPE = b"ray.data_arrow_"

MAGIC = b"PAR1"
_TAIL = 4 + len(MAGIC)
# Most footers come with the first request.
_FIRST_READ = 64 << 10
_MAX_FOOTER = 256 << 20


def _encodings(name: bytes) -> Iterator[bytes]:
    """The Arrow schema is kept as base64, in which a name has three forms, by where it starts."""
    for skipped in range(3):
        rest = name[skipped:]
        yield base64.b64encode(rest[: len(rest) // 3 * 3])


_RENAMES = [
    pair
    for old, new in ((b"ray.data.arrow_", RAY_TYPE), (b"arrow.py_extension_type", b"arrow.py-extension_type"))
    for pair in zip(_encodings(old), _encodings(new), strict=True)
]


def read_footer(source: Any) -> bytes:
    """Raises `ValueError` where there is none, or one of ours that is damaged."""
    size = source.seek(0, os.SEEK_END)
    end = _last(source, size, min(size, _FIRST_READ))
    length = int.from_bytes(end[-_TAIL : -len(MAGIC)], "little") + _TAIL
    if not end.endswith(MAGIC) or length > min(size, _MAX_FOOTER):
        raise ValueError("it does not end in a Parquet footer")
    footer = end[-length:] if length <= len(end) else _last(source, size, length)
    check_seal(footer)
    return footer


def _last(source: Any, size: int, count: int) -> bytes:
    source.seek(size - count)
    return bytes(source.read(count))


def open_parquet(source: Any, footer: bytes | None = None, **options: Any) -> Any:
    """A `ParquetFile` with these options. `footer` is that of `read_footer`, where the caller has it."""
    footer = footer or read_footer(source)
    for old, new in _RENAMES:
        footer = footer.replace(old, new)
    return pq.ParquetFile(source, metadata=pq.read_metadata(pa.BufferReader(MAGIC + footer)), **options)


def column_chunks(file: Any, group: int, leaves: Sequence[int] | None = None) -> list[Any]:
    """What a `ParquetFile`'s footer says of these leaf columns, or of all, in a row group."""
    leaves = range(file.metadata.num_columns) if leaves is None else leaves
    # pyarrow aborts the process on being asked about a damaged column chunk. A read of no rows raises instead,
    # but one of no columns divides by zero.
    if leaves:
        next(file.reader.iter_batches(0, [group], column_indices=leaves, use_threads=False), None)
    chunks = file.metadata.row_group(group)
    return [chunks.column(index) for index in leaves]
