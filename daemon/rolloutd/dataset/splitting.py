"""Splitting by episode. An episode's side follows from its id and the seed alone, so it never changes sides."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from rolloutd.columns import steps
from rolloutd.columns.steps import EPISODE, Mask
from rolloutd.dataset import arguments
from rolloutd.dataset.episodes import require_episodes
from rolloutd.dataset.filters import keep
from rolloutd.dataset.labels import Labels
from rolloutd.dataset.table import Table
from rolloutd.errors import UsageError
from rolloutd.names import shorten


@dataclass(frozen=True)
class Share:
    """A filter that keeps the episodes whose place, from 0 to 1, is at least `low` and below `high`."""

    seed: int
    low: float
    high: float

    def __call__(self, table: Table, labels: Labels) -> Table:
        require_episodes(table)
        return keep(table, EPISODE, self._test)

    def _test(self, column: Any) -> Mask:
        ids = steps.as_ids(column)
        numbers = steps.numbered(ids)
        places = np.array(list(map(self._place, ids[np.unique(numbers, return_index=True)[1]].tolist())))
        return np.asarray((self.low <= places) & (places < self.high))[numbers]

    def _place(self, episode: Any) -> float:
        """Users' splits rest on this formula, so it stays as it is. An id keeps its place if its column widens."""
        episode = int(episode) if isinstance(episode, float) and episode.is_integer() else episode
        digest = hashlib.sha256(f"{self.seed}:{episode!a}".encode()).digest()
        return int.from_bytes(digest[:6], "big") / 2**48


def shares(fractions: Any, seed: int) -> list[Share]:
    given = list(fractions) if isinstance(fractions, Sequence) and not isinstance(fractions, str) else [fractions]
    sizes = [arguments.real("a fraction", fraction, 1) for fraction in given]
    if len(sizes) == 1:
        sizes.append(1 - sizes[0])
    elif not math.isclose(sum(sizes), 1):
        raise UsageError(f"give one fraction, or several that add up to 1; got {shorten(fractions)}")
    seed = arguments.whole("seed", seed, least=0)
    return [Share(seed, low, high) for low, high in pairwise([0, *accumulate(sizes[:-1]), 1])]
