"""Reading our Parquet files, a row group at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import pyarrow as pa

from rolloutd.columns import arrow, sparse
from rolloutd.columns.batch import Batch
from rolloutd.columns.layout import RUN_ID, Layout, Struct
from rolloutd.errors import DatasetError
from rolloutd.formats.footers import open_parquet
from rolloutd.formats.metadata import from_pairs, stored_layout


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
