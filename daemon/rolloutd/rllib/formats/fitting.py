"""A record's columns as rows of a table, whose layout must hold every one of its records."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from rolloutd.columns import layout as layouts
from rolloutd.columns.batch import MAX_ROWS, Batch
from rolloutd.columns.checking import MAX_NESTING, check_layout
from rolloutd.columns.encode import INFO_COLUMNS, TableEncoder, length_of
from rolloutd.columns.infer import infer
from rolloutd.columns.layout import RUN_ID, WRITTEN_AT, Array, Field, Json, Layout, Node, Optional, Ragged, Struct
from rolloutd.columns.module_ids import DEFAULT_POLICY
from rolloutd.columns.numbers import EXACT_IN_FLOAT, Mismatch, as_numbers, cast, summary
from rolloutd.columns.steps import AGENT, EPISODE, STANDARD_FLAGS, STEP, TRUNCATEDS
from rolloutd.errors import ColumnError
from rolloutd.names import shorten
from rolloutd.rllib.formats import values

_MAX_COLUMNS = 4096
_REWARDS = ("rewards", "prev_rewards")
# A record in which one of these has another shape is damaged, or from another environment.
_FIXED_SHAPE = ("obs", "new_obs", "actions", *_REWARDS, *STANDARD_FLAGS)
# Older files lack these columns, and their rows get these values.
_DEFAULTS: dict[str, Any] = {TRUNCATEDS: False} | {name: {} for name in INFO_COLUMNS}
AGENT_INDEX = "agent_index"
_COUNTS = (STEP, EPISODE, AGENT_INDEX)


def prepared(policy: str, raw: Mapping[str, Any], known: Layout | None, budget: values.UnpackBudget) -> dict[str, Any]:
    """A policy's columns as its table takes them. `known` is that table's layout so far."""
    nodes = known.nodes() if known else {}
    columns = values.arrays(values.unpacked(raw, budget), nodes)
    for name in [name for name in columns if str(name).lower() in (RUN_ID, WRITTEN_AT)]:
        free = name
        while free in columns:
            free = f"source_{free}"
        columns[free] = columns.pop(name)
    rows = length_of(columns)
    if rows > MAX_ROWS:
        raise ValueError(f"it has {rows} rows, and the most is {MAX_ROWS}; write smaller batches")
    if not rows:
        return {}
    for name in (*_REWARDS, *STANDARD_FLAGS):
        if name in columns:
            columns[name] = _typed(name, columns[name])
    for name in columns.keys() & _COUNTS:
        columns[name] = _as_integers(columns[name])
    _spread_sequences(columns)
    # Episodes and replays tell agents apart by `agent_id`, and the old stack only numbers them.
    index = columns.get(AGENT_INDEX)
    if isinstance(index, np.ndarray) and (policy != DEFAULT_POLICY or index.any() or AGENT in nodes):
        columns.setdefault(AGENT, index)
    return columns | {
        name: [value] * rows for name, value in _DEFAULTS.items() if name in nodes and name not in columns
    }


def _typed(name: str, column: Any) -> Any:
    """JSON does not tell a reward of 1 from 1.0, and some writers give a flag as 0 or 1."""
    if isinstance(column, dict | tuple):
        return column
    try:
        if name in STANDARD_FLAGS:
            return cast(as_numbers(column), np.dtype(bool))
        numbers = as_numbers([np.nan if row is None else row for row in column] if isinstance(column, list) else column)
        return numbers if numbers.dtype.kind in "fc" else cast(numbers, np.dtype(np.float64))
    except Mismatch as came:
        wanted = "true or false" if name in STANDARD_FLAGS else "numbers"
        raise ValueError(f"column {name!r} holds {wanted}; got {str(came).partition(';')[0]}") from None


def _as_integers(column: Any) -> Any:
    """Some tools write 3 as 3.0, and steps are linked only by integers."""
    if not isinstance(column, np.ndarray) or column.dtype != np.float64:
        return column
    is_whole = (np.abs(column) < EXACT_IN_FLOAT).all() and (column == np.rint(column)).all()
    return column.astype(np.int64) if is_whole else column


def _spread_sequences(columns: dict[str, Any]) -> None:
    """A recurrent policy's batch has its length and first state once a sequence. Each row gets its sequence's."""
    lengths = columns.get("seq_lens")
    if not isinstance(lengths, np.ndarray) or lengths.ndim != 1 or lengths.dtype.kind not in "iu":
        return
    if (lengths < 0).any() or sum(lengths.tolist()) != length_of(columns.get("rewards", columns)):
        return
    for name, column in columns.items():
        if str(name).startswith(("seq_lens", "state_in")) and isinstance(column, np.ndarray):
            columns[name] = np.repeat(column, lengths, axis=0) if len(column) == len(lengths) else column


def layout_of(columns: Mapping[str, Any]) -> Layout:
    layout = _checked(infer(columns, {}))
    for name, node in layout.nodes().items():
        if name in _FIXED_SHAPE and isinstance(node, Ragged) and isinstance(columns[str(name)][0], list):
            raise ValueError(f"the rows of column {name!r} differ in length, or hold more than numbers")
    return layout


@lru_cache(maxsize=256)
def _checked(layout: Layout) -> Layout:
    check_layout(layout, MAX_NESTING, _MAX_COLUMNS)
    return layout


def encode(layout: Layout, columns: Mapping[str, Any]) -> Batch:
    """Raises `ColumnError` rather than change a value."""
    return _encoder(layout).batch(columns)


@lru_cache(maxsize=256)
def _encoder(layout: Layout) -> TableEncoder:
    return TableEncoder(layout, _refuse)


def _refuse(path: str, value: object) -> None:
    raise ColumnError(f"{shorten(path)} is {summary(value)}, which cannot be stored")


@lru_cache(maxsize=256)
def widened(known: Layout, new: Layout) -> Layout:
    """A layout for the records of both. Raises `ValueError`, with the column, where there is none."""
    ours, theirs = known.nodes(), new.nodes()
    fields = []
    for name in ours | theirs:
        one, other = ours.get(name), theirs.get(name)
        if one is None and (name in _DEFAULTS or (name == AGENT and other == ours.get(AGENT_INDEX))):
            one = other
        if one is None or other is None or (node := _joined(one, other, name in _FIXED_SHAPE)) is None:
            here, there = ("absent" if node is None else layouts.describe(node) for node in (other, one))
            raise ValueError(f"column {shorten(name)} is {here} here and {there}")
        fields.append(Field(name, node))
    return _checked(Struct(tuple(fields)))


def _joined(one: Node, other: Node, is_fixed: bool) -> Node | None:
    match one, other:
        case _ if one == other:
            return one
        case Array(), Array() if one.shape == other.shape:
            return layouts.array(_common(one.dtype, other.dtype), one.shape, one.cell)
        case (Optional(), _) | (_, Optional()) | (Json(), _) | (_, Json()):
            # Outside of infos, JSON is what a column of nothing but nulls looks like.
            first, *rest = (n.item if isinstance(n, Optional) else n for n in (one, other) if n != Json())
            item = _joined(first, rest[0], is_fixed) if rest else first
            return None if item is None or (is_fixed and Json() in (one, other)) else Optional(item)
        case Struct(), Struct() if one.form == other.form and one.nodes().keys() == other.nodes().keys():
            others = other.nodes()
            nodes = {key: _joined(node, others[key], is_fixed) for key, node in one.nodes().items()}
            fields = tuple(Field(key, node) for key, node in nodes.items() if node is not None)
            return Struct(fields, one.form) if len(fields) == len(nodes) else None
        case Array(), Array() if is_fixed:
            return None
    items = _item(one), _item(other)
    item = None if items[0] is None or items[1] is None else _joined(items[0], items[1], is_fixed)
    return None if item is None else Ragged(item, one.form if isinstance(one, Ragged) else "list")


def _item(node: Node) -> Node | None:
    """Lists that happen to have one length throughout a record look like an array."""
    if isinstance(node, Array) and node.shape:
        return layouts.array(np.dtype(node.dtype), node.shape[1:])
    return node.item if isinstance(node, Ragged) else None


def _common(one: str, other: str) -> np.dtype[Any]:
    """NumPy alone would choose floats for ids that pass 2^63 in one record and not in the next."""
    return np.dtype(np.uint64) if {one, other} == {"int64", "uint64"} else np.result_type(one, other)
