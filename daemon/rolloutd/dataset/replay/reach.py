"""What can be drawn from a buffer as it is now."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rolloutd.dataset.replay.slots import NONE, Slots

# Each length's list of starts is about as large as a column.
_MAX_WINDOW_LENGTHS = 4


class Reach:
    """A row is drawable if it is a whole transition. Spans and windows consist of drawable rows only."""

    def __init__(self, held: int, drawable: NDArray[np.bool_], following: Slots | None) -> None:
        self.held = held
        self.drawable = drawable
        self.count = int(np.count_nonzero(drawable))
        self._pool = None if self.count == len(drawable) else np.flatnonzero(drawable)
        self._following = following
        self._starts: dict[int, Slots] = {}

    def uniform(self, rng: np.random.Generator, count: int) -> Slots:
        drawn = rng.integers(self.count, size=count)
        return drawn if self._pool is None else self._pool.take(drawn)

    @cached_property
    def onward(self) -> Slots:
        """For each slot, that of the next step if it is drawable, or else its own."""
        own = np.arange(len(self.drawable))
        if self._following is None:
            return own
        goes_on = self.drawable & (self._following != NONE) & self.drawable[self._following]
        return np.where(goes_on, self._following, own)

    def window_starts(self, length: int) -> Slots:
        """The slots at which `length` consecutive steps begin."""
        if length not in self._starts:
            if len(self._starts) >= _MAX_WINDOW_LENGTHS:
                del self._starts[next(iter(self._starts))]
            self._starts[length] = np.flatnonzero(self.drawable if length == 1 else self._can_go(length - 1))
        return self._starts[length]

    def _can_go(self, steps: int) -> NDArray[np.bool_]:
        """Goes all but one of the steps in jumps that double, and sees who can still move."""
        at, jump, left = np.arange(len(self.onward)), self.onward, steps - 1
        while left:
            if left & 1:
                at = jump.take(at)
            if left := left >> 1:
                jump = jump.take(jump)
        return np.asarray(self.onward.take(at) != at)
