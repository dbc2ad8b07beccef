"""Plain data and NumPy arrays as a pickle that Python loads under NumPy 1 and 2, and that `unpickle` accepts.

The bytes depend on the value alone: not on which of its parts are the same object, nor on an array's strides.
"""

import struct
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.errors import UsageError
from rolloutd.rllib.formats.keys import is_simple
from rolloutd.rllib.formats.unpickle import MAX_DEPTH, MAX_STEPS, OPCODES, PickleError, loads

# NumPy 2 keeps these old names for the sake of pickles. NumPy 1 lacks the new ones.
_RECONSTRUCT = ("numpy.core.multiarray", "_reconstruct")
_SCALAR = ("numpy.core.multiarray", "scalar")
_KINDS = "biufcSUOMm"
# With no more parts than this, a pickle is too small to pass the reader's bounds on steps and references.
_SURELY_READABLE = MAX_STEPS // 16
_SURELY_FEW_KEYS = 1000


def dumps(value: Any, max_size: int) -> bytes:
    pickler = _Pickler()
    pickler.add(value, 0)
    parts = [OPCODES["PROTO"], b"\x04", *pickler.parts, OPCODES["STOP"]]
    if sum(map(len, parts)) > max_size:
        raise UsageError(f"cannot pack more than {max_size >> 20} MiB in one value: split it")
    data = b"".join(parts)
    if pickler.needs_loading or len(parts) > _SURELY_READABLE:
        try:
            loads(data)
        except PickleError as error:
            raise UsageError(f"cannot pack a value that could not be unpacked: {error.__cause__}") from error
    return data


class _Pickler:
    def __init__(self) -> None:
        self.parts: list[bytes | memoryview] = []
        # This is set where only loading the pickle can show that the reader accepts it.
        self.needs_loading = False
        self._memo: dict[object, bytes] = {}

    def add(self, value: Any, depth: int) -> None:
        """`depth` is the number of containers around the value."""
        if encode := _ATOMS.get(type(value)):
            self.parts.append(encode(value))
        elif isinstance(value, np.ndarray) and not hasattr(value, "mask"):
            self._array(np.asarray(value), depth)
        elif isinstance(value, np.generic):
            self._scalar(value)
        elif isinstance(value, dict):
            self._note_keys(value)
            self._container(_DICT, chain.from_iterable(value.items()), depth)
        elif isinstance(value, list | tuple):
            self._container(_LIST if isinstance(value, list) else _TUPLE, value, depth)
        elif isinstance(value, set | frozenset):
            self._note_keys(value)
            self._container(_SET if isinstance(value, set) else _FROZENSET, sorted(value, key=repr), depth)
        else:
            raise UsageError(f"cannot pack a {type(value).__name__}: convert it to plain data or NumPy arrays")

    def _note_keys(self, keys: Collection[Any]) -> None:
        self.needs_loading |= len(keys) > _SURELY_FEW_KEYS or not all(map(is_simple, keys))

    def _container(self, brackets: tuple[bytes, bytes], items: Iterable[Any], depth: int) -> None:
        if depth >= MAX_DEPTH:
            raise UsageError(f"cannot pack a value that contains itself or is nested more than {MAX_DEPTH} deep")
        if len(self.parts) > MAX_STEPS:
            raise UsageError("cannot pack so many values in one: split it, or use arrays")
        self.parts.append(brackets[0])
        for item in items:
            self.add(item, depth + 1)
        self.parts.append(brackets[1])

    def _array(self, array: NDArray[Any], depth: int) -> None:
        self.needs_loading |= array.ndim > 1 and not array.size
        self.needs_loading |= array.dtype.kind == "U" or not array.itemsize
        self._once(_RECONSTRUCT, lambda: _name(*_RECONSTRUCT))
        self._once(np.ndarray, lambda: _name("numpy", "ndarray") + _fixed((0,)) + _bytes(b"b") + OPCODES["TUPLE3"])
        self.parts += [OPCODES["REDUCE"], OPCODES["MARK"], _int(1), _TUPLE[0], *map(_int, array.shape), _TUPLE[1]]
        self._dtype(array.dtype)
        self.parts.append(OPCODES["NEWFALSE"])
        if array.dtype.kind == "O":
            self._container(_LIST, array.flat, depth)
        else:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data if array.nbytes else b""
            self.parts += [_length(_BYTES, len(data)), data]
        self.parts += [OPCODES["TUPLE"], OPCODES["BUILD"]]

    def _scalar(self, value: np.generic) -> None:
        self._once(_SCALAR, lambda: _name(*_SCALAR))
        self._dtype(value.dtype)
        self.parts += [_bytes(value.tobytes()[: value.dtype.itemsize]), OPCODES["TUPLE2"], OPCODES["REDUCE"]]

    def _dtype(self, dtype: np.dtype[Any]) -> None:
        if dtype.kind not in _KINDS or dtype.isbuiltin == 2:
            raise UsageError(f"cannot pack the dtype {dtype}: convert it to numbers, text or objects")
        self._once(dtype.str, lambda: _dtype(dtype))

    def _once(self, key: object, encode: Callable[[], bytes]) -> None:
        if key in self._memo:
            self.parts.append(self._memo[key])
        else:
            self.parts += [encode(), OPCODES["MEMOIZE"]]
            self._memo[key] = OPCODES["LONG_BINGET"] + len(self._memo).to_bytes(4, "little")


def _dtype(dtype: np.dtype[Any]) -> bytes:
    code = "O8" if dtype.kind == "O" else dtype.str[1:].partition("[")[0]
    size, alignment = (dtype.itemsize, dtype.alignment) if dtype.kind in "SU" else (-1, -1)
    state: tuple[Any, ...] = (3, dtype.str[0], None, None, None, size, alignment, _DTYPE_FLAGS.get(dtype.kind, 0))
    if dtype.kind in "Mm":
        unit, count = np.datetime_data(dtype)
        state = (4, *state[1:], (None, (unit.encode(), count, 1, 1)))
    blank = _name("numpy", "dtype") + _fixed((code, False, True)) + OPCODES["REDUCE"]
    return blank + _fixed(state) + OPCODES["BUILD"]


def _fixed(value: Any) -> bytes:
    """Atoms, and tuples of them."""
    if type(value) is tuple:
        return b"".join([_TUPLE[0], *map(_fixed, value), _TUPLE[1]])
    return _ATOMS[type(value)](value)


def _name(module: str, name: str) -> bytes:
    return OPCODES["GLOBAL"] + f"{module}\n{name}\n".encode()


def _called(name: str, *arguments: Any) -> bytes:
    return _name("builtins", name) + _fixed(arguments) + OPCODES["REDUCE"]


def _length(opcodes: tuple[bytes, bytes], size: int) -> bytes:
    if size >= 1 << 31:
        raise UsageError("cannot pack 2 GiB in one value: split it")
    return opcodes[0] + size.to_bytes(1) if size < 256 else opcodes[1] + size.to_bytes(4, "little")


def _int(value: int) -> bytes:
    if 0 <= value < 256:
        return OPCODES["BININT1"] + value.to_bytes(1)
    if value.bit_length() < 32:
        return OPCODES["BININT"] + value.to_bytes(4, "little", signed=True)
    size = value.bit_length() // 8 + 1
    return _length(_LONG, size) + value.to_bytes(size, "little", signed=True)


def _bytes(value: bytes) -> bytes:
    return _length(_BYTES, len(value)) + value


def _text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return _length(_TEXT, len(data)) + data


# What NumPy records of the dtypes whose memory needs care.
_DTYPE_FLAGS = {"O": 63, "U": 8}
_LONG = OPCODES["LONG1"], OPCODES["LONG4"]
_BYTES = OPCODES["SHORT_BINBYTES"], OPCODES["BINBYTES"]
_TEXT = OPCODES["SHORT_BINUNICODE"], OPCODES["BINUNICODE"]
_TUPLE = OPCODES["MARK"], OPCODES["TUPLE"]
_FROZENSET = OPCODES["MARK"], OPCODES["FROZENSET"]
_LIST = OPCODES["EMPTY_LIST"] + OPCODES["MARK"], OPCODES["APPENDS"]
_DICT = OPCODES["EMPTY_DICT"] + OPCODES["MARK"], OPCODES["SETITEMS"]
_SET = OPCODES["EMPTY_SET"] + OPCODES["MARK"], OPCODES["ADDITEMS"]
_ATOMS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: OPCODES["NONE"],
    bool: lambda value: OPCODES["NEWTRUE" if value else "NEWFALSE"],
    int: _int,
    float: lambda value: OPCODES["BINFLOAT"] + struct.pack(">d", value),
    complex: lambda value: _called("complex", value.real, value.imag),
    str: _text,
    bytes: _bytes,
    bytearray: lambda value: _called("bytearray", bytes(value)),
}
