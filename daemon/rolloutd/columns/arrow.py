"""A layout's Arrow schema, and batches from Arrow, sharing buffers where the two agree."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutd.columns import layout as layouts
from rolloutd.columns.batch import LENGTH, Batch, Flat, flat
from rolloutd.columns.frames import Frames
from rolloutd.columns.images import codec_leaves
from rolloutd.columns.layout import (
    Array,
    Bytes,
    Field,
    Image,
    Json,
    Layout,
    Node,
    Optional,
    Ragged,
    Struct,
    has_no_elements,
    walk,
)

_NOTHING = np.empty(0, np.uint8)
# This is Hugging Face's type for an image. The note tells it from a dict of the user's own with these keys.
_IMAGE = pa.struct([pa.field("bytes", pa.binary(), metadata={"rolloutd": "image"}), pa.field("path", pa.string())])


def prefer_jemalloc() -> None:
    """Use jemalloc in a process of our own, in which one thread frees what another has allocated.

    Arrow's default, mimalloc, keeps such memory for the first thread, which costs some 300 MB with a hundred streams.
    """
    if "ARROW_DEFAULT_MEMORY_POOL" not in os.environ and "jemalloc" in pa.supported_memory_backends():
        pa.set_memory_pool(pa.jemalloc_memory_pool())


def allocate(size: int) -> Flat:
    """Bytes from Arrow's allocator, which hands freed pages out again, where malloc would fault in new ones."""
    return flat(pa.allocate_buffer(size)) if size else np.empty(0, np.uint8)


def stored_fields(node: Struct) -> list[Field]:
    """Parquet cannot read back an array or a struct with no elements, so those are in the layout alone."""
    return [field for field in node.fields if not has_no_elements(field.node)]


@lru_cache(maxsize=1024)
def is_loose(layout: Layout, column: Node) -> bool:
    """Whether a column has the types that Hugging Face's `datasets` takes: all may be null, and a tensor is lists.

    Only files with a codec have such columns, since the first release could not read them.
    """
    needs_it = any(
        isinstance(n, Array) and len(n.shape) > 1 and (isinstance(n, Image) or not n.cell) for n in walk(column)
    )
    return needs_it and bool(codec_leaves(layout))


def is_image(kind: pa.DataType) -> bool:
    return bool(kind == _IMAGE and kind.field(0).metadata)


@lru_cache(maxsize=1024)
def schema(layout: Layout) -> pa.Schema:
    return pa.schema([_field(str(f.key), f.node, False, is_loose(layout, f.node)) for f in stored_fields(layout)])


def _field(name: str, node: Node, under_optional: bool, loose: bool) -> pa.Field:
    return pa.field(name, _type(node, under_optional, loose), nullable=loose or isinstance(node, Optional | Json))


@lru_cache(maxsize=4096)
def _type(node: Node, under_optional: bool, loose: bool) -> pa.DataType:
    """A node under an optional one gets a variable-size type, whose nulls take no room."""
    if has_no_elements(node):
        return pa.bool_()  # a placeholder, so that a list keeps its length and an optional its presence
    match node:
        case Struct():
            return pa.struct([_field(str(f.key), f.node, under_optional, loose) for f in stored_fields(node)])
        case Optional(item):
            return _type(item, True, loose)
        case Ragged(item):
            return pa.list_(_field("element", item, False, loose))
        case Image():
            return _IMAGE
        case Array(cell=True):
            return pa.binary() if under_optional or loose else pa.binary(node.nbytes)
        case Array(dtype, ()):
            return pa.from_numpy_dtype(np.dtype(dtype))
        case Array(dtype, shape):
            element = _field("element", Array(dtype, shape[1:] if loose else ()), under_optional, loose)
            if under_optional:
                return pa.list_(element)
            if len(shape) == 1 or loose:
                return pa.list_(element, shape[0])
            return pa.fixed_shape_tensor(element.type, shape)
    return pa.binary() if isinstance(node, Bytes) else pa.string()


def from_arrow(layout: Layout, table: pa.Table, frames: Sequence[Frames] | None = None) -> Batch:
    """The buffers are read-only views of the table's where they can be. Raises `ValueError` on a mismatch.

    `frames` are those of the layout's `Image` leaves, if the table was read without them.
    """
    buffers: list[Flat] = []
    given = iter(frames or ())
    for field in layout.fields:
        if has_no_elements(field.node):
            buffers += [_NOTHING] * layouts.buffer_count(field.node)
        else:
            column = table.column(str(field.key))
            array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            buffers += _buffers(field.node, array, given)
    return Batch(layout, table.num_rows, buffers)


def _buffers(node: Node, array: pa.Array, frames: Iterator[Frames]) -> list[Any]:
    if has_no_elements(node):
        return [_NOTHING] * layouts.buffer_count(node)
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(node, Optional):
        if not array.null_count:
            return [np.ones(len(array), np.uint8), *_buffers(node.item, array, frames)]
        # Arrow cannot build an empty array that holds a tensor, and can slice one.
        present = array.drop_null() if array.null_count < len(array) else array.slice(0, 0)
        return [_unpacked(array, 0), *_buffers(node.item, present, frames)]
    if array.null_count and not isinstance(node, Json):
        raise ValueError("a column that is not optional has nulls")
    if isinstance(node, Struct):
        fields = ((f.node, None if has_no_elements(f.node) else array.field(str(f.key))) for f in node.fields)
        return [buffer for inner, child in fields for buffer in _buffers(inner, child, frames)]
    if isinstance(node, Array):
        data = _frames(node, array, frames) if isinstance(node, Image) else _values(_elements(array))
        if len(data) != len(array) * node.nbytes:
            raise ValueError(f"{len(array)} values of {node.nbytes} bytes take up {len(data)} bytes")
        return [data]
    lengths = flat(np.diff(_bounds(array)).astype(LENGTH))
    return [lengths, *(_buffers(node.item, array.flatten(), frames) if isinstance(node, Ragged) else [_values(array)])]


def _frames(node: Image, array: pa.Array, given: Iterator[Frames]) -> Frames:
    if (frames := next(given, None)) is not None:
        return frames
    if array.field("bytes").null_count:
        raise ValueError("an image has no bytes")
    return Frames.of(node, array.field("bytes").to_pylist())


def _elements(array: pa.Array) -> pa.Array:
    """`flatten` is a compute call, for which a reading thread gives up the GIL and then waits to have it back."""
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        return _elements(array.values.slice(array.offset * size, len(array) * size))
    return _elements(array.flatten()) if pa.types.is_list(array.type) else array


def _bounds(array: pa.Array) -> NDArray[np.int32]:
    if not len(array):
        return np.zeros(1, np.int32)
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, array.offset * 4)


def _values(array: pa.Array) -> Flat:
    if not len(array):
        return _NOTHING
    if pa.types.is_boolean(array.type):
        return _unpacked(array, 1)
    if pa.types.is_binary(array.type) or pa.types.is_string(array.type):
        bounds = _bounds(array)
        return flat(array.buffers()[2] or b"")[bounds[0] : bounds[-1]]
    width = array.type.bit_width // 8
    return flat(array.buffers()[1])[array.offset * width : (array.offset + len(array)) * width]


def _unpacked(array: pa.Array, buffer: int) -> Flat:
    bits = np.unpackbits(flat(array.buffers()[buffer]), count=array.offset + len(array), bitorder="little")
    return bits[array.offset :]
