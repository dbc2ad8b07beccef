"""What a batch takes to encode, and to read as Arrow, beyond its bytes: a slot for each absent or empty value.

These are how a small frame could claim much memory. Between rows the encoder bounds them, by a batch's weight.
Within a row it cannot, so what lies in lists has a limit.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rolloutd.columns.batch import LENGTH, Batch, has_no_elements, max_empty_items
from rolloutd.columns.layout import Array, Layout, Node, Optional, Ragged, Struct, buffer_count
from rolloutd.errors import LimitError
from rolloutd.formats.parquet.arrays import leaf_count

MAX_PADDING_BYTES = 64 << 20

# A Parquet reader keeps two 16-bit levels for each value of each column.
_LEVELS = 4
_OFFSET = 4


class _Gap(NamedTuple):
    """A buffer that stands for slots with no bytes: each of its zeros does, or else each item that it counts."""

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
    """For a batch whose buffers are valid."""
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
    return tuple(_find(layout, 0, False))


def _find(node: Node, buffer: int, is_in_list: bool) -> Iterator[_Gap]:
    if isinstance(node, Struct):
        for field in node.fields:
            yield from _find(field.node, buffer, is_in_list)
            buffer += buffer_count(field.node)
    elif isinstance(node, Optional):
        yield _Gap(buffer, np.dtype(bool), _slot(node.item), False, is_in_list)
        yield from _find(node.item, buffer + 1, is_in_list)
    elif isinstance(node, Ragged):
        yield _Gap(buffer, LENGTH, _LEVELS * leaf_count(node.item), False, is_in_list)
        if has_no_elements(node.item):
            yield _Gap(buffer, LENGTH, _slot(node.item), True, True)
        yield from _find(node.item, buffer + 1, True)


def _slot(node: Node) -> int:
    if has_no_elements(node):
        return 1 + _LEVELS
    if isinstance(node, Struct):
        return sum(_slot(field.node) for field in node.fields)
    if isinstance(node, Optional):
        return 1 + _slot(node.item)
    is_number = isinstance(node, Array) and not (node.shape or node.cell)
    return (node.nbytes if isinstance(node, Array) and is_number else _OFFSET) + _LEVELS * leaf_count(node)
