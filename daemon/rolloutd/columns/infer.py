"""The layout that a first batch implies, given what was declared and what the spaces say."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rolloutd.columns import layout as layouts
from rolloutd.columns.checking import MAX_NESTING
from rolloutd.columns.declared import Column, is_space
from rolloutd.columns.encode import INFO_COLUMNS, as_column
from rolloutd.columns.foreign import plain
from rolloutd.columns.layout import Array, Bytes, Field, Json, Layout, Node, Optional, Ragged, Struct, Text, join_path
from rolloutd.columns.numbers import Mismatch, as_array, as_numbers, is_scalar, summary
from rolloutd.errors import ColumnError, LimitError
from rolloutd.names import shorten


def infer(columns: Mapping[str, Any], hints: Mapping[str, Any]) -> Layout:
    """`hints` has a `Column`, a space or a dict of these for some columns."""
    hints = dict(hints)
    for name in INFO_COLUMNS:
        if name in columns:
            hints.setdefault(name, Column("json"))
    rewards = hints.get("rewards")
    is_open = rewards is None or (isinstance(rewards, Column) and rewards.round and rewards.is_unspecified())
    if is_open and _are_python_numbers(columns.get("rewards")):
        # Environments return 0 for "no reward" and 0.5 later on.
        hints["rewards"] = replace(rewards or Column(), dtype=np.float64)
    layout = _dict(columns, hints, "", 0)
    if is_space(hints.get("obs")) and hints["obs"] is hints.get("new_obs"):
        # Each new_obs is the next obs, and many environments give float32 from reset() and float64 from step().
        nodes = layout.nodes()
        wider = {"obs": _widened(nodes["obs"], nodes["new_obs"]), "new_obs": _widened(nodes["new_obs"], nodes["obs"])}
        layout = Struct(tuple(Field(key, wider.get(str(key), node)) for key, node in nodes.items()))
    return layout


def _widened(node: Node, other: Node) -> Node:
    """`node`, with dtypes that also hold the values of `other`."""
    if isinstance(node, Array) and isinstance(other, Array):
        return layouts.array(np.result_type(node.dtype, other.dtype), node.shape)
    if isinstance(node, Struct) and isinstance(other, Struct):
        others = other.nodes()
        fields = (Field(key, _widened(own, others.get(key, own))) for key, own in node.nodes().items())
        return Struct(tuple(fields), node.form)
    return node


def _are_python_numbers(values: Any) -> bool:
    return isinstance(values, list | tuple) and bool(values) and set(map(type, values)) <= {int, float}


def _node(values: Any, hint: Any, path: str, depth: int) -> Node:
    """The node for a column of `values`, which may be an empty list where the hint tells all."""
    if depth > MAX_NESTING + 1:
        raise LimitError(f"column {shorten(path)} is nested past limits.max_nesting; flatten it")
    if isinstance(hint, Column) and hint.plain_node() == Json() and not hint.ragged:
        return Json()
    try:
        values = as_column([None] if values is None else values)
        if isinstance(values, tuple) and values and all(map(is_scalar, values)):
            values = list(values)  # as from zip(*samples)
        if isinstance(values, list):
            values = list(map(plain, values))
        declared_optional = isinstance(hint, Column) and hint.optional
        if declared_optional or (isinstance(values, list) and any(value is None for value in values)):
            return _optional(values, replace(hint, optional=False) if declared_optional else hint, path, depth)
        if isinstance(hint, Column):
            return _declared(values, hint, path, depth)
        if isinstance(hint, dict):
            return _dict(values, hint, path, depth)
        return _observed(values, path, depth) if hint is None else _from_space(values, hint, path, depth)
    except Mismatch as came:
        raise ColumnError(
            f"column {shorten(path)}: expected numbers, arrays, text or bytes, or lists, dicts or tuples "
            f"of them, got {came}"
        ) from None


def _optional(values: Any, hint: Any, path: str, depth: int) -> Node:
    if isinstance(values, list):
        values = [value for value in values if value is not None]
        if not values and (hint is None or (isinstance(hint, Column) and hint.is_unspecified())):
            return Json()  # None says nothing of what will follow, and JSON holds anything
    return Optional(_node(values, hint, path, depth + 1))


def _declared(values: Any, hint: Column, path: str, depth: int) -> Node:
    if hint.ragged:
        return _ragged(values, replace(hint, ragged=False), path, depth)
    if node := hint.plain_node():
        return node
    if hint.is_unspecified():
        return _observed(values, path, depth)
    dtype, shape = hint.dtype, hint.shape
    if dtype is None or shape is None:
        if len(values):
            seen, seen_shape = _numbers(values)
        elif dtype is not None:
            seen, seen_shape = dtype, ()
        else:
            raise _untyped(path)
        dtype, shape = seen if dtype is None else dtype, seen_shape if shape is None else shape
    return layouts.array(dtype, shape, hint.cell)


def _numbers(values: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    stacked = as_numbers(values)
    return stacked.dtype, stacked.shape[1:]


def _observed(values: Any, path: str, depth: int) -> Node:
    if isinstance(values, np.ndarray):
        if values.dtype.name not in layouts.ARROW_DTYPES | layouts.CELL_DTYPES:
            raise Mismatch(f"{summary(values)}; convert it (times to int64)")
        return layouts.array(values.dtype, values.shape[1:])
    if isinstance(values, list) and not values:
        raise _untyped(path)
    first = values[0] if isinstance(values, list) else values
    if isinstance(first, Mapping):
        return _dict(values, {}, path, depth)
    if isinstance(first, tuple):
        if getattr(first, "_fields", None) == layouts.GRAPH_KEYS and isinstance(values, list):
            return _graph(values, None, path, depth)
        return _tuple(values, [None] * len(first), path, depth)
    if isinstance(first, str):
        return Text()
    if isinstance(first, bytes | bytearray | memoryview):
        return Bytes()
    if any(isinstance(value, list) for value in values):
        return _ragged(values, None, path, depth)
    arrays = [as_array(value) for value in values]
    if all(row is not None and row.ndim for row in arrays):
        kinds = {(len(row), row.dtype.kind in "OUST") for row in arrays if row is not None}
        if len(kinds) > 1 or kinds.pop()[1]:
            return _ragged(values, None, path, depth)
    return layouts.array(*_numbers(values))


def _untyped(path: str) -> ColumnError:
    return ColumnError(
        f"column {shorten(path)} has no value in the first batch that shows its type; declare it, "
        f'as in columns={{{shorten(path)}: rolloutd.Column("int64", ragged=True)}}'
    )


def _part(values: Any, key: Any) -> Any:
    """One field of a column, whether that came as a container of columns or as a list of containers."""
    if isinstance(values, Mapping):
        return values.get(key, [])
    if isinstance(values, tuple):
        return values[key] if isinstance(key, int) and key < len(values) else []
    # The encoder refuses the rows that lack the field, and says what was expected of them.
    return [row[key] for row in values if _has(row, key)]


def _has(row: Any, key: Any) -> bool:
    if isinstance(row, Mapping):
        return key in row
    return isinstance(row, tuple | list | np.ndarray) and isinstance(key, int) and key < len(row)


def _dict(values: Any, hints: Mapping[Any, Any], path: str, depth: int) -> Struct:
    first = values[0] if isinstance(values, list) and values else values
    # The sample's own key order wins over that of a space, which sorts its keys.
    keys = dict.fromkeys([*(first if isinstance(first, Mapping) else ()), *hints])
    fields = []
    for key in keys:
        if isinstance(key, bool) or not isinstance(key, str | int | np.integer) or not _is_utf8(str(key)):
            raise ColumnError(f"column {shorten(join_path(path, key))}: a key must be text or an integer")
        node = _node(_part(values, key), hints.get(key), join_path(path, key), depth + 1)
        fields.append(Field(str(key) if isinstance(key, str) else int(key), node))
    return Struct(tuple(fields))


def _is_utf8(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)


def _tuple(values: Any, hints: list[Any], path: str, depth: int) -> Struct:
    nodes = (_node(_part(values, i), hint, join_path(path, i), depth + 1) for i, hint in enumerate(hints))
    return Struct(tuple(Field(i, node) for i, node in enumerate(nodes)), "tuple")


def _ragged(values: Any, hint: Any, path: str, depth: int) -> Ragged:
    rows = [as_column(row) for row in values]
    filled = [row for row in rows if len(row)]
    items: Any = [item for row in filled for item in row]
    if not items:
        items = next((row for row in rows if isinstance(row, np.ndarray)), [])
    form: Any = "tuple" if rows and isinstance(rows[0], tuple) else "list"
    item = _node(items, hint, path, depth + 1)
    return Ragged(item, "list" if isinstance(item, Array) else form)


def _stacked(rows: list[Any], space: Any, path: str, depth: int) -> Ragged:
    first: Any = next((row for row in rows if row is not None), [])
    return Ragged(_node(first, space, path, depth + 1), "stacked")


def _graph(values: Any, space: Any, path: str, depth: int) -> Struct:
    node_space, edge_space = (None, None) if space is None else (space.node_space, space.edge_space)
    nodes, edges, links = (_part(values, i) for i in range(len(layouts.GRAPH_KEYS)))
    if edge_space is None and all(row is None for row in edges):
        edge_space = Column(np.float64)
    link_dtype = next((as_numbers(row).dtype for row in links if row is not None), np.dtype(np.int32))
    fields: tuple[Node, ...] = (
        _stacked(nodes, node_space, join_path(path, "nodes"), depth + 1),
        Optional(_stacked(edges, edge_space, join_path(path, "edges"), depth + 2)),
        Optional(Ragged(layouts.array(link_dtype, (2,)), "stacked")),
    )
    return Struct(tuple(map(Field, layouts.GRAPH_KEYS, fields)), "graph")


def _one_of(values: Any, choices: Any, path: str, depth: int) -> Struct:
    fields = [Field("index", Array("int64"))]
    for number, choice in enumerate(choices):
        seen = [row[1] for row in values if _has(row, 1) and row[0] == number]
        node = _node(seen, choice, join_path(path, number), depth + 2)
        fields.append(Field(number, node if isinstance(node, Optional) else Optional(node)))
    return Struct(tuple(fields), "one_of")


def _from_space(values: Any, space: Any, path: str, depth: int) -> Node:
    from rolloutd.columns.spaces import kind_of

    kind = kind_of(space)
    if isinstance(values, tuple) and kind not in ("tuple", "custom"):
        values = list(values)  # how gymnasium stacks what is no array
    match kind:
        case "box" | "discrete" | "multi_discrete" | "multi_binary" | "simplex":
            return _space_array(values, space)
        case "text":
            return Text()
        case "dict" | "flex_dict":
            return _dict(values, space.spaces, path, depth)
        case "tuple":
            return _tuple(values, list(space.spaces), path, depth)
        case "sequence" if space.stack:
            return _stacked(list(values), space.feature_space, path, depth)
        case "sequence":
            node = _ragged(values, space.feature_space, path, depth)
            return node if isinstance(node.item, Array) else Ragged(node.item, "tuple")
        case "repeated":
            return _ragged(values, space.child_space, path, depth)
        case "graph":
            return _graph(values, space, path, depth)
        case "one_of":
            return _one_of(values, space.spaces, path, depth)
    if isinstance(values, list) and not values:
        known = space.dtype is not None and space.shape is not None and space.dtype.name in layouts.ARROW_DTYPES
        if known:
            return layouts.array(space.dtype, space.shape)
    return _observed(values, path, depth)


def _space_array(values: Any, space: Any) -> Array:
    dtype, shape = np.dtype(space.dtype), tuple(space.shape)
    if len(values) and not isinstance(values, Mapping):
        seen, seen_shape = _numbers(values[:1])
        # Policies give float64 actions for float32 boxes all the time. Store what they gave.
        for given in {as_numbers(row).dtype for row in values} if isinstance(values, list) else {seen}:
            if given.kind == "f" and not np.can_cast(given, dtype):
                dtype = np.result_type(given, dtype)
        if np.prod(seen_shape) == np.prod(shape) == 1:
            shape = seen_shape
    return layouts.array(dtype, shape)
