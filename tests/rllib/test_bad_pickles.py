import os
import pickle

import numpy as np
import pytest

import rolloutd
from rolloutd.rllib.formats.unpickle import loads

RECONSTRUCT, BLANK, _ = np.zeros(1).__reduce__()
FROM_BUFFER = np.zeros(1).__reduce_ex__(5)[0]
SCALAR = np.int8(1).__reduce__()[0]
BYTE, OBJECT = np.dtype("u1"), np.dtype(object)


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def array(*state):
    return Call(RECONSTRUCT, BLANK, (1, *state))


def doubled(times):
    value = ()
    for _ in range(times):
        value = (value, value)
    return value


def cycle():
    value = []
    value.append(value)
    return value


BAD = {
    "objects over bytes": (array((1,), OBJECT, False, b"A" * 8), "pointers"),
    "objects over a buffer": (Call(FROM_BUFFER, (b"A" * 8, OBJECT, (1,), "C")), "pointers"),
    "an object scalar": (Call(SCALAR, (OBJECT, b"A" * 8)), "pointers"),
    "ndarray itself": (Call(np.ndarray, ((1,), "O", b"A" * 8)), "pointers"),
    "records": (np.zeros(1, "O,i4"), "'V12'"),
    "too few objects": (array((9,), OBJECT, False, [1]), "do not fill"),
    "too few bytes": (array((1 << 40,), BYTE, False, b"A"), "do not fill"),
    "a negative size": (array((-1,), BYTE, False, b"A"), "not sizes"),
    "a repeated axis": (Call(FROM_BUFFER, (b"A", BYTE, (1, 1), "K", (0, 0))), "each axis once"),
    "no code point": (array((1,), np.dtype("U1"), False, b"\xff" * 4), "not Unicode"),
    "rows of nothing": (np.zeros((1 << 40, 0)), "far more data"),
    "bytes by count": (Call(bytearray, (1 << 40,)), "bytes of something else"),
    "a subclass": (np.ma.array([1]), "numpy.ma.core._mareconstruct"),
    "a bare class": (np.ndarray, "where data should be"),
    "a dtype among objects": (np.array([(BYTE,), None], object), "where data should be"),
    "an unfinished array": ({"a": Call(RECONSTRUCT, BLANK)}, "where data should be"),
    "a cycle": (cycle(), "contains itself"),
    "doubling": (doubled(60), "far more data"),
    "one array many times": ([np.zeros(1 << 20, np.uint8)] * 1000, "far more data"),
    "colliding keys": (dict.fromkeys(range(0, 100 * (2**61 - 1), 2**61 - 1)), "same hash"),
    "colliding members": (Call(set, (list(range(0, 100 * (2**61 - 1), 2**61 - 1)),)), "same hash"),
    "many number keys": (dict.fromkeys(range(200_000)), "too many keys"),
    "a large key": ({doubled(8): 1}, "64 parts"),
    "a list as a key": (b"\x80\x04}]Ns.", "list in a key"),
    "deep tuples": (b"\x80\x04N" + b"\x85" * 100_000 + b".", "nested more than"),
    "a far memo index": (b"\x80\x04Nr\xff\xff\xff\x7f.", "memo"),
    "an unknown memo index": (b"\x80\x04h\x01.", "missing"),
    "a length past the end": (b"\x80\x04\x8e" + b"\xff" * 8 + b".", "cut short"),
    "out-of-band data": (b"\x80\x05\x97.", "NEXT_BUFFER"),
    "an extension": (b"\x80\x04\x82\x01.", "EXT1"),
    "protocol 0": (pickle.dumps(1, 0), "protocol 2 to 5"),
    "two values": (b"\x80\x04NN.", "exactly one"),
    "trailing bytes": (b"\x80\x04N.N", "exactly one"),
}


@pytest.mark.parametrize(("value", "cause"), BAD.values(), ids=BAD)
def test_a_bad_pickle_is_refused_with_its_cause(value, cause):
    with pytest.raises(rolloutd.DatasetError, match=cause) as raised:
        loads(value if isinstance(value, bytes) else pickle.dumps(value, 5))
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_call_is_refused_by_name_and_not_made(tmp_path, protocol):
    with pytest.raises(rolloutd.DatasetError, match=r"posix\.mkdir"):
        loads(pickle.dumps([Call(os.mkdir, (str(tmp_path / "made"),))], protocol))
    assert not (tmp_path / "made").exists()


def test_a_dtypes_flags_are_not_believed():
    forged = Call(np.dtype, ("u8", False, True), (3, "<", None, None, None, -1, -1, 63))
    result = loads(pickle.dumps(array((1,), forged, False, bytes(8))))
    assert (result.tolist(), result.dtype.hasobject) == ([0], False)


def test_every_cut_is_refused():
    data = pickle.dumps({"a": np.ones(2), "b": [np.int8(1), "c"]}, 2)
    for size in range(len(data)):
        with pytest.raises(rolloutd.DatasetError):
            loads(data[:size])


@pytest.mark.skipif(np.__version__.startswith("1."), reason="NumPy 1 can compare them")
def test_keys_that_cannot_be_compared_are_refused():
    same_hash = pickle.dumps(2**122, 2)[2:-1]
    with pytest.raises(rolloutd.DatasetError, match="too large"):
        loads(pickle.dumps({np.True_: 0}, 2)[:-1] + same_hash + b"Ns.")
