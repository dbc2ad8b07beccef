"""Proportional prioritized replay (Schaul et al., 2016)."""

import numpy as np
from numpy.typing import NDArray

from rolloutd.dataset.replay.reach import Reach
from rolloutd.dataset.replay.slots import Slots, grown
from rolloutd.dataset.replay.sum_tree import SumTree

# A sample with a priority of zero would never be drawn again, and so never get another.
LEAST_PRIORITY = 1e-6
# However large alpha is, masses stay above zero and their sum stays finite.
_MASS_BOUNDS = 1e-150, 1e150
# Building the tree anew costs as much as updating one in this many of its slots.
_REBUILD_SHARE = 32


class Priorities:
    """A slot's mass is its priority to the power of alpha. In the tree, rows that are not drawable have none."""

    # It is built at the first draw, and again when many slots have changed. Version 1's pickles have none.
    _tree: SumTree | None = None

    def __init__(self, alpha: float) -> None:
        self._alpha = alpha
        self._masses: NDArray[np.float64] = np.empty(0)
        self._highest = 1.0

    def grow(self, size: int) -> None:
        self._masses, self._tree = grown(self._masses, size, 0.0), None

    def add(self, slots: Slots) -> None:
        self._masses[slots] = self._highest

    def state(self, used: int) -> NDArray[np.float64]:
        """The slots' masses, and then the highest so far."""
        return np.append(self._masses[:used], self._highest)

    def restore(self, state: NDArray[np.float64]) -> None:
        self._masses[: len(state) - 1], self._highest = state[:-1], float(state[-1])

    def update(self, reach: Reach, slots: Slots, priorities: NDArray[np.float64]) -> None:
        with np.errstate(over="ignore", under="ignore"):
            masses = np.clip(np.maximum(np.abs(priorities), LEAST_PRIORITY) ** self._alpha, *_MASS_BOUNDS)
        self._masses[slots] = masses
        self._highest = float(masses.max(initial=self._highest))
        self.follow(reach, slots)

    def follow(self, reach: Reach, slots: Slots) -> None:
        """The masses of these slots, or whether they are drawable, may have changed."""
        if len(slots) > len(self._masses) // _REBUILD_SHARE:
            self._tree = None
        elif self._tree:
            self._tree.update(slots, self._masses[slots] * reach.drawable[slots])

    def draw(
        self, reach: Reach, rng: np.random.Generator, count: int, beta: float
    ) -> tuple[Slots, NDArray[np.float64]]:
        """Slots and their importance weights, scaled so that the least likely sample's is 1."""
        tree = self._tree = self._tree or SumTree(np.where(reach.drawable, self._masses, 0.0))
        slots = tree.find(rng.random(count))
        return slots, (tree.least / tree.masses(slots)) ** beta
