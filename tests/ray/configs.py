"""What the tests of training do with RLlib's configs."""

import re
import shlex

import numpy as np
import pyarrow.parquet as pq
import pytest

import rolloutd
from rolloutd.rllib import train_from
from tests.support.exports import export


def old_stack(config):
    return config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)


def exported(config, source, problem, folder):
    """Runs the command that the refusal gives."""
    with pytest.raises(rolloutd.DatasetError, match=problem) as refusal:
        train_from(config, source)
    assert config.input_ == "sampler"
    (command,) = re.findall(r"`rolloutd export (.*) FOLDER`", str(refusal.value))
    export(*shlex.split(command), folder)
    return folder


def items(folder):
    """Episode files as Ray reads them."""
    return {"item": pq.read_table(folder)["item"].to_pylist()}


def train_batch(config, batch):
    """What RLlib makes for its learner of a batch that it has read."""
    from ray.rllib.offline.offline_prelearner import OfflinePreLearner

    given = config.observation_space, config.action_space
    config = config.copy().rl_module(rl_module_spec=config.get_multi_rl_module_spec(spaces={"default_policy": given}))
    made = OfflinePreLearner(config=config, spaces=given)(batch)
    return {name.removeprefix("default_policy/"): np.asarray(values) for name, values in made.items()}
