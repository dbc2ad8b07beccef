"""Observations as one float32 vector each, laid out as `gymnasium.spaces.flatten` lays them out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rolloutd.columns.layout import Array, Node, Struct, describe
from rolloutd.columns.sparse import OBS
from rolloutd.dataset.table import Table
from rolloutd.errors import UsageError


def space_of(node: Node) -> Any:
    """The widest space that holds a node's values. None unless they are real arrays of a fixed shape."""
    if isinstance(node, Struct) and node.form in ("dict", "tuple"):
        inner: dict[Any, Any] = {field.key: space_of(field.node) for field in node.fields}
        if any(space is None for space in inner.values()):
            return None
        return spaces.Tuple(inner.values()) if node.form == "tuple" else spaces.Dict(inner)
    if not isinstance(node, Array) or (dtype := np.dtype(node.dtype)).kind == "c":
        return None
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, node.shape, dtype.type)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, node.shape, dtype.type)


def checked_space(table: Table) -> Any:
    """The space by which a table's observations are flattened."""
    (name,) = table.names(OBS)
    node = table.layout.nodes()[name]
    if (widest := space_of(node)) is None:
        raise UsageError(f"--flatten takes observations made of arrays of a fixed shape; these are {describe(node)}")
    recorded = table.space("observation")
    return recorded if recorded is not None and _is_standard(recorded) else widest


def _is_standard(space: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_standard, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def flat_space(space: Any) -> Any:
    box: Any = spaces.flatten_space(space)
    with np.errstate(over="ignore"):
        return spaces.Box(box.low.astype(np.float32), box.high.astype(np.float32))


def flatten(space: Any, column: Any) -> NDArray[np.float32]:
    return np.concatenate(list(_parts(space, column)), axis=1, dtype=np.float32)


def _parts(space: Any, column: Any) -> Iterator[NDArray[Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _parts(inner, column[key])
        return
    rows = column.reshape(len(column), -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        for values, start, size in zip(rows.T, np.ravel(space.start).tolist(), sizes.tolist(), strict=True):
            yield values[:, None] == np.arange(start, start + size)
    else:
        yield rows
