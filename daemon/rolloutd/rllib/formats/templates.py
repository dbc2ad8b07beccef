"""Reading the pickles of small arrays quickly. A file has many that differ only in the arrays' own bytes."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rolloutd.columns.numbers import NUMERIC_KINDS
from rolloutd.rllib.formats import unpickle

# A larger array takes longer to decompress than to unpickle.
_MAX_BYTES = 1 << 16
_MAX_SIZES = 256
_TEMPLATES_A_SIZE = 4


class _Template(NamedTuple):
    """A pickle that the interpreter has accepted, without the elements of its array."""

    head: bytes
    tail: bytes
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


_by_size: dict[int, tuple[_Template, ...]] = {}


def loads(data: bytes) -> Any:
    """The same as `unpickle.loads`."""
    templates = _by_size.get(len(data), ())
    for head, tail, dtype, shape in templates:
        if data.startswith(head) and data.endswith(tail):
            return np.frombuffer(bytearray(data[len(head) : len(data) - len(tail)]), dtype).reshape(shape)
    value = unpickle.loads(data)
    if len(data) <= _MAX_BYTES and (template := _template(data, value)):
        if len(_by_size) >= _MAX_SIZES:
            _by_size.clear()
        _by_size[len(data)] = (template, *templates[: _TEMPLATES_A_SIZE - 1])
    return value


def _template(data: bytes, value: Any) -> _Template | None:
    if not _is_plain_array(value):
        return None
    elements = value.tobytes()
    # The same bytes may be elsewhere in the pickle by chance, so each place is tried with other bytes.
    inverted = np.invert(np.frombuffer(elements, np.uint8)).tobytes()
    for start in {data.find(elements), data.rfind(elements)} - {-1}:
        head, tail = data[:start], data[start + len(elements) :]
        with suppress(unpickle.PickleError):
            other = unpickle.loads(head + inverted + tail)
            if _is_plain_array(other) and (other.dtype, other.shape, other.tobytes()) == (
                value.dtype,
                value.shape,
                inverted,
            ):
                return _Template(head, tail, value.dtype, value.shape)
    return None


def _is_plain_array(value: Any) -> bool:
    return (
        type(value) is np.ndarray and value.dtype.kind in NUMERIC_KINDS and value.flags.c_contiguous and value.size > 0
    )
