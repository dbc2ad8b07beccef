"""A layout's Arrow schema, and batches from Arrow, sharing buffers where the two agree."""

import os
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutd.columns import layout as layouts
from rolloutd.columns.batch import LENGTH, Batch, Flat, flat
from rolloutd.columns.layout import Array, Bytes, Field, Json, Layout, Node, Optional, Ragged, Struct, has_no_elements

_NOTHING = np.empty(0, np.uint8)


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
def schema(layout: Layout) -> pa.Schema:
    return pa.schema([_field(str(field.key), field.node, False) for field in stored_fields(layout)])


def _field(name: str, node: Node, under_optional: bool) -> pa.Field:
    return pa.field(name, _type(node, under_optional), nullable=isinstance(node, Optional | Json))


@lru_cache(maxsize=4096)
def _type(node: Node, under_optional: bool) -> pa.DataType:
    """A node under an optional one gets a variable-size type, whose nulls take no room."""
    if has_no_elements(node):
        return pa.bool_()  # a placeholder, so that a list keeps its length and an optional its presence
    match node:
        case Struct():
            return pa.struct([_field(str(field.key), field.node, under_optional) for field in stored_fields(node)])
        case Optional(item):
            return _type(item, True)
        case Ragged(item):
            return pa.list_(_field("element", item, False))
        case Array(cell=True):
            return pa.binary() if under_optional else pa.binary(node.nbytes)
        case Array(dtype, ()):
            return pa.from_numpy_dtype(np.dtype(dtype))
        case Array(dtype, shape):
            element = _field("element", Array(dtype), False)
            if under_optional:
                return pa.list_(element)
            return pa.list_(element, shape[0]) if len(shape) == 1 else pa.fixed_shape_tensor(element.type, shape)
    return pa.binary() if isinstance(node, Bytes) else pa.string()


def from_arrow(layout: Layout, table: pa.Table) -> Batch:
    """The buffers are read-only views of the table's where they can be. Raises `ValueError` on a mismatch."""
    buffers: list[Flat] = []
    for field in layout.fields:
        if has_no_elements(field.node):
            buffers += [_NOTHING] * layouts.buffer_count(field.node)
        else:
            column = table.column(str(field.key))
            buffers += _buffers(field.node, column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    return Batch(layout, table.num_rows, buffers)


def _buffers(node: Node, array: pa.Array) -> list[Flat]:
    if has_no_elements(node):
        return [_NOTHING] * layouts.buffer_count(node)
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(node, Optional):
        if not array.null_count:
            return [np.ones(len(array), np.uint8), *_buffers(node.item, array)]
        # Arrow cannot build an empty array that holds a tensor, and can slice one.
        present = array.drop_null() if array.null_count < len(array) else array.slice(0, 0)
        return [_unpacked(array, 0), *_buffers(node.item, present)]
    if array.null_count and not isinstance(node, Json):
        raise ValueError("a column that is not optional has nulls")
    if isinstance(node, Struct):
        fields = ((f.node, None if has_no_elements(f.node) else array.field(str(f.key))) for f in node.fields)
        return [buffer for inner, child in fields for buffer in _buffers(inner, child)]
    if isinstance(node, Array):
        data = _values(_elements(array) if node.shape and not node.cell else array)
        if len(data) != len(array) * node.nbytes:
            raise ValueError(f"{len(array)} values of {node.nbytes} bytes take up {len(data)} bytes")
        return [data]
    lengths = flat(np.diff(_bounds(array)).astype(LENGTH))
    return [lengths, *(_buffers(node.item, array.flatten()) if isinstance(node, Ragged) else [_values(array)])]


def _elements(lists: pa.Array) -> pa.Array:
    """`flatten` is a compute call, for which a reading thread gives up the GIL and then waits to have it back."""
    if not pa.types.is_fixed_size_list(lists.type):
        return lists.flatten()
    size = lists.type.list_size
    return lists.values.slice(lists.offset * size, len(lists) * size)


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
