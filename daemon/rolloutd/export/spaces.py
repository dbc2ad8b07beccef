"""Which spaces other libraries know, and a space for data that was recorded without one."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rolloutd.columns.layout import Array, Node, Struct

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# Those that both RLlib and Minari can write down.
PORTABLE = (*NUMERIC, spaces.Text)


def is_made_of(space: Any, leaves: tuple[type, ...]) -> bool:
    """Whether a space is one of `leaves`, or dicts and tuples of them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(is_made_of(inner, leaves) for inner in (space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, leaves)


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
