"""A record's columns, whether packed, listed or a value a row, as arrays and as dicts and tuples of arrays.

What makes no array, such as text, infos and rows of uneven length, stays a list with a value a row.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from rolloutd.columns.encode import INFO_COLUMNS
from rolloutd.columns.layout import Node, Struct
from rolloutd.columns.numbers import EXACT_IN_FLOAT, NUMERIC_KINDS, Mismatch, as_numbers, summary
from rolloutd.columns.steps import END_FLAGS, EPISODE, REWARDS, STEP, TERMINATEDS, TRUNCATEDS
from rolloutd.names import shorten
from rolloutd.rllib.formats.entries import MALFORMED, OtherFormatError
from rolloutd.rllib.formats.packed import is_packed, is_packed_by_arrow, unpack
from rolloutd.rllib.formats.unpickle import PickleError

_T = TypeVar("_T")

MAX_RECORD_BYTES = 1 << 30
# These columns have one number a step, so their length is the number of rows.
SCALAR_COLUMNS = (REWARDS, *END_FLAGS, STEP)
_BYTES_AN_OBJECT = 64


class UnpackBudget:
    """Bounds the memory that all the unpacked values of one record take together."""

    def __init__(self, limit: int | None = None) -> None:
        self._left = self._limit = limit or MAX_RECORD_BYTES

    def charge(self, value: _T) -> _T:
        waiting: list[Any] = [value]
        while waiting and self._left >= 0:
            part = waiting.pop()
            self._left -= _BYTES_AN_OBJECT
            if isinstance(part, np.ndarray):
                self._left -= part.nbytes
                waiting += part.flat if part.dtype == object else ()
            elif isinstance(part, str | bytes):
                self._left -= len(part)
            elif isinstance(part, dict | list | tuple):
                waiting += part.values() if isinstance(part, dict) else part
        if self._left < 0:
            raise ValueError(f"it unpacks to over {self._limit >> 20} MiB; write smaller batches")
        return value


def unpacked(columns: Mapping[str, Any], budget: UnpackBudget) -> dict[str, Any]:
    """Unpack every column, and give the old `dones` its present name."""
    result = {}
    for name, values in columns.items():
        try:
            key = TERMINATEDS if name == "dones" and TERMINATEDS not in columns else name
            result[key] = unpack_column(values, budget)
            if key != name and TRUNCATEDS in columns:
                # A step that is done and truncated has not terminated.
                truncated = unpack_column(columns[TRUNCATEDS], budget)
                result[key] = np.logical_and(result[key], np.logical_not(truncated))
        except OtherFormatError:
            raise
        except MALFORMED as error:
            raise ValueError(f"column {shorten(name)} cannot be unpacked: {error}") from error
    return result


def unpack_column(values: Any, budget: UnpackBudget) -> Any:
    """A column may be packed whole, row by row, or both."""
    if isinstance(values, str | bytes):
        try:
            values = budget.charge(unpack(values))
        except PickleError:
            if is_packed(values):
                raise
            _refuse_arrow(values)
            return values
    is_rows = isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim == 1)
    if is_rows and len(values) and isinstance(values[0], str | bytes):
        rows = values if isinstance(values, list) else values.tolist()
        # Text may hold a packed value by chance. A damaged one among packed rows still starts as they do.
        if all(isinstance(row, str | bytes) and row[:5] == rows[0][:5] for row in rows) and any(map(is_packed, rows)):
            return [budget.charge(unpack(row)) for row in rows]
        _refuse_arrow(rows[0])
    return values


def _refuse_arrow(value: object) -> None:
    if is_packed_by_arrow(value):
        raise OtherFormatError(
            "its arrays are packed with pyarrow.serialize and not with pickle, as RLlib did in 2019, and only "
            "the pyarrow of that time reads them; load the file with the Ray that wrote it, and write it again "
            "with a JsonWriter that has compress_columns=[]"
        )


def arrays(columns: Mapping[str, Any], nodes: Mapping[Any, Node]) -> dict[str, Any]:
    """`columns` are unpacked. `nodes` are the types that they had before, which decide what JSON leaves open."""
    scalars = map(columns.get, (*SCALAR_COLUMNS, EPISODE))
    rows = next((len(values) for values in scalars if isinstance(values, list | np.ndarray)), None)
    result = {}
    for name, values in columns.items():
        try:
            is_infos = name in INFO_COLUMNS and isinstance(values, list | np.ndarray)
            result[name] = list(values) if is_infos else _column(values, rows, nodes.get(name))
        except Mismatch as came:
            raise ValueError(f"column {shorten(name)} is {came}") from None
    return result


def _column(values: Any, rows: int | None, node: Node | None) -> Any:
    inner = node.nodes() if isinstance(node, Struct) else {}
    if isinstance(values, Mapping):
        return {key: _column(part, rows, inner.get(key)) for key, part in values.items()}
    if isinstance(values, tuple) or (isinstance(values, list) and _is_tuple(values, rows, node)):
        if all(isinstance(part, Mapping | tuple | list | np.ndarray) for part in values):
            return tuple(_column(part, rows, inner.get(index)) for index, part in enumerate(values))
        values = list(values)
    if isinstance(values, np.ndarray) and values.ndim:
        return values if values.dtype.kind in NUMERIC_KINDS else stacked(values.tolist())
    if not isinstance(values, list):
        raise Mismatch(f"{summary(values)}, where a list with a value a row belongs, or a packed one")
    return stacked(values)


def _is_tuple(values: list[Any], rows: int | None, node: Node | None) -> bool:
    """JSON has a list for a tuple of columns too. Where that has as many parts as rows, both readings may fit."""
    if rows is None or not may_be_tuple(values, rows):
        return False
    if len(values) != rows:
        return True
    if node is not None:
        return isinstance(node, Struct) and node.form == "tuple"
    return isinstance(stacked(values), list)


def may_be_tuple(values: list[Any], rows: int) -> bool:
    """Whether each item of the list could be a column of this many rows."""
    return bool(values) and all(_has_rows(part, rows) for part in values)


def _has_rows(part: Any, rows: int) -> bool:
    if isinstance(part, Mapping):
        return bool(part) and all(_has_rows(inner, rows) for inner in part.values())
    if not isinstance(part, list) or not part:
        return False
    return len(part) == rows or all(_has_rows(inner, rows) for inner in part)


def stacked(rows: Any) -> Any:
    """A list with a value a row as one column, as far as the rows are alike."""
    if not isinstance(rows, list) or not rows:
        return rows
    first = rows[0]
    if isinstance(first, Mapping):
        if first and all(isinstance(row, Mapping) and row.keys() == first.keys() for row in rows):
            return {key: stacked([row[key] for row in rows]) for key in first}
        return rows
    if isinstance(first, tuple):
        is_alike = first and all(isinstance(row, tuple) and len(row) == len(first) for row in rows)
        return tuple(stacked(list(part)) for part in zip(*rows, strict=True)) if is_alike else rows
    return rows if isinstance(first, str | bytes) else _numbers(rows)


def _numbers(rows: list[Any]) -> Any:
    if _has_text(rows):
        return rows
    try:
        array = np.asarray(rows)
    except ValueError:
        return rows
    if array.dtype == object:
        kinds = set(map(type, array.flat))
        # DatasetWriter's JSON has null for NaN.
        is_floats = float in kinds and kinds <= {float, int, type(None)}
        return array.astype(np.float64) if is_floats else rows
    if array.dtype == np.float64 and not isinstance(rows[0], np.ndarray) and (np.abs(array) >= EXACT_IN_FLOAT).any():
        return as_numbers(rows)
    return array


def _has_text(rows: list[Any]) -> bool:
    """Whether there is text at any depth. NumPy would turn the numbers beside it into text as wide as the longest."""
    level = rows
    while level:
        kinds = set(map(type, level))
        if any(issubclass(kind, str | bytes) for kind in kinds):
            return True
        if np.ndarray in kinds and any(isinstance(row, np.ndarray) and row.dtype.kind in "SUT" for row in level):
            return True
        if kinds.isdisjoint((list, tuple)):
            return False
        level = [item for row in level if isinstance(row, list | tuple) for item in row]
    return False
