"""Values that hold an entry for each environment.

A batch here is an array or a list with an entry for each environment, or a dict or tuple of batches. That is what
`Writer.write` takes, and it leaves no doubt whether a tuple is of fields or, as gymnasium has it, of environments.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from numpy.typing import NDArray

from rolloutd.columns import trees
from rolloutd.columns.foreign import plain, to_numpy
from rolloutd.columns.numbers import is_scalar
from rolloutd.columns.steps import Mask
from rolloutd.errors import UsageError
from rolloutd.integrations.recording import is_nonzero, snapshot


def copy_batch(value: Any, space: Any = None) -> Any:
    """A copy of what a vector environment gives or takes. `space` is that of one environment."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and type(space) is not spaces.Tuple:
        return value.copy()
    if isinstance(value, Mapping):
        return {key: copy_batch(item, _subspace(space, key)) for key, item in plain(value).items()}
    if isinstance(space, spaces.Tuple) and len(value) == len(space):
        return tuple(map(copy_batch, value, space.spaces))
    value = snapshot(value)
    is_rows = isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OUS")
    return list(value) if is_rows else value


def spread(name: str, value: Any, count: int) -> Any:
    """The batch for an extra column, given a value for each environment or one scalar for all."""
    if isinstance(value, Mapping):
        return {key: spread(f"{name}.{key}", item, count) for key, item in plain(value).items()}
    if isinstance(value, tuple) and not all(map(is_scalar, value)):
        return tuple(spread(f"{name}.{index}", item, count) for index, item in enumerate(value))
    if not isinstance(value, list | tuple):
        array = np.asarray(value) if isinstance(value, int | float) else to_numpy(value)
        if array is None:
            return [value] * count
        value = array if array.ndim else np.full(count, array)
    if len(value) != count:
        raise UsageError(f"{name!r} has {len(value)} values; give one for each of {count} environments, or one scalar")
    return list(value) if isinstance(value, tuple) else value


def select(batch: Any, indices: NDArray[np.intp]) -> Any:
    """A batch of the entries at `indices`, which `put` can change without changing `batch`."""
    rows = indices.tolist()
    return trees.map(lambda leaf: [leaf[row] for row in rows] if isinstance(leaf, list) else leaf[indices], batch)


def entry(batch: Any, index: int) -> Any:
    """One environment's value."""
    return trees.map(lambda leaf: leaf[index], batch)


def put(batch: Any, index: int, value: Any) -> bool:
    """Set one environment's value. Returns False, and may spoil the entry, if its structure or shape differs."""
    if isinstance(batch, dict):
        fits = isinstance(value, Mapping) and value.keys() == batch.keys()
        return fits and all(put(item, index, value[key]) for key, item in batch.items())
    if isinstance(batch, tuple):
        fits = isinstance(value, tuple | list | np.ndarray) and len(value) == len(batch)
        return fits and all(put(item, index, part) for item, part in zip(batch, value, strict=True))
    if isinstance(batch, np.ndarray):
        value = np.asarray(value)
        # A final observation comes as its environment gave it, and gets the dtype that all others were given.
        if value.dtype.kind not in "biufc" or value.shape != batch.shape[1:]:
            return False
    batch[index] = value
    return True


def is_rounded(stored: Any, given: Any) -> bool:
    """Whether `put` has changed a number of `given`. `stored` is the entry that it made."""
    if isinstance(stored, dict):
        return any(is_rounded(item, given[key]) for key, item in stored.items())
    if isinstance(stored, tuple):
        return stored is not given and any(map(is_rounded, stored, given))
    is_cast = isinstance(stored, np.ndarray | np.generic) and stored.dtype != np.asarray(given).dtype
    return is_cast and not are_equal(stored, given)


def has_nonzero(batch: Any, which: Mask) -> bool:
    """Whether the entry of any of these environments holds a number other than zero."""
    if isinstance(batch, np.ndarray):
        return any(batch[which].ravel().tolist())
    return any(is_nonzero(entry(batch, index)) for index in np.flatnonzero(which).tolist())


def blank(value: Any, space: Any = None) -> Any:
    """A value with the structure of one environment's `value`: zeros, or empty where the length may vary."""
    if isinstance(space, spaces.OneOf):
        return value[0], blank(value[1], space.spaces[value[0]])
    if isinstance(space, spaces.Sequence):
        return create_empty_array(space.feature_space, 0) if space.stack else ()
    if isinstance(value, Mapping):
        return {key: blank(item, _subspace(space, key)) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [blank(item, _subspace(space, index)) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    return type(value)() if isinstance(value, int | float | str | bytes | np.generic) else None


def are_equal(one: Any, other: Any) -> bool:
    """Compare two batches or two entries. NaN equals NaN."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(are_equal(one[key], other[key]) for key in one)
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(are_equal, one, other))
    return np.array_equal(one, other, equal_nan=np.asarray(one).dtype.kind == np.asarray(other).dtype.kind == "f")


def _subspace(space: Any, key: Any) -> Any:
    """Returns None if the space does not tell, as under a wrapper that changes observations and not their space."""
    if isinstance(space, spaces.Tuple):
        return space.spaces[key] if isinstance(key, int) and key < len(space) else None
    return space.spaces.get(key) if isinstance(space, spaces.Dict) else None
