"""A column as the JSON value that a record holds, and back, given its type.

A column is a JSON list where RLlib can make an array of that and no bit is lost. Any other is packed.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.batch import LENGTH, Flat, flat, offsets
from rolloutd.columns.layout import ARROW_DTYPES, Array, Bytes, Json, Node, Optional, Ragged, Struct, Text
from rolloutd.errors import UsageError
from rolloutd.rllib.formats.packed import pack, unpack

# The one column that RLlib leaves as a list of whatever it holds.
_INFOS = "infos"

_encode = msgspec.json.encode
_decode = msgspec.json.decode
_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


def to_json(name: str, node: Node, buffers: Sequence[Flat], rows: int, packed: bool) -> bytes:
    if isinstance(node, Json):
        return _json_column(_cells(iter(buffers)), packed or name != _INFOS)
    column = _column(node, iter(buffers), rows)
    if packed or not _is_listable(node) or not _is_finite(column):
        return _encode(pack(column))
    return _encode(_listed(column))


def from_json(node: Node, text: msgspec.Raw, rows: int) -> list[Flat]:
    """Raises `ValueError`, `TypeError` or `LookupError` where the value is not of this type."""
    is_packed = memoryview(text)[0] == ord('"')
    if not isinstance(node, Json):
        return list(_column_buffers(node, unpack(_decode(text)) if is_packed else _decode(text), rows))
    values = map(_encode, unpack(_decode(text))) if is_packed else map(bytes, _split_list(text))
    return list(_cell_buffers(_counted([b"" if value == b"{}" else value for value in values], rows)))


def _json_column(cells: list[bytes], packed: bool) -> bytes:
    texts = [cell or b"{}" for cell in cells]
    if packed:
        try:
            return _encode(pack(_objects(list(map(_decode, texts)))))
        except UsageError:
            pass  # nested too deeply to pack, and as exact in a list
    # In JSON a line break is never more than white space.
    return b"[%b]" % b",".join(texts).replace(b"\n", b" ").replace(b"\r", b" ")


@lru_cache(maxsize=4096)
def _is_listable(node: Node) -> bool:
    if isinstance(node, Struct):
        fit = [isinstance(field.key, str) and _is_listable(field.node) for field in node.fields]
        return node.form == "dict" and bool(fit) and all(fit)
    return isinstance(node, Text) or (isinstance(node, Array) and node.dtype in ARROW_DTYPES and node.size > 0)


def _is_finite(column: Any) -> bool:
    """JSON has no infinities, and `NaN` would lose its sign and payload."""
    if isinstance(column, dict):
        return all(map(_is_finite, column.values()))
    return bool(column.dtype.kind != "f" or np.isfinite(column).all())


def _listed(column: Any) -> Any:
    return {key: _listed(value) for key, value in column.items()} if isinstance(column, dict) else column.tolist()


def _column(node: Node, buffers: Iterator[Flat], count: int) -> Any:
    """An array with an entry for each row, or a dict or tuple of them."""
    if isinstance(node, Struct):
        return _struct(node, [_column(field.node, buffers, count) for field in node.fields])
    if isinstance(node, Array):
        return next(buffers).view(node.dtype).reshape(count, *node.shape)
    return _objects(_values(node, buffers, count))


def _values(node: Node, buffers: Iterator[Flat], count: int) -> list[Any]:
    if isinstance(node, Struct):
        fields = [_values(field.node, buffers, count) for field in node.fields]
        return [_struct(node, [values[row] for values in fields]) for row in range(count)]
    if isinstance(node, Array):
        return list(_column(node, buffers, count))
    if isinstance(node, Optional):
        present = next(buffers)
        values = iter(_values(node.item, buffers, int(np.count_nonzero(present))))
        return [next(values) if there else None for there in present.tolist()]
    if isinstance(node, Ragged):
        bounds = offsets(next(buffers).view(LENGTH)).tolist()
        items = (_column if isinstance(node.item, Array) else _values)(node.item, buffers, bounds[-1])
        return [items[start:stop] for start, stop in pairwise(bounds)]
    cells = _cells(buffers)
    return cells if isinstance(node, Bytes) else [cell.decode() for cell in cells]


def _cells(buffers: Iterator[Flat]) -> list[bytes]:
    bounds, data = offsets(next(buffers).view(LENGTH)).tolist(), next(buffers).tobytes()
    return [data[start:stop] for start, stop in pairwise(bounds)]


def _struct(node: Struct, parts: list[Any]) -> Any:
    return dict(zip(node.nodes(), parts, strict=True)) if node.form == "dict" else tuple(parts)


def _objects(values: list[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object, len(values))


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
