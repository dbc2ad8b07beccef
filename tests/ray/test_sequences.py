"""A recurrent module gets each agent's steps in order, or `train_from` says why it cannot."""

import numpy as np
import pytest
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.lstm_containing_rlm import LSTMContainingRLModule
from ray.rllib.offline.offline_data import OfflineData

import rolloutd
from rolloutd.rllib import train_from
from rolloutd.rllib.sequences import RowsAsEpisodes, SequenceData
from tests.ray.configs import exported, items, old_stack, train_batch
from tests.ray.test_exports import VECTOR
from tests.rllib.truth import SAMPLES
from tests.support.exports import episode, export, publish

pytestmark = [pytest.mark.no_cluster, pytest.mark.filterwarnings("error::rolloutd.DatasetWarning")]

EPISODES = [episode(0, 12), episode(1, 1), episode(2, 7, end=None)]


def recurrent():
    model = {"fcnet_hiddens": [4], "use_lstm": True, "lstm_cell_size": 2, "max_seq_len": 5}
    return BCConfig().environment(**VECTOR).rl_module(model_config=model)


@pytest.fixture(scope="module")
def interleaved(daemon):
    return publish(daemon, "sparse/interleaved", EPISODES, **VECTOR)


def joined(config):
    """What `SequenceData` has Ray's workers read."""
    assert config.offline_data_class is SequenceData
    rows = RowsAsEpisodes(rolloutd.Dataset(config.input_), config.input_read_method_kwargs["columns"])
    (table,) = rows.blocks(rows.episodes)
    return table.to_pydict()


@pytest.mark.parametrize("form", [None, "parquet", "episodes"])
def test_each_step_is_in_one_sequence_and_in_order(interleaved, tmp_path, form):
    if form:
        export(interleaved, "--format", form, "--incomplete", "keep", "--output", tmp_path)
    config = train_from(recurrent(), tmp_path if form else interleaved)
    batch = train_batch(config, items(tmp_path) if form == "episodes" else joined(config))
    assert batch["seq_lens"].tolist() == [5, 5, 2, 1, 5, 2]
    for name in ("obs", "actions"):
        assert np.array_equal(batch[name][batch["loss_mask"]], np.concatenate([one[name] for one in EPISODES]))


def test_rllibs_own_rows_are_joined_too():
    config = recurrent().environment("CartPole-v1", observation_space=None, action_space=None)
    assert train_batch(config, joined(train_from(config, SAMPLES / "new_rows_cartpole")))["seq_lens"].max() == 5


def test_a_module_of_the_users_is_asked_whether_it_has_state(interleaved):
    spec = RLModuleSpec(module_class=LSTMContainingRLModule, model_config={"max_seq_len": 4, "lstm_cell_size": 2})
    config = train_from(BCConfig().rl_module(rl_module_spec=spec), interleaved)
    assert train_batch(config, joined(config))["seq_lens"].max() == 4


def test_missing_steps_end_a_sequence(daemon, stream):
    columns = {name: np.delete(values, 3, axis=0) for name, values in episode(0, 6).items()}
    with pytest.warns(rolloutd.DatasetWarning, match="starts afresh .* 1 of 1 episodes"):
        read = joined(config := train_from(recurrent(), publish(daemon, stream, [columns])))
    assert train_batch(config, read)["seq_lens"].tolist() == [3, 2]


def test_rows_that_make_no_sequences_are_refused(daemon, stream):
    columns = episode(0, 6)
    with pytest.raises(rolloutd.DatasetError, match=r"no row .* leads on"):
        train_from(recurrent(), publish(daemon, f"{stream}-apart", [columns | {"new_obs": columns["obs"] + 1}]))
    del columns["eps_id"]
    with pytest.raises(rolloutd.DatasetError, match="no 'eps_id'"):
        train_from(recurrent(), publish(daemon, stream, [columns]))


def test_a_data_class_of_the_users_is_sent_to_an_export(interleaved, tmp_path):
    config = recurrent().offline_data(offline_data_class=OfflineData)
    folder = exported(config, interleaved, "with offline_data_class", tmp_path)
    assert train_batch(train_from(config, folder), items(folder))["seq_lens"].sum() == 20


def test_the_old_stack_is_refused_without_recorded_states(interleaved, tmp_path):
    export(interleaved, "--format", "json", "--output", tmp_path)
    with pytest.raises(rolloutd.DatasetError, match="only from its recorded states"):
        train_from(old_stack(BCConfig()).environment(**VECTOR).training(model={"use_lstm": True}), tmp_path)
