"""What can be drawn from a buffer as it is now."""

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.steps import Mask
from rolloutd.dataset.replay.links import Links
from rolloutd.dataset.replay.slots import NONE, Slots, grown

# Each length's list of starts is about as large as a column.
_MAX_WINDOW_LENGTHS = 4
# A live replay lists what it can draw only where fewer than one in this many tries would succeed.
_MAX_TRIES = 32


class Reach:
    """A row is drawable if it is a whole transition. Spans and windows consist of drawable rows only.

    A draw picks from a list of what can be drawn, and making that list passes over all rows. A live replay changes
    too often for that. It draws from all slots, and draws again in place of those that will not do.

    Attributes:
        onward: For each slot, that of the next step if both are drawable, or else its own.
        ids: The ids from the oldest sample that is held to the newest.
    """

    def __init__(self, capacity: int, is_live: bool) -> None:
        self._capacity = capacity
        self._is_live = is_live
        self._is_held: Mask = np.empty(0, bool)
        self.drawable: Mask = np.empty(0, bool)
        self.onward: Slots = np.empty(0, np.int64)
        self.held = self.count = 0
        self.ids = range(0)
        self._starts: dict[int, Slots] = {}

    def grow(self, size: int) -> None:
        self._is_held, self.drawable = grown(self._is_held, size, False), grown(self.drawable, size, False)
        self.onward = grown(self.onward, size)

    def update(self, slots: Slots, is_held: Mask, drawable: Mask, links: Links | None, added: int) -> None:
        """`slots` are distinct, and include all whose own state or whose link to the next step has changed."""
        self.held += int(np.count_nonzero(is_held)) - int(np.count_nonzero(self._is_held[slots]))
        self.count += int(np.count_nonzero(drawable)) - int(np.count_nonzero(self.drawable[slots]))
        self._is_held[slots], self.drawable[slots], self.onward[slots] = is_held, drawable, slots
        if links is not None:
            slots = np.concatenate([slots, links.before(slots)])
            following = links.next[slots]
            goes_on = self.drawable[slots] & (following != NONE) & self.drawable[following]
            self.onward[slots] = np.where(goes_on, following, slots)
        self.ids, self._starts = range(self._oldest_held(added), added), {}

    def _oldest_held(self, added: int) -> int:
        first, step = max(self.ids.start, added - self._capacity), 16
        while first < added:
            if (is_held := self._is_held[np.arange(first, min(first + step, added)) % self._capacity]).any():
                return first + int(is_held.argmax())
            first, step = first + step, 2 * step
        return added

    def uniform(self, rng: np.random.Generator, count: int) -> Slots:
        """Drawable slots, of which there must be some."""
        if self.count == min(self.ids.stop, self._capacity):
            return rng.integers(self.count, size=count)
        starts = self.window_starts(rng, count, 1)
        assert starts is not None
        return starts

    def window_starts(self, rng: np.random.Generator, count: int, length: int) -> Slots | None:
        """Draw slots at which `length` consecutive steps begin. None if there are none."""
        found = np.empty(0, np.int64)
        tried = 0
        while self._is_live and len(found) < count and tried < _MAX_TRIES * (len(found) + 8):
            slots = rng.integers(self.ids.start, self.ids.stop, size=2 * (count - len(found)) + 8) % self._capacity
            found, tried = np.concatenate([found, slots[self._can_begin(slots, length)]]), tried + len(slots)
        if len(found) >= count:
            return found[:count]
        starts = self._all_starts(length)
        return starts[rng.integers(len(starts), size=count)] if len(starts) else None

    def _can_begin(self, slots: Slots, length: int) -> Mask:
        at = slots
        for _ in range(length - 2):
            at = self.onward.take(at)
        return self.drawable.take(slots) if length == 1 else np.asarray(self.onward.take(at) != at)

    def _all_starts(self, length: int) -> Slots:
        if length not in self._starts:
            if len(self._starts) >= _MAX_WINDOW_LENGTHS:
                del self._starts[next(iter(self._starts))]
            self._starts[length] = np.flatnonzero(self.drawable if length == 1 else self._can_go(length - 1))
        return self._starts[length]

    def _can_go(self, steps: int) -> NDArray[np.bool_]:
        """Goes all but one of the steps in jumps that double, and sees who can still move."""
        onward = self.onward[: min(self.ids.stop, self._capacity)]
        at, jump, left = np.arange(len(onward)), onward, steps - 1
        while left:
            if left & 1:
                at = jump.take(at)
            if left := left >> 1:
                jump = jump.take(jump)
        return np.asarray(onward.take(at) != at)
