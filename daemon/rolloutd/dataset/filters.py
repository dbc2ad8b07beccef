"""Conditions on rows. Each takes a table and the labels, and gives the table with fewer rows."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import msgspec
import numpy as np

from rolloutd.columns import selection, steps, tagged, trees
from rolloutd.columns.batch import Batch
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import RUN_ID, Json, Optional
from rolloutd.columns.steps import AGENT, EPISODE, IdSet, Mask
from rolloutd.dataset.files import DataFile, warn
from rolloutd.dataset.labels import Labels
from rolloutd.dataset.modules import title
from rolloutd.dataset.scanning import scan
from rolloutd.dataset.table import Table
from rolloutd.errors import UsageError
from rolloutd.formats.metadata import Run
from rolloutd.names import shorten

Filter: TypeAlias = Callable[[Table, Labels], Table]

_CHOICES = (list, tuple, Set, ValuesView, range, np.ndarray)


def apply(filters: Sequence[Filter], tables: dict[str, Table], labels: Labels) -> dict[str, Table]:
    check_keys(filters, [file for table in tables.values() for file in table.files])
    for narrow in filters:
        tables = {name: narrow(table, labels) for name, table in tables.items()}
    return tables


def check_keys(filters: Sequence[Filter], files: Sequence[DataFile]) -> None:
    """Warn of the metadata keys that no run has. It takes all files, because filters see only some at a time."""
    for narrow in filters if files else ():
        if isinstance(narrow, RunFilter):
            narrow.metadata.check(run.metadata for run in _runs(files))


def required(filters: Sequence[Filter]) -> list[str]:
    """The columns that every row which passes the filters has."""
    return [narrow.column for narrow in filters if isinstance(narrow, Having)]


def cutting(filters: Sequence[Filter]) -> list[str]:
    """The columns by which the filters may leave out some of an agent's steps in an episode, and keep others."""
    columns = (narrow.column for narrow in filters if isinstance(narrow, Having | ColumnFilter))
    return [column for column in columns if column not in (EPISODE, AGENT, RUN_ID)]


def readable(run: Run) -> Run:
    """A file's entry for a run, with its metadata's tags turned back into values."""
    return msgspec.structs.replace(run, metadata=tagged.from_plain(run.metadata))


def keep(table: Table, column: str, test: Callable[[Any], Mask]) -> Table:
    columns = scan(table.chunks, [column], decode)
    return table.only([chunk.narrowed(test(got[column])) for chunk, got in zip(table.chunks, columns, strict=True)])


def require_label_ids(table: Table) -> None:
    if not steps.label_id_kinds(table.layout.nodes().get(EPISODE)):
        raise UsageError(f"labels belong to episodes, and the dataset has no integer or text column {EPISODE!r}")


def can_discard(table: Table, hidden: IdSet) -> bool:
    kinds = steps.label_id_kinds(table.layout.nodes().get(EPISODE))
    return can_find_discards(hidden, kinds, title(table.files[0].metadata.table))


def can_find_discards(hidden: IdSet, kinds: set[str], where: str) -> bool:
    """Whether there are episodes to hide and ids of these kinds can find them. It warns if only the ids lack."""
    can_find = not hidden.kinds.isdisjoint(kinds)
    if hidden and not can_find:
        problem = f"{where} has no {' or '.join(sorted(hidden.kinds))} column {EPISODE!r} to find them by"
        warn(f"episodes are labelled discard=True, but {problem}, so their rows stay; leave them out with a filter")
    return can_find


def without_discarded(table: Table, labels: Labels) -> Table:
    hidden = labels.hidden
    return keep(table, EPISODE, lambda ids: ~hidden.matches(ids)) if can_discard(table, hidden) else table


class _Conditions:
    """Conditions on a run's metadata or an episode's labels: a function of the whole dict, or wanted values by key."""

    def __init__(self, argument: str, owner: str, wanted: Any) -> None:
        if not (wanted is None or callable(wanted) or isinstance(wanted, Mapping)):
            raise UsageError(
                f"{argument} is a dict of wanted values, or a function of the whole dict; got {shorten(wanted)}"
            )
        self._wanted = {} if wanted is None else wanted
        self._problem = f"no {owner} so far has the {argument} key"
        self._unchecked = [] if callable(wanted) else list(self._wanted)

    def check(self, candidates: Iterable[Mapping[str, Any]]) -> None:
        """Warn of the keys that no candidate has. Only the first call does, since a follower filters file by file."""
        keys, self._unchecked = self._unchecked, []
        known: set[str] = set()
        for values in candidates if keys else ():
            known.update(with_nested(values))
            if known.issuperset(keys):
                return
        for key in (key for key in keys if key not in known):
            nearest = difflib.get_close_matches(str(key), known, cutoff=0)
            advice = f"the nearest keys are {shorten(nearest, 200)}" if nearest else "none has any key"
            warn(f"{self._problem} {shorten(key)}, so no rows match; {advice}")

    def match(self, values: Mapping[str, Any]) -> bool:
        if callable(self._wanted):
            return bool(self._wanted(values))
        if not values.keys() >= self._wanted.keys():
            values = with_nested(values)
        return all(key in values and _is(values[key], wanted) for key, wanted in self._wanted.items())


def with_nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values, and each one inside them under its dotted path. A key that itself has a dot comes first."""
    paths = (path[:depth] for path, _ in trees.leaves_with_paths(values) for depth in range(2, len(path) + 1))
    return {".".join(map(str, path)): trees.at(values, path) for path in paths} | dict(values)


def _is(value: Any, wanted: Any) -> bool:
    if callable(wanted):
        return bool(wanted(value))
    choices: list[Any] = [wanted, *wanted] if isinstance(wanted, _CHOICES) else [wanted]
    if isinstance(value, np.integer | np.ndarray) and value.size == 1 and value.dtype.kind in "iu":
        value, choices = value.item(), [steps.as_id(choice) for choice in choices]
    if isinstance(value, np.generic) and isinstance(wanted, _CHOICES):
        choices = list(wanted)  # NumPy would compare the number with each item of the whole list
    if isinstance(value, np.floating):  # NumPy 1 would compare a float32 with 0.1 as a float64
        with np.errstate(over="ignore"):
            choices = [type(value)(choice) if type(choice) is float else choice for choice in choices]
    is_array = isinstance(value, np.ndarray)
    return any(np.array_equal(value, c) if is_array or isinstance(c, np.ndarray) else value == c for c in choices)


def _runs(files: Iterable[DataFile]) -> Iterable[Run]:
    return map(readable, {run.id: run for file in files for run in file.metadata.runs}.values())


class RunFilter:
    def __init__(self, run: Any, metadata: Any) -> None:
        self.metadata = _Conditions("metadata", "run", metadata)
        self._is_chosen = (lambda _: True) if run is None else run
        if not callable(self._is_chosen):
            ids = [getattr(one, "id", one) for one in (run if isinstance(run, _CHOICES) else [run])]
            if not all(isinstance(one, int | np.integer) for one in ids):
                raise UsageError(f"run is a run, its id, a list of those or a function; got {shorten(run)}")
            numbers = set(map(int, ids))
            self._is_chosen = lambda entry: entry.id in numbers

    def __call__(self, table: Table, labels: Labels) -> Table:
        files = {chunk.file for chunk in table.chunks}
        chosen = {run.id for run in _runs(files) if self._is_chosen(run) and self.metadata.match(run.metadata)}
        # Footers name their runs, so only the files that have both chosen runs and others are read.
        kinds = {file: {run.id in chosen for run in file.metadata.runs} for file in files}
        mixed = table.only([chunk for chunk in table.chunks if len(kinds[chunk.file]) > 1])
        kept = {(chunk.file, chunk.group): chunk for chunk in keep(mixed, RUN_ID, IdSet(chosen).matches).chunks}
        kept |= {(chunk.file, chunk.group): chunk for chunk in table.chunks if kinds[chunk.file] == {True}}
        return table.only([kept[key] for chunk in table.chunks if (key := (chunk.file, chunk.group)) in kept])


def by_label(wanted: Any) -> Filter:
    conditions = _Conditions("label", "episode", wanted)

    def narrow(table: Table, labels: Labels) -> Table:
        require_label_ids(table)
        conditions.check(labels.values())

        def test(column: Any) -> Mask:
            ids = steps.as_ids(column)
            distinct = set(ids.tolist()) if ids.dtype == object else np.unique(ids).tolist()
            return IdSet(id_ for id_ in distinct if conditions.match(labels.get(id_, {}))).matches(ids)

        return keep(table, EPISODE, test)

    return narrow


@dataclass(frozen=True)
class Having:
    """Keeps the rows in which a column is not None, and makes that column plain."""

    column: str

    def __call__(self, table: Table, labels: Labels) -> Table:
        node = table.layout.nodes().get(self.column)
        if node is None and table.has(self.column):
            (root,) = selection.columns_of(table.layout, [self.column])
            table = Having(str(root))(table, labels)
            may_lack = isinstance(table.picked([self.column]).fields[0].node, Optional | Json)
            return keep(table, self.column, steps.present) if may_lack else table
        if node is None:
            return table.only([]).expecting([self.column])
        if not isinstance(node, Optional | Json):
            return table
        # Footers tell which files have the column in every row or in none, so only the others are read.
        stored = {file: file.metadata.layout.nodes().get(self.column) for file in {c.file for c in table.chunks}}
        mixed = [chunk for chunk in table.chunks if isinstance(stored[chunk.file], Optional | Json)]
        masks = dict(zip(mixed, scan(mixed, [self.column], _present), strict=True))
        kept = table.only([c.narrowed(masks[c]) if c in masks else c for c in table.chunks if stored[c.file]])
        return kept.with_columns({self.column: node.item}) if isinstance(node, Optional) else kept


def _present(batch: Batch) -> Mask:
    """Which rows of a batch of one column are not None."""
    if isinstance(batch.layout.fields[0].node, Optional):
        return np.asarray(batch.buffers[0], bool)
    (values,) = decode(batch).values()
    return steps.present(values)


def warn_of_unknown(column: str, tables: Iterable[Table], outcome: str) -> None:
    tables = list(tables)
    known = list(dict.fromkeys(name for table in tables for name in table.names()))
    if known and not any(table.has(column) for table in tables):
        warn(f"no file so far has the column {shorten(column)}, so {outcome}; the files have {known}")


@dataclass(frozen=True)
class ColumnFilter:
    column: str
    narrow: Filter

    def __call__(self, table: Table, labels: Labels) -> Table:
        return self.narrow(table, labels)


def by_column(name: str, wanted: Any) -> Filter:
    choices = list(wanted) if isinstance(wanted, _CHOICES) else [wanted]
    are_numbers = cache(lambda: np.array(choices).dtype.kind in "biufc")
    ids = cache(lambda: IdSet(np.array(choices, object).flat))

    def test(column: Any, rows: int) -> Mask:
        if callable(wanted):
            mask = np.asarray(wanted(column))
        elif not isinstance(column, np.ndarray) or column.size != rows:
            raise UsageError(f"column {name!r} has several values a row; filter it with a function of the column")
        elif column.dtype == object:
            mask = np.fromiter((_is(value, wanted) for value in column), bool, rows)
        elif not are_numbers():
            raise UsageError(f"column {name!r} holds {column.dtype.name}, which cannot equal {shorten(wanted)}")
        elif column.dtype.kind in "iu":
            mask = ids().matches(column)
        else:
            # 0.1 means the float32 nearest to it, as it does in `column == 0.1`.
            mask = np.isin(column.reshape(rows), np.array(choices, column.dtype if column.dtype.kind == "f" else None))
        if mask.shape != (rows,) or mask.dtype != bool:
            raise UsageError(f"a filter on {name!r} must give one bool a row; got {mask.dtype}{list(mask.shape)}")
        return mask

    def narrow(table: Table, labels: Labels) -> Table:
        columns = scan(table.chunks, table.names(name), decode)
        pairs = zip(table.chunks, columns, strict=True)
        try:
            return table.only([chunk.narrowed(test(got[name], chunk.rows)) for chunk, got in pairs])
        except Exception as error:
            if table.is_optional(name):
                error.add_note(
                    f"Column {name!r} is optional, so it comes as an array of objects, with None where a row lacks it. "
                    f"To filter plain arrays, call having({name!r}) first."
                )
            raise

    return ColumnFilter(name, narrow)
