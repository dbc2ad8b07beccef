"""Pickles of protocols 2 to 5, read into plain data and NumPy arrays. Nothing that a pickle names is imported or run.

Each value's depth and size are known at all times. That holds because a container can grow only until it is put into
another or fetched from the memo, which is all that Python's pickler needs unless a value contains itself.
"""

import math
import pickletools
import struct
import sys
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import numpy as np

from rolloutd.errors import DatasetError
from rolloutd.rllib.formats import constructors
from rolloutd.rllib.formats.keys import Keys

# Only the table of opcodes is taken from `pickletools`.
OPCODES = {opcode.name: opcode.code.encode("latin-1") for opcode in pickletools.opcodes}
PROTOCOLS = range(2, 6)
# Code that walks a value by recursion stays well inside Python's limit.
MAX_DEPTH = 128
# An opcode is a step, and so is each `_VALUE_SIZE` bytes of a new container. This bounds time and memory.
MAX_STEPS = 1 << 24
_VALUE_SIZE = 64
_STEPS_A_KEY = 4
# What references may add to a value's size, were each a copy: this much, and `_VALUE_SIZE` for each byte of pickle.
_MAX_REPEATED = 256 << 20
_EMPTY_ROW_SIZE = 16
# A constructor's arguments are a tuple around the value that they make.
_WRAPPING = 1
_NOT_DATA = "it holds a class, function, dtype or unfinished array where data should be"


class PickleError(DatasetError, ValueError):
    """A pickle or packed value is damaged, past a bound, or holds more than plain data and arrays."""


def loads(data: bytes) -> Any:
    try:
        return _Machine(bytes(data)).run()
    # NumPy's scalars raise the others when they are keys, and meet a key that they cannot be compared with.
    except (ValueError, TypeError, OverflowError) as error:
        raise PickleError(f"cannot read a pickle: {error}") from error


class _Slot:
    """A value on the stack or in the memo. `size` counts whatever it refers to each time that it does."""

    __slots__ = ("depth", "is_data", "is_open", "size", "value")

    def __init__(self, value: Any, size: int = _VALUE_SIZE, depth: int = 0, is_data: bool = True) -> None:
        self.value = value
        self.size = size
        self.depth = depth
        self.is_data = is_data
        self.is_open = True

    def hold(self, items: list["_Slot"]) -> list[Any]:
        for item in items:
            self.size += item.size
            if not item.is_data:
                # Only a tuple can be a constructor's arguments, so nothing else may carry scaffolding.
                if type(self.value) is not tuple:
                    raise ValueError(_NOT_DATA)
                self.is_data = False
            if item.depth >= self.depth:
                self.depth = item.depth + 1
        _check_depth(self.depth - _WRAPPING)
        return [item.value for item in items]


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


class _Machine:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0
        self._stack: list[_Slot] = []
        self._below_marks: list[list[_Slot]] = []
        self._memo: list[_Slot] = []
        self._keys = Keys()
        self._steps_left = MAX_STEPS
        self._repeats_left = _MAX_REPEATED + _VALUE_SIZE * len(data)

    def run(self) -> Any:
        data = self._data
        if len(data) < 2 or data[0] != _PROTO or data[1] not in PROTOCOLS:
            raise ValueError("it does not start as one of protocol 2 to 5 does")
        self._at = 2
        try:
            while (code := data[self._at]) != _STOP:
                self._at += 1
                self._steps_left -= 1
                if self._steps_left < 0:
                    raise ValueError("it holds too many values")
                _ACTIONS.get(code, _Machine.refuse)(self)
        except IndexError:
            fault = "it is cut short" if self._at >= len(data) else f"a value is missing before byte {self._at}"
            raise ValueError(fault) from None
        return self._result()

    def _result(self) -> Any:
        if self._at + 1 != len(self._data) or self._below_marks or len(self._stack) != 1:
            raise ValueError("it does not end with exactly one value")
        [slot] = self._stack
        if not slot.is_data:
            raise ValueError(_NOT_DATA)
        _check_depth(slot.depth)
        return slot.value

    def refuse(self) -> None:
        code = self._data[self._at - 1 : self._at]
        name = next((name for name, known in OPCODES.items() if known == code), f"0x{code.hex()}")
        raise ValueError(f"it has the opcode {name}, and only plain data and NumPy arrays are read")

    def take(self, size: int) -> bytes:
        start = self._at
        self._at += size
        if self._at > len(self._data):
            raise ValueError("it is cut short")
        return self._data[start : self._at]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def line(self) -> str:
        end = self._data.find(b"\n", self._at)
        return self.take((len(self._data) if end < 0 else end) + 1 - self._at)[:-1].decode()

    def push(self, value: Any) -> None:
        self._stack.append(_Slot(value))

    def push_sized(self, width: int, convert: Callable[[bytes], Any]) -> None:
        data = self.take(self.number(width))
        self._stack.append(_Slot(convert(data), _VALUE_SIZE + len(data)))

    def push_empty(self, container: Any) -> None:
        self._steps_left -= sys.getsizeof(container) // _VALUE_SIZE + 1
        self._stack.append(_Slot(container, depth=1))

    def mark(self) -> None:
        self._steps_left -= 1
        self._below_marks.append(self._stack)
        self._stack = []

    def pop(self, count: int | None) -> list[_Slot]:
        """The top `count` slots, or with `None` all since the mark."""
        if count is None:
            items, self._stack = self._stack, self._below_marks.pop()
            return items
        return [self._stack.pop() for _ in range(count)][::-1]

    def remember(self, index: int | None) -> None:
        if index not in (None, len(self._memo)):
            raise ValueError("its memo is not filled in order")
        self._memo.append(self._stack[-1])

    def recall(self, index: int) -> None:
        slot = self._memo[index]
        slot.is_open = False
        self._repeat(slot.size)
        self._stack.append(slot)

    def _repeat(self, size: int) -> None:
        self._repeats_left -= size
        if self._repeats_left < 0:
            raise ValueError("it stands for far more data than it holds")

    def _open(self, kind: type) -> _Slot:
        slot = self._stack[-1]
        if not isinstance(slot.value, kind):
            raise ValueError(f"it adds to a {type(slot.value).__name__} as to a {kind.__name__}")
        if not slot.is_open:
            raise ValueError("a value contains itself, or changes after it was used")
        return slot

    def make_tuple(self, count: int | None) -> None:
        slot = _Slot((), depth=1)
        slot.value = tuple(slot.hold(self.pop(count)))
        self._stack.append(slot)

    def make_frozenset(self) -> None:
        items = self.pop(None)
        self.push_empty(frozenset())
        slot = self._stack[-1]
        slot.value = frozenset(self._vetted(slot.hold(items)))

    def extend_list(self, count: int | None) -> None:
        items = self.pop(count)
        slot = self._open(list)
        slot.value.extend(slot.hold(items))

    def extend_set(self) -> None:
        items = self.pop(None)
        slot = self._open(set)
        slot.value.update(self._vetted(slot.hold(items), len(slot.value)))

    def extend_dict(self, count: int | None) -> None:
        items = self.pop(count)
        if len(items) % 2:
            raise ValueError("a key has no value")
        slot = self._open(dict)
        values = slot.hold(items)
        slot.value.update(zip(self._vetted(values[::2], len(slot.value)), values[1::2], strict=True))

    def _vetted(self, keys: list[Any], held: int = 0) -> list[Any]:
        self._steps_left -= _STEPS_A_KEY * self._keys.vet(keys, held)
        return keys

    def find(self, module: Any, name: Any) -> None:
        if type(module) is not str or type(name) is not str:
            raise ValueError("a name is not text")
        self._stack.append(_Slot(constructors.find(module, name), is_data=False))

    def call(self) -> None:
        name, arguments = self.pop(2)
        if type(name.value) is not constructors.Name or type(arguments.value) is not tuple:
            raise ValueError("it calls something that is not a name")
        value = constructors.call(name.value, arguments.value)
        if type(value) is constructors.Members:
            value = value.kind(self._vetted(value.values))
        push = self.push_empty if isinstance(value, dict | set | frozenset) else self.push
        push(value)
        self._become(self._stack[-1], value, arguments)

    def build(self) -> None:
        state = self._stack.pop()
        slot = self._open(object)
        value = constructors.build(slot.value, state.value)
        self._become(slot, value, state)

    def _become(self, slot: _Slot, value: Any, source: _Slot) -> None:
        slot.value = value
        slot.is_data = not isinstance(value, constructors.SCAFFOLDING)
        if slot.is_data:
            slot.size = source.size
        is_array = type(value) is np.ndarray
        if isinstance(value, set | frozenset) or (is_array and value.dtype.kind == "O"):
            slot.depth = source.depth - _WRAPPING
        if is_array and not value.size:
            # It takes no bytes, and yet has rows for its reader to go through.
            rows = math.prod(takewhile(bool, value.shape)) * _EMPTY_ROW_SIZE
            slot.size += rows
            self._repeat(rows)


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


_BY_NAME: dict[str, Callable[[_Machine], object]] = {
    "FRAME": lambda machine: machine.take(8),
    "MARK": _Machine.mark,
    "NONE": lambda machine: machine.push(None),
    "NEWTRUE": lambda machine: machine.push(True),
    "NEWFALSE": lambda machine: machine.push(False),
    "BININT1": lambda machine: machine.push(machine.number(1)),
    "BININT2": lambda machine: machine.push(machine.number(2)),
    "BININT": lambda machine: machine.push(_integer(machine.take(4))),
    "LONG1": lambda machine: machine.push_sized(1, _integer),
    "LONG4": lambda machine: machine.push_sized(4, _integer),
    "BINFLOAT": lambda machine: machine.push(struct.unpack(">d", machine.take(8))[0]),
    "SHORT_BINUNICODE": lambda machine: machine.push_sized(1, _text),
    "BINUNICODE": lambda machine: machine.push_sized(4, _text),
    "BINUNICODE8": lambda machine: machine.push_sized(8, _text),
    "SHORT_BINBYTES": lambda machine: machine.push_sized(1, bytes),
    "BINBYTES": lambda machine: machine.push_sized(4, bytes),
    "BINBYTES8": lambda machine: machine.push_sized(8, bytes),
    "BYTEARRAY8": lambda machine: machine.push_sized(8, bytearray),
    "EMPTY_TUPLE": lambda machine: machine.make_tuple(0),
    "TUPLE1": lambda machine: machine.make_tuple(1),
    "TUPLE2": lambda machine: machine.make_tuple(2),
    "TUPLE3": lambda machine: machine.make_tuple(3),
    "TUPLE": lambda machine: machine.make_tuple(None),
    "EMPTY_LIST": lambda machine: machine.push_empty([]),
    "APPEND": lambda machine: machine.extend_list(1),
    "APPENDS": lambda machine: machine.extend_list(None),
    "EMPTY_DICT": lambda machine: machine.push_empty({}),
    "SETITEM": lambda machine: machine.extend_dict(2),
    "SETITEMS": lambda machine: machine.extend_dict(None),
    "EMPTY_SET": lambda machine: machine.push_empty(set()),
    "ADDITEMS": _Machine.extend_set,
    "FROZENSET": _Machine.make_frozenset,
    "MEMOIZE": lambda machine: machine.remember(None),
    "BINPUT": lambda machine: machine.remember(machine.number(1)),
    "LONG_BINPUT": lambda machine: machine.remember(machine.number(4)),
    "BINGET": lambda machine: machine.recall(machine.number(1)),
    "LONG_BINGET": lambda machine: machine.recall(machine.number(4)),
    "GLOBAL": lambda machine: machine.find(machine.line(), machine.line()),
    "STACK_GLOBAL": lambda machine: machine.find(*(slot.value for slot in machine.pop(2))),
    "REDUCE": _Machine.call,
    "BUILD": _Machine.build,
}
_ACTIONS = {OPCODES[name][0]: action for name, action in _BY_NAME.items()}
_PROTO, _STOP = OPCODES["PROTO"][0], OPCODES["STOP"][0]
