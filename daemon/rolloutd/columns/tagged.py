"""JSON for infos, labels and metadata, tagged where JSON alone would lose a type.

Plain data stays plain, so SQL can query it. A tag is an object whose only key starts with `$`; a dict that
looks like one is written as a `$dict`. docs/json-values.md lists the tags.
"""

import base64
import enum
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.elements import (
    DTYPE_NAME,
    dtype_name,
    has_portable_bytes,
    list_numbers,
    parse_bytes,
    parse_dtype,
    parse_numbers,
)
from rolloutd.columns.foreign import to_numpy
from rolloutd.errors import ColumnError, DatasetError
from rolloutd.names import clipped

Unstorable = Callable[[str, object], None]

# Containers may nest this deep, which is well inside Python's recursion limit at three frames a level.
MAX_DEPTH = 64
MAX_REPR_LENGTH = 1000
# Nobody reads a longer list, and base64 is smaller and faster.
MAX_LISTED_ELEMENTS = 64
# A listed string is padded to its dtype's width on loading, so an unbounded width would let a few bytes of
# text claim gigabytes. Base64 carries its own padding.
_MAX_LISTED_ITEMSIZE = 256

# SQL engines round integers outside this range, and MessagePack refuses them.
_MIN_INT, _MAX_INT = -(2**63), 2**64 - 1

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


def dumps(value: object, unstorable: Unstorable | None = None) -> bytes:
    """`value` as strict JSON in UTF-8. See `to_plain` for `unstorable`."""
    return _encode(value if _is_flat(value) else to_plain(value, unstorable))


def to_plain_each(array: NDArray[Any], as_python: bool) -> list[Any]:
    """`to_plain` of each row of an array that `is_numbers`, in a fraction of the time.

    With `as_python`, the rows of a one-dimensional array count as Python's own numbers.
    """
    name, size, shape = array.dtype.name, math.prod(array.shape[1:]), array.shape[1:]
    if size > MAX_LISTED_ELEMENTS:
        return list(map(to_plain, array))
    rows, tag = array.reshape(len(array), size), f"${name}"
    plain: list[Any]
    if shape:
        plain = [{"$array": {"dtype": name, "shape": shape, "values": values}} for values in rows.tolist()]
    else:
        plain = array.tolist() if as_python else [{tag: number} for number in array.tolist()]
    if array.dtype.kind == "f":
        for row in set(np.nonzero(~np.isfinite(rows))[0].tolist()):
            plain[row] = to_plain(array.item(row) if as_python else array[row])
    return plain


def is_numbers(value: object) -> bool:
    """Whether this is a number or a plain array of numbers, which `dumps` can always store."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.char in "?bhilqBHILQefd"
    return type(value) in (bool, float) or (type(value) is int and _MIN_INT <= value <= _MAX_INT)


def loads(text: bytes | str | memoryview) -> Any:
    """The value that `dumps` was given. Malformed text raises `DatasetError`."""
    try:
        plain = _decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise DatasetError(f"a stored value is not valid JSON: {error}") from error
    return from_plain(plain)


def to_plain(value: object, unstorable: Unstorable | None = None) -> Any:
    """`value` in the builtins that strict JSON can hold.

    An object that cannot be stored is passed to `unstorable` with its dotted key path, which leaves list
    positions out, and becomes its `repr`. Without `unstorable` it raises `ColumnError`.
    """
    return _Tagger(unstorable).tag(value, ())


def from_plain(plain: object) -> Any:
    """The value that `to_plain` was given. A malformed tag raises `DatasetError`."""
    try:
        return _untag(plain, 0)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise DatasetError(f"a stored value is malformed: {error}") from error


def bounded_repr(value: object) -> str:
    """A `repr` that never raises, is short, and is valid Unicode."""
    try:
        text = repr(value)
    except Exception as error:  # noqa: BLE001 - foreign code, whose failure is recorded in its place
        text = f"<{type(value).__name__} whose repr raised {type(error).__name__}>"
    text = text[: MAX_REPR_LENGTH + 1].encode(errors="backslashreplace").decode()
    return clipped(text, MAX_REPR_LENGTH)


def _is_flat(value: object) -> bool:
    """Whether this is the usual info dict, which is plain as it stands. Runs once an environment step."""
    if type(value) is not dict:
        return False
    for key, item in value.items():
        if type(key) is not str or not key.isascii():
            return False
        kind = type(item)
        if kind is int:
            if not _MIN_INT <= item <= _MAX_INT:
                return False
        elif kind is float:
            if not math.isfinite(item):
                return False
        elif not (kind is bool or item is None or (kind is str and item.isascii())):
            return False
    return len(value) != 1 or not _is_tag(value)


def _is_tag(plain: dict[str, Any]) -> bool:
    return len(plain) == 1 and next(iter(plain)).startswith("$")


class _CannotStoreError(Exception):
    """Says, after "it", why a value cannot be stored."""


class _Tagger:
    """One walk over a value. `path` is the dict keys that lead to the part at hand."""

    def __init__(self, unstorable: Unstorable | None) -> None:
        self._unstorable = unstorable
        self._ancestors: set[int] = set()

    def tag(self, value: object, path: tuple[object, ...], hashable: bool = False) -> Any:
        """`hashable` is for dict keys and set members, which must not come back as arrays or dicts."""
        if leaf := _LEAVES.get(type(value)):
            return leaf(value)
        try:
            return self._tag_other(value, path, hashable)
        except _CannotStoreError as error:
            dotted = ".".join(key if isinstance(key, str) else bounded_repr(key) for key in path)
            if self._unstorable is None:
                where = f" at {dotted!r}" if path else ""
                raise ColumnError(
                    f"the {type(value).__name__}{where} cannot be stored: it {error}; "
                    "use numbers, text, bytes, arrays, and lists, tuples, sets or dicts of them"
                ) from error.__cause__
        self._unstorable(dotted, value)
        return bounded_repr(value)

    def _tag_other(self, value: object, path: tuple[object, ...], hashable: bool) -> Any:
        if isinstance(value, np.generic) and not isinstance(value, str | bytes):
            scalar = _as_array(value)
            return {f"${_storable_name(scalar.dtype)}": list_numbers(scalar)[0]}
        if isinstance(value, enum.Enum) and isinstance(value.value, int | str):
            return self.tag(value.value, path)
        for base, exact in _EXACT:
            if isinstance(value, base):
                return self.tag(exact(value), path)
        if hashable and not isinstance(value, tuple | frozenset):
            raise _CannotStoreError("has no JSON form that could be a dict key or a set member")
        if id(value) in self._ancestors:
            raise _CannotStoreError("contains itself")
        if len(self._ancestors) >= MAX_DEPTH:
            raise _CannotStoreError(f"is nested more than {MAX_DEPTH} levels deep")
        self._ancestors.add(id(value))
        try:
            return self._tag_container(value, path, hashable)
        finally:
            self._ancestors.remove(id(value))

    def _tag_container(self, value: object, path: tuple[object, ...], hashable: bool) -> Any:
        if isinstance(value, Mapping):
            return self._tag_mapping(value, path)
        if isinstance(value, list):
            return [self.tag(item, path) for item in value]
        if isinstance(value, tuple):
            return {"$tuple": [self.tag(item, path, hashable) for item in value]}
        if isinstance(value, set | frozenset):
            # The members are sorted, because a set's own order differs from one process to the next.
            members = sorted([self.tag(item, path, True) for item in value], key=_encode)
            return {"$set" if isinstance(value, set) else "$frozenset": members}
        return self._tag_array(_as_array(value), path)

    def _tag_mapping(self, value: Mapping[Any, Any], path: tuple[object, ...]) -> Any:
        try:
            items = list(value.items())
        except Exception as error:
            raise _CannotStoreError(f"raised {bounded_repr(error)} when read") from error
        pairs = [[self.tag(key, path, True), self.tag(item, (*path, key))] for key, item in items]
        plain = {key: item for key, item in pairs if type(key) is str}
        return plain if len(plain) == len(pairs) and not _is_tag(plain) else {"$dict": pairs}

    def _tag_array(self, array: NDArray[Any], path: tuple[object, ...]) -> Any:
        dtype = array.dtype
        body: dict[str, Any] = {"dtype": _storable_name(dtype), "shape": list(array.shape)}
        is_small = array.size <= MAX_LISTED_ELEMENTS and dtype.itemsize <= _MAX_LISTED_ITEMSIZE
        if not is_small and has_portable_bytes(dtype):
            body["base64"] = _to_base64(array.astype(dtype.newbyteorder("<"), copy=False).tobytes())
        elif dtype.kind in "OTUS":
            body["values"] = [self.tag(item, path) for item in array.ravel().tolist()]
        else:
            body["values"] = list_numbers(array)
        return {"$array": body}


def _as_array(value: object) -> NDArray[Any]:
    # The exact type is tested first, because merely naming `np.ma` imports it.
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise _CannotStoreError("would lose its mask")
    try:
        array = to_numpy(value)
    except ColumnError as error:
        raise _CannotStoreError("does not give its values to NumPy") from error
    if array is None:
        raise _CannotStoreError("has no JSON form")
    return array


def _storable_name(dtype: np.dtype[Any]) -> str:
    name = dtype_name(dtype)
    if name is None:
        raise _CannotStoreError(f"has the dtype {dtype}")
    return name


def _tag_str(value: str) -> Any:
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return {"$str": _to_base64(value.encode(errors="surrogatepass"))}
    return value


def _tag_float(value: Any, tag: str) -> Any:
    return {tag: float(value) if math.isfinite(value) else list_numbers(np.asarray(value))[0]}


_LEAVES: dict[type, Callable[[Any], Any]] = {
    type(None): lambda value: value,
    bool: lambda value: value,
    # A large integer is hexadecimal, because Python refuses to convert more than 4,300 decimal digits.
    int: lambda value: value if _MIN_INT <= value <= _MAX_INT else {"$int": hex(value)},
    float: lambda value: value if math.isfinite(value) else _tag_float(value, "$float"),
    complex: lambda value: {"$complex": list_numbers(np.asarray(value))[0]},
    str: _tag_str,
    bytes: lambda value: {"$bytes": _to_base64(value)},
    np.str_: lambda value: {"$str_": _tag_str(str.__str__(value))},
    np.bytes_: lambda value: {"$bytes_": to_plain(bytes.__bytes__(value))},
    # These skip `_tag_other`, for speed, since such scalars fill the infos of physics simulators.
    np.float64: lambda value: _tag_float(value, "$float64"),
    np.float32: lambda value: _tag_float(value, "$float32"),
    np.int64: lambda value: {"$int64": int(value)},
    np.bool_: lambda value: {"$bool": bool(value)},
}

# These give the builtin inside an instance of its subclass, whatever that subclass overrides.
_EXACT: tuple[tuple[type, Callable[[Any], object]], ...] = (
    (int, int.__int__),
    (float, float.__float__),
    (complex, complex.__complex__),
    (str, str.__str__),
    (bytes, bytes.__bytes__),
)


def _untag(plain: object, depth: int) -> Any:
    if plain is None or type(plain) in (bool, int, float, str):
        return plain
    if isinstance(plain, list):
        return _untag_all(plain, depth)
    if not isinstance(plain, dict) or any(type(key) is not str for key in plain):
        raise TypeError(f"this {type(plain).__name__} is not JSON")
    if not _is_tag(plain):
        return dict(zip(plain, _untag_all(plain.values(), depth), strict=True))
    ((tag, body),) = plain.items()
    match tag, body:
        case "$tuple", list():
            return tuple(_untag_all(body, depth))
        case "$set", list():
            return set(_untag_all(body, depth))
        case "$frozenset", list():
            return frozenset(_untag_all(body, depth))
        case "$dict", list() if all(type(pair) is list and len(pair) == 2 for pair in body):
            return dict([_untag_all(pair, depth) for pair in body])
        case "$array", {"dtype": name, "shape": list(shape)} if len(body) == 3:
            return _untag_array(body, parse_dtype(name), shape, depth)
    return _untag_leaf(tag, body)


def _untag_all(items: Iterable[object], depth: int) -> list[Any]:
    if depth >= MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    return [_untag(item, depth + 1) for item in items]


def _untag_leaf(tag: str, body: object) -> Any:
    match tag, body:
        case "$float64", float(number):
            return np.float64(number)
        case "$int", str(digits):
            return int(digits, 16)
        case "$float", _:
            return float(parse_numbers([body], np.dtype(np.float64))[0])
        case "$complex", _:
            return complex(parse_numbers([body], np.dtype(np.complex128))[0])
        case "$bytes", str(text):
            return base64.b64decode(text, validate=True)
        case "$str", str(text):
            return base64.b64decode(text, validate=True).decode(errors="surrogatepass")
        case "$str_", str():
            return np.str_(body)
        case "$str_", {"$str": text, **rest} if not rest:
            return np.str_(_untag_leaf("$str", text))
        case "$bytes_", {"$bytes": text, **rest} if not rest:
            return np.bytes_(_untag_leaf("$bytes", text))
    if DTYPE_NAME.fullmatch(tag[1:]):
        return parse_numbers([body], parse_dtype(tag[1:]))[0]
    raise ValueError(f"the tag {tag[:40]!r} is unknown, or cannot hold this {type(body).__name__}")


def _untag_array(body: dict[str, Any], dtype: np.dtype[Any], shape: list[Any], depth: int) -> NDArray[Any]:
    if any(type(length) is not int or length < 0 for length in shape):
        raise ValueError("an array's shape is not a list of lengths")
    # Elements are built from what the text holds, and only then held against the shape that it claims.
    match body:
        case {"base64": str(text)}:
            flat = parse_bytes(base64.b64decode(text, validate=True), dtype)
        case {"values": list(values)} if dtype.kind == "O":
            flat = np.fromiter(_untag_all(values, depth), dtype, len(values))
        case {"values": list(values)} if dtype.kind in "TUS":
            flat = _parse_strings(_untag_all(values, depth), dtype)
        case {"values": list(values)}:
            flat = parse_numbers(values, dtype)
        case _:
            raise ValueError("an array has neither a list of values nor base64")
    return flat.reshape(shape)


def _parse_strings(strings: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.itemsize > _MAX_LISTED_ITEMSIZE:
        raise ValueError(f"strings as wide as {dtype} must be in base64")
    if all(type(string) is (bytes if dtype.kind == "S" else str) for string in strings):
        array = np.array(strings, dtype)
        if array.tolist() == strings:
            return array
    raise ValueError(f"a value does not fit the dtype {dtype}")


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
