"""One column in memory, which may be a dict or tuple of arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rolloutd.columns import trees
from rolloutd.columns.decode import decode, select
from rolloutd.columns.encode import TableEncoder
from rolloutd.columns.layout import Field, Node, Struct
from rolloutd.dataset.replay.leaves import Leaf, Packed, leaf_for
from rolloutd.dataset.replay.slots import Slots, grown

# A column is converted this many rows at a time, since its images are held compressed.
_ROWS_AT_ONCE = 512


class HeldColumn:
    def __init__(self, example: Any) -> None:
        self._tree = trees.map(leaf_for, example)
        self.leaves: list[Any] = list(trees.leaves(self._tree))
        # A plain array skips the walk, which would take about as long as gathering a small batch.
        self.take: Callable[[Slots], Any] = self._tree.take if isinstance(self._tree, Leaf) else self._take_nested

    def _take_nested(self, slots: Slots) -> Any:
        return trees.map(lambda leaf: leaf.take(slots), self._tree)

    def grow(self, size: int) -> None:
        for leaf in self.leaves:
            leaf.held = grown(leaf.held, size)

    def put(self, slots: Slots, values: Any) -> None:
        for leaf, array in zip(self.leaves, trees.leaves(values), strict=True):
            leaf.put(slots, array)

    def fill(self, example: Any) -> None:
        """Put the example's first row in every slot."""
        self.put(np.zeros(1, np.int64), select(example, slice(0, 1)))
        for leaf in self.leaves:
            leaf.held[1:] = leaf.held[:1]

    def fill_from(self, other: "HeldColumn", rows: int, source: Node, target: Node) -> None:
        """Take the first rows of a column of `source`, as a reader would give them in a column of `target`."""
        encoder = TableEncoder(Struct((Field("column", source),)), lambda path, value: None)
        layout = Struct((Field("column", target),))
        for start in range(0, rows, _ROWS_AT_ONCE):
            slots = np.arange(start, min(start + _ROWS_AT_ONCE, rows))
            self.put(slots, decode(encoder.batch({"column": other.take(slots)}).conform(layout))["column"])

    def put_sharing(
        self, slots: Slots, values: Any, obs: "HeldColumn", obs_values: Any, pairs: tuple[Slots, Slots]
    ) -> None:
        """Put `new_obs`, whose images in the first slot of a pair are likely those of `obs` in the second."""
        twins = zip(obs.leaves, trees.leaves(obs_values), strict=True)
        for leaf, array in zip(self.leaves, trees.leaves(values), strict=True):
            twin, twin_array = next(twins, (None, array))
            if isinstance(leaf, Packed) and isinstance(twin, Packed):
                following = dict(zip(pairs[0].tolist(), pairs[1].tolist(), strict=True))
                leaf.put_sharing(slots, array, twin, twin_array, following)
            else:
                leaf.put(slots, array)


Column = HeldColumn  # A replay that version 1 pickled has this name.
