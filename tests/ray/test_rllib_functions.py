"""Our functions against RLlib's own, each reading what the other wrote."""

import json

import numpy as np
import pytest
from gymnasium import spaces as gym
from ray.rllib.utils import compression, serialization
from ray.rllib.utils.spaces.flexdict import FlexDict
from ray.rllib.utils.spaces.repeated import Repeated
from ray.rllib.utils.spaces.simplex import Simplex

from rolloutd import rllib
from rolloutd.columns.spaces import describe
from tests.support.samples import assert_same

pytestmark = pytest.mark.no_cluster

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
VALUES = [
    *(CUBE.astype(code) for code in "?BlefdgFD"),
    *(CUBE.T, CUBE.transpose(1, 2, 0), CUBE[:, ::2], np.zeros((2, 0)), np.array(["a", "漢"])),
    np.array([{"lives": np.int32(3)}, {}]),
    {"image": np.zeros((64, 84, 84), np.uint8), "rest": (None, b"a", "b", [2**70, 1.5])},
]
SOUND = [
    gym.Box(np.float32([-1, -np.inf]), np.float32([2, np.inf])),
    gym.Box(0, 255, (8, 8, 3), np.uint8),
    gym.Tuple([gym.MultiBinary(3), gym.MultiBinary([2, 3]), gym.MultiDiscrete([2, 3])]),
    gym.Dict([("z", gym.Discrete(5, start=-2)), ("a", gym.Box(0, 1, ()))]),
    Repeated(gym.Discrete(3), 4),
]
NOT_JSON_IN_RAY = [gym.Text(8, min_length=2, charset="abc"), Simplex((2, 3))]
LOST_IN_RAY = [
    gym.Discrete(5, dtype=np.int32),
    gym.MultiDiscrete([2, 3], start=[1, -1]),
    FlexDict(a=gym.Discrete(3), z=gym.Discrete(2)),
]


@pytest.mark.parametrize("value", VALUES)
def test_each_unpacks_what_the_other_packed(value):
    assert_same(compression.unpack_if_needed(rllib.pack(value)), value)
    assert_same(rllib.unpack_if_needed(compression.pack(value)), value)


@pytest.mark.parametrize("space", SOUND, ids=repr)
def test_both_write_the_same_dict(space):
    assert rllib.space_to_dict(space) == serialization.space_to_dict(space)


@pytest.mark.parametrize("space", [*SOUND, *NOT_JSON_IN_RAY, Simplex((2,), np.float32([1, 2]))], ids=repr)
def test_we_read_rays_dicts(space):
    assert describe(rllib.space_from_dict(serialization.space_to_dict(space))) == describe(space)


@pytest.mark.parametrize("space", SOUND + NOT_JSON_IN_RAY + LOST_IN_RAY, ids=repr)
def test_ray_reads_our_json(space):
    text = json.dumps(rllib.space_to_dict(space))
    assert describe(serialization.space_from_dict(json.loads(text))) == describe(space)


@pytest.mark.parametrize(("writer", "reader"), [(rllib, serialization), (serialization, rllib)])
def test_the_original_space_crosses_over(writer, reader):
    space = gym.Box(0, 1, (2,))
    space.original_space = gym.Dict(a=gym.Discrete(2))
    assert reader.space_from_dict(writer.space_to_dict(space)).original_space == space.original_space


def test_values_and_types_are_converted_alike():
    value = {"a": (np.int8(1), np.bool_(True), np.str_("b")), "c": [CUBE, np.float32(0.1), None]}
    assert_same(
        rllib.convert_numpy_to_python_primitives(value), serialization.convert_numpy_to_python_primitives(value)
    )
    assert rllib.serialize_type(Repeated) == serialization.serialize_type(Repeated)
    assert rllib.deserialize_type(serialization.serialize_type(Repeated)) is Repeated
