"""The buffers of a batch as NumPy columns: the inverse of `encode`."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import tagged
from rolloutd.columns.batch import LENGTH, Batch, Flat, offsets
from rolloutd.columns.layout import Array, Bytes, Node, Optional, Ragged, Struct, Text


def decode(batch: Batch) -> dict[str, Any]:
    """Each column as an array, or a dict or tuple of them. Arrays of numbers are views of the buffers."""
    columns: dict[str, Any] = decode_column(batch.layout, iter(batch.buffers), batch.rows)
    return columns


def decode_column(node: Node, buffers: Iterator[Flat], count: int) -> Any:
    if isinstance(node, Struct):
        return _struct(node, [decode_column(field.node, buffers, count) for field in node.fields], count)
    own = next(buffers)
    if isinstance(node, Array):
        return own.view(node.dtype).reshape(count, *node.shape)
    if isinstance(node, Optional):
        present = int(np.count_nonzero(own))
        values = iter(_rows(decode_column(node.item, buffers, present), present))
        return objects((next(values) if there else None for there in own.tolist()), count)
    bounds = offsets(own.view(LENGTH)).tolist()
    if isinstance(node, Ragged):
        return objects(_lists(node, decode_column(node.item, buffers, bounds[-1]), bounds), count)
    data = next(buffers).tobytes()
    cells = (data[start:stop] for start, stop in pairwise(bounds))
    if isinstance(node, Bytes):
        return objects(cells, count)
    if isinstance(node, Text):
        return objects((cell.decode() for cell in cells), count)
    return objects((tagged.loads(cell) if cell else {} for cell in cells), count)


def _struct(node: Struct, columns: list[Any], count: int) -> Any:
    if node.form == "dict":
        return {field.key: column for field, column in zip(node.fields, columns, strict=True)}
    if node.form == "tuple":
        return tuple(columns)
    rows = _rows(tuple(columns), count)
    if node.form == "one_of":
        return objects(((row[0], row[1 + row[0]]) for row in rows), count)
    from gymnasium.spaces import GraphInstance

    return objects((GraphInstance(*row) for row in rows), count)


def _lists(node: Ragged, items: Any, bounds: list[int]) -> Iterator[Any]:
    if node.form == "stacked" or isinstance(node.item, Array):
        return (select(items, slice(start, stop)) for start, stop in pairwise(bounds))
    rows = _rows(items, bounds[-1])
    container = tuple if node.form == "tuple" else list
    return (container(rows[start:stop]) for start, stop in pairwise(bounds))


def select(column: Any, rows: Any) -> Any:
    """Index every array of a column, which may be a dict or tuple of columns."""
    if isinstance(column, dict):
        # This runs for every batch that a reader gives, so a plain array is spared the call.
        return {key: value[rows] if type(value) is np.ndarray else select(value, rows) for key, value in column.items()}
    if isinstance(column, tuple):
        return tuple(select(value, rows) for value in column)
    return column[rows]


def _rows(column: Any, count: int) -> list[Any]:
    return list(column) if isinstance(column, np.ndarray) else [select(column, row) for row in range(count)]


def objects(values: Iterable[Any], count: int) -> NDArray[np.object_]:
    return np.fromiter(values, object, count)
