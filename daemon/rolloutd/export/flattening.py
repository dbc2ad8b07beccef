"""Observations as one float32 vector each, laid out as `gymnasium.spaces.flatten` lays them out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rolloutd.columns.layout import describe
from rolloutd.columns.sparse import OBS
from rolloutd.dataset.table import Table
from rolloutd.errors import UsageError
from rolloutd.export.spaces import NUMERIC, is_made_of, space_of


def checked_space(table: Table) -> Any:
    """The space by which a table's observations are flattened."""
    (name,) = table.names(OBS)
    node = table.layout.nodes()[name]
    if (widest := space_of(node)) is None:
        raise UsageError(f"--flatten takes observations made of arrays of a fixed shape; these are {describe(node)}")
    recorded = table.space("observation")
    return recorded if is_made_of(recorded, NUMERIC) else widest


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
