"""Reading our Parquet files, a row group at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from rolloutd.columns import arrow, sparse
from rolloutd.columns.batch import Batch, Flat
from rolloutd.columns.layout import RUN_ID, Layout, narrow
from rolloutd.errors import DatasetError
from rolloutd.formats.footers import column_chunks, open_parquet, read_footer
from rolloutd.formats.metadata import from_pairs, stored_layout
from rolloutd.formats.parquet import arrays
from rolloutd.formats.parquet.chunks import Fetched
from rolloutd.formats.seal import is_sealed

# With a buffer, pyarrow fetches no page to check a column chunk.
_BUFFER = 64 << 10


class ParquetReader:
    """Reads from an open file, checking page checksums. `name` is what errors call it."""

    def __init__(self, source: Any, name: str) -> None:
        self._name = name
        is_local = isinstance(source, pa.NativeFile)
        with self._reading():
            raw = read_footer(source)
            self._fetched = Fetched(source) if is_sealed(raw) else None
            # Merging small reads helps on an object store, and `Fetched` merges them itself.
            pre_buffer = not (is_local or self._fetched)
            options = {"page_checksum_verification": True, "buffer_size": 0 if pre_buffer else _BUFFER}
            self._file = open_parquet(
                source if is_local else self._fetched or source, raw, pre_buffer=pre_buffer, **options
            )
            footer = self._file.metadata
            self.metadata = from_pairs(footer.metadata or {}, name)
            self.group_rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
            # Another tool may have written the file anew, with our metadata and fewer rows.
            if sum(self.group_rows) != self.metadata.rows:
                raise ValueError(f"it has {sum(self.group_rows)} rows and should have {self.metadata.rows}")

    def read(self, group: int, columns: Collection[str], rows: slice | None = None) -> Batch:
        """Of an image, only the pages with these `rows` are decoded."""
        stored = stored_layout(self.metadata.layout, sparse=False)
        full = narrow(stored, frozenset(columns))
        with self._reading():
            if self.metadata.sparse and sparse.NEW_OBS in columns:
                wider = narrow(stored, frozenset({*columns, sparse.OBS}))
                batch = self._read(group, sparse.sparse_form(wider), rows is not None)
                sparse.check_end(batch)
                batch = Batch.from_columns(full, batch.rows, sparse.restore(batch, wider, arrow.allocate).columns())
            else:
                batch = self._read(group, full, rows is not None)
            return batch.select(rows).plain(arrow.allocate)

    def _read(self, group: int, layout: Layout, is_lazy: bool) -> Batch:
        columns = dict(self._read_sealed(self._fetched, group, layout, is_lazy)) if self._fetched else {}
        if not columns or len(columns) < len(layout.fields):
            rest = narrow(layout, frozenset(field.key for field in layout.fields if field.key not in columns))
            columns |= self._read_with_arrow(group, rest).columns()
        if self._fetched:
            self._fetched.fetch([])  # a reader may stay open for long
        return Batch.from_columns(layout, self.group_rows[group], columns)

    def _read_sealed(
        self, fetched: Fetched, group: int, layout: Layout, is_lazy: bool
    ) -> Iterator[tuple[str | int, list[Flat]]]:
        """Check the page headers of all these columns, and yield the columns that hold only arrays."""
        by_name = arrays.stored_columns(stored_layout(self.metadata.layout, self.metadata.sparse))
        wanted = {field.key: by_name[field.key] for field in arrow.stored_fields(layout)}
        leaves = [leaf for column in wanted.values() for leaf in column.leaves]
        chunks = dict(zip(leaves, column_chunks(self._file, group, leaves), strict=True))
        fetched.fetch(chunks.values())
        for key, column in wanted.items():
            found = [(fetched.pages(chunks[leaf]), chunks[leaf].compression) for leaf in column.leaves]
            if column.arrays:
                pairs = zip(found, column.arrays, strict=True)
                yield key, [arrays.read_array(*stored, node, self.group_rows[group], is_lazy) for stored, node in pairs]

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
