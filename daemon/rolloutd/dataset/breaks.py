"""Whether a step leads on to another, by their observations."""

from typing import Any

import numpy as np

from rolloutd.columns import tagged, trees
from rolloutd.columns.sparse import NEW_OBS, OBS
from rolloutd.columns.steps import EPISODE, NEW_OBS_MISSING, STEP, Mask
from rolloutd.dataset.files import warn


def observations_differ(new_obs: Any, next_obs: Any, rows: int) -> Mask:
    """The rows whose `new_obs` is not the `obs` of the step that follows.

    Bits are compared, in a dtype that holds both sides, so that NaN equals itself.
    """
    result = np.zeros(rows, bool)
    for path, one in trees.leaves_with_paths(new_obs):
        other = trees.at(next_obs, path)
        if one.dtype == object:
            result |= np.fromiter((tagged.dumps(a) != tagged.dumps(b) for a, b in zip(one, other, strict=True)), bool)
        elif one.size:
            dtype = np.promote_types(one.dtype, other.dtype)
            one, other = (np.ascontiguousarray(part, dtype).reshape(rows, -1).view(np.uint8) for part in (one, other))
            result |= (one != other).any(axis=1)
    return result


def warn_of_breaks(where: str, count: int) -> None:
    warn(
        f"{where} has no {STEP!r} to go by, and after {count:,} of its rows the next "
        f"{OBS!r} is not the row's {NEW_OBS!r}, so spans and windows stop there. Steps may be missing or out "
        f"of order; record {EPISODE!r} and {STEP!r}, or set {NEW_OBS_MISSING!r} where {NEW_OBS!r} is made up"
    )
