"""The columns of Ray's Parquet as NumPy and plain Python, its extension types read from their storage."""

import json
from itertools import pairwise
from typing import Any

import pyarrow as pa

from rolloutd.columns.decode import select
from rolloutd.formats.footers import RAY_TYPE
from rolloutd.names import shorten
from rolloutd.rllib.formats.unpickle import loads
from rolloutd.rllib.formats.values import UnpackBudget

_NAME, _PARAMETERS = b"ARROW:extension:name", b"ARROW:extension:metadata"
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


def to_column(field: Any, array: Any, budget: UnpackBudget) -> Any:
    """An array or list with a value a row, or a dict of such columns."""
    if array.null_count:
        values = to_column(field, array.drop_null(), budget) if array.null_count < len(array) else []
        present = (select(values, row) for row in range(len(array)))
        return [next(present) if there else None for there in array.is_valid().to_pylist()]
    if is_ray_column(field):
        return _ray_column(field.metadata[_NAME].removeprefix(RAY_TYPE), field, array, budget)
    if isinstance(array, pa.FixedShapeTensorArray):
        return array.to_numpy_ndarray()
    if isinstance(array, pa.StructArray):
        return {f.name: to_column(f, inner, budget) for f, inner in zip(array.type, array.flatten(), strict=True)}
    if isinstance(array, _LISTS) and not isinstance(array, pa.MapArray):
        items = to_column(array.type.value_field, array.flatten(), budget)
        bounds = [0, *array.value_lengths().to_numpy().cumsum().tolist()]
        return [select(items, slice(start, stop)) for start, stop in pairwise(bounds)]
    if pa.types.is_temporal(array.type):
        return array.cast(pa.int64() if array.type.bit_width == 64 else pa.int32()).to_numpy()
    return array.to_numpy(zero_copy_only=False) if pa.types.is_primitive(array.type) else array.to_pylist()


def is_ray_column(field: Any) -> bool:
    """Whether it is the storage of one of Ray's extension types."""
    return bool((field.metadata or {}).get(_NAME, b"").startswith(RAY_TYPE))


def _ray_column(kind: bytes, field: Any, array: Any, budget: UnpackBudget) -> Any:
    if kind == b"pickled_object":
        return [budget.charge(loads(data)) for data in array.to_pylist()]
    if kind in (b"tensor", b"tensor_v2") and isinstance(array, _LISTS):
        text = field.metadata.get(_PARAMETERS, b"")
        # Ray 2.49 to 2.54 pickle the shape.
        shape = json.loads(text) if text.startswith(b"[") else loads(text)
        if len(set(array.value_lengths().to_pylist())) > 1:
            raise ValueError(f"the tensors of column {field.name!r} differ in size")
        return array.flatten().to_numpy(zero_copy_only=False).reshape(len(array), *shape)
    if kind == b"variable_shaped_tensor" and isinstance(array, pa.StructArray):
        parts = to_column(pa.field(field.name, array.type), array, budget)
        return [data.reshape(shape) for data, shape in zip(parts["data"], parts["shape"], strict=True)]
    raise ValueError(f"column {field.name!r} has a type of Ray's that is not known here, {shorten(kind)}")
