"""The scales of a Box's actions: a policy's own, which RLlib maps from [-1, 1] to the bounds, and the environment's.

RLlib's hooks record the first, and an environment's recorder the second.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import StrEnum
from typing import Any

import numpy as np
from gymnasium import spaces

# In a run's metadata, this key says whether the actions are the policy's own.
ACTIONS_NORMALIZED = "actions_normalized"


class ActionScale(StrEnum):
    ENVIRONMENT = "environment"
    NORMALIZED = "normalized"
    # A writer of ours that did not say.
    UNSTATED = "unstated"
    # RLlib's own writers, which cannot say.
    RLLIB = "rllib"

    @classmethod
    def of(cls, is_normalized: bool | None) -> "ActionScale":
        return cls.UNSTATED if is_normalized is None else cls.NORMALIZED if is_normalized else cls.ENVIRONMENT

    @property
    def is_normalized(self) -> bool | None:
        return {ActionScale.ENVIRONMENT: False, ActionScale.NORMALIZED: True}.get(self)


def are_normalized(runs: Iterable[Mapping[str, Any]]) -> bool | None:
    """Whether actions are normalized, by the metadata of their runs. None unless all runs say so, or all deny it."""
    scales = [run.get(ACTIONS_NORMALIZED) for run in runs]
    return next((scale for scale in (True, False) if scales and all(one is scale for one in scales)), None)


def boxes(space: Any) -> Iterator[spaces.Box]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for inner in space.values() if isinstance(space, spaces.Dict) else space:
            yield from boxes(inner)
    elif isinstance(space, spaces.Box):
        yield space


def is_stretched(box: spaces.Box) -> bool:
    """Whether RLlib maps [-1, 1] to this Box's bounds. It shifts a bounded Box of integers, and leaves all others."""
    return box.is_bounded() and box.dtype in (np.float32, np.float64)


def _is_shifted(box: spaces.Box) -> bool:
    return box.is_bounded() and np.issubdtype(box.dtype, np.integer)


def scales_differ(space: Any) -> bool:
    """Whether it matters on which scale this space's actions are."""
    return any(
        bool((box.low != -1).any() or (box.high != 1).any()) if is_stretched(box) else bool(box.low.any())
        for box in boxes(space)
        if is_stretched(box) or _is_shifted(box)
    )


def to_environment(space: Any, actions: Any) -> Any:
    """What the environment gets for a policy's own actions, in their dtype and by RLlib's arithmetic."""

    def convert(box: spaces.Box, values: Any) -> Any:
        if is_stretched(box):
            return np.clip(box.low + (values + 1.0) * (box.high - box.low) / 2.0, box.low, box.high)
        return box.low + values if _is_shifted(box) else values

    return _map_boxes(lambda box, values: convert(box, values).astype(values.dtype), space, actions)


def to_unit_range(box: spaces.Box, actions: Any) -> Any:
    """A stretched Box's actions, from the environment's units. Where the bounds are equal, any value would do."""
    width = box.high.astype(np.float64) - box.low
    return 2 * (np.asarray(actions, np.float64) - box.low) / np.where(width > 0, width, 1) - 1


def _map_boxes(function: Callable[[spaces.Box, Any], Any], space: Any, column: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _map_boxes(function, space[key], inner) for key, inner in column.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_map_boxes(function, *pair) for pair in zip(space, column, strict=True))
    if isinstance(space, spaces.Box):
        return function(space, column.reshape(len(column), *space.shape)).reshape(column.shape)
    return column
