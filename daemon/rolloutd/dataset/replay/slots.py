"""A slot is a sample's place in each of a buffer's arrays."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Slots: TypeAlias = NDArray[np.int64]

# This stands for no slot, or no id.
NONE = -1


def grown(array: NDArray[Any], size: int, fill: Any = None) -> NDArray[Any]:
    """A copy with room for `size` rows. The new ones hold `fill`, if that is given."""
    larger = np.empty((size, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    if fill is not None:
        larger[len(array) :] = fill
    return larger
