"""Columns as the Arrow tables that Ray Data works on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from ray.data.extensions import ArrowPythonObjectArray, ArrowPythonObjectType, ArrowTensorTypeV2

from rolloutd.columns import selection, trees
from rolloutd.columns.layout import ARROW_DTYPES, Array, Bytes, Field, Layout, Node, Ragged, Struct, Text, tree_leaves
from rolloutd.errors import UsageError

# This is a guess for a value whose size the layout does not tell. It only decides how work is divided.
_VARIABLE_BYTES = 256


def row_bytes(layout: Layout, columns: Sequence[str]) -> int:
    sizes = (node.nbytes if isinstance(node, Array) else _VARIABLE_BYTES for _, node in _leaves(layout, columns))
    return max(1, sum(sizes))


def schema(layout: Layout, columns: Sequence[str]) -> pa.Schema:
    """Ray gives tensors only for columns at the top, so a dict or tuple becomes a column a leaf."""
    types = {}
    for path, node in _leaves(layout, columns):
        if path in types:
            raise UsageError(f"two columns would both be {path!r} on Ray; leave one out with `columns`")
        types[path] = _type(node)
    if not types:
        raise UsageError(f"the columns {list(columns)} hold no values, and Ray needs some; add another to `columns`")
    return pa.schema(types)


def block(columns: Mapping[str, Any], schema: pa.Schema) -> pa.Table:
    arrays = [_array(values, kind) for values, kind in zip(trees.leaves(columns), schema.types, strict=True)]
    return pa.Table.from_arrays(arrays, schema=schema)


def _leaves(layout: Layout, columns: Sequence[str]) -> Iterator[tuple[str, Node]]:
    nodes = selection.picked(layout, columns).nodes()
    chosen = Struct(tuple(Field(name, nodes[name]) for name in dict.fromkeys(columns)))
    return ((leaf.name, leaf.node) for leaf in tree_leaves(chosen))


def _type(node: Node) -> pa.DataType:
    match node:
        case Array(dtype, shape) if dtype in ARROW_DTYPES and node.size:
            element = pa.from_numpy_dtype(np.dtype(dtype))
            return ArrowTensorTypeV2(shape, element) if shape else element
        case Ragged(Array(dtype, ())) if dtype in ARROW_DTYPES:
            return pa.large_list(pa.from_numpy_dtype(np.dtype(dtype)))
        case Text():
            return pa.string()
        case Bytes():
            return pa.binary()
    return ArrowPythonObjectType()


def _array(values: NDArray[Any], kind: pa.DataType) -> pa.Array:
    if isinstance(kind, ArrowPythonObjectType):
        return ArrowPythonObjectArray.from_objects(list(values))
    if isinstance(kind, ArrowTensorTypeV2):
        bounds = np.arange(len(values) + 1) * values[0].size
        return kind.wrap_array(pa.LargeListArray.from_arrays(bounds, pa.array(values.reshape(-1))))
    return pa.array(values, kind)
