import json

import numpy as np
import pytest
from gymnasium import spaces

import rolloutd
from rolloutd.rllib.records import from_json
from tests.rllib import truth
from tests.rllib.sources import batch, by_policy
from tests.support.samples import assert_same

NESTED = spaces.Dict(
    {"id": spaces.Discrete(3, start=1), "pair": spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.MultiDiscrete([2, 2])])}
)
LISTED = {"pair": [[[0.5, 0.1], [1, 0]], [[0, 1], [1, 1]]], "id": [1, 3]}


@pytest.mark.parametrize("name", ["jsonwriter_cartpole_samplebatch", "jsonwriter_multiagent", "jsonwriter_dict_raw"])
def test_records_give_what_ray_s_decoder_does(name):
    for line, expected in zip(truth.lines(name), truth.records(name), strict=True):
        for record in line, line.decode(), json.loads(line):
            got = from_json(record)
            if "count" in expected:
                assert got.count == expected["count"]
            assert_same(dict(got), expected.get("policy_batches", expected))


def test_spaces_restore_dtypes_and_nesting():
    record = batch(0, 2, obs=LISTED, actions=[[1], [0.1]])
    columns = from_json(json.dumps(record), observation_space=NESTED, action_space=spaces.Box(0, 1, (1,)))
    pair = np.array([[0.5, 0.1], [1, 0]], np.float32), np.array([[0, 1], [1, 1]])
    assert_same(columns["obs"], {"id": np.array([1, 3]), "pair": pair})
    assert_same(columns["actions"], np.array([[1], [0.1]], np.float32))


def test_observations_are_flattened_on_request_unless_they_are_flat_already():
    flat = np.array([[1, 0, 0, 0.5, 0.1, 1, 0, 0, 1], [0, 0, 1, 1, 0, 0, 1, 0, 1]], np.float32)
    for obs in LISTED, flat.tolist():
        assert_same(from_json(batch(0, 2, obs=obs), observation_space=NESTED, flatten_observations=True)["obs"], flat)


def test_each_policy_s_actions_are_clipped_and_rescaled_by_its_own_space():
    record = by_policy(a=batch(0, 3, actions=[[0], [5], [20]]), b=batch(0, 3))
    given = {"a": spaces.Box(0, 10, (1,)), "b": spaces.Discrete(3)}
    found = from_json(record, action_space=given, normalize_actions=True, clip_actions=True)
    assert (found["a"]["actions"].ravel().tolist(), found["b"]["actions"].tolist()) == ([-1, 0, 1], [0, 1, 2])


def test_older_spellings_are_today_s():
    columns = from_json(b'\xef\xbb\xbf{"rewards": [NaN], "dones": [true]}\r\n', ["only"])
    assert (list(columns), np.isnan(columns["rewards"]).all()) == (["rewards", "terminateds"], True)


@pytest.mark.parametrize(
    ("record", "options", "cause"),
    [
        (batch(0, 2, type="Other"), {}, "its type is 'Other'"),
        (batch(0, 2), {"policies": ["a", "b"]}, "single-agent SampleBatch, and there are 2 policies"),
        (by_policy(c=batch(0, 2)), {"policies": ["a", "b"]}, "the policy 'c'"),
        ('{"obs": ', {}, "not JSON"),
        (3, {}, "text, bytes or a dict"),
        (batch(0, 2), {"observation_space": spaces.Box(0, 1, (3,))}, r"shape \(2,\), and its space has \(3,\)"),
        (batch(0, 2), {"observation_space": NESTED}, "parts of its space"),
        (batch(0, 2, actions=[0.5, 1]), {"action_space": spaces.Discrete(2)}, "int64 cannot hold"),
        (batch(0, 2), {"flatten_observations": True}, "needs an observation_space"),
        (
            batch(0, 2, obs=LISTED | {"id": [0, 1]}),
            {"observation_space": NESTED, "flatten_observations": True},
            "outside",
        ),
    ],
)
def test_what_does_not_fit_is_refused_with_its_cause(record, options, cause):
    with pytest.raises(rolloutd.Error, match=cause):
        from_json(record, **options)
