"""Gaps and overlaps in the row numbers of a table's files. No I/O.

A row is known by its log and its number. A spool numbers a table's rows from 0, on through all of its logs, whose
ids ascend. Nothing names the spool, so only `previous` ties one log to the one before it. That is the name that a
file was cut with, which follows from its first row, so what the files are called by now does not matter.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from rolloutd.formats.metadata import RowRange
from rolloutd.table.location import Place

_NAME = re.compile(r"([0-9a-f]+)(?:\.[0-9a-f]+)*-([0-9]{1,20})\.(?:parquet|json)")


@dataclass(frozen=True, slots=True)
class Link:
    """A file's place in its chain."""

    place: Place
    ranges: Sequence[RowRange]
    previous: str | None


@dataclass(frozen=True)
class Gap:
    """Rows that should come before some of `link`'s. Unless `is_exact`, earlier ones may be missing too.

    `file` is the last file that is missing. With none, the rows were never published.
    """

    link: Link
    start: int
    stop: int
    file: str | None
    is_exact: bool = True


@dataclass(frozen=True)
class Overlap:
    link: Link
    other: Link
    start: int
    stop: int


def overlaps(links: Iterable[Link]) -> Iterator[Overlap]:
    spans = sorted(((span, link) for link in links for span in link.ranges), key=lambda p: (p[0].log, p[0].start))
    furthest: dict[str, tuple[int, Link]] = {}
    for span, link in spans:
        stop, other = furthest.get(span.log, (0, link))
        if span.start < stop:
            yield Overlap(link, other, span.start, min(stop, span.stop))
        if span.stop > stop:
            furthest[span.log] = span.stop, link


def gaps(links: Sequence[Link], others: Sequence[Link] = (), unreadable: Collection[str] = ()) -> Iterator[Gap]:
    """The rows missing before or within `links`, which `others` do not have either.

    `unreadable` names files that are there and cannot tell their rows. One of those alone makes no gap.
    """
    rows = _Rows([span for link in (*links, *others) for span in link.ranges])
    excused = set(map(_first_row, unreadable)) - {None}
    found = set()
    for link in links:
        for index, span in enumerate(link.ranges):
            before = None if index else _first_row(link.previous)
            log = link.ranges[index - 1].log if index else before[0] if before else span.log
            reach = max(rows.reach(span.log, span.start), rows.reach(log, span.start))
            if reach >= span.start or (span.log, span.start) in found:
                continue
            found.add((span.log, span.start))
            if before is None or reach > before[1]:
                yield Gap(link, reach, span.start, None)
                continue
            # With nothing left of that log, the chain goes on in an earlier one, which may be any.
            start = reach or rows.nearest_stop(*before)
            if before not in excused or start != before[1]:
                yield Gap(link, start, span.start, link.previous, is_exact=start == reach)


def _first_row(name: str | None) -> tuple[str, int] | None:
    match = _NAME.fullmatch(name or "")
    return (match[1], int(match[2])) if match else None


class _Rows:
    def __init__(self, spans: list[RowRange]) -> None:
        self._starts: dict[str, list[int]] = {}
        stops: dict[str, list[int]] = {}
        for span in sorted(spans, key=lambda span: span.start):
            self._starts.setdefault(span.log, []).append(span.start)
            stops.setdefault(span.log, []).append(span.stop)
        self._stops = {log: list(accumulate(values, max)) for log, values in stops.items()}

    def reach(self, log: str, row: int) -> int:
        """Where the ranges of `log` that start before `row` end; 0 if there are none."""
        count = bisect_left(self._starts.get(log, []), row)
        return self._stops[log][count - 1] if count else 0

    def nearest_stop(self, log: str, row: int) -> int:
        """The last row number up to `row` that any log before `log` reaches."""
        return max((min(self.reach(other, row), row) for other in self._stops if other < log), default=0)
