"""A dataset's files and their row groups."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rolloutd import moved
from rolloutd.columns.layout import Layout
from rolloutd.columns.steps import Mask
from rolloutd.errors import DatasetError, DatasetWarning, Error
from rolloutd.formats.metadata import IMPORTED, FileMetadata, ForeignFileError, RowRange
from rolloutd.formats.registry import FileReader
from rolloutd.rllib.formats.reading import Share, ShareReader
from rolloutd.table.location import MissingFileError, Place
from rolloutd.table.names import FileName
from rolloutd.table.rows import RowSet
from rolloutd.table.storage import FOOTER_THREADS, open_reader

_T = TypeVar("_T")
_Key = TypeVar("_Key")

if not TYPE_CHECKING:
    __getattr__ = moved.resolver(__name__)


@dataclass(frozen=True, eq=False)
class DataFile:
    """A file of ours or, with a `share`, one table's part of a file of RLlib's.

    Version 1 pickled this class, so a new field needs a default value.
    """

    place: Place
    metadata: FileMetadata
    group_rows: list[int]
    share: Share | None = None
    table_layout: Layout | None = None
    # Rows that have come from a daemon, and are in no file yet, are read with this.
    live: FileReader | None = None

    @property
    def layout(self) -> Layout:
        """The layout in which the rows are read. `metadata.layout` is the one in which they are stored."""
        return self.table_layout or self.metadata.layout

    @property
    def table_id(self) -> str:
        return self.metadata.table_id

    @property
    def is_from_rllib(self) -> bool:
        """Whether it is a file of RLlib's, or was imported from some."""
        return self.share is not None or all(IMPORTED in run.metadata for run in self.metadata.runs)

    def reader(self, source: Any) -> FileReader:
        name = str(self.place)
        if self.share is not None:
            return ShareReader(source, name, self.share, self.metadata)
        reader = open_reader(source, name)
        if (reader.metadata.digest, reader.group_rows) != (self.metadata.digest, self.group_rows):
            raise DatasetError(f"{name} has been replaced since the dataset was opened; open it again")
        return reader

    def read_as(self, layout: Layout) -> "DataFile":
        """The same file, to be read in its table's layout."""
        return self if layout == self.layout else replace(self, table_layout=layout)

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

    def spans(self) -> Iterator[tuple[RowRange, int]]:
        """The ranges of rows in the whole row group, each with what a position in the group adds up to its row."""
        size, offset = self.file.group_rows[self.group], -self.start
        for span in self.file.metadata.ranges:
            shift = span.start - offset
            own = RowRange(span.log, max(span.start, shift), min(span.stop, shift + size))
            if own.start < own.stop:
                yield own, shift
            offset += span.stop - span.start

    def identities(self) -> list[tuple[str, NDArray[np.int64]]]:
        """The chosen rows in their order, as runs of one log: its id, and the rows' numbers."""
        runs = []
        for span, shift in self.spans():
            rows = np.arange(span.start, span.stop)
            runs.append(
                (span.log, rows if self.mask is None else rows[self.mask[span.start - shift : span.stop - shift]])
            )
        return runs

    def add_to(self, seen: RowSet) -> "Chunk":
        """Add the whole row group to `seen`. The result has those of the group's rows that were not there before."""
        table, size = self.file.table_id, self.file.group_rows[self.group]
        new: list[range] = []
        for span, shift in self.spans():
            new += [range(part.start - shift, part.stop - shift) for part in seen.missing(table, span)]
            seen.add(table, span)
        rows = sum(map(len, new))
        if rows == size:
            return Chunk(self.file, self.group, self.start, rows)
        mask = np.zeros(size, bool)
        for part in new:
            mask[part.start : part.stop] = True
        return Chunk(self.file, self.group, self.start, rows, mask)


def probe(
    places: Iterable[Place], gone: list[Place], tolerate: type[Error] = ForeignFileError
) -> dict[Place, DataFile | Error]:
    """Each file with its footer, or with its error if that is one to `tolerate`. The others are added to `gone`."""

    def read_footer(place: Place) -> DataFile | Error:
        try:
            with place.reader() as reader:
                return DataFile(place, reader.metadata, reader.group_rows)
        except (MissingFileError, tolerate) as error:
            return error

    unique = list(dict.fromkeys(places))
    # On a disk, threads would only contend for the GIL.
    with ThreadPoolExecutor(1 if all(place.filesystem.is_local for place in unique) else FOOTER_THREADS) as pool:
        results = dict(zip(unique, pool.map(read_footer, unique), strict=True))
    for place in unique:
        if isinstance(results[place], MissingFileError):
            gone.append(place)
            del results[place]
    return results


def in_order(files: Iterable[DataFile]) -> list[DataFile]:
    """The files in the order in which each spool acknowledged their rows."""
    return sorted(files, key=_first_row)


def oldest_first(files: Iterable[DataFile]) -> list[DataFile]:
    """The files of several daemons by time. Those of one spool stay in order, whatever its clock has done."""
    latest: dict[tuple[str, str, str], int] = {}
    times = {}
    for file in in_order(files):
        metadata, log = file.metadata, _first_row(file)[0]
        # A restart begins a new log, whose first file names the last file of the log before.
        previous = FileName.parse(metadata.previous or "")
        own = {(metadata.stream, metadata.table, span.log) for span in metadata.ranges}
        keys = [*own, (metadata.stream, metadata.table, previous.log if previous else log)]
        times[file] = max(metadata.cut_at, *(latest.get(key, 0) for key in keys))
        latest |= dict.fromkeys(own, times[file])
    return sorted(times, key=times.__getitem__)


def _first_row(file: DataFile) -> tuple[str, int]:
    return next(((span.log, span.start) for span in file.metadata.ranges), ("", 0))


def grouped(items: Iterable[_T], key: Callable[[_T], _Key]) -> dict[_Key, list[_T]]:
    """The items by key, in their order. Unlike `itertools.groupby`, it also joins those that are not neighbours."""
    groups: dict[_Key, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def warn(message: str) -> None:
    warnings.warn(message, DatasetWarning, stacklevel=2)
