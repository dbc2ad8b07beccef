"""Writing and reading our Parquet files, a row group at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.columns import arrow, sparse
from rolloutd.columns.batch import Batch, Flat, flat, is_weightless
from rolloutd.columns.layout import RUN_ID, Array, Layout, Node, Optional, Ragged, Struct, Text, walk
from rolloutd.errors import ColumnError, DatasetError
from rolloutd.formats import pages
from rolloutd.formats.metadata import FileMetadata, from_pairs, stored_layout

SUFFIX = ".parquet"

# A page's values follow its levels, at any address, and NumPy is slow with numbers that are out of line.
_ALIGNMENT = 16


class ParquetWriter:
    """The file is complete only after `finish`. A file that was merely closed has a footer all the same."""

    def __init__(self, sink: Any, layout: Layout, compression: str, columns: tuple[str, ...] | None) -> None:
        self._writer = pq.ParquetWriter(sink, arrow.schema(layout), **_options(layout, compression, columns))

    def write(self, batch: Batch) -> None:
        self._writer.write_batch(arrow.to_arrow(batch), row_group_size=batch.rows)

    def finish(self, metadata: FileMetadata) -> None:
        self._writer.add_key_value_metadata(metadata.to_pairs())
        self.close()

    def close(self) -> None:
        try:
            self._writer.close()
        finally:
            self._writer.is_open = False  # or its finalizer tries a close that failed once more


@lru_cache(maxsize=1024)
def _options(layout: Layout, compression: str, columns: tuple[str, ...] | None) -> dict[str, Any]:
    paths = [column.path for column in _parquet_schema(layout)]
    leaves = [(field.key, *leaf) for field in arrow.stored_fields(layout) for leaf in _leaves(field.node, True)]
    codecs, statistics = {}, []
    for path, (name, leaf, is_scalar) in zip(paths, leaves, strict=True):
        is_cell = isinstance(leaf, Array) and leaf.cell
        codec = ("zstd" if is_cell else "lz4") if compression == "auto" else compression
        codecs[path] = codec if columns is None or name in columns else "none"
        if is_scalar and not is_cell:
            statistics.append(path)
    return {
        "compression": codecs,
        "compression_level": {path: 1 for path, codec in codecs.items() if codec == "zstd"} or None,
        # Dictionaries and statistics on vectors make encoding several times slower, and filter nothing.
        "use_dictionary": False,
        "write_statistics": statistics,
        "write_page_checksum": True,
        # pyarrow's default differs between releases.
        "data_page_version": "1.0",
    }


@lru_cache(maxsize=1024)
def _parquet_schema(layout: Layout) -> pq.ParquetSchema:
    sink = pa.BufferOutputStream()
    pq.ParquetWriter(sink, arrow.schema(layout)).close()
    return pq.read_metadata(pa.BufferReader(sink.getvalue())).schema


@lru_cache(maxsize=1024)
def _plain_leaves(layout: Layout) -> dict[str | int, list[tuple[int, Array]]]:
    """For each column that is all arrays with elements, its leaves and their places among the file's."""
    result, first = {}, 0
    for field in arrow.stored_fields(layout):
        nodes = [node for node in walk(field.node) if not isinstance(node, Struct)]
        if len(arrays := [node for node in nodes if isinstance(node, Array) and node.size]) == len(nodes):
            result[field.key] = list(enumerate(arrays, first))
        first += sum(1 for _ in _leaves(field.node, True))
    return result


def _joined(parts: list[Flat]) -> Flat:
    is_usable = len(parts) == 1 and not parts[0].ctypes.data % _ALIGNMENT
    return parts[0] if is_usable else np.concatenate(parts, out=flat(pa.allocate_buffer(sum(map(len, parts)))))


def _leaves(node: Node, single: bool) -> Iterator[tuple[Node, bool]]:
    """Each Parquet column of a node, and whether it has one number or text a row."""
    if isinstance(node, Struct) and not is_weightless(node):
        for field in arrow.stored_fields(node):
            yield from _leaves(field.node, single)
    elif isinstance(node, Optional | Ragged):
        yield from _leaves(node.item, single and isinstance(node, Optional))
    else:
        yield node, single and (isinstance(node, Text) or (isinstance(node, Array) and not node.shape))


def check_round_trip(layout: Layout) -> None:
    """Refuse a layout of which one full row does not come back from Parquet as it went in."""
    stored = stored_layout(layout, sparse=False)
    row = Batch(stored, 1, list(_example(stored)))
    try:
        sink = pa.BufferOutputStream()
        writer = ParquetWriter(sink, stored, "lz4", None)
        writer.write(row)
        writer.close()
        back = arrow.from_arrow(stored, pq.ParquetFile(pa.BufferReader(sink.getvalue())).read(use_threads=False))
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise ColumnError(f"Parquet cannot hold these columns ({error}); flatten or rename them") from error
    for (name, ours), theirs in zip(row.columns().items(), back.columns().values(), strict=True):
        if not all(map(np.array_equal, ours, theirs)):
            raise ColumnError(f"column {name!r} does not come back from Parquet as it went in; flatten it")


def _example(node: Node) -> Iterator[Flat]:
    """One value, with every list one item long and every optional there."""
    one = flat(np.ones(1, "<u4"))
    if isinstance(node, Struct):
        for field in node.fields:
            yield from _example(field.node)
    elif isinstance(node, Array):
        yield np.ones(node.nbytes, np.uint8)
    elif isinstance(node, Optional | Ragged):
        yield one[:1] if isinstance(node, Optional) else one
        yield from _example(node.item)
    else:
        yield from (one, flat(b"1"))


class ParquetReader:
    """Reads from an open file, checking page checksums. `name` is what errors call it."""

    def __init__(self, source: Any, name: str) -> None:
        self._name = name
        self._source = source
        with self._reading():
            self._file = pq.ParquetFile(source, page_checksum_verification=True)
            footer = self._file.metadata
            self.metadata = from_pairs(footer.metadata or {}, name)
            self.group_rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
            # The footer has no checksum, and our own metadata has.
            if sum(self.group_rows) != self.metadata.rows:
                raise ValueError(f"it has {sum(self.group_rows)} rows and should have {self.metadata.rows}")

    def read(self, group: int, columns: Collection[str]) -> Batch:
        """A row group, with these columns in the file's order and every `new_obs` filled in."""
        full = _narrow(stored_layout(self.metadata.layout, sparse=False), columns)
        if not (self.metadata.sparse and sparse.NEW_OBS in columns):
            return self._read(group, full)
        wider = _narrow(stored_layout(self.metadata.layout, sparse=False), {*columns, sparse.OBS})
        batch = self._read(group, sparse.sparse_form(wider))
        with self._reading():
            sparse.check_end(batch)
        restored = sparse.restore(batch, wider).columns()
        return Batch(full, batch.rows, [buffer for field in full.fields for buffer in restored[field.key]])

    def _read(self, group: int, layout: Layout) -> Batch:
        rows = self.group_rows[group]
        with self._reading():
            columns = self._read_pages(group, layout)
            rest = Struct(tuple(field for field in layout.fields if field.key not in columns))
            if rest.fields:
                names = [field.key for field in arrow.stored_fields(rest)] or [RUN_ID]
                batch = arrow.from_arrow(rest, self._file.read_row_group(group, names, use_threads=False))
                if batch.rows != rows:
                    raise ValueError(f"row group {group} has {batch.rows} rows, not {rows}")
                columns |= batch.columns()
        return Batch(layout, rows, [buffer for field in layout.fields for buffer in columns[field.key]])

    def _read_pages(self, group: int, layout: Layout) -> dict[str | int, list[Flat]]:
        """The columns that need no pyarrow. Far from the disk, its few large requests matter more."""
        if not isinstance(self._source, pa.NativeFile):
            return {}
        chunks, rows, columns = self._file.metadata.row_group(group), self.group_rows[group], {}
        for field in layout.fields:
            if leaves := self._plain_leaves.get(field.key):
                found = [pages.read_values(self._source, chunks.column(at), leaf, rows) for at, leaf in leaves]
                if all(found):
                    columns[field.key] = [_joined(parts) for parts in found if parts]
        return columns

    @cached_property
    def _plain_leaves(self) -> dict[str | int, list[tuple[int, Array]]]:
        stored = stored_layout(self.metadata.layout, self.metadata.sparse)
        return _plain_leaves(stored) if self._file.schema.equals(_parquet_schema(stored)) else {}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            # Arrow reports a failed checksum as an OSError with no number. One with a number is the system's.
            if isinstance(error, OSError) and error.errno is not None:
                raise
            raise DatasetError(f"{self._name} is damaged or is no Parquet file: {error}") from error


def _narrow(layout: Layout, columns: Collection[str]) -> Layout:
    return Struct(tuple(field for field in layout.fields if field.key in columns))
