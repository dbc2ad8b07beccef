"""Reading our Parquet files, a row group at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import pyarrow as pa

from rolloutd.columns import arrow, sparse
from rolloutd.columns.batch import Batch, Flat
from rolloutd.columns.layout import RUN_ID, Layout, Struct
from rolloutd.errors import DatasetError
from rolloutd.formats.footers import column_chunks, open_parquet
from rolloutd.formats.metadata import from_pairs, stored_layout
from rolloutd.formats.parquet import arrays
from rolloutd.formats.seal import is_sealed

# With a buffer, pyarrow fetches no page to check a column chunk.
_BUFFER = 64 << 10


class ParquetReader:
    """Reads from an open file, checking page checksums. `name` is what errors call it."""

    def __init__(self, source: Any, name: str) -> None:
        self._name = name
        self._source = source
        # Merging small reads pays far from the disk. Near it, it only adds a hop to another thread.
        is_remote = not isinstance(source, pa.NativeFile)
        with self._reading():
            buffer = 0 if is_remote else _BUFFER
            self._file = open_parquet(source, page_checksum_verification=True, pre_buffer=is_remote, buffer_size=buffer)
            footer = self._file.metadata
            self.metadata = from_pairs(footer.metadata or {}, name)
            is_known = not is_remote and is_sealed(footer.created_by)
            self._arrays = arrays.places(stored_layout(self.metadata.layout, self.metadata.sparse)) if is_known else {}
            self.group_rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
            # Another tool may have written the file anew, with our metadata and fewer rows.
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
        with self._reading():
            columns = dict(self._read_arrays(group, [f.key for f in layout.fields if f.key in self._arrays]))
            if not columns or len(columns) < len(layout.fields):
                rest = _narrow(layout, frozenset(field.key for field in layout.fields if field.key not in columns))
                columns |= self._read_with_arrow(group, rest).columns()
        return Batch(layout, self.group_rows[group], [part for field in layout.fields for part in columns[field.key]])

    def _read_arrays(self, group: int, keys: list[str | int]) -> Iterator[tuple[str | int, list[Flat]]]:
        chunks, rows = column_chunks(self._file, group) if keys else [], self.group_rows[group]
        for key in keys:
            found = [arrays.read_array(self._source, chunks[leaf], node, rows) for leaf, node in self._arrays[key]]
            if len(buffers := [buffer for buffer in found if buffer is not None]) == len(found):
                yield key, buffers

    def _read_with_arrow(self, group: int, layout: Layout) -> Batch:
        names = [field.key for field in arrow.stored_fields(layout)] or [RUN_ID]
        batch = arrow.from_arrow(layout, self._file.read_row_group(group, names, use_threads=False))
        if batch.rows != self.group_rows[group]:
            raise ValueError(f"row group {group} has {batch.rows} rows, not {self.group_rows[group]}")
        return batch

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, LookupError) as error:
            # Arrow reports a failed checksum as an OSError with no number. One with a number is the system's.
            if isinstance(error, OSError) and error.errno is not None:
                raise
            raise DatasetError(f"{self._name} is damaged or is no Parquet file: {error}") from error


@lru_cache(maxsize=1024)
def _narrow(layout: Layout, columns: frozenset[str]) -> Layout:
    return Struct(tuple(field for field in layout.fields if field.key in columns))
