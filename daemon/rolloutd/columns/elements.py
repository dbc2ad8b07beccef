"""NumPy dtypes and array elements as JSON can hold them, and back from JSON that is not trusted.

The `parse_` functions raise ValueError, TypeError or ArithmeticError for malformed input.
"""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.names import shorten

# `np.dtype` understands far more than this, including records that hold object pointers.
DTYPE_NAME = re.compile(
    r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)|c?longdouble|object|T|[US][0-9]{1,9}"
    r"|(datetime|timedelta)64(\[([1-9][0-9]{0,8})?[A-Za-z]{1,2}\])?"
)
_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """The name that `parse_dtype` reads, without byte order. None for a dtype that cannot be stored."""
    if dtype.kind in "US":
        name = dtype.str[1:]
    elif dtype.kind == "T" and not hasattr(dtype, "na_object"):
        name = "T"
    else:
        name = {"g": "longdouble", "G": "clongdouble"}.get(dtype.char) or dtype.name
    return name if DTYPE_NAME.fullmatch(name) else None


def parse_dtype(name: object) -> np.dtype[Any]:
    if not isinstance(name, str) or not DTYPE_NAME.fullmatch(name):
        raise ValueError(f"the dtype {shorten(name)} is unknown")
    return np.dtype(name)


def has_portable_bytes(dtype: np.dtype[Any]) -> bool:
    """False for dtypes that hold pointers, and for long doubles, whose layout depends on the processor."""
    return dtype.char not in "OTgG"


def parse_bytes(data: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A flat, writable array from little-endian bytes."""
    if not has_portable_bytes(dtype):
        raise ValueError(f"the dtype {dtype} cannot be read from bytes")
    # NumPy takes any bytes for text, and fails later with a SystemError.
    if dtype.kind == "U" and np.frombuffer(data, "<u4").max(initial=0) > 0x10FFFF:
        raise ValueError("an array of text is not Unicode")
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype)


def list_numbers(array: NDArray[Any]) -> list[Any]:
    """The elements of an array of numbers or times, in C order, exactly and in strict JSON."""
    flat = array.ravel()
    kind = flat.dtype.kind
    if kind == "c":
        return [list(pair) for pair in zip(list_numbers(flat.real), list_numbers(flat.imag), strict=True)]
    if flat.dtype.char == "g":
        return [np.format_float_scientific(number, unique=True) for number in flat]
    numbers: list[Any] = (flat.astype(np.int64) if kind in "mM" else flat).tolist()
    if kind == "f":
        return [x if math.isfinite(x) else name_float(flat[i]) for i, x in enumerate(numbers)]
    return numbers


def parse_numbers(numbers: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The flat array that `list_numbers` was given."""
    if dtype.kind == "f":
        with np.errstate(over="raise"):
            return np.array([parse_float(number, dtype) for number in numbers], dtype)
    if dtype.kind == "c" and all(type(pair) is list and len(pair) == 2 for pair in numbers):
        return parse_numbers([part for pair in numbers for part in pair], np.finfo(dtype).dtype).view(dtype)
    if dtype.kind in "mM":
        return parse_numbers(numbers, np.dtype(np.int64)).view(dtype)
    if dtype.kind == "b" and all(type(number) is bool for number in numbers):
        return np.array(numbers, dtype)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if all(type(number) is int and low <= number <= high for number in numbers):
            return np.array(numbers, dtype)
    raise ValueError(f"a value does not fit the dtype {dtype}")


def name_float(number: np.floating[Any]) -> str:
    """An infinity or the usual NaN by name, and any other NaN by its bits."""
    if math.isinf(number):
        return "inf" if number > 0 else "-inf"
    if number.tobytes() == number.dtype.type("nan").tobytes():
        return "nan"
    return hex(number.view(f"u{number.itemsize}").item())


def parse_float(plain: object, dtype: np.dtype[Any]) -> Any:
    if type(plain) in (float, int) or plain in ("nan", "inf", "-inf"):
        return dtype.type(plain)
    if isinstance(plain, str) and dtype.char == "g":
        return _parse_long_double(plain)
    if isinstance(plain, str) and len(plain) == 2 + 2 * dtype.itemsize and plain.startswith("0x"):
        return np.frombuffer(bytes.fromhex(plain[2:]), dtype.newbyteorder(">"))[0]
    raise ValueError(f"a value does not fit the dtype {dtype}")


def _parse_long_double(text: str) -> Any:
    # `np.longdouble(text)` warns, whatever `np.errstate` says, of an overflow and even of a subnormal number.
    if _DECIMAL.fullmatch(text) and np.isfinite(number := np.fromstring(text, np.longdouble, sep=" ")[0]):
        return number
    raise ValueError("a value does not fit the dtype longdouble")
