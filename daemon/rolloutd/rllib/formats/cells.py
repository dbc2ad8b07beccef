"""A column as the JSON value that a record holds, and back, given its type.

A column is a JSON list where RLlib can make an array of that and no bit is lost. Any other is packed.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import trees
from rolloutd.columns.batch import LENGTH, Flat, flat
from rolloutd.columns.decode import decode_column, objects
from rolloutd.columns.layout import (
    ARROW_DTYPES,
    Array,
    Bytes,
    Json,
    Node,
    Optional,
    Ragged,
    Struct,
    Text,
    rewrite,
    walk,
)
from rolloutd.errors import UsageError
from rolloutd.rllib.formats.packed import pack, unpack

# The one column that RLlib leaves as a list of whatever it holds.
_INFOS = "infos"

_encode = msgspec.json.encode
_decode = msgspec.json.decode
_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


def to_json(name: str, node: Node, buffers: Sequence[Flat], rows: int, packed: bool) -> bytes:
    if isinstance(node, Json):
        return _json_column(decode_column(Bytes(), iter(buffers), rows), packed or name != _INFOS)
    column = decode_column(_as_packed(node), iter(buffers), rows)
    if packed or not _is_listable(node) or not all(map(_is_finite, trees.leaves(column))):
        return _encode(pack(column))
    return _encode(trees.map(np.ndarray.tolist, column))


def from_json(node: Node, text: msgspec.Raw, rows: int) -> list[Flat]:
    """Raises `ValueError`, `TypeError` or `LookupError` where the value is not of this type."""
    is_packed = memoryview(text)[0] == ord('"')
    if not isinstance(node, Json):
        return list(_column_buffers(node, unpack(_decode(text)) if is_packed else _decode(text), rows))
    values = map(_encode, unpack(_decode(text))) if is_packed else map(bytes, _split_list(text))
    return list(_cell_buffers(_counted([b"" if value == b"{}" else value for value in values], rows)))


def _json_column(cells: Iterable[bytes], packed: bool) -> bytes:
    texts = [cell or b"{}" for cell in cells]
    if packed:
        try:
            return _encode(pack(objects(map(_decode, texts), len(texts))))
        except UsageError:
            pass  # the values are nested too deeply to pack, and a list holds them as exactly
    # In JSON a line break is never more than white space.
    return b"[%b]" % b",".join(texts).replace(b"\n", b" ").replace(b"\r", b" ")


@lru_cache(maxsize=4096)
def _is_listable(node: Node) -> bool:
    return all(map(_is_listable_part, walk(node)))


def _is_listable_part(node: Node) -> bool:
    if isinstance(node, Struct):
        return node.form == "dict" and bool(node.fields) and all(isinstance(key, str) for key in node.nodes())
    return isinstance(node, Text) or (isinstance(node, Array) and node.dtype in ARROW_DTYPES and node.size > 0)


def _is_finite(array: NDArray[Any]) -> bool:
    """JSON has no infinities, and `NaN` would lose its sign and payload."""
    return bool(array.dtype.kind != "f" or np.isfinite(array).all())


@lru_cache(maxsize=4096)
def _as_packed(node: Node) -> Node:
    """A packed column has only plain data: JSON stays text, every list is a list, and a graph or one-of is a tuple."""

    def plain(part: Node) -> Node:
        if isinstance(part, Struct) and part.form != "dict":
            return Struct(part.fields, "tuple")
        return Ragged(part.item) if isinstance(part, Ragged) else Text() if isinstance(part, Json) else part

    return rewrite(plain, node)


def _keys(node: Struct) -> Iterator[tuple[str | int, Node]]:
    return ((field.key if node.form == "dict" else index, field.node) for index, field in enumerate(node.fields))


def _column_buffers(node: Node, column: Any, count: int) -> Iterator[Flat]:
    if isinstance(node, Struct):
        for key, inner in _keys(node):
            yield from _column_buffers(inner, column[key], count)
    else:
        yield from _value_buffers(node, _counted(column, count))


def _value_buffers(node: Node, values: Any) -> Iterator[Flat]:
    if isinstance(node, Struct):
        for key, inner in _keys(node):
            yield from _value_buffers(inner, [value[key] for value in values])
    elif isinstance(node, Array):
        yield flat(np.ascontiguousarray(values, node.dtype).reshape(len(values), *node.shape))
    elif isinstance(node, Optional):
        yield np.array([value is not None for value in values], np.uint8)
        yield from _value_buffers(node.item, [value for value in values if value is not None])
    elif isinstance(node, Ragged):
        yield _lengths(values)
        is_arrays = isinstance(node.item, Array) and len(values) > 0
        yield from _value_buffers(node.item, np.concatenate(list(values)) if is_arrays else list(chain(*values)))
    else:
        yield from _cell_buffers(values if isinstance(node, Bytes) else list(map(str.encode, values)))


def _cell_buffers(cells: Sequence[bytes]) -> tuple[Flat, Flat]:
    return _lengths(cells), flat(b"".join(cells))


def _lengths(values: Any) -> Flat:
    return flat(np.fromiter(map(len, values), LENGTH, len(values)))


def _counted(values: Any, count: int) -> Any:
    if len(values) != count:
        raise ValueError(f"a column has {len(values)} rows and should have {count}")
    return values
