"""The ways to hold one array of a column. What `take` gives shares nothing changeable with what is held."""

import copy
import math
from itertools import repeat, starmap
from typing import Any

import lz4.block
import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.arrow import allocate
from rolloutd.columns.batch import flat
from rolloutd.columns.decode import objects
from rolloutd.columns.layout import CELL_ELEMENTS
from rolloutd.dataset.replay.slots import Slots

# Vectors of measurements hardly compress, so only very long ones are worth the time to decode.
_LARGE_VECTOR_BYTES = 16 << 10
_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})
# Most infos are empty, and a dict for each would outweigh the rest of a small sample.
_EMPTY: dict[Any, Any] = {}


class Leaf:
    """Numbers, as they are."""

    def __init__(self, example: NDArray[Any]) -> None:
        self.held = np.empty((0, *example.shape[1:]), example.dtype)

    def put(self, slots: Slots, values: NDArray[Any]) -> None:
        self.held[slots] = values

    def take(self, slots: Slots) -> NDArray[Any]:
        return self.held.take(slots, axis=0)


class Objects(Leaf):
    """Text, ragged values and infos."""

    def __init__(self, example: NDArray[Any]) -> None:
        super().__init__(example)
        self._all_immutable = self._all_empty = True

    def put(self, slots: Slots, values: NDArray[Any]) -> None:
        texts: dict[str, str] = {}
        kept: list[Any] = []
        for value in values.tolist():
            if type(value) is str:
                kept.append(texts.setdefault(value, value))
            else:
                # A ragged row is a view, which would keep its whole row group in memory.
                kept.append(_EMPTY if type(value) is dict and not value else _copied(value))
        self._all_immutable &= _IMMUTABLE.issuperset(map(type, kept))
        self._all_empty &= all(value is _EMPTY for value in kept)
        self.held[slots] = np.fromiter(kept, object, len(kept))

    def take(self, slots: Slots) -> NDArray[Any]:
        if self._all_empty:
            return np.fromiter(starmap(_EMPTY.copy, repeat(())), object, len(slots))
        values = self.held.take(slots)
        return values if self._all_immutable else np.fromiter(map(_copied, values.tolist()), object, len(slots))


class Packed(Leaf):
    """Images, as one lz4 block a row. Rows may share a block, which lives until the last of them is replaced."""

    def __init__(self, example: NDArray[Any]) -> None:
        self.held = np.empty(0, object)
        self._shape, self._dtype, self._size = example.shape[1:], example.dtype, example[0].nbytes

    def put(self, slots: Slots, values: NDArray[Any]) -> None:
        self.held[slots] = objects(map(_pack, _by_row(values)), len(slots))

    def put_sharing(
        self, slots: Slots, values: NDArray[Any], obs: "Packed", obs_values: NDArray[Any], following: dict[int, int]
    ) -> None:
        """Put `new_obs`, with the block of the following slot's `obs` wherever the bytes are the same.

        `obs` holds `obs_values` already. One slot of a pair in `following` may have been put earlier.
        """
        rows = {slot: row for row, slot in enumerate(slots.tolist())}
        new, seen = _by_row(values), _by_row(obs_values)
        for slot, row in rows.items():
            later = following.get(slot)
            is_same = later in rows and _are_same(new[row], seen[rows[later]])
            self.held[slot] = obs.held[later] if is_same else _pack(new[row])
        for slot, later in following.items():
            if self.held[slot] == obs.held[later]:
                self.held[slot] = obs.held[later]

    def take(self, slots: Slots) -> NDArray[Any]:
        size = self._size
        result = allocate(len(slots) * size)
        target = result.data
        for start, block in zip(range(0, len(result), size), self.held.take(slots).tolist(), strict=True):
            target[start : start + size] = lz4.block.decompress(block, size)
        return result.view(self._dtype).reshape(len(slots), *self._shape)


def leaf_for(example: NDArray[Any]) -> Leaf:
    """An empty leaf for rows like these."""
    if example.dtype == object:
        return Objects(example)
    return Packed(example) if is_large(example.shape[1:], example[0].nbytes) else Leaf(example)


def is_large(shape: tuple[int, ...], size: int) -> bool:
    """Whether one sample's array, of `size` bytes, is an image or a long vector."""
    return (len(shape) > 1 and math.prod(shape) >= CELL_ELEMENTS) or size >= _LARGE_VECTOR_BYTES


def _by_row(values: NDArray[Any]) -> NDArray[np.uint8]:
    return flat(values).reshape(len(values), -1)


def _are_same(one: NDArray[np.uint8], other: NDArray[np.uint8]) -> bool:
    """This is the fastest comparison of two short runs of bytes."""
    return len(one) == len(other) and one.tobytes().startswith(other.data)


def _pack(raw: NDArray[np.uint8]) -> bytes:
    block: bytes = lz4.block.compress(raw, store_size=False)
    return block


def _copied(value: Any) -> Any:
    """Like `deepcopy`, and several times faster for what columns mostly hold."""
    kind = type(value)
    if kind in _IMMUTABLE or isinstance(value, np.number | np.bool_):
        return value
    if kind is dict:
        return {key: _copied(inner) for key, inner in value.items()}
    if kind is list or kind is tuple:
        return kind(map(_copied, value))
    if kind is np.ndarray and value.dtype != object:
        return value.copy()
    return copy.deepcopy(value)
