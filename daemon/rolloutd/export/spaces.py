"""The spaces of an export: which ones other libraries know, flat ones, and one for data recorded without any."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rolloutd.columns.layout import Array, Node, Optional, Struct, describe, fold, is_tree
from rolloutd.columns.spaces import NUMERIC
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.dataset.table import Table
from rolloutd.errors import UsageError

# Both RLlib and Minari can store these spaces.
PORTABLE = (*NUMERIC, spaces.Text)


def is_made_of(space: Any, leaves: tuple[type, ...]) -> bool:
    """Whether a space is one of `leaves`, or dicts and tuples of them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(is_made_of(inner, leaves) for inner in (space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, leaves)


def fits(space: Any, node: Node) -> bool:
    """Whether a column has its space's keys and sizes. A writer that evolves records values that do not."""
    node = node.item if isinstance(node, Optional) else node
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))
        nodes: Any = node.nodes() if isinstance(node, Struct) else {}
        return inner.keys() == nodes.keys() and all(fits(part, nodes[key]) for key, part in inner.items())
    return not isinstance(space, NUMERIC) or (isinstance(node, Array) and node.size == math.prod(space.shape or ()))


def space_of(node: Node) -> Any:
    """The widest space that holds a node's values. None unless they are real arrays of a fixed shape."""
    return fold(_widest, node)


def _widest(node: Node, inner: list[Any]) -> Any:
    if isinstance(node, Struct) and is_tree(node) and all(space is not None for space in inner):
        keys: Any = node.nodes()
        return spaces.Tuple(inner) if node.form == "tuple" else spaces.Dict(dict(zip(keys, inner, strict=True)))
    if not isinstance(node, Array) or (dtype := np.dtype(node.dtype)).kind == "c":
        return None
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, node.shape, dtype.type)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, node.shape, dtype.type)


def space_to_flatten(table: Table, nodes: Mapping[str, Node], recorded: Any) -> Any:
    """The space by which a table's observations are flattened. `nodes` and the `recorded` space are the export's."""
    (name,) = table.names(OBS)
    node = nodes[name]
    if optional := list(filter(table.is_optional, (OBS, NEW_OBS))):
        raise UsageError(
            "--flatten takes observations made of arrays of a fixed shape, and some rows may have none; "
            f"leave those out with --having {','.join(optional)}"
        )
    if (widest := space_of(node)) is None:
        raise UsageError(f"--flatten takes observations made of arrays of a fixed shape; these are {describe(node)}")
    return recorded if is_made_of(recorded, NUMERIC) and fits(recorded, node) else widest


def flat_space(space: Any) -> Any:
    box: Any = spaces.flatten_space(space)
    with np.errstate(over="ignore"):
        return spaces.Box(box.low.astype(np.float32), box.high.astype(np.float32))
