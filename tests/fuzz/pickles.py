"""Fuzzes packed values: any bytes are refused, or give plain data that packs and unpacks to the same again.

python -m tests.fuzz.pickles -max_total_time=120
"""

import base64
import pickle
import pickletools
import warnings

import lz4.frame
import numpy as np

from rolloutd.errors import UsageError
from rolloutd.rllib.formats import templates
from rolloutd.rllib.formats.packed import is_packed, pack, unpack
from rolloutd.rllib.formats.unpickle import PickleError, loads
from tests.fuzz.choices import Choices, fuzz

_ATOMS = [None, True, 0, 1, 3, -1, 300, 1 << 31, -(1 << 70), 1.5, float("nan"), 2j, "", "é", "K", b"", b"\xff" * 8]
_DTYPES = ["?", "u1", "<i8", "<f2", "<f4", "c8", "S2", "M8[ns]", "m8"]
_PLAIN = (type(None), bool, int, float, complex, str, bytes, bytearray, np.generic)


def run(data):
    """Returns whether the bytes were taken."""
    choices = Choices(data)
    try:
        with warnings.catch_warnings(action="error"):
            value = _read(choices)
    except PickleError:
        return False
    _assert_plain(value)
    try:
        text = pack(value)
    except UsageError as error:
        # The bound on empty rows grows with a pickle's length, which packing can shorten.
        if "far more data" not in str(error):
            raise
        return True
    assert is_packed(text)
    assert pack(unpack(text)) == text
    return True


def _read(choices):
    mode = choices.below(6)
    if mode == 5:
        return loads(b"\x80\x05" + choices.rest())
    value = _value(choices, 4)
    pickled = pickle.dumps(value, 2 + choices.below(4))
    if choices.rarely():
        pickled = as_in_2020(pickled)
    if mode == 0:
        try:
            return loads(pickled)
        except PickleError as error:
            raise AssertionError(f"a sound pickle was refused: {value!r}") from error
    if mode == 1:
        templates.loads(pickled)
        return _read_both_ways(choices.damage(pickled))
    if mode == 2:
        text = base64.b64encode(choices.damage(lz4.frame.compress(pickled, store_size=not choices.rarely())))
        text = choices.damage(text) if choices.rarely() else text
        is_packed(text)
        return unpack(text)
    return loads(_rearranged(choices, pickled))


def as_in_2020(pickled):
    """With Ray's name for `_frombuffer` in place of NumPy's, and without frames, whose lengths would change."""
    renamed = {
        "numpy.core.numeric": b"ray.cloudpickle.cloudpickle_fast",
        "numpy._core.numeric": b"ray.cloudpickle.cloudpickle_fast",
        "_frombuffer": b"_numpy_frombuffer",
    }
    found, parts = list(pickletools.genops(pickled)), []
    for (opcode, value, start), stop in zip(found, [*(start for _, _, start in found[1:]), None], strict=True):
        name = renamed.get(value) if opcode.name == "SHORT_BINUNICODE" else None
        if opcode.name != "FRAME":
            parts.append(
                pickled[start:stop] if name is None else opcode.code.encode("latin-1") + bytes([len(name)]) + name
            )
    return b"".join(parts)


def _read_both_ways(pickled):
    """A template accepts nothing that the interpreter refuses, and gives the same array."""
    value = templates.loads(pickled)
    try:
        expected = loads(pickled)
    except PickleError as error:
        raise AssertionError("a template accepted a bad pickle") from error
    if type(value) is np.ndarray and not value.dtype.hasobject:
        assert (value.dtype, value.shape, value.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    return value


def _rearranged(choices, pickled):
    """With whole opcodes replaced, copied or dropped, which gets further than damage to bytes."""
    starts = [start for _, _, start in pickletools.genops(pickled)]
    opcodes = [pickled[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    for _ in range(1 + choices.below(3)):
        other = pickle.dumps(choices.one_of(_ATOMS), 3)[2:-1].removesuffix(b"q\0")
        new = choices.one_of([other, choices.one_of(opcodes), b"h" + bytes([choices.below(24)]), b""])
        at = choices.below(len(opcodes))
        opcodes[at : at + choices.below(2)] = [new]
    return b"".join(opcodes)


def _value(choices, depth):
    kind = choices.below(9 if depth else 4)
    if kind == 0:
        return choices.one_of(_ATOMS)
    if kind < 3:
        array = _array(choices)
        return array.flat[0] if kind == 2 and array.size else array
    if kind == 3:
        return choices.one_of([np.array(["é", "ab"]), np.str_("a"), bytearray(b"a"), {1, "a"}, frozenset([(1, 2)])])
    items = [_value(choices, depth - 1) for _ in range(choices.below(4))]
    if kind == 4:
        return {choices.one_of([*_ATOMS, (1, "a"), np.int8(5)]): item for item in items}
    return [tuple(items), items, items * 2, np.fromiter(items, object, len(items))][kind - 5]


def _array(choices):
    dtype, shape = np.dtype(choices.one_of(_DTYPES)), choices.one_of([(), (3,), (2, 0), (2, 3), (2, 1, 2)])
    array = np.frombuffer(choices.take(dtype.itemsize * int(np.prod(shape))), dtype).reshape(shape)
    return choices.one_of([array, array.copy(), array.T, array.transpose(np.roll(np.arange(array.ndim), 1))])


def _assert_plain(value):
    if type(value) is np.ndarray:
        assert value.flags.writeable
        assert value.dtype.hasobject == (value.dtype.kind == "O")
        value = list(value.flat) if value.dtype.hasobject else []
    if type(value) is dict:
        value = [*value, *value.values()]
    if type(value) not in (list, tuple, set, frozenset):
        assert isinstance(value, _PLAIN)
        return
    for item in value:
        _assert_plain(item)


if __name__ == "__main__":
    fuzz(run)
