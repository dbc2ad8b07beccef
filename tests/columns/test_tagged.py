import collections
import enum
import json
import struct
import subprocess
import sys
import tracemalloc
import types

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolloutd.columns.tagged import MAX_DEPTH, MAX_REPR_LENGTH, dumps, from_plain, loads, to_plain
from rolloutd.errors import ColumnError, DatasetError

NUMBER_DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
TIME_DTYPES = ["M8[ns]", "M8[D]", "m8[25s]"]


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "OT":
            assert_same(got.tolist(), want.tolist())
        elif want.dtype.char in "gG":
            # Their bytes include padding.
            assert np.array_equal(got, want, equal_nan=True)
        else:
            assert got.tobytes() == want.tobytes()
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, set | frozenset):
        assert_same(sorted(got, key=repr), sorted(want, key=repr))
    elif isinstance(want, float | complex):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", want.real, want.imag)
    else:
        assert got == want


def assert_round_trip(value):
    text = dumps(value)
    assert_same(loads(text), value)
    plain = json.loads(text.decode(), parse_constant=pytest.fail)
    assert_same(plain, to_plain(value))
    assert_same(from_plain(plain), value)


def random_bits(dtype, shape):
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(size).integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
    return data.view(dtype).reshape(shape)


def nest(levels, wrap):
    value = 0
    for _ in range(levels):
        value = wrap(value)
    return value


TEXTS = st.sampled_from(["", "a", "0", "é🙂", "\0", "\ud800", "$", "$tuple", "$dict", "$float32"])
ARRAYS = st.builds(random_bits, st.sampled_from(NUMBER_DTYPES), st.sampled_from([(), (0, 2), (2, 3), (65,)]))
ATOMS = st.one_of(st.none(), st.booleans(), st.integers(), TEXTS, st.binary(max_size=4))
KEYS = ATOMS | st.tuples(ATOMS, ATOMS) | st.frozensets(ATOMS, max_size=2) | st.builds(np.int8, st.just(5))
VALUES = st.recursive(
    st.one_of(KEYS, st.floats(), st.complex_numbers(), ARRAYS, st.sets(ATOMS, max_size=3)),
    lambda values: st.one_of(
        st.lists(values, max_size=3),
        st.lists(values, max_size=3).map(tuple),
        st.dictionaries(TEXTS, values, max_size=3),
        st.dictionaries(KEYS, values, max_size=3),
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(VALUES)
def test_a_generated_value_comes_back_the_same(value):
    assert_round_trip(value)


EDGES = {
    "floats": [1.0, -0.0, 1e16, 1e300, 5e-324, float("nan"), -float("nan"), float("inf"), -float("inf")],
    "integers": [-(2**63) - 1, -(2**63), 2**64 - 1, 2**64, -(10**5000)],
    "text": ["\udc80", "\ud83d\ude42", "🙂", np.str_(""), np.str_("a\0"), np.str_("\ud800")],
    "bytes": [b"", b"\xff\0", np.bytes_(b"a\0")],
    "keys": [{0: "int", "0": "str"}, {(1, "a"): 1}, {np.int64(1): 1}, {np.str_("a"): 1}, {"\ud800": 1}],
    "false tags": [{"$tuple": [1]}, {"$float32": 0.5}, {"$new": 1}, {"$a": 1, "$b": 2}],
    "extreme long doubles": [np.finfo("g").smallest_subnormal, np.finfo("g").min, np.longdouble("-0.0")],
    "long doubles": [np.longdouble(1) / 3, np.clongdouble(1j) / 3, np.arange(99, dtype="g") / 7],
    "strings": [np.array(["a", "\ud800é"]), np.array(["a"], "U500"), np.array(["ab"] * 99), np.array("")],
    "byte strings": [np.array([b"a\0b", b""]), np.array([b"\xff"] * 99)],
    "objects": [np.array([[1, 2], (3,), None], object), np.full((2, 50), None), np.array({"a": 1}, object)],
    "objects of one length": [np.fromiter([np.ones(2), np.ones(2)], object, 2)],
    "times": [np.datetime64("NaT", "s"), np.datetime64("2024-02-29"), np.timedelta64(-3, "ms")],
    "strides": [np.arange(6).reshape(2, 3).T, np.arange(400.0).reshape(20, 20).T[::-2]],
}


@pytest.mark.parametrize("values", EDGES.values(), ids=EDGES)
def test_an_edge_case_comes_back_the_same(values):
    for value in values:
        assert_round_trip(value)
        assert_round_trip({"key": value})


@pytest.mark.parametrize("dtype", NUMBER_DTYPES + TIME_DTYPES)
def test_every_dtype_comes_back_bit_for_bit_writable_and_native(dtype):
    for shape in [(), (0, 3), (8, 8), (5, 13)]:
        array = random_bits(dtype, shape)
        assert_round_trip(array)
        assert loads(dumps(array)).flags.writeable
        assert_same(loads(dumps(array.byteswap().view(array.dtype.newbyteorder()))), array)
    assert_round_trip(list(random_bits(dtype, (8,))))


@pytest.mark.parametrize("bits", [np.uint16(0x7C01), np.uint32(0xFF800001), np.uint64(0x7FF0000000000001)])
def test_a_signalling_nan_keeps_its_payload(bits):
    nan = bits.view(f"f{bits.itemsize}")
    assert_round_trip([nan, np.full(2, bits).view(nan.dtype), np.full(100, bits).view(nan.dtype)])


def test_an_array_of_variable_width_strings_keeps_its_dtype():
    # NumPy 1 has only fixed widths.
    assert_round_trip(np.array(["a", "é" * 300], "T" if hasattr(np.dtypes, "StringDType") else "U"))


def test_look_alikes_come_back_as_their_builtins():
    point = collections.namedtuple("Point", "x y")(1, 2)
    move, side = enum.IntEnum("Move", {"UP": 4}), enum.Enum("Side", {"LEFT": "left"})
    value = collections.OrderedDict(b=point, a=types.MappingProxyType({side.LEFT: move.UP}))
    assert_same(loads(dumps(value)), {"b": (1, 2), "a": {"left": 4}})


def test_a_foreign_array_comes_back_as_numpy():
    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return np.float16([1, 2])

    assert_same(loads(dumps({"a": Foreign()})), {"a": np.float16([1, 2])})


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"lives": 3, "x": 1.0, "name": "é", "seen": [None]}, '{"lives":3,"x":1.0,"name":"é","seen":[null]}'),
        ((1, np.float32(0.5)), '{"$tuple":[1,{"$float32":0.5}]}'),
        ({0: float("nan")}, '{"$dict":[[0,{"$float":"nan"}]]}'),
        ({"c", "a", "b"}, '{"$set":["a","b","c"]}'),
        (np.int8([[1, 2]]), '{"$array":{"dtype":"int8","shape":[1,2],"values":[1,2]}}'),
        (np.zeros(66, np.uint8), '{"$array":{"dtype":"uint8","shape":[66],"base64":"' + "A" * 88 + '"}}'),
    ],
)
def test_the_text_is_as_documented(value, text):
    assert dumps(value) == text.encode()
    assert_same(loads(text), value)
    assert_same(loads(memoryview(text.encode())), value)


def test_sql_reads_plain_values_beside_tagged_ones():
    text = dumps({"lives": 3, "speed": np.float32(0.5), **EDGES}).decode()
    query = """select ($1::json)->>'lives', ($1::json)->>'$.speed."$float32"'"""
    assert duckdb.execute(query, [text]).fetchall() == [("3", "0.5")]


class Thing:
    def __repr__(self):
        return "Thing()"


def store(value):
    reported = []
    return loads(dumps(value, lambda path, item: reported.append((path, item)))), reported


def test_an_unstorable_object_is_reported_by_key_path_and_becomes_its_repr():
    thing = Thing()
    loaded, reported = store({"a": [{"b": thing}, {"b": (thing,)}], 7: thing, "fine": 1})
    assert loaded == {"a": [{"b": "Thing()"}, {"b": ("Thing()",)}], 7: "Thing()", "fine": 1}
    assert reported == [("a.b", thing), ("a.b", thing), ("7", thing)]


def test_an_unstorable_object_raises_when_nobody_asked_to_be_told():
    with pytest.raises(ColumnError, match=r"the Thing at 'a\.b' cannot be stored"):
        dumps({"a": [{"b": Thing()}]})


class Withheld(Thing):
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("on another device")


class Closed(collections.UserDict):
    def items(self):
        raise OSError("closed")


@pytest.mark.parametrize(
    "value",
    [np.zeros(1, "i4,f4"), np.void(b"a"), np.ma.array([1], mask=True), Withheld(), Closed(), np.ndarray],
)
def test_what_would_lose_data_or_cannot_be_read_is_unstorable(value):
    loaded, [(path, item)] = store({"a": value})
    assert (loaded, path) == ({"a": repr(value)}, "a")
    assert item is value


def test_a_key_that_would_come_back_unhashable_is_unstorable():
    class Tensor(Thing):
        def __array__(self, dtype=None, copy=None):
            return np.ones(1)

    assert store({(Tensor(),): {Tensor()}})[0] == {("Thing()",): {"Thing()"}}


def test_a_repr_that_raises_or_never_ends_is_survived():
    broken = type("Broken", (), {"__repr__": lambda self: 1 / 0})()
    endless = type("Endless", (), {"__repr__": lambda self: "\ud800" * 10**6})()
    first, second = store([broken, endless])[0]
    assert first == "<Broken whose repr raised ZeroDivisionError>"
    assert len(second) == MAX_REPR_LENGTH


def test_a_cycle_is_cut_and_a_shared_value_is_not():
    shared, cycle = [1], []
    cycle += [cycle, cycle]
    loaded, reported = store({"shared": [shared, shared], "cycle": cycle})
    assert loaded == {"shared": [[1], [1]], "cycle": ["[[...], [...]]"] * 2}
    assert [path for path, _ in reported] == ["cycle", "cycle"]


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {0: x}, lambda x: np.fromiter([x], object, 1)])
def test_nesting_is_cut_where_loading_would_refuse_it(wrap):
    assert_round_trip(nest(MAX_DEPTH, wrap))
    assert len(store(nest(MAX_DEPTH + 1, wrap))[1]) == 1


def array(dtype, shape, **elements):
    return json.dumps({"$array": {"dtype": dtype, "shape": shape, **elements}})


MALFORMED = {
    "nothing": b"",
    "cut off": b'{"a":',
    "bare NaN": b"NaN",
    "not UTF-8": b'"\xff"',
    "a surrogate": '"\ud800"',
    "deep": "[" * 65 + "]" * 65,
    "bottomless": "[" * 100_000,
    "an unknown tag": '{"$pickle":"gAQu"}',
    "a tuple of text": '{"$tuple":"ab"}',
    "half a pair": '{"$dict":[[1]]}',
    "an unhashable key": '{"$dict":[[[],1]]}',
    "an unhashable member": '{"$set":[{}]}',
    "bad base64": '{"$bytes":"!"}',
    "an integer out of range": '{"$uint8":-1}',
    "a float out of range": '{"$float16":1e10}',
    "a long double out of range": '{"$longdouble":"1e99999"}',
    "a long double that is no number": '{"$longdouble":"1 2"}',
    "a fraction of an integer": '{"$int8":1.5}',
    "an object scalar": '{"$object":1}',
    "objects from bytes": array("object", [1], base64="QUFBQUFBQUE="),
    "strings from pointers": array("T", [1], base64="QUFBQUFBQUFBQUFBQUFBQQ=="),
    "a record with an object": array("O,i8", [1], base64="QUFBQUFBQUFBQUFBQUFBQQ=="),
    "text outside Unicode": array("U1", [1], base64="/////w=="),
    "text cut by its dtype": array("U1", [1], values=["ab"]),
    "a huge shape": array("float64", [10**10], values=[0.0]),
    "a huge shape of objects": array("object", [10**9], values=[]),
    "a huge width": array("U100000000", [1], values=["a"]),
    "no width": array("S0", [10**9], base64=""),
    "an open shape": array("int8", [-1], values=[1]),
    "no elements": array("int8", [0]),
}


@pytest.mark.parametrize("text", MALFORMED.values(), ids=MALFORMED)
def test_malformed_text_is_refused_in_little_memory(text):
    tracemalloc.start()
    try:
        with pytest.raises(DatasetError, match="a stored value"):
            loads(text)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_any_body_under_any_tag_gives_a_value_or_a_dataset_error():
    dtypes = [
        "bool",
        "uint64",
        "float16",
        "complex64",
        "longdouble",
        "datetime64",
        "timedelta64[x]",
        "U1",
        "T",
    ]
    tags = [*dtypes, "int", "float", "complex", "str", "str_", "bytes", "bytes_", "dict", "set", "array", ""]
    bodies = [None, True, -1, 10**400, 0.5, "", "é", "0xzzzz", [], [[], []], [1, 2], {}, {"$str": 1}, {1: 2}]
    plains = [{f"${tag}": body} for tag in tags for body in bodies]
    for dtype in dtypes:
        for body in bodies:
            plains.append({"$array": {"dtype": dtype, "shape": [1], "values": [body]}})
            plains.append({"$array": {"dtype": dtype, "shape": [body], "base64": "AAAAAAAAAAA="}})
            plains.append({"$array": {"dtype": body, "shape": body, "values": body}})
    for plain in plains:
        try:
            value = from_plain(plain)
        except DatasetError:
            continue
        assert_round_trip(value)


def test_importing_it_loads_no_heavy_library():
    program = "import sys, rolloutd.columns.tagged; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"gymnasium", "pyarrow", "pandas", "ray", "torch", "jax"} & set(modules)
