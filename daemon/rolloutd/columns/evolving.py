"""The layouts that a writer with `evolve` asks for, when its values do not fit the one that it has or was given."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rolloutd.columns import layout as layouts
from rolloutd.columns.declared import Column, is_space
from rolloutd.columns.encode import NarrowColumnError, TableEncoder
from rolloutd.columns.infer import infer
from rolloutd.columns.layout import Array, Field, Layout, Node, Struct
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.errors import ColumnError

MakeEncoder = Callable[[Layout], TableEncoder]


def needed_layout(
    layout: Layout, columns: Mapping[str, Any], propose: Callable[[dict[str, Any]], Layout], make_encoder: MakeEncoder
) -> Layout:
    """The least that `layout` must evolve to take `columns`. `propose` gives the layout of those that are new.

    Raises `ColumnError` where no change that is allowed would do.
    """
    nodes = layout.nodes()
    new = {name: values for name, values in columns.items() if name not in nodes}
    known = [Field(key, _for_values(node, columns[str(key)])) for key, node in nodes.items() if key in columns]
    layout = layouts.merge(layout, Struct((*known, *(propose(new).fields if new else ()))), evolve=True)
    while True:
        try:
            make_encoder(layout).batch(columns)
        except NarrowColumnError as error:
            wider = _promoted(layout, error.path, error.dtype)
            if wider == layout or not layouts.holds(wider, layout):
                raise ColumnError(f"{error}. No wider dtype holds both this value and all earlier ones") from None
            layout = wider
        else:
            return layout


def _for_values(node: Node, values: Any) -> Node:
    is_listed = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    has_none = values is None or (is_listed and any(value is None for value in values))
    return layouts.nullable(node) if has_none else node


def _promoted(layout: Layout, path: str, dtype: np.dtype[Any]) -> Layout:
    """The array at `path` gets a dtype for its own numbers and those of `dtype`. `obs` and `new_obs` stay alike."""
    nodes, (column, dot, rest) = layout.nodes(), path.partition(".")
    is_paired = column in (OBS, NEW_OBS) and nodes.get(OBS) == nodes.get(NEW_OBS)
    paths = {OBS + dot + rest, NEW_OBS + dot + rest} if is_paired else {path}
    names = (at.name for at in layouts.leaves(layout) if isinstance(at.node, Array))

    def promote(node: Node) -> Node:
        if isinstance(node, Array) and next(names) in paths:
            return layouts.array(np.promote_types(node.dtype, dtype), node.shape, node.cell)
        return node

    promoted = layouts.rewrite(promote, layout)
    assert isinstance(promoted, Struct)
    return promoted


def fitting_hint(name: str, values: Any, hint: Any, make_encoder: MakeEncoder) -> Any:
    """The hint for a column's first values. It differs from a space where the values disagree with that."""
    # Under another name, values are held to the very shape of their space, so that a first one keeps its own.
    key = "value" if is_space(hint) else name
    for candidate in _candidates(name, hint):
        try:
            make_encoder(infer({key: values}, {key: candidate})).batch({key: values})
        except ColumnError:
            continue
        return candidate
    return hint


def _candidates(name: str, hint: Any) -> Iterator[Any]:
    if name == "rewards" and isinstance(hint, Column) and hint.shape is None and not hint.ragged:
        yield replace(hint, shape=())  # the first reward may be the one that came in an array
    elif is_space(hint):
        yield hint
        if isinstance(dtype := getattr(hint, "dtype", None), np.dtype) and dtype.name in layouts.ARROW_DTYPES:
            yield Column(dtype)
        yield Column()
