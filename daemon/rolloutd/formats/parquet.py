"""Writing and reading our Parquet files, a row group at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.columns import arrow, sparse
from rolloutd.columns.batch import Batch, Flat, flat, is_weightless
from rolloutd.columns.layout import RUN_ID, Array, Layout, Node, Optional, Ragged, Struct, Text
from rolloutd.errors import ColumnError, DatasetError
from rolloutd.formats.footers import open_parquet
from rolloutd.formats.metadata import FileMetadata, from_pairs, stored_layout

SUFFIX = ".parquet"


class ParquetWriter:
    """The file is complete only after `finish`. A file that was merely closed has a footer all the same."""

    def __init__(self, sink: Any, layout: Layout, compression: str, columns: tuple[str, ...] | None) -> None:
        self._writer = pq.ParquetWriter(sink, arrow.schema(layout), **_options(layout, compression, columns))

    def write(self, *batches: Batch) -> None:
        """As one row group."""
        table = pa.Table.from_batches([arrow.to_arrow(batch) for batch in batches])
        self._writer.write_table(table, row_group_size=table.num_rows)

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
    sink = pa.BufferOutputStream()
    pq.ParquetWriter(sink, arrow.schema(layout)).close()
    paths = [column.path for column in pq.read_metadata(pa.BufferReader(sink.getvalue())).schema]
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
        # Merging small reads pays far from the disk. Near it, it only adds a hop to another thread.
        is_remote = not isinstance(source, pa.NativeFile)
        with self._reading():
            self._file = open_parquet(source, page_checksum_verification=True, pre_buffer=is_remote)
            footer = self._file.metadata
            self.metadata = from_pairs(footer.metadata or {}, name)
            self.group_rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
            # The footer has no checksum, and our own metadata has.
            if sum(self.group_rows) != self.metadata.rows:
                raise ValueError(f"it has {sum(self.group_rows)} rows and should have {self.metadata.rows}")

    def read(self, group: int, columns: Collection[str]) -> Batch:
        """A row group, with these columns in the file's order and every `new_obs` filled in."""
        full = _narrow(stored_layout(self.metadata.layout, sparse=False), frozenset(columns))
        if not (self.metadata.sparse and sparse.NEW_OBS in columns):
            return self._read(group, full)
        wider = _narrow(stored_layout(self.metadata.layout, sparse=False), frozenset({*columns, sparse.OBS}))
        batch = self._read(group, sparse.sparse_form(wider))
        with self._reading():
            sparse.check_end(batch)
        restored = sparse.restore(batch, wider).columns()
        return Batch(full, batch.rows, [buffer for field in full.fields for buffer in restored[field.key]])

    def _read(self, group: int, layout: Layout) -> Batch:
        names = [field.key for field in arrow.stored_fields(layout)] or [RUN_ID]
        with self._reading():
            batch = arrow.from_arrow(layout, self._file.read_row_group(group, names, use_threads=False))
            if batch.rows != self.group_rows[group]:
                raise ValueError(f"row group {group} has {batch.rows} rows, not {self.group_rows[group]}")
        return batch

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            # Arrow reports a failed checksum as an OSError with no number. One with a number is the system's.
            if isinstance(error, OSError) and error.errno is not None:
                raise
            raise DatasetError(f"{self._name} is damaged or is no Parquet file: {error}") from error


@lru_cache(maxsize=1024)
def _narrow(layout: Layout, columns: frozenset[str]) -> Layout:
    return Struct(tuple(field for field in layout.fields if field.key in columns))
