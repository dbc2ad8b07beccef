"""A slot is a sample's place in each of a buffer's arrays."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Slots: TypeAlias = NDArray[np.int64]

# In place of a slot or an id.
NONE = -1


def grown(array: NDArray[Any], size: int) -> NDArray[Any]:
    """A copy with room for `size` rows."""
    larger = np.empty((size, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


def numbered(values: NDArray[Any]) -> NDArray[np.int64]:
    """A number for each value, from 0 and with no gaps, the same for equal values."""
    if values.dtype != object:
        return np.unique(values, return_inverse=True)[1]
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values.tolist()], np.int64)
