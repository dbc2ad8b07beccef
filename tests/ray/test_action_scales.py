"""Whatever scale the stored actions are on, a policy that repeats them gives the environment what it got."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.offline import IOContext, JsonReader
from ray.rllib.utils.spaces.space_utils import clip_action, get_base_struct_from_space, unsquash_action

import rolloutd
from rolloutd.rllib import train_from
from rolloutd.rllib.formats.action_scales import to_environment
from tests.ray.configs import exported, items, old_stack, train_batch
from tests.rllib.truth import SAMPLES
from tests.support.dials import SPACES, write_actions
from tests.support.exports import export
from tests.support.samples import assert_same

pytestmark = [pytest.mark.no_cluster, pytest.mark.filterwarnings("error::rolloutd.DatasetWarning")]

# Each of these gave the environment a 7 and a 2.
SOURCES = {
    "recorder": {"actions": [7, 2], "metadata": {"actions_normalized": False}},
    "recorder of version 1": {"actions": [7, 2], "columns": {"new_obs_missing": [False, False]}},
    "hook": {"actions": [0.4, -0.6], "metadata": {"actions_normalized": True}},
}


def learnt(config):
    """The actions that the learner gets from the config's input."""
    if not config.enable_env_runner_and_connector_v2:
        policy = SimpleNamespace(action_space_struct=config.action_space, config=config, view_requirements={})
        worker = SimpleNamespace(policy_map={"default_policy": policy})
        reader = JsonReader(config.input_, IOContext(config=config, worker=worker))
        return np.concatenate([batch["actions"] for batch in reader.read_all_files()])
    if config.input_read_episodes:
        return train_batch(config, items(config.input_[0]))["actions"]
    rows = rolloutd.Dataset(config.input_).read(config.input_read_method_kwargs["columns"])
    return train_batch(config, rows)["actions"]


def acted(config):
    """The distinct actions that the environment gets from a policy that has learnt them perfectly."""
    actions = learnt(config)
    if config.normalize_actions or config.clip_actions:
        actions = (unsquash_action if config.normalize_actions else clip_action)(actions, config.action_space)
    return np.unique(actions.round(4)).tolist()


@pytest.mark.parametrize("kind", [BCConfig, IQLConfig, CQLConfig])
@pytest.mark.parametrize("writer", SOURCES)
def test_the_new_stack_gets_the_scale_of_a_stream(daemon, stream, writer, kind):
    config = train_from(kind(), write_actions(daemon, stream, **SOURCES[writer]))
    assert acted(config) == [2, 7]
    assert kind is BCConfig or learnt(config).ravel() == pytest.approx([0.4, -0.6])


@pytest.mark.parametrize("form", ["parquet", "episodes", "json"])
@pytest.mark.parametrize("writer", SOURCES)
def test_an_export_carries_the_scale_on(daemon, stream, tmp_path, writer, form):
    export(write_actions(daemon, stream, **SOURCES[writer]), "--format", form, "--output", tmp_path / "first")
    export(tmp_path / "first", "--format", form, "--output", tmp_path / "second")
    config = old_stack(BCConfig()) if form == "json" else IQLConfig().training(train_batch_size_per_learner=64)
    assert acted(train_from(config.environment(**SPACES, clip_actions=True), tmp_path / "second")) == [2, 7]


@pytest.mark.parametrize("is_new", [True, False])
def test_a_mix_of_scales_is_sent_to_an_export_that_converts_it(daemon, stream, tmp_path, is_new):
    stream = stream if is_new else f"json/{stream}"
    write_actions(daemon, stream, **SOURCES["recorder"])
    source = write_actions(daemon, stream, [0.8, -3], 1, metadata={"actions_normalized": True})
    config = (BCConfig() if is_new else old_stack(BCConfig())).environment(**SPACES)
    assert acted(train_from(config, exported(config, source, "and others are", tmp_path))) == [0, 2, 7, 9]


def test_an_unstated_scale_is_warned_of_until_the_user_states_it(daemon, stream):
    source = write_actions(daemon, stream, [0.5], metadata={"env_id": "Dial-v0"})
    with pytest.warns(rolloutd.DatasetWarning, match="taken to be in the environment's units.* actions_normalized="):
        assert acted(train_from(BCConfig(), source)) == [0.5]
    assert acted(train_from(IQLConfig(), source, actions_normalized=False)) == [0.5]
    assert acted(train_from(BCConfig(), source, actions_normalized=True)) == [7.5]
    assert acted(train_from(BCConfig().offline_data(actions_in_input_normalized=True), source)) == [7.5]
    assert acted(train_from(BCConfig().environment(normalize_actions=False), source)) == [0.5]
    with pytest.raises(rolloutd.UsageError, match="True, False or None"):
        train_from(BCConfig(), source, actions_normalized="no")


def test_rllibs_own_rows_are_taken_for_a_policys_own_actions():
    config = BCConfig().environment("CartPole-v1", action_space=SPACES["action_space"])
    with pytest.warns(rolloutd.DatasetWarning, match="taken to be a policy's own"):
        assert train_from(config, SAMPLES / "new_rows_cartpole").normalize_actions


def test_runs_that_state_no_scale_are_not_guessed_into_a_mix(daemon, stream):
    source = write_actions(daemon, stream, **SOURCES["hook"])
    with pytest.raises(rolloutd.UsageError, match="leave actions_normalized out"):
        train_from(BCConfig(), source, actions_normalized=False)
    write_actions(daemon, stream, [0.8], 1)
    with pytest.raises(rolloutd.DatasetError, match=r"others state no scale.* actions_normalized=True"):
        train_from(BCConfig(), source)
    assert acted(train_from(BCConfig(), source, actions_normalized=True)) == [2, 7, 9]


def test_the_scale_goes_unmentioned_where_it_makes_no_difference(daemon, stream):
    source = write_actions(daemon, stream, [0.5], action_space=spaces.Box(-1, 1, (1,)))
    assert acted(train_from(IQLConfig(), source)) == [0.5]


def test_unbounded_actions_are_left_as_they_are(daemon, stream):
    given = SOURCES["recorder"] | {"action_space": spaces.Box(-np.inf, np.inf, (1,))}
    assert acted(train_from(old_stack(BCConfig()), write_actions(daemon, f"json/{stream}", **given))) == [2, 7]
    with pytest.warns(rolloutd.DatasetWarning, match=r"acts only in \[-1, 1\].* finite bounds"):
        train_from(IQLConfig(), write_actions(daemon, stream, **given))


def test_other_bounds_than_the_recorded_ones_are_warned_of(daemon, stream):
    config = BCConfig().environment(action_space=spaces.Box(0, 20, (1,)))
    with pytest.warns(rolloutd.DatasetWarning, match="were recorded in"):
        train_from(config, write_actions(daemon, stream, **SOURCES["hook"]))


class DoubleRewards(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        for episode in episodes:
            episode.rewards.data = [2 * reward for reward in episode.rewards.data]
        return batch


def test_actions_are_converted_once_beside_the_users_connector(daemon, stream):
    source = write_actions(daemon, stream, [7, 12], columns={"rewards": [1.0, 3.0], "new_obs_missing": [False] * 2})
    config = train_from(IQLConfig().learners(learner_connector=DoubleRewards), source)
    for again in train_from(config.copy(), source), train_from(config, source):
        batch = train_batch(again, rolloutd.Dataset(source).read(again.input_read_method_kwargs["columns"]))
        assert (batch["actions"].ravel(), batch["rewards"].tolist()) == (pytest.approx([0.4, 1]), [2, 6])


def test_cql_draws_its_random_actions_from_the_range_in_which_it_acts(daemon, stream):
    source = write_actions(daemon, stream, **SOURCES["recorder"])
    specs = train_from(CQLConfig(), source).get_multi_rl_module_spec(spaces={"default_policy": tuple(SPACES.values())})
    assert specs["default_policy"].action_space == spaces.Box(-1, 1, (1,))
    with pytest.warns(rolloutd.DatasetWarning, match="weakens the penalty"):
        train_from(old_stack(CQLConfig()), write_actions(daemon, f"json/{stream}", **SOURCES["recorder"]))


def test_an_export_converts_as_rllib_does_on_the_way_to_an_environment():
    rng = np.random.default_rng(0)
    arm = spaces.Tuple([spaces.Box(np.float32([0, -3]), np.float32([10, 5])), spaces.Box(0, np.inf, (2,))])
    space = spaces.Dict(arm=arm, gear=spaces.Box(2, 5, (1,), np.int64), mode=spaces.Discrete(3))
    actions = {
        "arm": tuple(rng.normal(size=(2, 50, 2)).astype(np.float32)),
        "gear": rng.integers(4, size=(50, 1)),
        "mode": rng.integers(3, size=50),
    }
    assert_same(to_environment(space, actions), unsquash_action(actions, get_base_struct_from_space(space)))
