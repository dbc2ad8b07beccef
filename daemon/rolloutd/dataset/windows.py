"""`Windows`: for each row of a dataset, the steps around it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rolloutd.columns import trees
from rolloutd.columns.decode import select
from rolloutd.dataset import arguments
from rolloutd.dataset.files import grouped
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.shaping import IS_PAD
from rolloutd.dataset.taking import RowReader
from rolloutd.dataset.trajectories import Trajectories
from rolloutd.dataset.transforms import build_transform, find_transform
from rolloutd.errors import UsageError
from rolloutd.names import shorten

# No sum of a row's number and an offset can overflow.
_MAX_OFFSET = 1 << 62


class Windows:
    """A map-style dataset for PyTorch's `DataLoader`, which needs no PyTorch. Window `i` is around the row `i`.

    A window has each column with a first axis for its offsets, and `<name>_is_pad` for those that lie past the
    episode's end or a hole. They repeat the last step before that. It can be pickled and forked.
    """

    def __init__(
        self, reader: RowReader, offsets: Any, transform: Any, dropped: Collection[Any], cutting_columns: list[str]
    ) -> None:
        if not (isinstance(offsets, Mapping) and offsets):
            raise UsageError(f'give offsets by column, as in windows({{"obs": [-1, 0]}}); got {shorten(offsets)}')
        self._reader = reader
        self._offsets = {name: _checked(name, offsets[name]) for name in reader.table.names(list(offsets))}
        if taken := [name + IS_PAD for name in offsets if name + IS_PAD in offsets]:
            raise UsageError(f"a window adds the columns {taken}, which the data has already; leave those out")
        self._transform = None if find_transform(transform) is None else build_transform(transform)
        self._trajectories = Trajectories(reader, dropped, cutting_columns)

    def __len__(self) -> int:
        return len(self._reader)

    def __repr__(self) -> str:
        return f"<rolloutd windows: {len(self)} of {list(self._offsets)}>"

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        """A `DataLoader` gets a batch's windows from this, so that they are read together."""
        batch = self.take(rows)
        windows = [select(batch, number) for number in range(len(rows))]
        return windows if self._transform is None else list(map(self._transform, windows))

    def take(self, rows: Any) -> Columns:
        """Several windows, stacked as `[window, offset, ...]`, and not transformed."""
        anchors, batch = self._reader.numbers(rows), {}
        for offsets, names in grouped(self._offsets, self._offsets.__getitem__).items():
            found, is_pad = self._trajectories.around(anchors, np.array(offsets, ndmin=1))
            shape = len(anchors), *np.shape(offsets)
            for name, column in self._reader.take(found.ravel(), names).items():
                batch[name] = trees.map(lambda leaf, shape=shape: leaf.reshape(*shape, *leaf.shape[1:]), column)
                batch[name + IS_PAD] = is_pad.reshape(shape).copy()
        return {key: batch[key] for name in self._offsets for key in (name, name + IS_PAD)}


def _checked(name: str, offsets: Any) -> int | tuple[int, ...]:
    listed = list(offsets) if isinstance(offsets, Iterable) else [offsets]
    if not (listed and all(arguments.is_whole(offset) and abs(int(offset)) < _MAX_OFFSET for offset in listed)):
        raise UsageError(
            f"the offsets of {name!r} are whole numbers of steps, such as [-1, 0] or range(16); got {shorten(offsets)}"
        )
    return tuple(map(int, listed)) if isinstance(offsets, Iterable) else int(offsets)
