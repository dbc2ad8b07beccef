"""A column's buffers as the contents of its leaves' pages, in the plain encoding. Most values are in that already."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.batch import LENGTH, Batch, Flat, flat, offsets
from rolloutd.columns.layout import (
    Array,
    Bytes,
    Image,
    Json,
    Node,
    Optional,
    Ragged,
    Struct,
    Text,
    buffer_count,
    has_no_elements,
    leaves,
)
from rolloutd.errors import LimitError
from rolloutd.formats.parquet.levels import Levels

# Statistics stay in the footer, which waits in memory.
_MAX_COMPARED_TEXT = 256
# The index that places lengths takes eight times their bytes.
_VALUES_AT_ONCE = 1 << 16
# Each text that is compared becomes an object of some hundred bytes.
_TEXTS_AT_ONCE = 1 << 12
_MAX_SHORT_NUMBERS = 1 << 27
_PLACEHOLDER = Array("bool")


class Page(NamedTuple):
    """`data` holds the values as a batch does. `lengths` is set where the file stores each value's length."""

    node: Node
    levels: Levels
    data: Any
    lengths: NDArray[Any] | None = None

    @property
    def is_cell(self) -> bool:
        return isinstance(self.node, Array) and self.node.cell

    def plain(self) -> Flat:
        data = np.asarray(self.data)
        if self.lengths is not None:
            return _prefixed(self.lengths, data)
        assert isinstance(self.node, Array)
        return data if self.node.cell else _numbers(data.view(self.node.dtype))


def pages(
    node: Node, buffers: Iterator[Flat], levels: Levels, loose: bool = False, under_optional: bool = False
) -> Iterator[Page]:
    """A page for each leaf of a field's Arrow type, which depends on `loose` and `under_optional`."""
    if isinstance(node, Optional):
        node, levels, under_optional = node.item, levels.optional(next(buffers).view(bool)), True
    elif loose and not isinstance(node, Json):
        levels = levels.optional(None)
    if has_no_elements(node):
        _skip(node, buffers)
        yield Page(_PLACEHOLDER, levels, np.zeros(levels.values, np.uint8))
    elif isinstance(node, Struct):
        for field in node.fields:
            if has_no_elements(field.node):
                _skip(field.node, buffers)
            else:
                yield from pages(field.node, buffers, levels, loose, under_optional)
    elif isinstance(node, Ragged):
        yield from pages(node.item, buffers, levels.lists(next(buffers).view(LENGTH)), loose)
    elif isinstance(node, Image):
        yield Page(node, levels.optional(None), next(buffers))
        yield Page(Bytes(), levels.optional(np.zeros(levels.values, bool)), flat(b""), np.empty(0, LENGTH))
    elif isinstance(node, Array):
        yield _of_array(node, next(buffers), levels, loose, under_optional)
    else:
        lengths = next(buffers).view(LENGTH)
        if isinstance(node, Json):
            levels, lengths = levels.optional(lengths != 0), lengths[lengths != 0]
        yield Page(node, levels, next(buffers), lengths)


def check_size(batch: Batch) -> None:
    """A page has under 2 GiB, and Parquet widens a short number to four bytes and adds its levels."""
    if batch.nbytes <= _MAX_SHORT_NUMBERS:
        return
    for at in leaves(batch.layout):
        if isinstance(at.node, Array) and not at.node.cell:
            width = np.dtype(at.node.dtype).itemsize
            if width < 4 and len(batch.buffers[at.buffer]) // width > _MAX_SHORT_NUMBERS:
                raise LimitError(
                    f"column {at.path[0]!r} has more than {_MAX_SHORT_NUMBERS} numbers of 8 or 16 bits in one batch; "
                    "store it as bytes, or as a cell"
                )


def _skip(node: Node, buffers: Iterator[Flat]) -> None:
    for _ in range(buffer_count(node)):
        next(buffers)


def _of_array(node: Array, data: Flat, levels: Levels, loose: bool, under_optional: bool) -> Page:
    if node.cell:
        lengths = np.full(len(data) // node.nbytes, node.nbytes, LENGTH) if under_optional or loose else None
        return Page(node, levels, data, lengths)
    if loose:
        for length in node.shape:
            levels = levels.lists(length).optional(None)
        return Page(node, levels, data)
    if node.shape:
        levels = levels.lists(node.size)
    # Arrow declares that a tensor's elements may be null.
    return Page(node, levels.optional(None) if len(node.shape) > 1 and not under_optional else levels, data)


def _numbers(values: NDArray[Any]) -> Flat:
    if values.dtype == bool:
        return np.packbits(values, bitorder="little")
    return flat(values.astype(np.int32) if values.dtype.kind in "iu" and values.itemsize < 4 else values)


def _prefixed(lengths: NDArray[Any], data: Flat) -> Flat:
    """Put each value's length before it."""
    result = rest = np.empty(len(data) + lengths.nbytes, np.uint8)
    for start in range(0, len(lengths), _VALUES_AT_ONCE):
        some = lengths[start : start + _VALUES_AT_ONCE]
        bounds = offsets(some + np.uint32(LENGTH.itemsize))
        places = (bounds[:-1, None] + np.arange(LENGTH.itemsize)).ravel()
        part, is_value, size = rest[: bounds[-1]], np.ones(bounds[-1], bool), bounds[-1] - some.nbytes
        part[places], is_value[places] = flat(some), False
        part[is_value] = data[:size]
        rest, data = rest[len(part) :], data[size:]
    return result


def has_statistics(page: Page) -> bool:
    """Vectors get no statistics, which would cost much and filter nothing."""
    return not page.levels.depth and isinstance(page.node, Text | Array) and not page.is_cell


def extremes(page: Page) -> tuple[bytes, bytes] | None:
    """The least and the greatest value, plainly encoded. None where there are none, or they could mislead."""
    node, _, data, lengths = page
    if not isinstance(node, Array):
        if lengths is None or not len(lengths) or lengths.max() > _MAX_COMPARED_TEXT:
            return None
        return _text_extremes(lengths, data)
    if not len(values := data.view(node.dtype)):
        return None
    least, most = values.item(values.argmin()), values.item(values.argmax())
    if least != least:
        return None  # readers disagree on where a NaN sorts
    if isinstance(least, float):
        least, most = least or -0.0, most or 0.0  # as the format asks, since the two zeros compare equal
    both = np.array([least, most], values.dtype)
    return _numbers(both[:1]).tobytes(), _numbers(both[1:]).tobytes()


def _text_extremes(lengths: NDArray[Any], data: Flat) -> tuple[bytes, bytes]:
    found: list[bytes] = []
    for first in range(0, len(lengths), _TEXTS_AT_ONCE):
        bounds = offsets(lengths[first : first + _TEXTS_AT_ONCE]).tolist()
        text, data = data[: bounds[-1]].tobytes(), data[bounds[-1] :]
        texts = {text[start:stop] for start, stop in pairwise(bounds)}
        found += min(texts), max(texts)
    return min(found), max(found)
