"""A batch as flat buffers: the one form that the writer, the wire, the spool and the encoder share.

The buffers follow the layout, depth first, and all numbers are little-endian:

    array               the values, in C order; a bool is one byte
    text, bytes, json   a uint32 length a value; then the values' bytes
    ragged              a uint32 count a value; then the item's buffers, for all items
    optional            a byte a value, 0 for None; then the item's buffers, for the values that are there
    struct              its fields' buffers

Nothing holds an offset, so joining batches is joining each buffer.
"""

import re
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import frames, paged, tagged
from rolloutd.columns import layout as layouts
from rolloutd.columns.frames import Frames
from rolloutd.columns.layout import (
    Array,
    Bytes,
    Json,
    Layout,
    Node,
    NodePosition,
    Optional,
    Ragged,
    Struct,
    buffer_count,
)
from rolloutd.columns.paged import PagedBuffer, empty
from rolloutd.columns.trees import KeyPath
from rolloutd.errors import ColumnError, DatasetError, LimitError
from rolloutd.names import shorten

Flat: TypeAlias = NDArray[np.uint8]
Allocate: TypeAlias = Callable[[int], Flat]
Index: TypeAlias = slice | NDArray[np.int64]

LENGTH = np.dtype("<u4")
_BYTE = np.dtype(np.uint8)
_NULL = b"null"

# Empty arrays and absent values take no bytes, so a count needs a bound of its own.
MAX_ROWS = 1 << 20
_MAX_ITEMS = 1 << 30
_MAX_EMPTY_ITEMS = 1 << 20
_MAX_EMPTY_ITEMS_A_LIST = 1 << 12
# Each part of a JSON value becomes an object, of up to a hundred times the size of its text.
MAX_JSON_PARTS = 1 << 21
# Text and JSON are checked this many values at a time, which bounds the memory for their offsets.
_TEXTS_AT_ONCE = 1 << 16
_JSON_AT_ONCE = 1 << 9
# Python takes the GIL from a busy thread only after 5 ms, and an acknowledgement needs it dozens of times.
_YIELD_SECONDS = 0.001

# These find the tags that a reader might refuse. They skip valid NumPy scalars, which fill the infos of simulators.
_UNCHECKED_TAGS = (
    re.compile(
        rb'"\$(?!(?:float64":[-+.e0-9]{1,30}|float32":-?\d{1,30}\.\d+(?:e-\d+)?'
        rb'|int64":-?\d{1,18}|int32":-?\d{1,9}|bool":(?:true|false))\})'
    ),
    re.compile(rb"\\u0024"),
)


@dataclass(slots=True)
class Batch:
    """Buffers are `Flat`. Until `plain`, an image's may be a `PagedBuffer`, or `Frames` if it has a codec."""

    layout: Layout
    rows: int
    buffers: list[Any]

    @classmethod
    def from_columns(cls, layout: Layout, rows: int, columns: Mapping[Any, Sequence[Flat]]) -> "Batch":
        """The inverse of `columns`. Columns that the layout lacks are left out."""
        return cls(layout, rows, [buffer for field in layout.fields for buffer in columns[field.key]])

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.buffers))

    @property
    def encoded_size(self) -> int:
        """What the batch counts for in a row group."""
        return sum(paged.frames_size(len(b), b.stored_size) if type(b) is Frames else len(b) for b in self.buffers)

    def without_pages(self, allocate: Allocate = empty) -> "Batch":
        """Frames stay encoded."""
        buffers = [buffer.plain(allocate) if type(buffer) is PagedBuffer else buffer for buffer in self.buffers]
        return Batch(self.layout, self.rows, buffers)

    def plain(self, allocate: Allocate = empty) -> "Batch":
        batch = self.without_pages(allocate)
        if encoded := [buffer for buffer in batch.buffers if type(buffer) is Frames]:
            pixels = iter(frames.decode(encoded, allocate))
            batch.buffers = [next(pixels) if type(buffer) is Frames else buffer for buffer in batch.buffers]
        return batch

    def columns(self) -> dict[str | int, list[Flat]]:
        """Each column's buffers."""
        remaining = iter(self.buffers)
        return {field.key: [next(remaining) for _ in range(buffer_count(field.node))] for field in self.layout.fields}

    def only(self, columns: frozenset[str | int]) -> "Batch":
        """These columns, in the batch's order and uncopied."""
        return Batch.from_columns(layouts.narrow(self.layout, columns), self.rows, self.columns())

    def select(self, rows: Index | None) -> "Batch":
        """The given rows: a view for a slice (with both ends given), a copy for an array of row numbers, or all."""
        if rows is None:
            return self
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        return Batch(self.layout, count, list(_select(self.layout, iter(self.buffers), rows)))

    def conform(self, layout: Layout) -> "Batch":
        """The same rows in a layout that holds them: reordered, with None for absent columns and numbers widened.

        Only the buffers of widened numbers are copied.
        """
        if layout == self.layout:
            return self
        return Batch(layout, self.rows, [make(self) for make in _conversions(self.layout, layout)])


@lru_cache(maxsize=1024)
def _conversions(source: Layout, target: Layout) -> tuple[Callable[[Batch], Flat], ...]:
    """For each buffer of `target`, a function that makes it from a batch of `source`."""
    if not layouts.holds(target, source):
        layouts.merge(target, source)  # this raises, with the name of a column
    # A list or an optional has the same path as its item, so the number of nodes below it tells them apart.
    found = {_identity(at): at for at in layouts.positions(source)}
    present = source.nodes()
    makers: list[Callable[[Batch], Flat]] = []
    for at in layouts.positions(target)[1:]:
        if at.path[0] not in present:
            makers += _absent(at)
        elif (old := found.get(_identity(at))) is None:
            makers.append(lambda batch: np.ones(batch.rows, np.uint8))  # the column has become optional
        elif isinstance(at.node, Array) and isinstance(old.node, Array) and at.node.dtype != old.node.dtype:
            makers.append(partial(_widened, old.buffer, old.node.dtype, at.node.dtype))
        else:
            makers += (partial(_buffer, old.buffer + n) for n in range(layouts.own_buffer_count(at.node)))
    return tuple(makers)


@lru_cache(maxsize=1024)
def widenings(source: Layout, target: Layout) -> tuple[tuple[NodePosition, int], ...]:
    """The arrays of `source` that are wider in `target`, each with the factor by which its bytes grow."""
    sizes = {at.path: at.node.nbytes for at in layouts.leaves(target) if isinstance(at.node, Array)}
    arrays = ((at, at.node.nbytes) for at in layouts.leaves(source) if isinstance(at.node, Array))
    return tuple((at, sizes[at.path] // size) for at, size in arrays if sizes[at.path] > size)


def _identity(at: NodePosition) -> tuple[KeyPath, int]:
    return at.path, len(layouts.positions(at.node))


def _absent(at: NodePosition) -> list[Callable[[Batch], Flat]]:
    """A node's own buffers, in a column that is None in every row."""
    if at.above:
        return [lambda batch: empty(0)] * layouts.own_buffer_count(at.node)
    if isinstance(at.node, Json):
        return [lambda batch: flat(np.full(batch.rows, len(_NULL), LENGTH)), lambda batch: flat(_NULL * batch.rows)]
    return [lambda batch: np.zeros(batch.rows, np.uint8)]


def _buffer(number: int, batch: Batch) -> Any:
    return batch.buffers[number]


def _widened(number: int, source: str, target: str, batch: Batch) -> Flat:
    with np.errstate(invalid="ignore"):  # NumPy would warn of a signalling NaN
        return flat(np.asarray(batch.buffers[number]).view(source).astype(target))


def flat(buffer: Any) -> Flat:
    """The bytes of a contiguous array or of any other buffer, uncopied."""
    if isinstance(buffer, np.ndarray):
        return buffer.ravel().view(_BYTE)
    return np.frombuffer(buffer, _BYTE)


def offsets(lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Where each of these runs starts, and where the last one ends."""
    result = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=result[1:])
    return result


def concat(batches: Sequence[Batch], allocate: Allocate = empty) -> Batch:
    """One batch with the rows of all, in buffers of its own."""
    columns = zip(*(batch.buffers for batch in batches), strict=True)
    buffers = [paged.join(parts, allocate) for parts in columns]
    return Batch(batches[0].layout, sum(batch.rows for batch in batches), buffers)


def split(batch: Batch, max_bytes: int) -> Iterator[Batch]:
    """Views of consecutive rows, each within `max_bytes` unless it is a single row."""
    size = batch.encoded_size
    if batch.rows <= 1 or (size <= max_bytes and batch.rows <= MAX_ROWS):
        yield batch
        return
    step = max(1, min(MAX_ROWS, batch.rows * max_bytes // max(size, 1)))
    for start in range(0, batch.rows, step):
        # Ragged rows differ in size, so a part may need splitting again.
        yield from split(batch.select(slice(start, min(start + step, batch.rows))), max_bytes)


def _select(node: Node, buffers: Iterator[Flat], rows: Index) -> Iterator[Flat]:
    if isinstance(node, Struct):
        for field in node.fields:
            yield from _select(field.node, buffers, rows)
        return
    own = next(buffers)
    if isinstance(node, Array):
        width = node.nbytes
        if isinstance(rows, slice):
            yield own[rows.start * width : rows.stop * width]
        else:
            yield paged.take(own, rows, width) if width else own
        return
    lengths = own if isinstance(node, Optional) else own.view(LENGTH)
    yield flat(lengths[rows])
    items = _items_of(lengths, rows)
    if isinstance(node, Optional | Ragged):
        yield from _select(node.item, buffers, items)
    else:
        yield next(buffers)[items]


def _items_of(lengths: NDArray[Any], rows: Index) -> Index:
    if isinstance(rows, slice):
        start = int(lengths[: rows.start].sum())
        return slice(start, start + int(lengths[rows].sum()))
    chosen = lengths[rows].astype(np.int64)
    ends = offsets(chosen)
    return np.repeat(offsets(lengths)[rows] - ends[:-1], chosen) + np.arange(ends[-1])


def validate(batch: Batch) -> None:
    """Check buffers that came from outside. What passes can be encoded, and read back."""
    if not 0 < batch.rows <= MAX_ROWS:
        raise ColumnError(f"a batch has 1 to {MAX_ROWS} rows; got {batch.rows}")
    if len(batch.buffers) != buffer_count(batch.layout):
        raise ColumnError(f"the layout takes {buffer_count(batch.layout)} buffers; got {len(batch.buffers)}")
    buffers = iter(batch.buffers)
    for field in batch.layout.fields:
        try:
            _validate(field.node, buffers, batch.rows)
        except (ValueError, RecursionError, msgspec.DecodeError, DatasetError) as error:
            cause = str(error.__cause__ or error)[:300]
            raise ColumnError(f"the buffers of column {shorten(field.key)} are corrupt: {cause}") from error


def _validate(node: Node, buffers: Iterator[Flat], count: int) -> None:
    if isinstance(node, Struct):
        if node.form == "one_of":
            own = [next(buffers) for _ in range(buffer_count(node))]
            _validate(Struct(node.fields), iter(own), count)
            _validate_choices(node, own)
        else:
            for field in node.fields:
                _validate(field.node, buffers, count)
    elif isinstance(node, Array):
        _sized(next(buffers), count * node.nbytes)
    elif isinstance(node, Optional):
        present = _sized(next(buffers), count)
        if count and present.max() > 1:
            raise ValueError("a presence byte is neither 0 nor 1")
        _validate(node.item, buffers, int(np.count_nonzero(present)))
    else:
        lengths = _sized(next(buffers), count * LENGTH.itemsize).view(LENGTH)
        total = int(lengths.sum(dtype=np.uint64))
        if isinstance(node, Ragged):
            if total > (most := max_empty_items(count) if layouts.has_no_elements(node.item) else _MAX_ITEMS):
                raise LimitError(f"{count} lists of a batch claim {total} items, and the most for them is {most}")
            _validate(node.item, buffers, total)
        else:
            data = _sized(next(buffers), total)
            if total and not isinstance(node, Bytes):
                _validate_text(data, lengths, is_json=isinstance(node, Json))


def max_empty_items(lists: int) -> int:
    """How many items of no bytes this many lists of one column may hold between them."""
    return min(_MAX_EMPTY_ITEMS, lists * _MAX_EMPTY_ITEMS_A_LIST)


def _sized(buffer: Flat, expected: int) -> Flat:
    if len(buffer) != expected:
        raise ValueError(f"expected {expected} bytes, got {len(buffer)}")
    return buffer


_parse_json = msgspec.json.Decoder().decode


def _validate_text(data: Flat, lengths: NDArray[Any], is_json: bool) -> None:
    step, yielded_at = _JSON_AT_ONCE if is_json else _TEXTS_AT_ONCE, time.monotonic()
    for first in range(0, len(lengths), step):
        bounds = offsets(lengths[first : first + step])
        part, data = data[: bounds[-1]], data[bounds[-1] :]
        str(part.data, "utf-8")
        if ((part[bounds[bounds < len(part)]] & 0xC0) == 0x80).any():
            raise ValueError("a value starts in the middle of a UTF-8 character")
        if is_json and len(part):
            _validate_json(part, bounds)
        if len(data) and time.monotonic() - yielded_at > _YIELD_SECONDS:
            time.sleep(0)
            yielded_at = time.monotonic()


def _validate_json(data: Flat, bounds: NDArray[np.int64]) -> None:
    """Parse every value. Loading its tags is slow, so that is done only for a value that a reader might refuse."""
    text, edges = data.data, bounds.tolist()
    unchecked: set[int] = set()
    for pattern in _UNCHECKED_TAGS:
        position = 0
        while found := pattern.search(text, position):
            value = bisect_right(edges, found.start()) - 1
            unchecked.add(value)
            position = edges[value + 1]
    # Only a long value, or one with many opening brackets, can have too many parts or be nested too deeply.
    is_suspect = np.diff(bounds) > 2 * tagged.MAX_DEPTH
    if len(data) <= MAX_JSON_PARTS:
        is_suspect &= np.diff(np.searchsorted(np.flatnonzero(data | 0x20 == ord("{")), bounds)) > tagged.MAX_DEPTH
    suspects = unchecked.union(np.flatnonzero(is_suspect).tolist())
    values = list(map(text.__getitem__, map(slice, edges, edges[1:])))
    for value in suspects:
        _validate_long_json(values[value].tobytes(), value in unchecked)
        values[value] = text[:0]
    deque(map(_parse_json, filter(None, values)), 0)


def _validate_long_json(text: bytes, needs_loading: bool) -> None:
    containers = text.count(b"[") + text.count(b"{")
    if len(text) > MAX_JSON_PARTS and containers + text.count(b",") > MAX_JSON_PARTS:
        raise LimitError(f"a JSON value has over {MAX_JSON_PARTS} commas and brackets; record long lists as arrays")
    if needs_loading or containers > tagged.MAX_DEPTH:
        tagged.loads(text)
    else:
        _parse_json(text)


def _validate_choices(node: Struct, buffers: list[Flat]) -> None:
    index, *choices = Batch(node, 0, buffers).columns().values()
    chosen = index[0].view("<i8")
    in_range = ((chosen >= 0) & (chosen < len(choices))).all()
    if not in_range or any((choice[0] != (chosen == number)).any() for number, choice in enumerate(choices)):
        raise ValueError("a one-of's index does not name the one choice that is present")
