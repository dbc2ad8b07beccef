"""Reading our Parquet files, a row group at a time. Of images, only the pages with the wanted rows are fetched."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import pyarrow as pa

from rolloutd.columns import arrow, selection, sparse
from rolloutd.columns.batch import Batch, Index
from rolloutd.columns.layout import Layout
from rolloutd.columns.trees import KeyPath
from rolloutd.errors import DatasetError
from rolloutd.formats.footers import open_parquet, read_footer
from rolloutd.formats.metadata import from_pairs, stored_layout
from rolloutd.formats.parquet.chunks import Fetched
from rolloutd.formats.parquet.group import GroupRead
from rolloutd.formats.parquet.page_index import PageIndex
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
            self.metadata = from_pairs(pairs := footer.metadata or {}, name)
            self._pages = PageIndex(pairs)
            self.group_rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
            # Another tool may have written the file anew, with our metadata and fewer rows.
            if sum(self.group_rows) != self.metadata.rows:
                raise ValueError(f"it has {sum(self.group_rows)} rows and should have {self.metadata.rows}")

    def read(self, group: int, columns: Collection[str], rows: Index | None = None) -> Batch:
        full = stored_layout(self.metadata.layout, sparse=False)
        stored, wanted = stored_layout(self.metadata.layout, self.metadata.sparse), selection.paths(full, columns)
        with self._reading():
            read = GroupRead(
                self._file, self._fetched, stored, group, self.group_rows[group], self._pages, rows is None
            )
            try:
                if self.metadata.sparse and any(path[0] == sparse.NEW_OBS for path in wanted):
                    batch = selection.prune(_restored(read, selection.pruned(full, _with_twins(wanted))), wanted)
                else:
                    batch = read.columns(selection.pruned(full, wanted))
                return read.with_frames(batch.select(rows)).without_pages(arrow.allocate)
            finally:
                if self._fetched:
                    self._fetched.fetch([])  # a reader may stay open for long

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, LookupError, msgspec.DecodeError) as error:
            # Arrow reports a failed checksum as an OSError with no number. One with a number is the system's.
            if isinstance(error, OSError) and error.errno is not None:
                raise
            raise DatasetError(f"{self._name} is damaged or is no Parquet file: {error}") from error


def _with_twins(paths: frozenset[KeyPath]) -> frozenset[KeyPath]:
    """A sparse `new_obs` is restored from the same leaves of `obs`."""
    pair = sparse.OBS, sparse.NEW_OBS
    return paths.union((column, *path[1:]) for path in paths if path[0] in pair for column in pair)


def _restored(read: GroupRead, layout: Layout) -> Batch:
    if not sparse.observation_bytes(layout):
        return read.columns(layout)  # these leaves have no elements, and so nothing is stored of them
    batch = read.columns(sparse.sparse_form(layout))
    sparse.check_end(batch)
    return sparse.restore(batch, layout, arrow.allocate)
