"""Finding the samples that have grown stale, without passing over those that have not."""

import heapq
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import trees
from rolloutd.dataset import arguments
from rolloutd.dataset.files import warn
from rolloutd.dataset.replay.buffer import Buffer
from rolloutd.errors import DatasetError, UsageError
from rolloutd.names import shorten

# Samples that came together: the least of their values, their newest id, and their values in order with their ids.
_Run = tuple[float, int, NDArray[Any], NDArray[np.int64]]


class Staleness:
    """A sample is stale once its value of `column` is more than `lag` below `newest`."""

    def __init__(self, column: str, lag: float) -> None:
        self.column = column
        self._lag = lag
        self.newest: float = -math.inf
        # Once the learner has told its own value, that alone counts.
        self.is_told = False
        self._heaps: dict[Buffer, list[_Run]] = {}
        self._prune_at = 64

    @classmethod
    def parse(cls, given: Any, capacity: int | None) -> list["Staleness"]:
        if given is None:
            return []
        if not isinstance(given, Mapping) or not all(isinstance(column, str) for column in given):
            raise UsageError(f'staleness is a lag by column, such as {{"policy_version": 2}}; got {shorten(given)}')
        if capacity is None:
            raise UsageError("staleness needs a capacity, since a stale sample's memory is used again only in its turn")
        # A float cannot hold every time in nanoseconds, so a whole lag stays an integer.
        lags = {column: arguments.real(f"the staleness of {column!r}", lag) for column, lag in given.items()}
        return [cls(column, int(lag) if lag.is_integer() else lag) for column, lag in lags.items()]

    def values(self, columns: Mapping[str, Any], where: str) -> NDArray[Any]:
        nested = (leaf for path, leaf in trees.leaves_with_paths(columns) if ".".join(map(str, path)) == self.column)
        if (values := columns[self.column] if self.column in columns else next(nested, None)) is None:
            raise UsageError(f"{where} has no column {self.column!r}, which staleness names; it has {list(columns)}")
        is_number = isinstance(values, np.ndarray) and values.size == len(values) and values.dtype.kind in "iuf"
        if not is_number:
            raise DatasetError(
                f"staleness takes one number a row, and column {self.column!r} of {where} has other values; "
                f"if some rows lack it, make the replay of dataset.having({self.column!r})"
            )
        if not (is_finite := np.isfinite(values)).all():
            warn(f"{np.count_nonzero(~is_finite):,} rows of {where} have no finite {self.column!r}, and count as stale")
            values = np.where(is_finite, values, -math.inf)
        return np.ravel(values)

    def may_enter(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        """Rows that are stale already must not evict fresh ones. One with no value enters, to break its episode."""
        is_fresh: NDArray[np.bool_] = (values >= self.newest - self._lag) | (values == -math.inf)
        return is_fresh

    def add(self, buffer: Buffer, ids: NDArray[np.int64], values: NDArray[Any]) -> None:
        order, heap = np.argsort(values, kind="stable"), self._heaps.setdefault(buffer, [])
        values = values[order]
        heapq.heappush(heap, (values[0].item(), int(ids.max()), values, ids[order]))
        if not self.is_told:
            self.newest = max(self.newest, values[-1].item())
        if len(heap) > self._prune_at:
            heap[:] = sorted(run for run in heap if run[1] >= buffer.added - buffer.capacity)
            self._prune_at = 2 * max(32, *map(len, self._heaps.values()))

    def remove_stale(self) -> bool:
        """Returns whether there were any."""
        least, has_removed = self.newest - self._lag, False
        for buffer, heap in self._heaps.items():
            stale = []
            while heap and heap[0][0] < least:
                _, newest_id, values, ids = heapq.heappop(heap)
                count = len(values) if values[-1].item() < least else max(1, int(np.count_nonzero(values < least)))
                stale.append(ids[:count])
                if count < len(values):
                    heapq.heappush(heap, (values[count].item(), newest_id, values[count:], ids[count:]))
            if stale:
                has_removed |= buffer.remove(buffer.find(np.concatenate(stale))[0])
        return has_removed
