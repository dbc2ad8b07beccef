"""Which files go, and which are rewritten into one. Nothing here does I/O.

A plan follows from the files and the record alone, so the next plan finishes whatever a killed maintainer has left.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from rolloutd.config import Output
from rolloutd.formats.metadata import RowRange
from rolloutd.table.rows import RowSet
from rolloutd.upkeep.inventory import StoredFile, rows_of

# Retention removes whole files, so a joined one spans at most this share of each of its limits.
_RETENTION_SHARE = 0.1


class Part(NamedTuple):
    """A file, and those of its rows that are neither dropped nor kept by another file."""

    file: StoredFile
    kept: Sequence[RowRange]

    @property
    def rows(self) -> int:
        return sum(span.stop - span.start for span in self.kept)

    @property
    def is_whole(self) -> bool:
        return tuple(self.kept) == self.file.ranges

    @property
    def first_row(self) -> tuple[str, int]:
        return min((span.log, span.start) for span in self.kept)


@dataclass
class Plan:
    # These files have no row to keep.
    removals: list[StoredFile] = field(default_factory=list)
    # Each of these becomes one file.
    rewrites: list[list[Part]] = field(default_factory=list)
    # These files have rows that are about to go from others, so they must be sound.
    witnesses: list[StoredFile] = field(default_factory=list)

    @property
    def files(self) -> list[StoredFile]:
        """Every file that goes."""
        return self.removals + [part.file for parts in self.rewrites for part in parts]


def plan(files: list[StoredFile], dropped: RowSet, join_to: Output | None = None) -> Plan:
    """Remove dropped and repeated rows. With `join_to`, also join neighbours that fit into one of its files."""
    result = Plan()
    for _, own in groupby(sorted(files, key=_table), _table):
        parts, repeated = _parts(list(own), dropped)
        result.removals += [part.file for part in parts if not part.kept]
        parts = sorted((part for part in parts if part.kept), key=lambda part: part.first_row)
        result.witnesses += [p.file for p in parts if _without(repeated, p.file, p.kept) != list(p.kept)]
        groups = _joined(parts, join_to) if join_to else ([part] for part in parts)
        result.rewrites += [group for group in groups if len(group) > 1 or not group[0].is_whole]
    return result


def _table(file: StoredFile) -> tuple[str, str]:
    return file.kind.folder, file.kind.table_id


def _without(rows: RowSet, file: StoredFile, spans: Sequence[RowRange]) -> list[RowRange]:
    return [part for span in spans for part in rows.missing(file.kind.table_id, span)]


def _parts(files: list[StoredFile], dropped: RowSet) -> tuple[list[Part], RowSet]:
    """A row that several files have stays in the largest, which is the one that has replaced the others."""
    live = [Part(file, _without(dropped, file, file.ranges)) for file in files]
    parts, seen, repeated = [], RowSet(), RowSet()
    for part in sorted(live, key=lambda part: (-part.rows, not part.is_whole, part.file.name)):
        table, kept = part.file.kind.table_id, _without(seen, part.file, part.kept)
        parts.append(Part(part.file, part.file.ranges if tuple(kept) == part.file.ranges else kept))
        if kept != part.kept:
            repeated.update(rows_of([part.file]))
        for span in kept:
            seen.add(table, span)
    return parts, repeated


def _joined(parts: list[Part], output: Output) -> Iterator[list[Part]]:
    group: list[Part] = []
    logs: set[str] = set()
    earlier_logs: set[str] = set()
    rows = size = 0
    max_age, max_size = ((limit or math.inf) * _RETENTION_SHARE for limit in output.retention)
    max_size = min(max_size, output.max_file_size)
    for part in parts:
        fits = rows + part.rows <= output.max_num_samples_per_file and size + part.file.size <= max_size
        if group and not part.file.is_labels:
            fits &= abs(part.file.cut_at - group[0].file.cut_at) <= max_age * 1e9
        if group and not (fits and part.file.kind is group[0].file.kind and _continues(part, logs, earlier_logs)):
            yield group
            earlier_logs |= logs
            group, logs, rows, size = [], set(), 0, 0
        group.append(part)
        logs.update(span.log for span in part.kept)
        rows, size = rows + part.rows, size + part.file.size
    if group:
        yield group


def _continues(part: Part, logs: set[str], earlier_logs: set[str]) -> bool:
    """Whether a file with the rows of these `logs` can take the part.

    Readers order files by their first row, so a file can go on to another log only with that log's earliest rows.
    And `verify` takes each log in a file to follow the one before it, unless it begins at row 0.
    """
    log, start = part.first_row
    if not (new := {span.log for span in part.kept} - logs):
        return True
    is_linked = log in logs or start == 0 or part.file.follows == max(logs)
    return is_linked and min(new) > max(logs) and new.isdisjoint(earlier_logs)
