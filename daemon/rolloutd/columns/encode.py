"""Checking the caller's values against a layout, and laying them out as the buffers of a batch.

Each node has an encoder with two methods. `row` copies one value into `bytes`. It runs for every column of every
step, so its common cases come first. `column` takes many values, and may give views of the caller's arrays.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import layout as layouts
from rolloutd.columns import tagged
from rolloutd.columns.batch import Batch, flat
from rolloutd.columns.declared import Column
from rolloutd.columns.foreign import plain
from rolloutd.columns.layout import Array, Bytes, Json, Layout, Node, Optional, Ragged, Struct, Text, join_path
from rolloutd.columns.numbers import (
    EXACT_IN_FLOAT,
    Inexact,
    Mismatch,
    as_array,
    as_numbers,
    cast,
    is_scalar,
    rounded,
    summary,
)
from rolloutd.columns.tagged import Unstorable
from rolloutd.errors import ColumnError
from rolloutd.names import shorten

# In these columns an object that cannot be stored becomes its repr, so that it never stops a run.
INFO_COLUMNS = ("infos", "reset_infos")
# In these columns, loops add and drop dimensions of size one: a number comes now bare and now in an array.
_LOOSE_COLUMNS = ("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds")

Values: TypeAlias = NDArray[Any] | Mapping[Any, Any] | tuple[Any, ...] | list[Any]

_pack_length = struct.Struct("<I").pack
_pack_float = struct.Struct("<d").pack
_pack_int = struct.Struct("<q").pack


class NarrowColumnError(ColumnError):
    """The array at `path` cannot hold some numbers, which came as `dtype`."""

    path: str
    dtype: np.dtype[Any]


class _Allowances(NamedTuple):
    """What an encoder may do with values that do not fit as they are. `declared` is its node's part of `columns=`."""

    unstorable: Unstorable
    declared: Any
    is_lenient: bool

    def below(self, key: str | int) -> "_Allowances":
        return self._replace(declared=self.declared.get(key)) if isinstance(self.declared, dict) else self


def as_column(values: object) -> Values:
    """Many values as an array, a dict of columns, a tuple of columns or a list."""
    if type(values) is not np.ndarray and isinstance(values := plain(values), dict | tuple | list):
        return values
    array = as_array(values)
    if array is not None and array.ndim:
        return list(array) if array.dtype.kind in "OUST" else array
    if array is None and isinstance(values, Sequence) and not isinstance(values, str | bytes | bytearray):
        return list(values)
    raise Mismatch(f"{summary(values)}, not one value a row; append() takes a single sample")


def length_of(columns: Any) -> int:
    """The rows of a batch, as its first column tells them."""
    if isinstance(columns := plain(columns), dict):
        return next((rows for rows in map(length_of, columns.values()) if rows), 0)
    if isinstance(columns, tuple) and columns and not is_scalar(columns[0]):
        return next((rows for rows in map(length_of, columns) if rows), 0)
    try:
        return len(columns)
    except TypeError:
        return 0  # the encoder will refuse the column by name


class Encoder:
    """The base of each node's encoder. `row` and `column` both add one entry to `out` for each buffer."""

    def __init__(self, node: Node, path: str) -> None:
        self.node = node
        self.path = path

    def row(self, value: Any, out: list[Any]) -> None:
        raise NotImplementedError

    def column(self, values: Any, out: list[Any]) -> int | None:
        """Returns the number of values, or None for an empty dict or tuple, which has no length."""
        try:
            return self._column(as_column(values), out)
        except Mismatch as came:
            raise self.refuse(came) from None

    def _column(self, values: Values, out: list[Any]) -> int | None:
        if isinstance(values, Mapping):
            raise Mismatch("a dict of columns; give a list with one value a row")
        parts: list[Any] = []
        for value in values:
            self.row(value, parts)
        width = layouts.buffer_count(self.node)
        out.extend(b"".join(parts[buffer::width]) for buffer in range(width))
        return len(values)

    def refuse(self, came: object) -> ColumnError:
        hint = "; declare it optional with columns= on a new stream" if str(came) == "None" else ""
        where = f"column {self.path!r}" if self.path else "the sample"
        text = f"{where}: expected {layouts.describe(self.node)}, got {came}{hint}"
        if not isinstance(came, Inexact):
            return ColumnError(text)
        error = NarrowColumnError(text)
        error.path, error.dtype = self.path, came.dtype
        return error


class _ArrayEncoder(Encoder):
    def __init__(self, node: Array, path: str, allowed: _Allowances) -> None:
        super().__init__(node, path)
        self._cast = rounded if isinstance(allowed.declared, Column) and allowed.declared.round else cast
        self._reshapes = allowed.is_lenient and path.partition(".")[0] in _LOOSE_COLUMNS
        self._dtype = np.dtype(node.dtype)
        self._shape = node.shape
        self._scalars: dict[type, Callable[[Any], bytes | None]] = {}
        if not node.shape:
            self._scalars = _SCALAR_PACKERS.get(node.dtype, {self._dtype.type: np.generic.tobytes})

    def row(self, value: Any, out: list[Any]) -> None:
        kind = type(value)
        if kind is np.ndarray:
            if value.dtype is self._dtype and value.shape == self._shape:
                out.append(value.tobytes())
                return
        elif (pack := self._scalars.get(kind)) and (packed := pack(value)):
            out.append(packed)
            return
        try:
            array = as_numbers(value)
            out.append(self._fit(array, array.shape).tobytes())
        except Mismatch as came:
            raise self.refuse(came) from None

    def _column(self, values: Values, out: list[Any]) -> int | None:
        if not isinstance(values, np.ndarray):
            if isinstance(values, Mapping) or not values or not set(map(type, values)) <= {bool, int, float}:
                return super()._column(values, out)
            values = as_numbers(values)
        elif values.dtype is not self._dtype:
            values = as_numbers(values)
        out.append(np.ascontiguousarray(self._fit(values, values.shape[1:])))
        return len(values)

    def _fit(self, values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        if shape != self._shape and not (self._reshapes and _squeezed(shape) == _squeezed(self._shape)):
            ragged = len(shape) == len(self._shape) and shape[1:] == self._shape[1:]
            hint = "; if its length varies, declare it ragged with columns= on a new stream" if ragged else ""
            raise Mismatch(f"{values.dtype.name} of shape {shape} where each sample has {self._shape}{hint}")
        return values if values.dtype is self._dtype else self._cast(values, self._dtype)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


_bool_bytes = {True: b"\1", False: b"\0"}.get
_SCALAR_PACKERS: dict[str, dict[type, Callable[[Any], bytes | None]]] = {
    "bool": {bool: _bool_bytes, np.bool_: _bool_bytes},
    "int64": {int: lambda n: _pack_int(n) if -(1 << 63) <= n < 1 << 63 else None, np.int64: _pack_int},
    "float64": {
        float: _pack_float,
        np.float64: _pack_float,
        int: lambda n: _pack_float(n) if abs(n) <= EXACT_IN_FLOAT else None,
    },
}


class _StringEncoder(Encoder):
    def row(self, value: Any, out: list[Any]) -> None:
        if isinstance(value, np.ndarray) and not value.ndim:
            value = value.item()
        if isinstance(self.node, Bytes) and isinstance(value, bytes | bytearray | memoryview):
            data = bytes(value)
        elif isinstance(self.node, Text) and isinstance(value, str):
            try:
                data = value.encode()
            except UnicodeEncodeError:
                raise self.refuse("text with a lone surrogate, which UTF-8 cannot hold; store bytes") from None
        else:
            raise self.refuse(summary(value))
        out += (_pack_length(len(data)), data)


class _JsonEncoder(Encoder):
    def __init__(self, node: Json, path: str, unstorable: Unstorable) -> None:
        super().__init__(node, path)
        self._unstorable: Unstorable | None = None
        if path in INFO_COLUMNS:
            self._unstorable = lambda key, value: unstorable(join_path(path, key) if key else path, value)

    def _column(self, values: Values, out: list[Any]) -> int | None:
        if isinstance(values, list) and set(map(type, values)) == {dict} and not any(values):
            out += (bytes(len(_pack_length(0)) * len(values)), b"")
            return len(values)
        return super()._column(values, out)

    def row(self, value: Any, out: list[Any]) -> None:
        try:
            data = b"" if type(value) is dict and not value else tagged.dumps(value, self._unstorable)
        except ColumnError as error:
            raise ColumnError(f"column {self.path!r}: {error}") from None
        out += (_pack_length(len(data)), data)


class _RaggedEncoder(Encoder):
    def __init__(self, node: Ragged, path: str, item: Encoder) -> None:
        super().__init__(node, path)
        self._item = item
        self._stacked = node.form == "stacked"

    def row(self, value: Any, out: list[Any]) -> None:
        if isinstance(value, tuple) and not self._stacked:
            value = list(value)
        try:
            items = as_column(value)
        except Mismatch:
            raise self.refuse(summary(value)) from None
        position = len(out)
        out.append(b"")
        # An empty array says nothing about its items, whatever its dtype and shape.
        count = self._item.column([] if isinstance(items, np.ndarray) and not len(items) else items, out)
        out[position] = _pack_length(count or 0)
        out[position:] = [part.tobytes() if isinstance(part, np.ndarray) else part for part in out[position:]]


class _OptionalEncoder(Encoder):
    def __init__(self, node: Optional, path: str, item: Encoder) -> None:
        super().__init__(node, path)
        self._item = item
        self._absent = [b"\0"] + [b""] * layouts.buffer_count(node.item)
        self._is_tuple = isinstance(node.item, Struct) and node.item.form == "tuple"

    def row(self, value: Any, out: list[Any]) -> None:
        if value is None:
            out += self._absent
        else:
            out.append(b"\1")
            self._item.row(value, out)

    def _column(self, values: Values, out: list[Any]) -> int | None:
        if isinstance(values, list) or (isinstance(values, tuple) and not self._is_tuple):
            return super()._column(values, out)
        parts: list[Any] = []
        count = self._item.column(values, parts) or 0
        out += (b"\1" * count, *parts)
        return count


class _StructEncoder(Encoder):
    def __init__(self, node: Struct, path: str, fields: dict[str | int, Encoder], is_lenient: bool) -> None:
        super().__init__(node, path)
        self._required = () if is_lenient else INFO_COLUMNS
        self._form = node.form
        self._fields = fields
        self._rows = [(key, encoder.row) for key, encoder in fields.items()]

    def row(self, value: Any, out: list[Any]) -> None:
        if self._form != "dict":
            value = self._positional(value)
        elif type(value) is not dict or value.keys() != self._fields.keys():
            value = self._complete(value)
        for key, row in self._rows:
            row(value[key], out)

    def _column(self, values: Values, out: list[Any]) -> int | None:
        if self._form == "dict" and isinstance(values, Mapping):
            columns = self._complete(values)
        elif self._form == "tuple" and isinstance(values, tuple):
            columns = self._positional(values)
        else:
            return super()._column(values, out)
        parts: dict[str | int, list[Any]] = {key: [] for key in self._fields}
        # An optional column that is left out, or given as None, is None in every row.
        absent = [key for key in parts if columns[key] is None and _holds_none(self._fields[key].node)]
        counts = {key: self._fields[key].column(columns[key], parts[key]) for key in parts if key not in absent}
        count = self._common_length({key: count for key, count in counts.items() if count is not None})
        for key in absent:
            self._fields[key].column([None] * (count or 0), parts[key])
        for buffers in parts.values():
            out += buffers
        return count

    def _common_length(self, counts: dict[str | int, int]) -> int | None:
        first, expected = next(iter(counts.items()), ("", None))
        for key, count in counts.items():
            if count != expected:
                raise ColumnError(
                    f"column {join_path(self.path, key)!r}: expected {expected} rows, as in column "
                    f"{join_path(self.path, first)!r}, got {count}; all columns of a batch have one length"
                )
        return expected

    def _complete(self, value: Any) -> Mapping[Any, Any]:
        if not isinstance(value := plain(value), dict):
            raise self.refuse(summary(value))
        for key in value:
            if key not in self._fields:
                raise ColumnError(
                    f"column {shorten(join_path(self.path, key))} is new: expected only "
                    f"{shorten(list(self._fields), 400)}; a stream's first batch fixes its columns, "
                    "so leave it out or record to another stream"
                )
        for key, encoder in self._fields.items():
            if key not in value and (not _holds_none(encoder.node) or encoder.path in self._required):
                raise ColumnError(
                    f"column {encoder.path!r} is missing: expected {layouts.describe(encoder.node)}, "
                    f"got only {shorten(list(value), 400)}; add it, or record to another stream"
                )
        return {key: value.get(key) for key in self._fields}

    def _positional(self, value: Any) -> Mapping[Any, Any]:
        size = 2 if self._form == "one_of" else len(self._fields)
        is_array = isinstance(value, np.ndarray) and value.ndim
        if not (is_array or isinstance(value, tuple | list)) or len(value) != size:
            raise self.refuse(summary(value))
        if self._form != "one_of":
            return dict(zip(self._fields, value, strict=True))
        index, choice = value
        if not isinstance(index, int | np.integer) or int(index) not in self._fields or choice is None:
            raise self.refuse(summary(value))
        return dict.fromkeys(self._fields) | {"index": index, int(index): choice}


def _holds_none(node: Node) -> bool:
    return isinstance(node, Optional | Json)


def _encoder(node: Node, path: str, allowed: _Allowances) -> Encoder:
    match node:
        case Array():
            return _ArrayEncoder(node, path, allowed)
        case Json():
            return _JsonEncoder(node, path, allowed.unstorable)
        case Ragged(item):
            return _RaggedEncoder(node, path, _encoder(item, path, allowed))
        case Optional(item):
            return _OptionalEncoder(node, path, _encoder(item, path, allowed))
        case Struct():
            return _StructEncoder(node, path, _field_encoders(node, path, allowed), allowed.is_lenient)
    return _StringEncoder(node, path)


def _field_encoders(node: Struct, path: str, allowed: _Allowances) -> dict[str | int, Encoder]:
    return {f.key: _encoder(f.node, join_path(path, f.key), allowed.below(f.key)) for f in node.fields}


class TableEncoder:
    """Turns the caller's samples into buffers, or raises `ColumnError`.

    `declared` is the caller's `columns=`, which says what may be rounded. A writer that may evolve its table is
    *lenient*: it may leave its infos out, and add or drop dimensions of size one in a transition's arrays.
    """

    def __init__(
        self, layout: Layout, unstorable: Unstorable, declared: dict[Any, Any] | None = None, is_lenient: bool = False
    ) -> None:
        self.layout = layout
        self.fields = _field_encoders(layout, "", _Allowances(unstorable, declared, is_lenient))
        self._root = _StructEncoder(layout, "", self.fields, is_lenient)
        self.row = self._root.row
        arrays = [(f.key, f.node) for f in layout.fields if isinstance(f.node, Array)]
        self._arrays = [(key, np.dtype(node.dtype), node.shape) for key, node in arrays]
        # This is 0 unless every column is an array.
        self._row_bytes = sum(node.nbytes for _, node in arrays) if len(arrays) == len(layout.fields) else 0

    def copy_exact(self, columns: Mapping[Any, Any], max_bytes: int) -> tuple[int, list[bytes]] | None:
        """The usual small batch, as its rows and a copy of its buffers: nothing but arrays of just the right types.

        Returns None for any other, which needs `batch`. That takes three times as long.
        """
        if not self._row_bytes or len(columns) != len(self._arrays):
            return None
        first = columns.get(self._arrays[0][0])
        if type(first) is not np.ndarray or not first.ndim or not 0 < len(first) * self._row_bytes < max_bytes:
            return None
        rows, buffers = (len(first),), []
        for key, dtype, shape in self._arrays:
            values = columns.get(key)
            if type(values) is not np.ndarray or values.dtype is not dtype or values.shape != rows + shape:
                return None
            buffers.append(values.tobytes())
        return len(first), buffers

    def encode_info(self, column: str, info: Any) -> bytes:
        out: list[bytes] = []
        self.fields[column].row(info, out)
        return out[1]

    def batch(self, columns: Mapping[str, Any]) -> Batch:
        """The result may share memory with `columns`."""
        out: list[Any] = []
        rows = self._root.column(columns, out)
        if rows is None:
            raise ColumnError("no column of the batch tells how many rows it has; give a list or an array")
        return Batch(self.layout, rows, [flat(buffer) for buffer in out])
