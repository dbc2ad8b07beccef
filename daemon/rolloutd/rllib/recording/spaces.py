"""Which of RLlib's spaces a column is in. Its connectors and preprocessors reshape values."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rolloutd.columns import trees
from rolloutd.columns.spaces import kind_of

# A module's possible observation spaces and its possible action spaces, the likeliest first.
Spaces = tuple[Iterable[Any], Iterable[Any]]


def fitting_space(candidates: Iterable[Any], column: Any) -> Any:
    """The first space that fits the column, or None."""
    sample = (column[0], 0) if isinstance(column, list) else (column, 1)
    return next((space for space in candidates if space is not None and _holds(space, *sample)), None)


def have_same_shape(one: Any, other: Any) -> bool:
    """Whether two observations have the same structure, and arrays of the same shape."""
    return _shapes(one) == _shapes(other)


def _shapes(value: Any) -> dict[trees.KeyPath, tuple[int, ...]]:
    leaves = trees.leaves_with_paths(value)
    return {path: (len(leaf),) if isinstance(leaf, list) else getattr(leaf, "shape", ()) for path, leaf in leaves}


def has_box(space: Any) -> bool:
    match kind_of(space):
        case "dict":
            return any(map(has_box, space.spaces.values()))
        case "tuple":
            return any(map(has_box, space.spaces))
    return kind_of(space) == "box"


def _holds(space: Any, value: Any, batch_dimensions: int) -> bool:
    """Compare structure and shape. Bounds are ignored, because policies and filters give values outside them."""
    match kind_of(space):
        case "dict":
            has_keys = isinstance(value, Mapping) and value.keys() == space.spaces.keys()
            return has_keys and all(_holds(space[key], value[key], batch_dimensions) for key in value)
        case "tuple":
            has_parts = isinstance(value, tuple) and len(value) == len(space)
            return has_parts and all(_holds(*pair, batch_dimensions) for pair in zip(space, value, strict=True))
        case "box" | "discrete" | "multi_discrete" | "multi_binary" | "simplex":
            return not isinstance(value, Mapping) and np.shape(value)[batch_dimensions:] == space.shape
        case "text":
            return np.asarray(value).dtype.kind in "OU"
    # RLlib leaves values of the other kinds as they are, or makes one array of numbers of them.
    return not isinstance(value, np.ndarray) or value.dtype.kind == "O"
