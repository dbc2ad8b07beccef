"""A column of a space's values as one float32 vector a row."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rolloutd.errors import DatasetError, UsageError
from rolloutd.names import shorten

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def flatten(space: Any, column: Any, *, sort_keys: bool = False) -> NDArray[np.float32]:
    """Each row as `gymnasium.spaces.flatten` lays it out, with discrete parts one-hot.

    Gymnasium follows the order of a `Dict` space. RLlib's preprocessors sort its keys, as `sort_keys` does.
    """
    return np.concatenate(list(_parts(space, column, sort_keys)), axis=1, dtype=np.float32)


def _parts(space: Any, column: Any, sort_keys: bool) -> Iterator[NDArray[Any]]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces) if sort_keys else space.spaces:
            yield from _parts(space[key], column[key], sort_keys)
    elif isinstance(space, spaces.Tuple):
        for inner, part in zip(space, column, strict=True):
            yield from _parts(inner, part, sort_keys)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        dimensions = column.reshape(len(column), len(sizes)).T
        for values, start, size in zip(dimensions, np.ravel(space.start).tolist(), sizes, strict=True):
            one_hot = values[:, None] == np.arange(start, start + size)
            if np.count_nonzero(one_hot) < len(values):
                outside = values[~one_hot.any(axis=1)][0]
                raise DatasetError(f"an observation is outside its space: {outside} is not in {shorten(space)}")
            yield one_hot
    elif isinstance(space, NUMERIC):
        yield column.reshape(len(column), spaces.flatdim(space))
    else:
        raise UsageError(f"{shorten(space)} cannot be flattened; read the observations as they are")
