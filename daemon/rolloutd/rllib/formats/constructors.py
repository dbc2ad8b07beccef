"""What stands in for the few names that a pickle may call. Each checks its arguments, and raises `ValueError`.

NumPy's own would trust the file: an object dtype over raw bytes, or forged dtype flags, turn bytes into pointers.
"""

import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DTYPE_CODE = re.compile(r"b1|[iu][1248]|f(2|4|8|12|16)|c(8|16|24|32)|[SU][0-9]{1,9}|O[48]|[Mm]8")
_TIME_UNIT = re.compile(rb"[YMWDhms]|[munpfa]s|generic")
_MAX_AXES = 64


@dataclass(frozen=True, slots=True)
class Name:
    text: str


@dataclass(frozen=True, slots=True)
class BlankDtype:
    """A dtype that awaits its state."""

    code: str


class BlankArray:
    """An array that awaits its state."""


@dataclass(frozen=True, slots=True)
class Members:
    """A set whose members have to be vetted before they are hashed."""

    kind: type[set[Any]] | type[frozenset[Any]]
    values: list[Any]


# These are steps on the way to a value, and never part of a result.
SCAFFOLDING = (Name, BlankDtype, BlankArray, np.dtype)


def find(module: str, name: str) -> Name:
    text = f"{_ALIASES.get(module, module)}.{name}"
    if text not in _CONSTRUCTORS and text != _NDARRAY.text:
        raise ValueError(f"it names {f'{module}.{name}'[:200]!r}, and only plain data and NumPy arrays are read")
    return Name(text)


def call(name: Name, arguments: tuple[Any, ...]) -> Any:
    if name == _NDARRAY:
        raise ValueError("it calls 'numpy.ndarray', which could make pointers of bytes")
    try:
        return _CONSTRUCTORS[name.text](*arguments)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"it calls {name.text!r} with wrong arguments") from error


def build(blank: Any, state: Any) -> Any:
    _require(type(state) is tuple, "it sets a state that is not a tuple")
    try:
        return _built(blank, state)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"NumPy has no such array or dtype: {error}") from error


def _built(blank: Any, state: tuple[Any, ...]) -> Any:
    match blank, state:
        case BlankDtype(code), (int(3 | 4), str("<" | ">" | "|" | "=" as order), None, None, None, _, _, _, *rest):
            return np.dtype(order + code + (_time_unit(rest) if code[0] in "Mm" else ""))
        case BlankArray(), (int(1), shape, np.dtype() as dtype, bool(fortran), list(items)) if dtype.kind == "O":
            _require(len(items) == math.prod(_shape(shape)), "an object array's items do not fill its shape")
            objects = np.fromiter(items, object, len(items)).reshape(shape)
            return np.asfortranarray(objects) if fortran and objects.ndim else objects
        case BlankArray(), (int(1), shape, dtype, bool(fortran), data):
            return _from_buffer(data, dtype, shape, "F" if fortran else "C")
    raise ValueError("it sets a state that is not that of a plain NumPy array or dtype")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _dtype(code: Any, align: Any = False, copy: Any = True) -> BlankDtype:
    _require(type(code) is str, "a dtype's code is not text")
    _require(_DTYPE_CODE.fullmatch(code), f"it has the dtype {code[:40]!r}, and records and raw memory are not read")
    return BlankDtype("O" if code[0] == "O" else code)


def _time_unit(rest: list[Any]) -> str:
    match rest:
        case [(_, (bytes(unit), int(count), int(1), int(1)))] if _TIME_UNIT.fullmatch(unit) and 0 < count < 1 << 31:
            return "" if unit == b"generic" else f"[{count:d}{unit.decode()}]"
    raise ValueError("a time dtype has no valid unit")


def _shape(shape: Any) -> tuple[int, ...]:
    _require(type(shape) is tuple and len(shape) <= _MAX_AXES, "an array's shape is not a short tuple")
    _require(all(type(size) is int and 0 <= size <= sys.maxsize for size in shape), "an array's shape is not sizes")
    return tuple(shape)


def _reconstruct(kind: Any, shape: Any, code: Any) -> BlankArray:
    _require(type(kind) is Name and kind == _NDARRAY, "an array is not a plain 'numpy.ndarray'")
    return BlankArray()


def _elements(data: Any, dtype: Any, count: int) -> NDArray[Any]:
    _require(isinstance(dtype, np.dtype), "an array has no dtype")
    _require(dtype.kind != "O", "it lays the object dtype over raw bytes, which would make pointers of them")
    _require(type(data) in (bytes, bytearray), "an array's data is not bytes")
    _require(dtype.itemsize and len(data) == count * dtype.itemsize, "an array's bytes do not fill its shape")
    elements: NDArray[Any] = np.frombuffer(data, dtype)
    if dtype.kind == "U":
        points = np.frombuffer(data, dtype.byteorder + "u4")
        _require(points.max(initial=0) <= sys.maxunicode, "an array's text is not Unicode")
    return elements


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> NDArray[Any]:
    _require(type(order) is str and order in ("C", "F", "K"), "an array's order is not C, F or K")
    elements = _elements(data, dtype, math.prod(_shape(shape)))
    writable = elements if elements.flags.writeable else elements.copy()
    if order != "K":
        return writable.reshape(shape, order=order)
    _require(sorted(_shape(axes)) == list(range(len(shape))), "an array's order does not name each axis once")
    return writable.reshape(shape).transpose(axes)


def _scalar(dtype: Any, data: Any) -> Any:
    if isinstance(dtype, np.dtype) and dtype.kind in "SU" and type(data) is bytes:
        # An array would drop trailing NULs, and cannot hold items of no size.
        codec = "utf-32-be" if dtype.str[0] == ">" else "utf-32-le"
        return np.bytes_(data) if dtype.kind == "S" else np.str_(data.decode(codec, "surrogatepass"))
    return _elements(data, dtype, 1)[0]


def _ordered_dict() -> dict[Any, Any]:
    """It takes no arguments, since keys have to be vetted."""
    return {}


def _latin1(text: Any, encoding: Any) -> bytes:
    """Protocol 2 has no opcode for bytes."""
    _require(type(encoding) is str and encoding in ("latin1", "latin-1"), "it names a codec other than Latin-1")
    return str.encode(text, "latin-1")


def _bytes(data: Any = b"") -> bytes:
    _require(type(data) is bytes, "it makes bytes of something else")
    return bytes(data)


def _complex(real: Any, imaginary: Any) -> complex:
    _require(type(real) is type(imaginary) is float, "a complex number's parts are not floats")
    return complex(real, imaginary)


_NDARRAY = Name("numpy.ndarray")
_ALIASES = {
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
    "__builtin__": "builtins",
}
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": _reconstruct,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    # Ray had a copy of NumPy's function in 2020.
    "ray.cloudpickle.cloudpickle_fast._numpy_frombuffer": _from_buffer,
    "collections.OrderedDict": _ordered_dict,
    "_codecs.encode": _latin1,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda data=b"": bytearray(_bytes(data)),
    "builtins.complex": _complex,
    "builtins.set": lambda members: Members(set, list.copy(members)),
    "builtins.frozenset": lambda members: Members(frozenset, list.copy(members)),
}
