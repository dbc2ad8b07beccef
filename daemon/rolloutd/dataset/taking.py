"""Any rows of a table, in any order, from the pages that hold them."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import arrow, steps
from rolloutd.columns.batch import Batch, concat, offsets
from rolloutd.dataset.files import Chunk, DataFile, grouped
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.readers import Readers
from rolloutd.dataset.scanning import finished, writable_columns
from rolloutd.dataset.table import Table
from rolloutd.errors import ColumnError, DatasetError, UsageError
from rolloutd.names import shorten
from rolloutd.threads import in_threads

# This many files stay open, so that their footers are not read again.
OPEN_FILES = 64
# Local reads of fewer chunks than this for each thread are over before a thread would help.
_CHUNKS_A_THREAD = 4


class RowReader:
    """It finds a row's chunk by bisection, so a read costs the same in a table of any size."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._starts = offsets(np.array([chunk.rows for chunk in table.chunks], np.int64))
        self._readers = Readers(OPEN_FILES)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def numbers(self, rows: Any) -> NDArray[np.int64]:
        """A caller's row numbers, or a slice of them. Negative ones count from the end."""
        found = np.asarray(range(len(self))[rows] if isinstance(rows, slice) else rows)
        if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
            raise UsageError(f"rows are a list or array of whole numbers, or a slice; got {shorten(rows)}")
        if found.size and not -len(self) <= int(found.min()) <= int(found.max()) < len(self):
            outside = next(row for row in found.tolist() if not -len(self) <= row < len(self))
            raise IndexError(f"there is no row {outside} in a dataset of {len(self)} samples")
        return found.astype(np.int64) % max(len(self), 1)

    def take(self, rows: NDArray[np.int64], columns: list[str]) -> Columns:
        if not len(rows):
            return self.table.only([]).read(columns)
        numbers = self._starts.searchsorted(rows, "right") - 1
        return take(self._readers, self.table.chunks, numbers, rows - self._starts[numbers], columns)


def take(
    readers: Readers, chunks: Sequence[Chunk], numbers: NDArray[np.int64], rows: NDArray[np.int64], columns: list[str]
) -> Columns:
    """For each of `numbers`, one of the `rows` of that chunk. Each page is read once."""
    order, starts = steps.group(numbers)
    by_file = grouped(np.split(order, starts[1:]), lambda own: chunks[numbers[own[0]]].file)
    wanted: dict[DataFile, list[Chunk]] = {file: [] for file in by_file}
    places, count = np.empty(len(rows), np.int64), 0
    for own in chain.from_iterable(by_file.values()):
        chunk = chunks[numbers[own[0]]]
        keep = np.zeros(chunk.rows, bool)
        distinct, repeats = np.unique(rows[own], return_inverse=True)
        keep[distinct], places[own] = True, count + repeats
        wanted[chunk.file].append(chunk.narrowed(keep))
        count += len(distinct)

    def read(file: DataFile) -> list[tuple[Chunk, Batch]]:
        """One thread reads all of a file's rows, since a second would have to fetch its footer too."""
        return [(chunk, readers.read(chunk, columns)) for chunk in wanted[file]]

    is_remote = not all(file.place.filesystem.is_local for file in wanted)
    threads = len(wanted) if is_remote else len(starts) // _CHUNKS_A_THREAD
    parts = list(chain.from_iterable(in_threads(read, list(wanted), threads, waits=is_remote)))
    batch = parts[0][1] if len(parts) == 1 else concat([part for _, part in parts], arrow.allocate)
    with suppress(ColumnError, DatasetError, UnicodeDecodeError):
        is_in_order = np.array_equal(places, np.arange(count))
        values = writable_columns((batch if is_in_order else batch.select(places)).plain(arrow.allocate))
        return {name: values[name] for name in columns}
    for chunk, part in parts:
        finished(chunk, part, writable_columns)  # this raises the error again, with the file's name
    raise AssertionError("each part could be decoded, and the whole could not")
