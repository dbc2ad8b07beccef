import json

import numpy as np
import pytest
import tree
from gymnasium import spaces
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.offline.json_reader import from_json_data
from ray.rllib.utils.spaces.space_utils import clip_action, get_base_struct_from_space, normalize_action

import rolloutd
from rolloutd.rllib.records import from_json
from tests.rllib import truth
from tests.support.samples import assert_same

pytestmark = pytest.mark.no_cluster

NESTED = spaces.Dict(
    [
        ("a", spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(2)])),
        ("z", spaces.Box(-2, 6, (2, 2))),
    ]
)


def listed(rows):
    return tree.map_structure(lambda *parts: np.stack(parts).tolist(), *rows)


@pytest.mark.parametrize("name", ["jsonwriter_multiagent", "jsonwriter_dict_raw", "jsonwriter_cartpole_unpacked"])
def test_records_decode_as_ray_s_do(name):
    for line in truth.lines(name):
        ours, theirs = from_json(line), from_json_data(json.loads(line), None)
        assert (ours.count, list(ours)) == (theirs.count, list(theirs.policy_batches))
        for policy, columns in ours.items():
            assert_same(columns, dict(theirs.policy_batches[policy]))


@pytest.mark.parametrize("space", [NESTED, spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.Box(0, 1, (2, 3))])
def test_observations_flatten_as_ray_s_preprocessors_do(space):
    space.seed(0)
    rows, preprocessor = [space.sample() for _ in range(5)], get_preprocessor(space)(space)
    record = json.dumps({"obs": listed(rows)})
    for given in space, preprocessor.observation_space:
        ours = from_json(record, observation_space=given, flatten_observations=True)["obs"]
        assert_same(ours, np.stack([preprocessor.transform(row) for row in rows]).astype(np.float32))


def test_actions_rescale_as_ray_s_reader_has_them():
    NESTED.seed(0)
    rows = [NESTED.sample() for _ in range(5)]
    record = json.dumps({"actions": listed([row | {"z": row["z"] * 2} for row in rows])})
    plain, struct = from_json(record, action_space=NESTED)["actions"], get_base_struct_from_space(NESTED)
    ours = from_json(record, action_space=NESTED, clip_actions=True, normalize_actions=True)["actions"]
    tree.map_structure(assert_same, ours, normalize_action(clip_action(plain, struct), struct))


@pytest.mark.parametrize("name", ["dataset_parquet_dict_raw", "new_rows_dict", "new_rows_image_unpacked"])
def test_files_read_without_the_types_that_ray_registers(name, monkeypatch):
    import pyarrow.parquet as pq
    import ray.data  # noqa: F401

    file = next((truth.SAMPLES / name).rglob("*.parquet"))
    (kind, *_) = {type(kind) for kind in pq.read_schema(file).types if hasattr(kind, "extension_name")}
    seen = []
    monkeypatch.setattr(kind, "__arrow_ext_deserialize__", lambda *arguments: seen.append(arguments))
    truth.assert_true_to(rolloutd.Dataset(file), name)
    assert not seen
