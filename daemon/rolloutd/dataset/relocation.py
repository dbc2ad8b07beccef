"""Where the rows of a file are once upkeep has removed it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class _Index:
    """By table and log, sorted ranges: each one's start, stop, number among `chunks`, and shift as `spans` has it."""

    files: dict[Place, DataFile] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    ranges: dict[tuple[str, str], NDArray[np.int64]] = field(default_factory=dict)

    @classmethod
    def of(cls, files: dict[Place, DataFile]) -> "_Index":
        # Where a file and its replacement are both there, the larger one is the one that stays.
        chunks = [chunk for file in sorted(files.values(), key=lambda f: -f.metadata.rows) for chunk in file.chunks()]
        seen = RowSet()
        ranges: dict[tuple[str, str], list[tuple[int, ...]]] = {}
        for number, chunk in enumerate(chunks):
            table = chunk.file.table_id
            for span, shift in chunk.spans():
                new = [(part.start, part.stop, number, shift) for part in seen.missing(table, span)]
                ranges.setdefault((table, span.log), []).extend(new)
                seen.add(table, span)
        return cls(files, chunks, {key: np.array(sorted(found)).T for key, found in ranges.items()})

    def find(self, chunk: Chunk) -> list[Excerpt] | None:
        excerpts = []
        for log, rows in (run for run in chunk.identities() if len(run[1])):
            if (ranges := self.ranges.get((chunk.file.table_id, log))) is None:
                return None
            starts, stops, numbers, shifts = ranges[:, np.searchsorted(ranges[0], rows, "right") - 1]
            if not ((starts <= rows) & (rows < stops)).all():
                return None
            for start, stop in pairwise([0, *np.flatnonzero(np.diff(numbers)) + 1, len(rows)]):
                excerpts.append((self.chunks[numbers[start]], (rows - shifts)[start:stop]))
        return excerpts


class _Folder:
    """Threads share it with no lock, since a process may fork at any time. At worst two of them do the same work."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.index = _Index()
        self.record: DeletionRecord | None = None

    def look(self) -> None:
        known, listed = self.index.files, list(map(self.place.child, self.place.listing().data_files))
        new = probe((place for place in listed if place not in known), [], tolerate=Error)
        found = {place: known.get(place) or new.get(place) for place in listed}
        self.index = _Index.of({place: file for place, file in found.items() if isinstance(file, DataFile)})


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
