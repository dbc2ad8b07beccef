"""Dotted names in `--columns`."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from rolloutd import Dataset
from tests.support.exports import IMAGE, NESTED, episode, export, nested, observations, publish, refusal, states


@pytest.fixture(scope="session")
def source(daemon):
    columns = nested(episode(0, 12, IMAGE, np.uint8))
    return publish(daemon, "sparse/export-picking", [columns], observation_space=NESTED), columns


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_a_column_keeps_only_the_named_leaves(source, out, kind):
    folder, columns = source
    export(folder, "--format", kind, "-o", out, "--columns", "obs.image,new_obs,rewards")
    got = Dataset(out).read()
    assert {"obs", "new_obs", "rewards"} <= got.keys()
    for name in ("obs", "new_obs"):
        assert list(got[name]) == ["image"]
        np.testing.assert_array_equal(got[name]["image"].reshape(12, *IMAGE), columns[name]["image"])


def test_episodes_have_only_the_named_leaves(source, out):
    folder, columns = source
    export(folder, "--format", "episodes", "-o", out, "--columns", "obs.pair.1")
    (state,) = states(out).values()
    assert state["observations"]["data"] == [{"pair": [choice]} for choice in observations(columns)["pair"][1]]
    assert "image" not in str(state)


def test_the_named_leaves_are_flattened_by_their_spaces(source, out):
    folder, columns = source
    export(folder, "--format", "parquet", "-o", out, "--columns", "obs.pair", "--flatten")
    numbers, choice = columns["obs"]["pair"]
    assert pq.read_table(out).to_pydict() == {"obs": np.column_stack([numbers, np.eye(3)[choice]]).tolist()}


def test_an_unknown_leaf_is_refused(source, out):
    message = refusal(source[0], "--format", "json", "-o", out, "--columns", "obs.imgae")
    assert "no column 'obs.imgae'; it has ['obs.image', 'obs.pair.0', 'obs.pair.1']" in message
