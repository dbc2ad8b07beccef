"""A user's transform between stored batches: out as columns, and back as buffers."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rolloutd.columns import steps, trees
from rolloutd.columns.batch import Batch
from rolloutd.columns.checking import MAX_NESTING, check_layout
from rolloutd.columns.declared import Column
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.infer import infer
from rolloutd.columns.layout import RUN_ID, WRITTEN_AT, Field, Layout, Node, Struct
from rolloutd.columns.steps import EPISODE
from rolloutd.dataset.modules import ModuleBatch
from rolloutd.dataset.scanning import writable_columns
from rolloutd.dataset.transforms import build_transform
from rolloutd.errors import ColumnError, UsageError
from rolloutd.formats.metadata import by_run, with_added_columns
from rolloutd.formats.parquet import check_round_trip
from rolloutd.names import shorten

_MAX_COLUMNS = 1 << 16


def encode(layout: Layout, columns: Mapping[str, Any]) -> Batch:
    def refuse(path: str, value: object) -> None:
        raise ColumnError(f"{path} has a value that cannot be stored: {shorten(value)}")

    return TableEncoder(layout, refuse).batch(columns)


class Transform:
    """The first result with rows settles the layout. With a `module`, the transform gets batches by module.

    It gets one run's rows at a time, so whatever it makes of them is that run's.
    """

    def __init__(self, transform: Any, module: str | None) -> None:
        self._function = build_transform(transform)
        self._module = module
        self._layout: Layout | None = None
        self.changes_ids = False

    def __call__(self, batch: Batch) -> Iterator[Batch]:
        for _, rows in by_run(batch):
            if result := self._apply(batch.select(rows)):
                yield result

    def _apply(self, batch: Batch) -> Batch | None:
        given = writable_columns(batch)
        run, times, ids = given[RUN_ID][0], given[WRITTEN_AT].copy(), _ids(given, batch.layout)
        nodes = [(given[str(key)], node) for key, node in batch.layout.nodes().items()]
        result = self._function(given if self._module is None else ModuleBatch({self._module: given}))
        if self._module is not None and isinstance(result, Mapping):
            if self._module not in result:
                raise UsageError(f"the transform gets and gives batches by module, and has left out {self._module!r}")
            result = result[self._module]
        if not isinstance(result, Mapping):
            raise UsageError(f"the transform must return a dict of columns; got {shorten(result)}")
        columns = {name: values for name, values in result.items() if name not in (RUN_ID, WRITTEN_AT)}
        if all(hasattr(leaf, "__len__") and not len(leaf) for leaf in trees.leaves(columns)):
            return None
        self._layout = self._layout or _layout_of(columns, batch.layout, nodes)
        rows = encode(self._layout, columns)
        times = np.asarray(result.get(WRITTEN_AT, times))
        times = times if times.shape == (rows.rows,) else np.full(rows.rows, times.max())
        mapped = with_added_columns(rows, [run], [times], [rows.rows])
        own = _ids(columns, self._layout)
        self.changes_ids |= bool(ids) and not (own and own <= ids)
        return mapped


def _ids(columns: Mapping[str, Any], layout: Layout) -> set[Any]:
    if not steps.holds_ids(layout.nodes().get(EPISODE)):
        return set()
    values = columns[EPISODE]
    return set(steps.as_ids(values).tolist() if isinstance(values, np.ndarray) else map(steps.as_id, values))


def _layout_of(columns: Mapping[str, Any], source: Layout, given: list[tuple[Any, Node]]) -> Layout:
    """`given` has the values that the transform got, by which a column is known under a new name."""
    fields = []
    for name, values in columns.items():
        before = next((node for own, node in given if own is values), source.nodes().get(name))
        fields.append(Field(name, _node(name, values, before)))
    check_layout(layout := Struct(tuple(fields)), MAX_NESTING, _MAX_COLUMNS)
    check_round_trip(layout)
    return layout


def _node(name: str, values: Any, before: Node | None) -> Node:
    """One batch of objects may not show that a column is optional, ragged or JSON, so it keeps a type that fits."""
    if before is not None and any(getattr(leaf, "dtype", object) == np.dtype(object) for leaf in trees.leaves(values)):
        with suppress(ColumnError):
            encode(Struct((Field(name, before),)), {name: values})
            return before
    is_objects = isinstance(values, np.ndarray) and values.dtype == object
    is_ragged = is_objects and all(isinstance(value, np.ndarray) and value.ndim for value in values)
    return infer({name: values}, {name: Column(ragged=True)} if is_ragged else {}).fields[0].node
