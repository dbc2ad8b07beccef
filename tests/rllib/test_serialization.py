import collections
import os
import threading

import numpy as np
import pytest

import rolloutd
from rolloutd import rllib
from tests.support.samples import assert_same


def test_numpy_values_become_pythons_at_any_depth():
    scalars = (np.int8(1), np.bool_(True), np.longdouble(1.5), np.str_("a"), np.array(2), None)
    value = {"a": scalars, "b": [np.eye(2, dtype=np.float32)], "c": np.array([{"d": np.uint64(2**63)}])}
    expected = {"a": (1, True, 1.5, "a", 2, None), "b": [[[1.0, 0.0], [0.0, 1.0]]], "c": [{"d": 2**63}]}
    assert_same(rllib.convert_numpy_to_python_primitives(value), expected)


@pytest.mark.parametrize("kind", [int, collections.OrderedDict, os.path.join, collections.Counter.update])
def test_a_type_comes_back_from_its_name(kind):
    name = rllib.serialize_type(kind)
    assert rllib.serialize_type(name) == name
    assert rllib.deserialize_type(name) is kind


@pytest.mark.parametrize("name", ["no_such_module.Name", "os.NoSuchName", "int", ".x", ""])
def test_an_unknown_name_comes_back_or_raises(name):
    assert rllib.deserialize_type(name) == name
    with pytest.raises(rolloutd.UsageError, match=f"cannot find '{name}'"):
        rllib.deserialize_type(name, error=True)


def test_a_class_is_left_alone_and_other_things_are_refused():
    assert rllib.deserialize_type(int) is int
    for function in (rllib.serialize_type, rllib.deserialize_type):
        with pytest.raises(rolloutd.UsageError, match="not this float"):
            function(1.5)


def test_the_argument_that_cannot_be_sent_is_named():
    fine = [np.ones(3), lambda: 1]
    with pytest.raises(rolloutd.UsageError, match=r"args\[2\], a lock,"):
        rllib.check_if_args_kwargs_serializable([*fine, threading.Lock()], {})
    with pytest.raises(rolloutd.UsageError, match=r"argument 'config', a dict,.*generator"):
        rllib.check_if_args_kwargs_serializable(fine, {"size": 1, "config": {"steps": (n for n in fine)}})
