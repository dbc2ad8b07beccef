"""An export says which scale its actions are on, and never holds a mix that it could have converted."""

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import rolloutd
from rolloutd.export.action_scales import scales_of_files
from rolloutd.rllib.formats.export_notes import note_in
from tests.support.dials import Dial, write_actions
from tests.support.exports import export

FORMATS = ["parquet", "episodes", "json"]
NORMALIZED, IN_UNITS = ({"metadata": {"actions_normalized": value}} for value in (True, False))


def scales(folder):
    (table,) = rolloutd.Dataset(folder).tables.values()
    return scales_of_files(table.files)


def actions(folder):
    return sorted(rolloutd.Dataset(folder).read("actions")["actions"].ravel().tolist())


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_recorder_states_the_scale_for_an_environment_with_no_spec(daemon, stream, tmp_path, is_vector):
    env = rolloutd.record(
        gymnasium.vector.SyncVectorEnv([Dial]) if is_vector else Dial(), stream, address=daemon.address
    )
    env.reset()
    env.step(env.action_space.sample())
    env.close()
    assert [run.metadata for run in daemon.dataset(stream).runs.values()] == [{"actions_normalized": False}]
    export(daemon.output / stream, "--format", "parquet", "--output", tmp_path)
    # Version 1 reads this field.
    assert note_in(pq.read_metadata(tmp_path / "part-000000.parquet").metadata).actions_normalized is False


@pytest.mark.parametrize("form", FORMATS)
def test_normalized_actions_alone_stay_as_they_are(daemon, stream, tmp_path, form):
    export(write_actions(daemon, stream, [0.5, -3], **NORMALIZED), "--format", form, "--output", tmp_path)
    assert (actions(tmp_path), scales(tmp_path)) == ([-3, 0.5], {"normalized"})


@pytest.mark.parametrize("columns", [[], ["--columns", "obs,actions,rewards,new_obs,terminateds,eps_id"]])
@pytest.mark.parametrize("form", FORMATS)
def test_a_mix_is_converted_to_the_environments_units(daemon, stream, tmp_path, form, columns):
    write_actions(daemon, stream, [0.5, -3], 0, **NORMALIZED)
    source = write_actions(daemon, stream, [0.25, 12], 1, **IN_UNITS)
    printed = export(source, "--format", form, "--output", tmp_path, *columns)
    assert "now in the environment's units" in printed
    assert (actions(tmp_path), scales(tmp_path)) == ([0, 0.25, 7.5, 12], {"environment"})


@pytest.mark.parametrize(
    ("other", "space", "expected"),
    [({}, spaces.Box(0, 10, (1,)), "unstated"), (IN_UNITS, None, "environment")],
    ids=["unstated", "no space"],
)
def test_a_mix_that_cannot_be_converted_is_noted(daemon, stream, tmp_path, other, space, expected):
    write_actions(daemon, stream, [0.5], 0, action_space=space, **NORMALIZED)
    export(write_actions(daemon, stream, [7], 1, action_space=space, **other), "--format", "json", "--output", tmp_path)
    assert (actions(tmp_path), scales(tmp_path)) == ([0.5, 7], {"normalized", expected})


def test_json_has_no_note_where_the_scale_makes_no_difference(daemon, stream, tmp_path):
    source = write_actions(daemon, stream, np.zeros(2), action_space=spaces.Box(-1, 1, (1,)), **NORMALIZED)
    export(source, "--format", "json", "--output", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["part-000000.json"]
