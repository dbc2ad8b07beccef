"""A layout's Arrow schema as Parquet's, just as pyarrow would write it. The numbers are those of `parquet.thrift`."""

import base64
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from rolloutd.columns import arrow
from rolloutd.columns.layout import Layout
from rolloutd.formats.parquet.hugging_face import with_features
from rolloutd.formats.parquet.thrift import Value, binary, boolean, i8, i32, list_of, struct

_BOOLEAN, _INT32, _INT64, _FLOAT, _DOUBLE, _BYTE_ARRAY, _FIXED_LEN_BYTE_ARRAY = 0, 1, 2, 4, 5, 6, 7
_REQUIRED, _OPTIONAL, _REPEATED = range(3)
# Each of these types has an old annotation, the converted type, and a new one, the logical type.
_STRING, _LIST = (0, struct({1: struct({})})), (3, struct({3: struct({})}))
_FLOAT16 = None, struct({15: struct({})})
_FIRST_UNSIGNED, _FIRST_SIGNED = 11, 15
_PLAIN_TYPES = {
    pa.bool_(): _BOOLEAN,
    pa.int32(): _INT32,
    pa.int64(): _INT64,
    pa.float32(): _FLOAT,
    pa.float64(): _DOUBLE,
    pa.binary(): _BYTE_ARRAY,
}


class SchemaLeaf(NamedTuple):
    """What each row group's footer repeats of a column."""

    physical_type: Value
    path: Value


class ParquetSchema(NamedTuple):
    elements: Value
    leaves: list[SchemaLeaf]
    # For the key `ARROW:schema`, from which Arrow's readers know fixed sizes and tensors.
    for_arrow: bytes


@lru_cache(maxsize=1024)
def schema(layout: Layout) -> ParquetSchema:
    fields = arrow.schema(layout)
    found = [element for field in fields for element in _elements(field, ())]
    root = _element("schema", _REQUIRED, children=len(fields))
    elements = list_of([root, *(element for element, _ in found)])
    return ParquetSchema(
        elements, [leaf for _, leaf in found if leaf], base64.b64encode(with_features(fields).serialize())
    )


def _elements(
    field: pa.Field, parent: tuple[str, ...], name: str | None = None
) -> Iterator[tuple[Value, SchemaLeaf | None]]:
    """The schema elements of a field, depth first."""
    name = field.name if name is None else name
    path, repetition = (*parent, name), _OPTIONAL if field.nullable else _REQUIRED
    kind = getattr(field.type, "storage_type", field.type)
    if pa.types.is_struct(kind):
        yield _element(name, repetition, children=kind.num_fields), None
        for child in kind:
            yield from _elements(child, path)
    elif pa.types.is_nested(kind):
        yield _element(name, repetition, children=1, annotation=_LIST), None
        yield _element("list", _REPEATED, children=1), None
        yield from _elements(kind.value_field, (*path, "list"), "element")
    else:
        physical, length, annotation = _primitive(kind)
        leaf = SchemaLeaf(i32(physical), list_of([binary(part.encode()) for part in path]))
        yield _element(name, repetition, physical, length, annotation=annotation), leaf


def _primitive(kind: pa.DataType) -> tuple[int, int | None, tuple[int | None, Value | None]]:
    if kind in _PLAIN_TYPES:
        return _PLAIN_TYPES[kind], None, (None, None)
    if pa.types.is_string(kind):
        return _BYTE_ARRAY, None, _STRING
    if not pa.types.is_integer(kind):
        return _FIXED_LEN_BYTE_ARRAY, kind.byte_width, _FLOAT16 if pa.types.is_float16(kind) else (None, None)
    is_signed = pa.types.is_signed_integer(kind)
    converted = (_FIRST_SIGNED if is_signed else _FIRST_UNSIGNED) + (8, 16, 32, 64).index(kind.bit_width)
    logical = struct({10: struct({1: i8(kind.bit_width), 2: boolean(is_signed)})})
    return _INT64 if kind.bit_width == 64 else _INT32, None, (converted, logical)


def _element(
    name: str,
    repetition: int,
    physical: int | None = None,
    length: int | None = None,
    children: int | None = None,
    annotation: tuple[int | None, Value | None] = (None, None),
) -> Value:
    def given(number: int | None) -> Value | None:
        return None if number is None else i32(number)

    fields = {1: given(physical), 2: given(length), 3: i32(repetition), 4: binary(name.encode()), 5: given(children)}
    return struct(fields | {6: given(annotation[0]), 10: annotation[1]})
