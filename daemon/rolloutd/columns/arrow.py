"""Batches to and from Arrow, sharing buffers where the two agree.

Arrays are built from buffers because `pa.array` would import pandas.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutd.columns.batch import LENGTH, Batch, Flat, flat, is_weightless, offsets
from rolloutd.columns.layout import (
    Array,
    Bytes,
    Field,
    Json,
    Layout,
    Node,
    Optional,
    Ragged,
    Struct,
    buffer_count,
)

Mask = NDArray[np.bool_] | None

_NOTHING = np.empty(0, np.uint8)


def allocate(size: int) -> Flat:
    """Bytes from Arrow's allocator, which hands freed pages out again, where malloc would fault in new ones."""
    return flat(pa.allocate_buffer(size)) if size else np.empty(0, np.uint8)


def stored_fields(node: Struct) -> list[Field]:
    """Parquet cannot read back an array or a struct with no elements, so those are in the layout alone."""
    return [field for field in node.fields if not is_weightless(field.node)]


@lru_cache(maxsize=1024)
def schema(layout: Layout) -> pa.Schema:
    return pa.schema([_field(str(field.key), field.node, False) for field in stored_fields(layout)])


def _field(name: str, node: Node, loose: bool) -> pa.Field:
    return pa.field(name, _type(node, loose), nullable=isinstance(node, Optional | Json))


@lru_cache(maxsize=4096)
def _type(node: Node, loose: bool) -> pa.DataType:
    """A `loose` node lies in an optional one. It gets a variable-size type, whose nulls take no room."""
    if is_weightless(node):
        return pa.bool_()  # a placeholder, so that a list keeps its length and an optional its presence
    match node:
        case Struct():
            return pa.struct([_field(str(field.key), field.node, loose) for field in stored_fields(node)])
        case Optional(item):
            return _type(item, True)
        case Ragged(item):
            return pa.list_(_field("element", item, False))
        case Array(cell=True):
            return pa.binary() if loose else pa.binary(node.nbytes)
        case Array(dtype, ()):
            return pa.from_numpy_dtype(np.dtype(dtype))
        case Array(dtype, shape):
            element = _field("element", Array(dtype), False)
            if loose:
                return pa.list_(element)
            return pa.list_(element, shape[0]) if len(shape) == 1 else pa.fixed_shape_tensor(element.type, shape)
    return pa.binary() if isinstance(node, Bytes) else pa.string()


def to_arrow(batch: Batch) -> pa.RecordBatch:
    arrays = _field_arrays(batch.layout, iter(batch.buffers), batch.rows, None)
    return pa.RecordBatch.from_arrays(arrays, schema=schema(batch.layout))


def _field_arrays(node: Struct, buffers: Iterator[Flat], slots: int, filled: Mask) -> list[pa.Array]:
    arrays = [_array(field.node, buffers, slots, filled, None) for field in node.fields]
    return [array for array, field in zip(arrays, node.fields, strict=True) if not is_weightless(field.node)]


def _array(node: Node, buffers: Iterator[Flat], slots: int, filled: Mask, valid: Mask) -> pa.Array:
    """An array of `slots` values. The buffers hold those that `filled` marks, and the rest are padding."""
    kind = _type(node, filled is not None)
    validity = None if valid is None else _bits(valid)
    if is_weightless(node):
        for _ in range(buffer_count(node)):
            next(buffers)
        return pa.Array.from_buffers(kind, slots, [validity, _bits(np.zeros(slots, bool))])
    if isinstance(node, Struct):
        return pa.Array.from_buffers(kind, slots, [validity], children=_field_arrays(node, buffers, slots, filled))
    own = next(buffers)
    if isinstance(node, Array):
        return _fixed(node, own, kind, slots, filled, validity)
    if isinstance(node, Optional):
        present = _spread(own.view(bool), filled)
        return _array(node.item, buffers, slots, present, present)
    lengths = _spread(own.view(LENGTH), filled)
    if isinstance(node, Ragged):
        items = _array(node.item, buffers, int(lengths.sum()), None, None)
        return pa.Array.from_buffers(kind, slots, [validity, _offsets(lengths)], children=[items])
    if isinstance(node, Json):
        validity = _bits(lengths != 0)
    return pa.Array.from_buffers(kind, slots, [validity, _offsets(lengths), pa.py_buffer(next(buffers))])


def _fixed(node: Array, data: Flat, kind: pa.DataType, slots: int, filled: Mask, validity: Any) -> pa.Array:
    if node.cell:
        bounds = [] if filled is None else [_offsets(filled * node.nbytes)]
        return pa.Array.from_buffers(kind, slots, [validity, *bounds, pa.py_buffer(data)])
    values = data.view(node.dtype)
    if not node.shape:
        return _primitive(_spread(values, filled), validity)
    elements = [_primitive(values, None)]
    if filled is not None:
        return pa.Array.from_buffers(kind, slots, [validity, _offsets(filled * node.size)], children=elements)
    if len(node.shape) == 1:
        return pa.Array.from_buffers(kind, slots, [None], children=elements)
    storage = pa.Array.from_buffers(kind.storage_type, slots, [None], children=elements)
    return pa.ExtensionArray.from_storage(kind, storage)


def _primitive(values: NDArray[Any], validity: Any) -> pa.Array:
    data = _bits(values) if values.dtype == bool else pa.py_buffer(flat(np.require(values, requirements="A")))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, data])


def _spread(values: NDArray[Any], filled: Mask) -> NDArray[Any]:
    if filled is None:
        return values
    result = np.zeros(len(filled), values.dtype)
    result[filled] = values
    return result


def _bits(flags: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _offsets(lengths: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(offsets(lengths).astype(np.int32))


def from_arrow(layout: Layout, table: pa.Table) -> Batch:
    """The buffers are read-only views of the table's where they can be. Raises `ValueError` on a mismatch."""
    buffers: list[Flat] = []
    for field in layout.fields:
        if is_weightless(field.node):
            buffers += [_NOTHING] * buffer_count(field.node)
        else:
            column = table.column(str(field.key))
            buffers += _buffers(field.node, column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    return Batch(layout, table.num_rows, buffers)


def _buffers(node: Node, array: pa.Array) -> list[Flat]:
    if is_weightless(node):
        return [_NOTHING] * buffer_count(node)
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
        fields = ((f.node, None if is_weightless(f.node) else array.field(str(f.key))) for f in node.fields)
        return [buffer for inner, child in fields for buffer in _buffers(inner, child)]
    if isinstance(node, Array):
        data = _values(_elements(array) if node.shape and not node.cell else array)
        if len(data) != len(array) * node.nbytes:
            raise ValueError(f"{len(array)} values of {node.nbytes} bytes take up {len(data)} bytes")
        return [data]
    lengths = flat(np.diff(_bounds(array)).astype(LENGTH))
    return [
        lengths,
        *(_buffers(node.item, array.flatten()) if isinstance(node, Ragged) else [_values(array)]),
    ]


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
