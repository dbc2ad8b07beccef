import base64
import collections
import json
import pickle
from pathlib import Path

import lz4.frame
import numpy as np
import pytest

import rolloutd
from rolloutd import rllib
from rolloutd.rllib.formats import packed, pickling
from rolloutd.rllib.formats.unpickle import MAX_DEPTH, PickleError, loads
from tests.support.samples import assert_same

VARIANTS = {
    f"{path.stem[-6:]}-{name}": variant
    for path in sorted((Path(__file__).parent / "samples").glob("packed_variants_*.json"))
    for name, variant in json.loads(path.read_text()).items()
}
CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
VALUES = {
    **{np.dtype(code).name: np.arange(6).astype(code).reshape(2, 3) for code in "?bBhHiIlLefdgFDG"},
    "scalars": [np.dtype(code).type(1) for code in "?bBhHiIlLefdFD"],
    "text scalars": [np.str_(""), np.str_("é"), np.bytes_(b""), np.bytes_(b"a")],
    "times": [np.array([1], "M8[ns]"), np.array([2], "m8[5s]"), np.datetime64("2020-01-02"), np.timedelta64(3, "D")],
    "odd NaNs": np.array([0x7FA00001, 0xFFC00002], np.uint32).view(np.float32),
    "no axes": np.array(2.5),
    "empty": [np.zeros(0), np.zeros((3, 0, 2), np.uint8), np.array([], object), np.array([], str)],
    "strides": [CUBE.T, CUBE.transpose(1, 2, 0), CUBE[::-1, :, ::2], np.broadcast_to(np.int8(1), (5,))],
    "text": [np.array(["a", "漢🙂"]), np.array([b"a\0b", b""]), "\ud800", "x" * 300],
    "objects": np.array([[{"a": np.float32(1)}, None], [[1, 2], "x"]], object).T,
    "ragged": np.fromiter([np.ones(2), np.ones(2)], object, 2),
    "ints": [0, 255, 256, -1, 2**31 - 1, 2**31, -(2**31), -(2**63), 2**64, 7**1000],
    "atoms": (None, True, False, -0.0, float("inf"), 1 + 2j, b"", bytes(range(256)), bytearray(b"a"), bytearray()),
    "containers": {"z": (), 0: [], "0": {}, (1, "a"): {1, 2}, None: frozenset([3]), 1.5: tuple(range(5))},
    "shared": [CUBE, {"a": "b"}] * 300,
}
each_value = pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)


def wrapped(pickled, **options):
    return base64.b64encode(lz4.frame.compress(pickled, **options)).decode()


def nested(depth, wrap):
    value = np.float32(1)
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_what_ray_packed_comes_back_writable(variant):
    array = rllib.unpack_if_needed(variant["packed"])
    assert (array.dtype.str, array.tolist()) == (variant["dtype"], variant["value"])
    assert array.flags.writeable


@each_value
def test_a_packed_value_comes_back_here_and_through_pickle(value, recwarn):
    text = rllib.pack(value)
    assert_same(rllib.unpack(text), value)
    assert_same(rllib.unpack(text.encode()), value)
    assert_same(pickle.loads(lz4.frame.decompress(base64.b64decode(text))), value)
    assert not recwarn.list


@each_value
def test_pickles_of_every_protocol_are_read(value):
    for protocol in range(2, 6):
        assert_same(loads(pickle.dumps(value, protocol)), value)


def test_byte_order_is_kept():
    array = np.arange(3, dtype=">i4")
    assert_same(rllib.unpack(rllib.pack(array)), array)


def test_an_ordered_dict_becomes_a_dict():
    ordered = collections.OrderedDict(z=1, a=2)
    ordered.move_to_end("z")
    assert_same(loads(pickle.dumps(ordered)), {"a": 2, "z": 1})
    assert_same(rllib.unpack(rllib.pack(ordered)), {"a": 2, "z": 1})


def test_equal_values_give_equal_text():
    assert rllib.pack([CUBE, CUBE, {0, 8}]) == rllib.pack([CUBE.copy(), np.asfortranarray(CUBE), {8, 0}])


@pytest.mark.parametrize(
    "wrap", [lambda x: [x], lambda x: (x,), lambda x: {"a": x}, lambda x: np.fromiter([x], object, 1)]
)
def test_packing_stops_at_the_depth_that_unpacking_does(wrap):
    deepest = rllib.pack(nested(MAX_DEPTH, wrap))
    assert rllib.pack(rllib.unpack(deepest)) == deepest
    with pytest.raises(rolloutd.UsageError, match="nested more than 128"):
        rllib.pack(nested(MAX_DEPTH + 1, wrap))
    with pytest.raises(PickleError, match="nested more than 128"):
        loads(b"\x80\x04" + lz4.frame.decompress(base64.b64decode(deepest))[2:-1] + b"\x85.")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([Path()], "PosixPath"),
        (np.zeros(1, "i4,i4"), "dtype"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        ({tuple(range(100)): 1}, "64 parts"),
        (np.zeros((1 << 40, 0)), "far more data"),
    ],
)
def test_what_cannot_be_packed_is_named(value, cause):
    with pytest.raises(rolloutd.UsageError, match=cause):
        rllib.pack(value)


def test_size_is_bounded_both_ways(monkeypatch):
    pickled = pickle.dumps(bytes(3 << 20))
    monkeypatch.setattr(packed, "MAX_SIZE", 2 << 20)
    with pytest.raises(rolloutd.UsageError, match="more than 2 MiB"):
        rllib.pack(bytes(3 << 20))
    for store_size in (True, False):
        with pytest.raises(PickleError, match="more than 2 MiB"):
            rllib.unpack(wrapped(pickled, store_size=store_size))


def test_a_value_of_too_many_parts_is_refused_both_ways(monkeypatch):
    monkeypatch.setattr("rolloutd.rllib.formats.unpickle.MAX_STEPS", 1000)
    monkeypatch.setattr(pickling, "_SURELY_READABLE", 60)
    with pytest.raises(rolloutd.UsageError, match="too many values"):
        rllib.pack([None] * 1000)
    with pytest.raises(PickleError, match="too many values"):
        loads(pickle.dumps([None] * 1000))


@pytest.mark.parametrize(
    "options", [{}, {"store_size": False}, {"block_checksum": True}, {"block_size": lz4.frame.BLOCKSIZE_MAX4MB}]
)
@pytest.mark.parametrize("value", [None, "a" * 99, np.random.default_rng(0).bytes(200_000) + bytes(9999)], ids=type)
def test_any_sound_frame_is_recognised(value, options):
    assert rllib.unpack_if_needed(wrapped(pickle.dumps(value), **options)) == value


@pytest.mark.parametrize(
    "value",
    [
        *("", "hello", "BCJNG", "BCJNGGhA", "BCJNG is a prefix", "BCJNG" + "A" * 59, "BCJNGé", b"BCJNG\xff", 3, None),
        rllib.pack(1) + " is a packed value",
        wrapped(b'{"some": "JSON"}'),
        wrapped(b""),
    ],
)
def test_plain_text_is_not_taken_for_a_packed_value(value):
    assert rllib.is_compressed(value) is False
    assert rllib.unpack_if_needed(value) is value


def test_a_damaged_packed_value_is_an_error_and_not_text():
    text = rllib.pack(np.arange(100))
    flipped = text[:300] + ("B" if text[300] == "A" else "A") + text[301:]
    for damaged in (text[:100], text[:101], flipped, base64.b64encode(base64.b64decode(text) + b"more")):
        with pytest.raises(rolloutd.DatasetError, match="cannot read a packed value"):
            rllib.unpack_if_needed(damaged)


def test_only_arrays_need_packing():
    assert rllib.compression_supported()
    assert_same(rllib.unpack(rllib.pack_if_needed(CUBE)), CUBE)
    for value in ([1], "text", np.float32(1), {"a": CUBE}):
        assert rllib.pack_if_needed(value) is value
