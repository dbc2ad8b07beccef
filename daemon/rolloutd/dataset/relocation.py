"""Where the rows of a file are once upkeep has removed it."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rolloutd.dataset.files import Chunk, DataFile, probe
from rolloutd.dataset.records import record_of
from rolloutd.errors import Error
from rolloutd.table.deletions import DeletionRecord
from rolloutd.table.location import DroppedRowsError, MissingFileError, Place
from rolloutd.table.rows import RowSet

# This is a whole row group, and the positions of some rows in it.
Excerpt = tuple[Chunk, NDArray[np.int64]]


class RowIndex:
    """Which of some row groups has each row. Of several that have one, the first that was added counts."""

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.rows = RowSet()
        # By table and log, sorted ranges: each one's start, stop, number among `chunks`, and shift as `spans` has it.
        self._ranges: dict[tuple[str, str], NDArray[np.int64]] = {}

    def add(self, chunks: Iterable[Chunk]) -> None:
        found: dict[tuple[str, str], list[tuple[int, ...]]] = {}
        for chunk in chunks:
            table = chunk.file.table_id
            for span, shift in chunk.spans():
                for part in self.rows.missing(table, span):
                    found.setdefault((table, span.log), []).append((part.start, part.stop, len(self.chunks), shift))
                self.rows.add(table, span)
            self.chunks.append(chunk)
        for key, new in found.items():
            ranges = np.hstack([self._ranges.get(key, np.empty((4, 0), np.int64)), np.array(new).T])
            self._ranges[key] = ranges.take(np.argsort(ranges[0], kind="stable"), axis=1)

    def locate(self, table: str, log: str, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each row, the number of its chunk or else -1, and its position there."""
        if (ranges := self._ranges.get((table, log))) is None:
            return np.full(len(rows), -1), rows
        starts, stops, numbers, shifts = ranges[:, np.searchsorted(ranges[0], rows, "right") - 1]
        return np.where((starts <= rows) & (rows < stops), numbers, -1), rows - shifts

    def find(self, chunk: Chunk) -> list[Excerpt] | None:
        excerpts = []
        for log, rows in (run for run in chunk.identities() if len(run[1])):
            numbers, positions = self.locate(chunk.file.table_id, log, rows)
            if (numbers < 0).any():
                return None
            for start, stop in pairwise([0, *np.flatnonzero(np.diff(numbers)) + 1, len(rows)]):
                excerpts.append((self.chunks[numbers[start]], positions[start:stop]))
        return excerpts


class _Folder:
    """Threads share it with no lock, since a process may fork at any time. At worst two of them do the same work."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.index = RowIndex()
        self._files: dict[Place, DataFile] = {}
        self.record: DeletionRecord | None = None

    def look(self) -> None:
        known, listed = self._files, list(map(self.place.child, self.place.listing().data_files))
        new = probe((place for place in listed if place not in known), [], tolerate=Error)
        found = {place: known.get(place) or new.get(place) for place in listed}
        files, index = {place: file for place, file in found.items() if isinstance(file, DataFile)}, RowIndex()
        # Where a file and its replacement are both there, the larger one is the one that stays.
        index.add(chunk for file in sorted(files.values(), key=lambda f: -f.metadata.rows) for chunk in file.chunks())
        self._files, self.index = files, index


_folder = lru_cache(maxsize=16)(_Folder)

# Each look may be overtaken by a maintainer, which replaces a file only once in its run.
_MAX_LOOKS = 4


def places_of(chunk: Chunk, error: MissingFileError) -> Iterator[list[Excerpt]]:
    """Where the chunk's rows are now, in order, and where to try next should those files go too. It ends by raising."""
    folder = _folder(chunk.file.place.parent)
    for _ in range(_MAX_LOOKS):
        if excerpts := folder.index.find(chunk):
            yield excerpts
        record = folder.record = record_of(folder.place.target(), folder.record)
        if not record.replaced.has(chunk.file.table_id, chunk.file.metadata.ranges):
            break
        _refuse_dropped(chunk, record)
        folder.look()
    raise error


def _refuse_dropped(chunk: Chunk, record: DeletionRecord) -> None:
    chosen = RowSet()
    for log, rows in chunk.identities():
        chosen.add_numbers(chunk.file.table_id, log, rows)
    for removal in record.removals.values():
        if chosen.without(RowSet(removal.rows)).count() < chunk.rows:
            raise DroppedRowsError(
                f"rows of {chunk.file.place} have been dropped since the dataset was opened "
                f"({removal.reason}, by {removal.by}); open it again"
            )
