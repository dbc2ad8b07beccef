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


class Priorities:
    """A slot's mass is its priority to the power of alpha. In the tree, rows that are not drawable have none."""

    def __init__(self, alpha: float) -> None:
        self._alpha = alpha
        self._masses: NDArray[np.float64] = np.empty(0)
        self._highest = 1.0
        self._built: tuple[Reach, SumTree] | None = None

    def grow(self, size: int) -> None:
        self._masses = grown(self._masses, size)

    def add(self, slots: Slots) -> None:
        self._masses[slots] = self._highest

    def update(self, reach: Reach, slots: Slots, priorities: NDArray[np.float64]) -> None:
        with np.errstate(over="ignore", under="ignore"):
            masses = np.clip(np.maximum(np.abs(priorities), LEAST_PRIORITY) ** self._alpha, *_MASS_BOUNDS)
        self._masses[slots] = masses
        self._highest = float(masses.max(initial=self._highest))
        self._tree(reach).update(slots, self._masses[slots] * reach.drawable[slots])

    def draw(
        self, reach: Reach, rng: np.random.Generator, count: int, beta: float
    ) -> tuple[Slots, NDArray[np.float64]]:
        """Slots and their importance weights, scaled so that the least likely sample's is 1."""
        tree = self._tree(reach)
        slots = tree.find(rng.random(count))
        return slots, (tree.least / tree.masses(slots)) ** beta

    def _tree(self, reach: Reach) -> SumTree:
        if self._built is None or self._built[0] is not reach:
            self._built = reach, SumTree(self._masses[: len(reach.drawable)] * reach.drawable)
        return self._built[1]
