"""A dataset's files, their row groups, and the row numbers that tell a row from every other."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rolloutd.errors import DatasetError
from rolloutd.formats.metadata import FileMetadata, ForeignFileError, RowRange
from rolloutd.formats.readers import Reader, open_reader
from rolloutd.rllib.formats.reading import Share, ShareReader
from rolloutd.table.location import Place

Mask: TypeAlias = NDArray[np.bool_]

# On an object store each footer is a round trip. On a disk, threads would only contend for the GIL.
_FOOTER_THREADS = 16


@dataclass(frozen=True, eq=False)
class DataFile:
    """A file of ours or, with a `share`, one table's part of a file of RLlib's."""

    place: Place
    metadata: FileMetadata
    group_rows: list[int]
    share: Share | None = None

    def reader(self, source: Any) -> Reader:
        name = str(self.place)
        if self.share is not None:
            return ShareReader(source, name, self.share, self.metadata)
        reader = open_reader(source, name)
        if (reader.metadata.digest, reader.group_rows) != (self.metadata.digest, self.group_rows):
            raise DatasetError(f"{name} has been replaced since the dataset was opened; open it again")
        return reader

    def chunks(self) -> Iterator["Chunk"]:
        start = 0
        for group, rows in enumerate(self.group_rows):
            yield Chunk(self, group, start, rows)
            start += rows


@dataclass(frozen=True, eq=False, slots=True)
class Chunk:
    """A row group, which starts at row `start` of its file; or, with a `mask`, some of its rows."""

    file: DataFile
    group: int
    start: int
    rows: int
    mask: Mask | None = None

    def narrowed(self, keep: Mask) -> "Chunk":
        """`keep` has a flag for each row that the chunk has now."""
        if keep.all():
            return self
        mask = keep
        if self.mask is not None:
            mask = np.zeros_like(self.mask)
            mask[self.mask] = keep
        return Chunk(self.file, self.group, self.start, int(np.count_nonzero(keep)), mask)

    def spans(self) -> Iterator[tuple[int, RowRange]]:
        """The row numbers of the whole group, each run of them with its place in the group."""
        size, offset = self.file.group_rows[self.group], -self.start
        for span in self.file.metadata.ranges:
            first, last = max(offset, 0), min(offset + span.stop - span.start, size)
            if first < last:
                yield first, RowRange(span.log, span.start + first - offset, span.start + last - offset)
            offset += span.stop - span.start


def load(places: Iterable[Place]) -> list[DataFile]:
    """Files of ours, in order."""
    files = []
    for result in probe(places).values():
        if isinstance(result, ForeignFileError):
            raise result
        files.append(result)
    return in_order(files)


def probe(places: Iterable[Place]) -> dict[Place, DataFile | ForeignFileError]:
    """Each file with its footer, if it has one of ours."""
    unique = list(dict.fromkeys(places))
    with ThreadPoolExecutor(1 if all(place.filesystem.is_local for place in unique) else _FOOTER_THREADS) as pool:
        return dict(zip(unique, pool.map(_probe, unique), strict=True))


def in_order(files: Iterable[DataFile]) -> list[DataFile]:
    """As their rows were acknowledged."""
    return sorted(files, key=_first_row)


def oldest_first(files: Iterable[DataFile]) -> list[DataFile]:
    """The files of several daemons by time. Those of one log stay in order, whatever its clock has done."""
    latest: dict[tuple[str, str], int] = {}
    times = {}
    for file in sorted(files, key=_first_row):
        log = file.metadata.table, _first_row(file)[0]
        times[file] = latest[log] = max(latest.get(log, 0), file.metadata.cut_at)
    return sorted(times, key=times.__getitem__)


def _first_row(file: DataFile) -> tuple[str, int]:
    return next(((span.log, span.start) for span in file.metadata.ranges), ("", 0))


def _probe(place: Place) -> DataFile | ForeignFileError:
    try:
        with place.reader() as reader:
            return DataFile(place, reader.metadata, reader.group_rows)
    except ForeignFileError as error:
        return error


class Seen:
    """A set of rows, by stream, table, log and number. Consecutive rows take the room of one."""

    def __init__(self, edges: dict[str, Any] | None = None) -> None:
        # For each log, the sorted starts and stops of its runs.
        self.edges: dict[str, list[int]] = edges or {}

    def add(self, chunk: Chunk) -> Chunk:
        """Note the rows of a whole row group, and return it without those that were noted before."""
        metadata, is_new = chunk.file.metadata, None
        for offset, span in chunk.spans():
            edges = self.edges.setdefault(f"{metadata.stream}:{metadata.table}:{span.log}", [])
            low, high = bisect_right(edges, span.start), bisect_left(edges, span.stop)
            if low % 2 or low != high:
                is_new = np.ones(chunk.rows, bool) if is_new is None else is_new
                inside = np.searchsorted(edges, np.arange(span.start, span.stop), side="right") % 2
                is_new[offset : offset + len(inside)] = inside == 0
            low, high = bisect_left(edges, span.start), bisect_right(edges, span.stop)
            edges[low:high] = [span.start] * (low % 2 == 0) + [span.stop] * (high % 2 == 0)
        return chunk if is_new is None else chunk.narrowed(is_new)
