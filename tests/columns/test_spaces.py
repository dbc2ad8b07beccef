import base64
import copy
import json
import os
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pytest
from gymnasium import spaces as gym
from hypothesis import given, settings
from hypothesis import strategies as st

from rolloutd.columns.spaces import MAX_DEPTH, describe, kind_of, rebuild
from rolloutd.columns.spaces.extra import Described, FlexDict, Repeated, Simplex
from rolloutd.errors import DatasetError, UsageError
from tests.support.spaces import assert_same_space, spaces

BOX = {"type": "box", "dtype": "float32", "shape": [2], "low": 0.0, "high": 1.0}
DISCRETE = {"type": "discrete", "dtype": "int64", "n": 3, "start": 0}


def stored(space):
    return json.loads(json.dumps(describe(space), allow_nan=False, ensure_ascii=False).encode())


def unbounded_first_element():
    return gym.Box(np.array([-np.inf, -128.0]), np.array([np.inf, 127.0]), dtype=np.int8)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(spaces())
def test_a_generated_space_comes_back_with_every_parameter(space):
    description = stored(space)
    rebuilt = rebuild(description)
    assert_same_space(rebuilt, space)
    assert describe(rebuilt) == description
    assert kind_of(space) == kind_of(rebuilt) == description["type"]
    space.seed(1)
    rebuilt.seed(1)
    assert repr(rebuilt.sample()) == repr(space.sample())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (gym.Discrete(3), gym.Discrete(3, start=-1)),
        (gym.MultiDiscrete([2, 3]), gym.MultiDiscrete([2, 3], start=[0, 1])),
        (gym.MultiDiscrete([2, 3]), gym.MultiDiscrete([2, 3], dtype=np.int8)),
        (gym.MultiBinary(3), gym.MultiBinary([3])),
        (gym.Sequence(gym.Discrete(2)), gym.Sequence(gym.Discrete(2), stack=True)),
        (gym.Box(-128, 127, (2,), np.int8), gym.Box(-np.inf, np.inf, (2,), np.int8)),
        (gym.Box(-128, 127, (2,), np.int8), unbounded_first_element()),
        (gym.Box(0, 1, (), np.float64), gym.Box(0, 1 + 1e-15, (), np.float64)),
        (gym.Box(0, 1, (2,)), gym.Box(np.array([0.0, -0.0], np.float32), 1)),
        (gym.Box(0, 2**64 - 1, (1,), np.uint64), gym.Box(0, 2**64 - 2, (1,), np.uint64)),
        (gym.Text(4, charset="abc"), gym.Text(4, charset="cba")),
        (gym.Text(4, charset="abcdefghijklmnop"), gym.Text(4, charset="ponmlkjihgfedcba")),
        (gym.Text(4, charset="a\ud800"), gym.Text(4, charset="a\ud801")),
        (gym.Dict([(0, gym.Discrete(2))]), gym.Dict([("0", gym.Discrete(2))])),
        (gym.Dict([(k, gym.Discrete(2)) for k in "ab"]), gym.Dict([(k, gym.Discrete(2)) for k in "ba"])),
        (gym.Dict(a=gym.Discrete(2)), FlexDict(a=gym.Discrete(2))),
        (Simplex((2,)), Simplex((2,), [1.0, 2.0])),
    ],
)
def test_spaces_that_differ_in_one_parameter_stay_apart(one, other):
    assert_same_space(rebuild(stored(one)), one)
    assert_same_space(rebuild(stored(other)), other)
    with pytest.raises(AssertionError):
        assert_same_space(one, other)


def test_a_description_is_readable():
    space = gym.Dict([("pos", gym.Box(np.float32([-1, 0]), np.inf)), (3, gym.Discrete(3))])
    box = {**BOX, "low": [-1.0, 0.0], "high": "inf"}
    assert describe(space) == {"type": "dict", "spaces": [["pos", box], [3, DISCRETE]]}


def test_a_discrete_keeps_its_dtype_even_where_gymnasium_takes_none():
    description = {**DISCRETE, "dtype": "uint8", "start": 200}
    space = rebuild(description)
    assert (space.dtype, space.n, space.start) == (np.uint8, 3, 200)
    assert describe(space) == description


def test_a_dict_keeps_that_its_keys_are_not_to_be_sorted():
    space = gym.Dict(a=gym.Discrete(2))
    space.sort_keys = False
    assert rebuild(stored(space)).sort_keys is False


def test_uniform_bounds_take_a_few_bytes_whatever_the_shape():
    description = describe(gym.Box(0, 255, (480, 640, 3), np.uint8))
    assert description == {"type": "box", "dtype": "uint8", "shape": [480, 640, 3], "low": 0, "high": 255}


def test_large_uneven_bounds_are_compressed():
    space = gym.Box(0, np.tile(np.float32([1, 2, 3]), (84, 84, 1)))
    assert len(json.dumps(describe(space))) < 1000
    assert_same_space(rebuild(stored(space)), space)


def test_a_subclass_is_described_as_its_standard_space():
    class Joystick(gym.Discrete):
        pass

    assert describe(Joystick(3)) == DISCRETE


def rllib_space(name, base, *arguments, **attributes):
    space = type(name, (base,), {"__module__": f"ray.rllib.utils.spaces.{name.lower()}"})(*arguments)
    vars(space).update(attributes)
    return space


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            rllib_space("Simplex", gym.Space, (2, 3), np.float32, dim=3, concentration=np.array([1, 2, 3])),
            Simplex((2, 3), [1, 2, 3]),
        ),
        (
            rllib_space("Repeated", gym.Space, child_space=gym.Discrete(2), max_len=5),
            Repeated(gym.Discrete(2), 5),
        ),
        (rllib_space("FlexDict", gym.Dict, {"a": gym.Discrete(2)}), FlexDict(a=gym.Discrete(2))),
    ],
)
def test_rllib_spaces_come_back_as_working_stand_ins(theirs, ours):
    rebuilt = rebuild(stored(theirs))
    assert_same_space(rebuilt, ours)
    assert rebuilt == ours
    assert rebuilt != gym.Discrete(2)
    assert rebuilt.sample() in rebuilt
    assert "no member" not in rebuilt
    assert repr(rebuilt).startswith(f"{type(theirs).__name__}(")


def test_a_simplex_holds_only_distributions():
    assert np.array([0.25, 0.75]) in Simplex((2,))
    assert np.array([0.25, 0.5]) not in Simplex((2,))
    assert np.array([-1.0, 2.0]) not in Simplex((2,))


def test_a_repeated_holds_only_short_lists_of_members():
    space = Repeated(gym.Discrete(2), 2)
    assert [item in space for item in ([], [1, 0], [1, 0, 1], [2])] == [True, True, False, False]


def test_a_space_that_only_shares_a_name_with_one_of_rllib_is_custom():
    assert kind_of(type("Simplex", (gym.Space,), {})()) == "custom"


class Molecule(gym.Space):
    def __repr__(self):
        return f"Molecule({object()})"


def test_a_custom_space_is_described_without_addresses():
    description = stored(Molecule((3, None), np.float16))
    assert description == {
        "type": "custom",
        "class": "Molecule",
        "repr": "Molecule(<object object>)",
        "shape": [3, None],
        "dtype": "float16",
    }
    rebuilt = rebuild(description)
    assert rebuilt == Described("Molecule", "Molecule(<object object>)", (3, None), np.float16)
    assert describe(rebuilt) == description
    with pytest.raises(UsageError, match="only a description of the custom space Molecule"):
        rebuilt.sample()


def test_a_custom_space_need_not_initialise_its_base():
    bare = type("Bare", (gym.Space,), {"__init__": lambda self: None})()
    assert describe(bare) == {"type": "custom", "class": "Bare", "repr": "Bare", "shape": None, "dtype": None}


def test_two_processes_give_the_same_description_and_import_nothing_heavy():
    program = """
import sys
from gymnasium import spaces
from rolloutd.columns.spaces import describe
print(describe(spaces.Tuple([spaces.Text(5), spaces.Space()])))
assert not {"pyarrow", "pandas", "ray", "torch", "jax"} & set(sys.modules)
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second


@pytest.mark.parametrize("function", [describe, kind_of])
@pytest.mark.parametrize("value", [None, {"a": gym.Discrete(2)}, gym.Discrete])
def test_something_that_is_no_space_is_refused(function, value):
    with pytest.raises(UsageError, match="expected a gymnasium space"):
        function(value)


def test_the_deepest_space_that_can_be_described_can_be_rebuilt():
    space = gym.Discrete(2)
    for _ in range(MAX_DEPTH - 1):
        space = gym.Tuple([space])
    assert rebuild(stored(space)) == space
    with pytest.raises(UsageError, match="nested more than"):
        describe(gym.Tuple([space]))


def deflated(data):
    return {"zlib": base64.b64encode(data).decode()}


def nested(levels, stack):
    description = DISCRETE
    for _ in range(levels):
        description = {"type": "sequence", "space": description, "stack": stack}
    return description


MALFORMED = {
    "no object": [],
    "no type": {},
    "an unknown type": {"type": "os.system"},
    "a missing bound": {"type": "box", "dtype": "float32", "shape": [2], "low": 0.0},
    "crossed bounds": {**BOX, "low": 2.0},
    "a NaN bound": {**BOX, "low": "nan"},
    "too few bounds": {**BOX, "low": [0.0]},
    "a bound outside its dtype": {**BOX, "dtype": "uint8", "low": 0, "high": 256},
    "an object dtype": {**BOX, "dtype": "object"},
    "a negative length": {**BOX, "shape": [-1]},
    "a terabyte box": {**BOX, "shape": [10**6, 10**6]},
    "a terabyte of bits": {"type": "multi_binary", "n": [10**6, 10**6]},
    "bounds that are not zlib": {**BOX, "low": deflated(b"garbage")},
    "cut-off zlib": {**BOX, "low": deflated(zlib.compress(bytes(8))[:-2])},
    "a zlib bomb": {**BOX, "low": deflated(zlib.compress(bytes(10**7)))},
    "a zlib bomb in an empty box": {**BOX, "shape": [0], "low": deflated(zlib.compress(bytes(10**7)))},
    "no choices": {**DISCRETE, "n": 0},
    "a bool for a count": {**DISCRETE, "n": True},
    "a repeated key": {"type": "dict", "spaces": [["a", DISCRETE], ["a", DISCRETE]]},
    "an unhashable key": {"type": "dict", "spaces": [[[], DISCRETE]]},
    "no alternatives": {"type": "one_of", "spaces": []},
    "crossed lengths": {"type": "text", "min_length": 2, "max_length": 1, "charset": "a"},
    "endless nesting": nested(5000, stack=False),
    "copies that double at each level": nested(30, stack=True),
}


@pytest.mark.parametrize("description", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_description_is_refused_in_little_memory(description):
    tracemalloc.start()
    try:
        with pytest.raises(DatasetError, match="a stored space cannot be rebuilt"):
            rebuild(description)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_the_memory_limit_counts_all_parts_together(monkeypatch):
    monkeypatch.setattr("rolloutd.columns.spaces.rebuilding.MAX_REBUILT_BYTES", 2**20)
    part = {**BOX, "shape": [60_000]}
    assert rebuild(part).shape == (60_000,)
    with pytest.raises(DatasetError, match="more than 1 MiB"):
        rebuild({"type": "tuple", "spaces": [part, part]})


def places(plain):
    for key in list(plain) if isinstance(plain, dict) else range(len(plain)):
        yield plain, key
        if isinstance(plain[key], dict | list):
            yield from places(plain[key])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(spaces(max_leaves=3), st.data())
def test_a_damaged_description_gives_a_space_or_a_dataset_error(space, data):
    description = stored(space)
    parent, key = data.draw(st.sampled_from(list(places(description))))
    for damage in [None, True, -1, 0, 2**70, 0.5, "", "object", [], [[]], [None], {}, BOX]:
        parent[key] = copy.deepcopy(damage)
        try:
            rebuilt = rebuild(description)
        except DatasetError:
            continue
        assert isinstance(rebuilt, gym.Space)
