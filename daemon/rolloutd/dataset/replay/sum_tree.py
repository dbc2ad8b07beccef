"""Draws in proportion to masses that change, a whole batch at each level of the tree."""

import numpy as np
from numpy.typing import NDArray

from rolloutd.dataset.replay.slots import Slots


class SumTree:
    """Node 1 is the root, and node i has the children 2i and 2i + 1.

    A node is always computed anew from its children, so rounding errors do not add up over updates.
    """

    def __init__(self, masses: NDArray[np.float64]) -> None:
        self._depth = (len(masses) - 1).bit_length()
        self._width = width = 1 << self._depth
        self._sums, self._least = np.zeros(2 * width), np.full(2 * width, np.inf)
        self._sums[width : width + len(masses)] = masses
        self._least[width : width + len(masses)] = np.where(masses > 0, masses, np.inf)
        while width > 1:
            for nodes, join in ((self._sums, np.add), (self._least, np.minimum)):
                join(nodes[width : 2 * width : 2], nodes[width + 1 : 2 * width : 2], out=nodes[width // 2 : width])
            width //= 2

    @property
    def least(self) -> float:
        """The smallest mass above zero."""
        return float(self._least[1])

    def masses(self, slots: Slots) -> NDArray[np.float64]:
        return self._sums.take(slots + self._width)

    def update(self, slots: Slots, masses: NDArray[np.float64]) -> None:
        nodes = slots + self._width
        self._sums[nodes], self._least[nodes] = masses, np.where(masses > 0, masses, np.inf)
        for _ in range(self._depth):
            siblings, parents = nodes ^ 1, nodes >> 1
            self._sums[parents] = self._sums.take(nodes) + self._sums.take(siblings)
            self._least[parents] = np.minimum(self._least.take(nodes), self._least.take(siblings))
            nodes = parents

    def find(self, fractions: NDArray[np.float64]) -> Slots:
        """The slots that lie at these fractions of the total. None of them has a mass of zero."""
        rest, nodes = fractions * self._sums[1], np.ones(len(fractions), np.int64)
        rights = self._sums[1:]
        for _ in range(self._depth):
            nodes <<= 1
            left = self._sums.take(nodes)
            # Rounding can leave more than the left half has, with nothing on the right.
            goes_right = (rest >= left) & (rights.take(nodes) > 0)
            rest -= left * goes_right
            nodes += goes_right
        return nodes - self._width
