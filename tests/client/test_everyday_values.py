"""Values in the forms in which training loops happen to hold them."""

import numpy as np
import pytest
from gymnasium import spaces

import rolloutd
from tests.support.samples import assert_same


def test_a_rollout_may_be_a_list_of_dict_or_tuple_observations(daemon, stream):
    steps = [np.array([0, 1]), np.array([2, 3])]
    with daemon.writer(stream) as writer:
        writer.write_rollout(
            {
                "dict": [{"x": step} for step in steps],
                "tuple": [(step, step + 10) for step in steps],
                "text": [("a", "b"), ("c", "d")],
            }
        )
    columns, by_env = daemon.dataset(stream).read(), np.array([0, 2, 1, 3])
    assert_same(columns["dict"], {"x": by_env})
    assert_same(columns["tuple"], (by_env, by_env + 10))
    assert columns["text"].tolist() == list("acbd")


def test_a_rollouts_first_rewards_of_zero_do_not_make_the_column_an_integer(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.write_rollout({"rewards": [[0, 0]]})
        writer.write_rollout({"rewards": [[0.5, 1]]})
    assert daemon.dataset(stream).read()["rewards"].tolist() == [0, 0, 0.5, 1]


@pytest.mark.parametrize("dtype", [None, "json"])
def test_an_optional_column_of_any_value_may_be_left_out(daemon, stream, dtype):
    with daemon.writer(stream, columns={"note": rolloutd.Column(dtype, optional=True)}) as writer:
        writer.append({"x": 1})
        writer.append({"x": 2, "note": {"a": 1}})
        writer.append({"x": 3, "note": {}})
        writer.write({"x": [4]})
    assert daemon.dataset(stream).read()["note"].tolist() == [None, {"a": 1}, {}, None]


def test_any_row_of_a_first_batch_widens_a_spaces_dtype(daemon, stream):
    with daemon.writer(stream, action_space=spaces.Box(-1, 1, (1,))) as writer:
        writer.write({"actions": [np.float32([0]), np.float64([0.1])]})
    assert_same(daemon.dataset(stream).read()["actions"], np.array([[0], [0.1]]))


def test_nested_observations_take_the_wider_dtype_of_obs_and_new_obs(daemon, stream):
    narrow, wide = {"x": np.float32([0])}, {"x": np.float64([0.1])}
    with daemon.writer(stream, observation_space=spaces.Dict(x=spaces.Box(-1, 1, (1,)))) as writer:
        writer.append({"obs": narrow, "new_obs": wide})
        writer.append({"obs": wide, "new_obs": narrow})
    assert_same(daemon.dataset(stream).read()["obs"], {"x": np.array([[0], [0.1]])})


@pytest.mark.parametrize("episode_id", [None, np.array([[1, 2]]), 1.5])
def test_a_label_needs_episode_ids(daemon, stream, episode_id):
    with daemon.writer(stream) as writer, pytest.raises(rolloutd.UsageError, match="by its 'eps_id'"):
        writer.label(episode_id, success=True)


@pytest.mark.parametrize("agent", [3, "ab"])
def test_one_agent_id_for_a_whole_batch_is_refused_by_name(daemon, stream, agent):
    with daemon.writer(stream) as writer, pytest.raises(rolloutd.ColumnError, match=r"agent_id.*one value a row"):
        writer.episode().write({"x": [1, 2], "agent_id": agent})
