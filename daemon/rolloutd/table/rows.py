"""Sets of rows, and the gaps and overlaps among a table's files. Nothing here does I/O.

A row is known by its log and its number. A spool numbers a table's rows from 0, on through all of its logs, whose
ids ascend. Nothing names the spool, so only `previous` ties one log to the one before it. That is the name that a
file was cut with, which follows from its first row, so what the files are called by now does not matter.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rolloutd.formats.metadata import RowRange
from rolloutd.table.location import Place
from rolloutd.table.names import FileName


@dataclass
class RowSet:
    """Rows by table, log and number. Consecutive rows take the room of one.

    `edges` has the sorted starts and stops of the ranges under each `<table>:<log>`. A follower's cursor stores it.
    """

    edges: dict[str, list[int]] = field(default_factory=dict)

    def add(self, table: str, span: RowRange) -> None:
        if span.start < span.stop:
            edges = self.edges.setdefault(f"{table}:{span.log}", [])
            low, high = bisect_left(edges, span.start), bisect_right(edges, span.stop)
            edges[low:high] = [span.start] * (low % 2 == 0) + [span.stop] * (high % 2 == 0)

    def add_numbers(self, table: str, log: str, rows: NDArray[np.int64]) -> None:
        """Add the rows of one log that have these numbers."""
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1) if len(rows) else ():
            self.add(table, RowRange(log, int(run[0]), int(run[-1]) + 1))

    def remove(self, table: str, span: RowRange) -> None:
        if span.start < span.stop:
            edges = self.edges.get(f"{table}:{span.log}", [])
            low, high = bisect_left(edges, span.start), bisect_right(edges, span.stop)
            edges[low:high] = [span.start] * (low % 2) + [span.stop] * (high % 2)

    def spans(self) -> Iterator[tuple[str, RowRange]]:
        """Each range of rows, after its table."""
        for key, edges in self.edges.items():
            table, _, log = key.rpartition(":")
            yield from ((table, RowRange(log, *bounds)) for bounds in zip(edges[::2], edges[1::2], strict=True))

    def update(self, other: "RowSet") -> None:
        for table, span in other.spans():
            self.add(table, span)

    def count(self) -> int:
        return sum(sum(edges[1::2]) - sum(edges[::2]) for edges in self.edges.values())

    def has(self, table: str, spans: Iterable[RowRange]) -> bool:
        """Whether all of these rows are in the set."""
        return not any(self.missing(table, span) for span in spans)

    def matches(self, table: str, log: str, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of these rows of one log are in the set."""
        return np.asarray(np.searchsorted(self.edges.get(f"{table}:{log}", []), rows, "right") % 2, bool)

    def without(self, other: "RowSet") -> "RowSet":
        rest = RowSet()
        for table, span in self.spans():
            for part in other.missing(table, span):
                rest.add(table, part)
        return rest

    def copy(self) -> "RowSet":
        return RowSet({key: list(edges) for key, edges in self.edges.items()})

    def missing(self, table: str, span: RowRange) -> list[RowRange]:
        """The parts of `span` that are not in the set."""
        edges = self.edges.get(f"{table}:{span.log}", [])
        low, high = bisect_right(edges, span.start), bisect_left(edges, span.stop)
        bounds = [span.start] * (low % 2 == 0) + edges[low:high] + [span.stop] * (high % 2 == 0)
        return [RowRange(span.log, a, b) for a, b in zip(bounds[::2], bounds[1::2], strict=False) if a < b]

    def reach(self, table: str, log: str, row: int) -> int:
        """One more than the last row before `row` that is in the set; 0 if there is none."""
        edges = self.edges.get(f"{table}:{log}", [])
        count = bisect_left(edges, row)
        return row if count % 2 else edges[count - 1] if count else 0


@dataclass(frozen=True, slots=True)
class FileRows:
    """A file's rows, and the name of the file that was cut before it."""

    place: Place
    ranges: Sequence[RowRange]
    previous: str | None


@dataclass(frozen=True)
class Gap:
    """Rows that should come before some of `file`'s. Unless `is_exact`, earlier ones may be missing too.

    `missing_file` is the last file that is missing. With none, the rows were never published.
    """

    file: FileRows
    start: int
    stop: int
    missing_file: str | None
    is_exact: bool = True


@dataclass(frozen=True)
class Overlap:
    file: FileRows
    other: FileRows
    start: int
    stop: int


def overlaps(files: Iterable[FileRows]) -> Iterator[Overlap]:
    spans = sorted(((span, file) for file in files for span in file.ranges), key=lambda p: (p[0].log, p[0].start))
    furthest: dict[str, tuple[int, FileRows]] = {}
    for span, file in spans:
        stop, other = furthest.get(span.log, (0, file))
        if span.start < stop:
            yield Overlap(file, other, span.start, min(stop, span.stop))
        if span.stop > stop:
            furthest[span.log] = span.stop, file


def gaps(
    files: Sequence[FileRows],
    others: Sequence[FileRows] = (),
    unreadable: Collection[str] = (),
    dropped: Sequence[RowRange] = (),
) -> Iterator[Gap]:
    """The rows missing before or within `files`, which `others` do not have either and which were not `dropped`.

    `unreadable` names files that are there and cannot tell their rows. One of those alone makes no gap.
    """
    rows, spans = RowSet(), [span for file in (*files, *others) for span in file.ranges] + list(dropped)
    # The link from one log to the next goes with the rows that are dropped, so any earlier log may be the one.
    first_to_stop_at = {span.stop: span.log for span in sorted(dropped, key=lambda span: span.log, reverse=True)}
    for span in spans:
        rows.add("", span)
    logs = {span.log for span in spans}
    excused = {(name.log, name.first_row) for name in map(FileName.parse, unreadable) if name}
    found = set()
    for file in files:
        for index, span in enumerate(file.ranges):
            before = None if index else FileName.parse(file.previous or "")
            log = file.ranges[index - 1].log if index else before.log if before else span.log
            reach = max(rows.reach("", span.log, span.start), rows.reach("", log, span.start))
            if reach >= span.start or (span.log, span.start) in found:
                continue
            if first_to_stop_at.get(span.start, span.log) < span.log:
                continue
            found.add((span.log, span.start))
            if before is None or reach > before.first_row:
                yield Gap(file, reach, span.start, None)
                continue
            # With nothing left of that log, the chain goes on in an earlier one, which may be any.
            earlier = (rows.reach("", other, before.first_row) for other in logs if other < before.log)
            start = reach or max(earlier, default=0)
            if (before.log, before.first_row) not in excused or start != before.first_row:
                yield Gap(file, start, span.start, file.previous, is_exact=start == reach)
