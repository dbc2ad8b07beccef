"""Anything array-like as a NumPy array, and from one dtype to another, without changing a value."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.foreign import to_numpy, widen
from rolloutd.columns.layout import is_widening
from rolloutd.errors import ColumnError
from rolloutd.names import shorten

NUMERIC_KINDS = "biufc"

# Every integer up to here is a float64.
EXACT_IN_FLOAT = 1 << 53


class Mismatch(Exception):
    """Describes a value that is not what was expected. The encoder adds the column and the expectation."""


class Inexact(Mismatch):
    """Describes numbers that their column's dtype cannot hold. `dtype` is the one that they came in."""

    def __init__(self, text: str, dtype: np.dtype[Any]) -> None:
        super().__init__(text)
        self.dtype = dtype


def summary(value: object) -> str:
    """A value as messages show it."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name + (str(list(value.shape)) if value.shape else "")
    return "None" if value is None else f"{type(value).__name__} {shorten(value, 40)}"


def is_scalar(value: object) -> bool:
    """A number, text, None or any library's array of no dimensions. A tuple of these is rows, and not columns."""
    return value is None or np.isscalar(value) or getattr(value, "ndim", None) == 0


def as_array(value: object) -> NDArray[Any] | None:
    """`value` as an ndarray, if it is an array or an array scalar of any library."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise Mismatch("a masked array, whose mask would be lost; store the mask as a column of its own")
    if isinstance(value, np.ndarray | np.generic):
        return widen(np.asarray(value))
    try:
        return None if isinstance(value, int | float | str | bytes | list | tuple | dict) else to_numpy(value)
    except ColumnError as error:
        raise Mismatch(f"an unreadable array: {error}") from error


def as_numbers(value: object) -> NDArray[Any]:
    """A number, an array or nested lists of them as one numeric array."""
    result = as_array(value)
    if result is not None and result.dtype == object:
        value, result = result.tolist(), None
    if result is None:
        if not isinstance(value, int | float | complex | list | tuple | range):
            raise Mismatch(summary(value))
        result = _from_python(value)
    if result.dtype.kind not in NUMERIC_KINDS:
        raise Mismatch(summary(value))
    return result


def _from_python(value: Any) -> NDArray[Any]:
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        value = [as_numbers(item) for item in value]
    try:
        result = np.asarray(value)
    except ValueError:
        raise Mismatch("values of unequal length") from None
    # NumPy settles on float64 for integers beside floats, and for signed beside unsigned ones.
    if result.dtype.kind in "fc" and result.itemsize >= 8 and (np.abs(result) >= EXACT_IN_FLOAT).any():
        given = list(_scalars(value))
        if all(isinstance(number, int) and 0 <= number < 1 << 64 for number in given):
            return np.array(given, np.uint64).reshape(result.shape)
        for number, stored in zip(given, result.ravel().tolist(), strict=True):
            if isinstance(number, int) and number != stored:
                raise Mismatch(f"the integer {number} among values that no one dtype holds with it")
    return result


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | range):
        for item in value:
            yield from _scalars(item)
    else:
        yield from np.ravel(value).tolist()


def cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`values` in `dtype`, provided that each one stays what it is."""
    source = values.dtype
    if source.kind == "b" or is_widening(source, dtype):
        return values.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        result = _convert(values, dtype)
        back = _convert(result, source)
        kept = ((back == values) | ((back != back) & (values != values))) & ((result.real < 0) == (values.real < 0))
    if not kept.all():
        lost = values[~kept].flat[0]
        raise Inexact(
            f"{source.name} with the value {lost.item()!r}, which {dtype.name} cannot hold; "
            "cast it yourself, or declare a wider dtype with columns= on a new stream",
            source,
        )
    return result


def rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`values` as the nearest numbers of `dtype`. A value beyond its range is refused, since that is no rounding."""
    if dtype.kind not in "fc":
        return cast(np.rint(values) if values.dtype.kind == "f" else values, dtype)
    if values.dtype.kind == "c" and dtype.kind == "f":
        values = cast(values, values.real.dtype)
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    if (overflows := np.isinf(result) & ~np.isinf(values)).any():
        cast(values[overflows], dtype)  # this raises, with the value
    return result


def _convert(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    return (values if dtype.kind == "c" else values.real).astype(dtype)
