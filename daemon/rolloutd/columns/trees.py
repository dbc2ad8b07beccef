"""Columns as callers see them: arrays, or dicts and tuples of columns, all of one length."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def leaves(column: Any) -> Iterator[NDArray[Any]]:
    if isinstance(column, dict | tuple):
        for inner in column.values() if isinstance(column, dict) else column:
            yield from leaves(inner)
    else:
        yield column


def concat(columns: Sequence[Any]) -> Any:
    """The rows of all. A single one is returned as it is."""
    first = columns[0]
    if len(columns) == 1:
        return first
    if isinstance(first, dict):
        return {key: concat([column[key] for column in columns]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(concat, zip(*columns, strict=True)))
    return np.concatenate(columns)


def take(column: Any, rows: NDArray[np.integer]) -> Any:
    """A copy of the given rows. `take` is several times faster than indexing where rows are short."""
    if isinstance(column, dict):
        return {key: take(inner, rows) for key, inner in column.items()}
    if isinstance(column, tuple):
        return tuple(take(inner, rows) for inner in column)
    return column.take(rows, axis=0)
