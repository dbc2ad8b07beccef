"""What a reader can have done to its columns: labels added as columns, and ragged columns padded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import layout as layouts
from rolloutd.columns import steps, trees
from rolloutd.columns.decode import decode, objects
from rolloutd.columns.layout import Array, Layout, Optional, Ragged
from rolloutd.columns.numbers import Mismatch, as_numbers, cast
from rolloutd.columns.steps import EPISODE
from rolloutd.columns.trees import KeyPath
from rolloutd.dataset.files import warn
from rolloutd.dataset.filters import require_label_ids
from rolloutd.dataset.labels import Labels
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.scanning import scan
from rolloutd.dataset.table import Names, Table
from rolloutd.errors import UsageError
from rolloutd.names import shorten

IS_PAD, LENGTH = "_is_pad", "_length"


def label_names(labels: Names, columns: Sequence[str] = ()) -> list[str]:
    names = [labels] if isinstance(labels, str) else labels or []
    if not isinstance(names, Iterable) or not all(isinstance(name, str) for name in names):
        raise UsageError(f'labels is a list of labels\' names, such as ["reward"]; got {shorten(labels)}')
    if taken := [name for name in names if name in columns]:
        raise UsageError(f"the labels {taken} have the names of columns; leave those out of `columns`")
    return list(dict.fromkeys(names))


def label_column(values: list[Any]) -> NDArray[Any]:
    """Numbers of one shape become a plain array, and any other values an array of objects."""
    try:
        return as_numbers(values)
    except Mismatch:
        return objects(values, len(values))


@dataclass(frozen=True)
class Padding:
    """For each ragged leaf to pad, an item that is all padding."""

    fillers: Mapping[KeyPath, NDArray[Any]]

    @classmethod
    def of(cls, pad: Any, layout: Layout) -> "Padding":
        """`pad` is None, one number for every list of arrays in the layout, or a number by dotted name."""
        items = {}
        for at in layouts.tree_leaves(layout) if pad is not None else ():
            node = at.node.item if isinstance(at.node, Optional) else at.node
            if isinstance(node, Ragged) and isinstance(node.item, Array):
                items[at.name] = at.path, node.item
        values = pad if isinstance(pad, Mapping) else dict.fromkeys(items, pad)
        if unknown := [name for name in values if name not in items]:
            raise UsageError(f"cannot pad {shorten(unknown)}; the ragged columns of numbers here are {list(items)}")
        names = {at.name for at in layouts.positions(layout)}
        if taken := [name + suffix for name in values for suffix in (LENGTH, IS_PAD) if name + suffix in names]:
            raise UsageError(f"padding adds the columns {taken}, which the data has already; leave those out")
        return cls({items[name][0]: _filler(name, value, items[name][1]) for name, value in values.items()})

    def apply(self, columns: Columns) -> Columns:
        for path, filler in self.fillers.items():
            columns = _replaced(columns, path, _padded(trees.at(columns, path), filler))
        return columns


def _filler(name: str, value: Any, item: Array) -> NDArray[Any]:
    try:
        number, dtype = as_numbers(value), np.dtype(item.dtype)
        return np.full(item.shape, number if dtype.kind in "fc" else cast(number, dtype), dtype)
    except (Mismatch, ValueError):
        raise UsageError(
            f"column {name!r} holds {item.dtype}, and cannot be padded with {shorten(value)}; "
            f"give a number for each column, as in pad={{{name!r}: 0}}"
        ) from None


def _padded(rows: NDArray[Any], filler: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """The array, its lengths and its flags, by the suffix of their names. A row that is None has the length 0."""
    lengths = np.fromiter((0 if row is None else len(row) for row in rows), np.int64, len(rows))
    is_pad = np.arange(lengths.max(initial=0)) >= lengths[:, None]
    array = np.empty((*is_pad.shape, *filler.shape), filler.dtype)
    array[...] = filler
    for number in np.flatnonzero(lengths).tolist():
        array[number, : lengths[number]] = rows[number]
    return {"": array, LENGTH: lengths, IS_PAD: is_pad}


def _replaced(tree: Any, path: KeyPath, padded: dict[str, NDArray[Any]]) -> Any:
    """The flags go beside the array. A tuple has no names for them, and gets a dict of all three in its place."""
    key, *rest = path
    if isinstance(tree, tuple):
        inner = _replaced(tree[int(key)], tuple(rest), padded) if rest else _replaced({}, ("values",), padded)
        return (*tree[: int(key)], inner, *tree[int(key) + 1 :])
    if rest:
        return tree | {key: _replaced(tree[key], tuple(rest), padded)}
    return tree | {f"{key}{suffix}" if suffix else key: array for suffix, array in padded.items()}


@dataclass(frozen=True)
class Shaping:
    """It has the labels of one table's episodes, so that every batch gives a label in the same type."""

    columns: list[str]
    padding: Padding
    episodes: Mapping[Any, int]
    labels: Mapping[str, NDArray[Any]]

    @classmethod
    def of(cls, table: Table, columns: list[str], labels: Labels, wanted: Names, pad: Any) -> "Shaping":
        padding, ids = Padding.of(pad, table.picked(columns)), set()
        if names := label_names(wanted, columns):
            require_label_ids(table)
            for part in scan(table.chunks, [EPISODE], decode):
                ids.update(steps.as_ids(part[EPISODE]).tolist())
        values = {name: [labels.get(episode, {}).get(name) for episode in ids] for name in names}
        for name in names:
            if lacking := sum(value is None for value in values[name]):
                warn(
                    f"{lacking:,} of {len(ids):,} episodes have no label {name!r}, so it comes as objects, with None "
                    f"for those; to leave them out, use filter(label={{{name!r}: lambda value: value is not None}})"
                )
        by_name = {name: label_column(each) for name, each in values.items()}
        return cls(columns, padding, {episode: number for number, episode in enumerate(ids)}, by_name)

    @property
    def to_read(self) -> list[str]:
        return list(dict.fromkeys([*self.columns, EPISODE])) if self.labels else self.columns

    def apply(self, read: Columns) -> Columns:
        columns = self.padding.apply({name: read[name] for name in self.columns})
        if self.labels:
            numbers = np.fromiter(map(self.episodes.__getitem__, steps.as_ids(read[EPISODE]).tolist()), np.int64)
            columns |= {name: values[numbers] for name, values in self.labels.items()}
        return columns
