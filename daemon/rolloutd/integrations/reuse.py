"""Final observations that a reset may have written over.

Neither gymnasium nor SB3 copies a final observation before it resets the environment, so one that reuses its
array shows the next episode's first observation in its place. Equal values prove nothing: an episode may end
where the next begins. Proof takes the environment's own objects, and only `SyncVectorEnv` keeps those.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv

from rolloutd.integrations.batches import are_equal


class Reuse:
    """`base` is the unwrapped environment. In each method, `previous` is our copy of the row's `obs`."""

    def __init__(self, base: Any = None) -> None:
        self._base = base if isinstance(base, SyncVectorEnv) else None
        self._earlier: list[Any] = []
        self._proven: set[int] = set()
        self._finals_survive = False

    def before_step(self) -> None:
        if self._base:
            self._earlier = list(self._own_observations())

    def is_overwritten(self, index: int, given: Any, previous: Any) -> bool:
        """Whether the last step and the reset both returned memory that the environment is known to write to."""
        if not self._earlier:
            return False
        first, is_proven = self._own_observations()[index], index in self._proven
        if found := _is_rewritten(self._earlier[index], given, first, previous, is_proven):
            self._proven.add(index)
        return found

    def is_suspect(self, given: Any, final: Any, first: Any, previous: Any) -> bool:
        """Whether the final observation looks overwritten. After one that does not, none is suspected any more."""
        if self._finals_survive or not _is_mutable(given):
            return False
        self._finals_survive = not are_equal(final, first)
        return not self._finals_survive and not are_equal(final, previous)

    def _own_observations(self) -> Any:
        return getattr(self._base, "_env_obs", ())


def _is_rewritten(earlier: Any, final: Any, first: Any, previous: Any, is_proven: bool) -> bool:
    """Compare the observations part by part, because a shared constant, such as a goal, does no harm."""
    if isinstance(final, np.ndarray):
        is_shared = all(isinstance(other, np.ndarray) and np.shares_memory(final, other) for other in (earlier, first))
    else:
        is_shared = isinstance(final, Mapping | list) and earlier is final is first
    if is_shared:
        return is_proven or not are_equal(final, previous)
    before, last, after, copy = map(_parts, (earlier, final, first, previous))
    keys = last.keys() & before.keys() & after.keys() & copy.keys()
    return any(_is_rewritten(before[key], last[key], after[key], copy[key], is_proven) for key in keys)


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    return dict(enumerate(value)) if isinstance(value, tuple | list) else {}


def _is_mutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_mutable, value))
    return isinstance(value, np.ndarray | Mapping | list)
