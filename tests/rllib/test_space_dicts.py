import base64
import io
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from gymnasium import Space
from gymnasium import spaces as gym
from hypothesis import given, settings

import rolloutd
from rolloutd import rllib
from rolloutd.columns.spaces import describe
from rolloutd.columns.spaces.extra import FlexDict, Repeated, Simplex
from tests.support.spaces import assert_same_space, spaces

SAMPLES = json.loads((Path(__file__).parent / "samples/spaces.json").read_text())
PAIR, TWO = gym.Box(0, 1, (2,)), {"space": "discrete", "n": 2}
WRITTEN = {
    "box": gym.Box(np.float32([-1, -np.inf]), np.float32([2, np.inf])),
    "box_uint8": gym.Box(0, 255, (4, 4, 3), np.uint8),
    "box_scalar": gym.Box(0, 1, ()),
    "discrete_start": gym.Discrete(5, start=-2),
    "multi_binary": gym.MultiBinary(4),
    "multi_binary_2d": gym.MultiBinary((2, 3)),
    "multi_discrete": gym.MultiDiscrete([2, 3]),
    "tuple": gym.Tuple([gym.Discrete(2), PAIR]),
    "dict_nonalpha": gym.Dict([("z", gym.Discrete(2)), ("a", PAIR)]),
    "text": gym.Text(8, min_length=2, charset="abc"),
    "repeated": Repeated(gym.Discrete(3), 4),
}


def through_json(value):
    return json.loads(json.dumps(value))


def bound(array=None, header=None):
    file = io.BytesIO()
    if header:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, **header})
    else:
        np.save(file, array)
    return base64.b64encode(zlib.compress(file.getvalue())).decode()


def box(**changes):
    return {**rllib.gym_space_to_dict(PAIR), **changes}


def is_kept(space):
    """RLlib's form has no place for an integer box's infinite bounds."""
    return "bounded_" not in json.dumps(describe(space))


@pytest.mark.parametrize("name", WRITTEN)
def test_rays_dicts_are_read_and_written(name):
    assert_same_space(rllib.space_from_dict(SAMPLES[name]["space_to_dict"]), WRITTEN[name])
    assert through_json(rllib.space_to_dict(WRITTEN[name])) == SAMPLES[name]["space_to_dict"]


def test_a_simplex_that_ray_cannot_read_is_read():
    assert_same_space(rllib.space_from_dict(SAMPLES["simplex"]["space_to_dict"]), Simplex((3,)))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(spaces().filter(is_kept))
def test_every_kind_comes_back_with_every_parameter(space):
    fields = rllib.gym_space_to_dict(space)
    assert_same_space(rllib.gym_space_from_dict(fields), space)
    text = json.dumps(fields)
    assert json.dumps(rllib.gym_space_to_dict(rllib.gym_space_from_dict(json.loads(text)))) == text


def test_an_unbounded_integer_box_gets_its_dtypes_limits():
    space = rllib.gym_space_from_dict(rllib.gym_space_to_dict(gym.Box(-np.inf, np.inf, (1,), np.int64)))
    assert (space.low.tolist(), space.high.tolist()) == ([-(2**63)], [2**63 - 1])


@pytest.mark.parametrize("key", ["space", "spaces"])
def test_a_flex_dict_may_have_any_key(key):
    space = FlexDict([("z", PAIR), (key, gym.Discrete(2))])
    assert_same_space(rllib.gym_space_from_dict(through_json(rllib.gym_space_to_dict(space))), space)


def test_the_original_space_is_read_in_both_nestings_and_written_in_the_new():
    new = SAMPLES["original_space"]["space_to_dict"]
    for fields in (new, {**new, "original_space": new["original_space"]["space"]}):
        space = rllib.space_from_dict(fields)
        assert_same_space(space.original_space, gym.Dict(a=gym.Discrete(3), b=gym.Box(-1, 1, (2,))))
        assert through_json(rllib.space_to_dict(space)) == new


def test_no_space_is_none():
    assert rllib.gym_space_to_dict(None) is None
    assert rllib.gym_space_from_dict(None) is None


def test_a_custom_space_is_named():
    class Mine(Space):
        pass

    with pytest.raises(rolloutd.UsageError, match="Mine"):
        rllib.space_to_dict(gym.Tuple([Mine()]))


def deep():
    fields = TWO
    for _ in range(2000):
        fields = {"space": "tuple", "spaces": [fields]}
    return fields


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"space": "cone"}, "'cone' is unknown"),
        ({"space": "discrete"}, "'n' is missing"),
        ({**TWO, "n": 2.5}, "'n'"),
        ({**TWO, "dtype": "O"}, "dtype 'O'"),
        ({"space": "tuple", "spaces": [3]}, "expected a dict"),
        ({"space": "multi-binary", "n": [1 << 30, 1 << 30]}, "MiB"),
        (box(low=bound(np.array([None, 1]))), "dtype object"),
        (box(low=bound(header={"shape": (1 << 40,)})), "too large"),
        (box(low=bound(header={"shape": (2,)})), "do not fill"),
        (box(low=bound(np.zeros(3, np.float32))), "do not have its shape"),
        (box(low=bound(np.float32([-1, 0])), dtype="|u1"), "do not fit"),
        (box(low=bound(header={"shape": (2,), "descr": ()})), "damaged"),
        (box(low="AAAA"), "damaged"),
        (deep(), "nested more than"),
    ],
)
def test_a_bad_dict_is_refused_with_its_cause(fields, cause):
    with pytest.raises(rolloutd.UsageError, match=cause):
        rllib.space_from_dict({"space": fields})
