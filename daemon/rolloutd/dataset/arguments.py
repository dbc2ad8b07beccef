"""Checks of what callers give a reader."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.errors import UsageError
from rolloutd.names import shorten

_WHOLE = (int, np.integer)
_REAL = (float, int, np.floating, np.integer)


def is_whole(value: object) -> bool:
    return isinstance(value, _WHOLE) and not isinstance(value, bool)


def whole(name: str, value: Any, least: int = 1) -> int:
    if not is_whole(value) or value < least:
        raise UsageError(f"{name} is a whole number, at least {least}; got {shorten(value)}")
    return int(value)


def real(name: str, value: Any, most: float = math.inf) -> float:
    if not isinstance(value, _REAL) or not 0 <= value <= most or value == math.inf:
        bounds = "at least 0" if most == math.inf else f"from 0 to {most}"
        raise UsageError(f"{name} is a number, {bounds}; got {shorten(value)}")
    return float(value)


def updates(ids: Any, priorities: Any, issued: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """A replay's ids and their priorities, as flat arrays of one length. Every id is below `issued`."""
    try:
        ids, priorities = np.asarray(ids).ravel(), np.asarray(priorities, np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"ids and priorities are arrays of numbers on the CPU, with no gradient: {error}") from error
    if len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= issued):
        raise UsageError(f"this replay has drawn no samples with the ids {shorten(ids)}; give a batch's `ids`")
    if priorities.ndim and priorities.size != len(ids):
        raise UsageError(f"got {priorities.size} priorities for {len(ids)} ids; give one an id, or one number for all")
    if not np.isfinite(priorities).all():
        raise UsageError("a priority is NaN or infinite, so none was changed; see whether training has diverged")
    return ids.astype(np.int64), np.broadcast_to(priorities.ravel(), ids.shape)
