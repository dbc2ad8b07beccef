"""What a batch takes to encode, and to read as Arrow, beyond its bytes: a slot for each absent or empty value.

With such slots a small frame could claim much memory. The encoder bounds them by taking fewer rows at a time.
It cannot split a row, so the slots inside lists have a limit.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rolloutd.columns.batch import LENGTH, Batch, max_empty_items
from rolloutd.columns.layout import Array, Layout, Node, Optional, Ragged, Struct, fold, has_no_elements, positions
from rolloutd.errors import LimitError
from rolloutd.formats.parquet.plan import leaf_count

MAX_PADDING_BYTES = 64 << 20

# A Parquet reader keeps two 16-bit levels for each value of each column.
_LEVELS = 4
_OFFSET = 4


class _Gap(NamedTuple):
    """A buffer that implies padding: `slot` bytes for each zero in it or, with `is_counts`, for each item it counts."""

    buffer: int
    dtype: np.dtype[Any]
    slot: int
    is_counts: bool
    is_in_list: bool


def most(layout: Layout, sizes: Sequence[int]) -> int:
    """An upper bound from the buffers' sizes alone, which is all that the log tells without its payload."""
    total = 0
    for gap in _gaps(layout):
        count = sizes[gap.buffer] // gap.dtype.itemsize
        total += max_empty_items(count) if gap.is_counts else count * gap.slot
    return total


def check(batch: Batch) -> None:
    """Refuse a batch with too much padding inside its lists. Its buffers must be valid."""
    total = 0
    for gap in _gaps(batch.layout):
        buffer = batch.buffers[gap.buffer].view(gap.dtype)
        if gap.is_counts:
            total += int(buffer.sum(dtype=np.uint64)) * gap.slot
        elif gap.is_in_list:
            total += (len(buffer) - int(np.count_nonzero(buffer))) * gap.slot
    if total > MAX_PADDING_BYTES and total > 2 * batch.nbytes:
        raise LimitError(
            f"the absent and empty items in the batch's lists would take {total} bytes to encode, and the most is "
            f"{MAX_PADDING_BYTES}; leave them out of the lists"
        )


@lru_cache(maxsize=1024)
def _gaps(layout: Layout) -> tuple[_Gap, ...]:
    gaps = []
    for at in positions(layout):
        is_in_list = any(isinstance(outer.node, Ragged) for outer in at.above)
        if isinstance(at.node, Optional):
            gaps.append(_Gap(at.buffer, np.dtype(bool), fold(_slot, at.node.item), False, is_in_list))
        elif isinstance(at.node, Ragged):
            gaps.append(_Gap(at.buffer, LENGTH, _LEVELS * leaf_count(at.node.item), False, is_in_list))
            if has_no_elements(at.node.item):
                gaps.append(_Gap(at.buffer, LENGTH, fold(_slot, at.node.item), True, True))
    return tuple(gaps)


def _slot(node: Node, inner: list[int]) -> int:
    """The bytes that one absent value takes, given those that the node's children take."""
    if has_no_elements(node):
        return 1 + _LEVELS
    if isinstance(node, Struct | Optional):
        return sum(inner) + isinstance(node, Optional)
    is_number = isinstance(node, Array) and not (node.shape or node.cell)
    return (node.nbytes if isinstance(node, Array) and is_number else _OFFSET) + _LEVELS * leaf_count(node)
