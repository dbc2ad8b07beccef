"""Conditions on rows. Each takes a table and the labels, and gives the table with fewer rows."""

from collections.abc import Callable, Mapping, Set, ValuesView
from functools import partial
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import tagged
from rolloutd.columns.decode import decode
from rolloutd.columns.labels import DISCARD
from rolloutd.columns.layout import RUN_ID, Array
from rolloutd.dataset.catalog import Labels
from rolloutd.dataset.files import Mask
from rolloutd.dataset.scanning import scan
from rolloutd.dataset.table import EPISODE, Table
from rolloutd.errors import UsageError
from rolloutd.formats.metadata import Run
from rolloutd.names import shorten

Filter: TypeAlias = Callable[[Table, Labels], Table]

_CHOICES = (list, tuple, Set, ValuesView, range, np.ndarray)
_ABSENT = object()


def readable(run: Run) -> Run:
    """A file's entry for a run, with its metadata's tags turned back into values."""
    return msgspec.structs.replace(run, metadata=tagged.from_plain(run.metadata))


def _keep(table: Table, column: str, test: Callable[[Any], Mask]) -> Table:
    columns = scan(table.chunks, [column], decode)
    return table.only([chunk.narrowed(test(got[column])) for chunk, got in zip(table.chunks, columns, strict=True)])


def _has_numbered_episodes(table: Table) -> bool:
    node = table.layout.nodes().get(EPISODE)
    return isinstance(node, Array) and not node.shape


def without_discarded(table: Table, labels: Labels) -> Table:
    hidden = np.array([episode for episode, given in labels.items() if given.get(DISCARD)], np.int64)
    if not len(hidden) or not _has_numbered_episodes(table):
        return table
    return _keep(table, EPISODE, lambda ids: ~np.isin(ids, hidden))


def _matches(values: Mapping[str, Any], wanted: Any) -> bool:
    """`wanted` is a function of the whole dict, or for some keys a value, a list of choices or a function."""
    if callable(wanted):
        return bool(wanted(values))
    return all((value := values.get(key, _ABSENT)) is not _ABSENT and _is(value, want) for key, want in wanted.items())


def _is(value: Any, wanted: Any) -> bool:
    if callable(wanted):
        return bool(wanted(value))
    choices: list[Any] = [wanted, *wanted] if isinstance(wanted, _CHOICES) else [wanted]
    is_array = isinstance(value, np.ndarray)
    return any(np.array_equal(value, c) if is_array or isinstance(c, np.ndarray) else value == c for c in choices)


def by_run(run: Any, metadata: Any) -> Filter:
    _check_conditions("metadata", metadata)
    ids = None
    if run is not None and not callable(run):
        listed = run if isinstance(run, _CHOICES) else [run]
        ids = [getattr(one, "id", one) for one in listed]
        if not all(isinstance(one, int | np.integer) for one in ids):
            raise UsageError(f"run is a run, its id, a list of those or a function; got {shorten(run)}")

    def is_chosen(entry: Run) -> bool:
        if (ids is not None and entry.id not in ids) or (callable(run) and not run(entry)):
            return False
        return metadata is None or _matches(entry.metadata, metadata)

    def narrow(table: Table, labels: Labels) -> Table:
        files = {chunk.file for chunk in table.chunks}
        runs = {entry.id: entry for file in files for entry in file.metadata.runs}
        chosen = {number for number, entry in runs.items() if is_chosen(readable(entry))}
        # Footers name their runs, so only files with both kinds are read.
        kinds = {file: {entry.id in chosen for entry in file.metadata.runs} for file in files}
        mixed = table.only([chunk for chunk in table.chunks if len(kinds[chunk.file]) > 1])
        narrowed = _keep(mixed, RUN_ID, partial(np.isin, test_elements=np.array(list(chosen), np.int64)))
        parts = {(chunk.file, chunk.group): chunk for chunk in narrowed.chunks}
        whole = {(chunk.file, chunk.group): chunk for chunk in table.chunks if kinds[chunk.file] == {True}}
        kept = whole | parts
        return table.only([kept[key] for chunk in table.chunks if (key := (chunk.file, chunk.group)) in kept])

    return narrow


def by_label(wanted: Any) -> Filter:
    _check_conditions("label", wanted)

    def narrow(table: Table, labels: Labels) -> Table:
        if not _has_numbered_episodes(table):
            raise UsageError(f"labels belong to episodes, and the dataset has no integer column {EPISODE!r}")

        def test(ids: NDArray[Any]) -> Mask:
            return np.isin(ids, [id_ for id_ in np.unique(ids).tolist() if _matches(labels.get(id_, {}), wanted)])

        return _keep(table, EPISODE, test)

    return narrow


def _check_conditions(name: str, wanted: Any) -> None:
    if not (wanted is None or callable(wanted) or isinstance(wanted, Mapping)):
        raise UsageError(f"{name} is a dict of wanted values, or a function of the whole dict; got {shorten(wanted)}")


def by_column(name: str, wanted: Any) -> Filter:
    def test(column: Any, rows: int) -> Mask:
        if callable(wanted):
            mask = np.asarray(wanted(column))
        elif not isinstance(column, np.ndarray) or column.ndim > 1:
            raise UsageError(f"column {name!r} has several values a row; filter it with a function of the column")
        elif column.dtype == object:
            mask = np.fromiter((_is(value, wanted) for value in column), bool, rows)
        else:
            mask = np.isin(column, _as_numbers(name, wanted, column.dtype))
        if mask.shape != (rows,) or mask.dtype != bool:
            raise UsageError(f"a filter on {name!r} must give one bool a row; got {mask.dtype}{list(mask.shape)}")
        return mask

    def narrow(table: Table, labels: Labels) -> Table:
        columns = scan(table.chunks, table.names(name), decode)
        pairs = zip(table.chunks, columns, strict=True)
        return table.only([chunk.narrowed(test(got[name], chunk.rows)) for chunk, got in pairs])

    return narrow


def _as_numbers(name: str, wanted: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    choices = np.array(list(wanted) if isinstance(wanted, _CHOICES) else [wanted])
    if choices.dtype.kind not in "biufc":
        raise UsageError(f"column {name!r} holds {dtype.name}, which cannot equal {shorten(wanted)}")
    # 0.1 means the float32 nearest to it, as it does in `column == 0.1`.
    return choices.astype(dtype) if dtype.kind == "f" else choices
