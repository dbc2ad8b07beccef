"""Every algorithm that `train_from` accepts, judged by the actions that its policy gives an environment."""

import numpy as np
import pytest
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig

from rolloutd.rllib import algorithms, train_from
from tests.ray.configs import old_stack
from tests.support.dials import SPACES, TARGETS, Dial, HiddenDial, demonstrate
from tests.support.exports import export

pytestmark = pytest.mark.filterwarnings("error::rolloutd.DatasetWarning", "ignore:the old API stack's CQL")

LAYERS = {"fcnet_hiddens": [16]}
# With the usual weight of entropy, the policy would take longer to leave the middle of its range.
CHEAP_CQL = {"num_actions": 2, "initial_alpha": 0.01}
NEW_STACK = {
    "BC": lambda: BCConfig().training(lr=2e-2),
    "MARWIL": lambda: MARWILConfig().training(lr=2e-2),
    "IQL": lambda: IQLConfig().training(actor_lr=2e-2),
    "CQL": lambda: CQLConfig().training(lr=None, actor_lr=2e-2, **CHEAP_CQL),
}
OLD_STACK = {
    "BC": lambda: BCConfig().training(lr=1e-2, model=LAYERS),
    "MARWIL": lambda: MARWILConfig().training(lr=1e-2, model=LAYERS),
    "CQL": lambda: CQLConfig().training(
        optimization_config={"actor_learning_rate": 1e-2, "critic_learning_rate": 1e-3, "entropy_learning_rate": 1e-3},
        policy_model_config=LAYERS,
        q_model_config=LAYERS,
        **CHEAP_CQL,
    ),
}


@pytest.fixture(scope="module")
def dial(daemon):
    return demonstrate(daemon, "dial")


def assert_learns(config, source, env, iterations=1):
    """Trains in rounds, until the policy acts close to each cue's target."""
    config.environment(env).debugging(seed=0).reporting(min_time_s_per_iteration=0)
    config.evaluation(evaluation_interval=10**6, evaluation_duration=12, evaluation_config={"explore": False})
    algorithm = train_from(config, source).build_algo()
    try:
        for _ in range(8):
            for _ in range(iterations):
                algorithm.train()
            moves = _moves(algorithm)
            moves.clear()
            algorithm.evaluate()
            found = {cue: np.mean([abs(a - TARGETS[cue]) for seen, a in moves if seen == cue]) for cue in TARGETS}
            if all(error < 0.3 for error in found.values()):
                return
        pytest.fail(f"the policy misses its targets by {found}")
    finally:
        algorithm.stop()


def _moves(algorithm):
    env = algorithm.eval_env_runner.env.unwrapped
    return env.envs[0].unwrapped.moves if hasattr(env, "envs") else env.moves


def on_new_stack(config, **model):
    config.training(train_batch_size_per_learner=64).rl_module(model_config=LAYERS | model)
    # One actor maps the data once, which spares the start of another in each pass.
    config.offline_data(map_batches_kwargs={"concurrency": 1}, materialize_data=False, materialize_mapped_data=True)
    return config.offline_data(dataset_num_iters_per_learner=100)


@pytest.mark.parametrize("name", algorithms.RUN_ON_NEW_STACK)
def test_the_new_stack_learns_an_experts_actions(dial, tmp_path, name):
    if name == "MARWIL":
        export(dial, "--format", "episodes", "--output", dial := tmp_path)
    assert_learns(on_new_stack(NEW_STACK[name]()), dial, Dial)


@pytest.mark.parametrize("name", ["BC", "MARWIL"])
def test_a_recurrent_module_learns_to_remember_from_interleaved_rows(daemon, stream, name):
    config = on_new_stack(NEW_STACK[name](), use_lstm=True, lstm_cell_size=8, max_seq_len=5)
    assert_learns(config, demonstrate(daemon, f"sparse/{stream}", HiddenDial), HiddenDial)


@pytest.mark.parametrize("name", algorithms.RUN_ON_OLD_STACK)
def test_the_old_stack_learns_an_experts_actions(daemon, dial, tmp_path, name):
    if name == "BC":
        source = demonstrate(daemon, "json/dial")
    else:
        export(dial, "--format", "json", "--output", source := tmp_path)
    config = old_stack(OLD_STACK[name]())
    config.training(train_batch_size=64).environment(**SPACES).evaluation(evaluation_config={"input": "sampler"})
    assert_learns(config, source, Dial, iterations=50)
