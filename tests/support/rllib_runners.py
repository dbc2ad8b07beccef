"""RLlib's configs and runners, made small. A runner that is built here needs no cluster."""

import contextlib
import warnings

import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.evaluation.rollout_worker import RolloutWorker

import rolloutd

STACKS = pytest.mark.parametrize("stack", ["old", "new"])


def on_stack(config, stack):
    is_new = stack == "new"
    config.api_stack(enable_rl_module_and_learner=is_new, enable_env_runner_and_connector_v2=is_new)
    model = {"fcnet_hiddens": [4]}
    return config.rl_module(model_config=model) if is_new else config.training(model=model)


def ppo(stack, env, runners=0):
    """Its fragments end in mid-episode."""
    return (
        on_stack(PPOConfig(), stack)
        .environment(env)
        .env_runners(num_env_runners=runners, num_envs_per_env_runner=2, rollout_fragment_length=5)
        .env_runners(sample_timeout_s=None)
        .training(train_batch_size=60, minibatch_size=30, num_epochs=1)
        .fault_tolerance(restart_failed_env_runners=False)
    )


def runner_of(config, policy_class=None):
    if config.enable_env_runner_and_connector_v2:
        return (MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner)(config=config)
    policy_class = policy_class or config.algo_class.get_default_policy_class(config)
    return RolloutWorker(env_creator=config.env, config=config, default_policy_class=policy_class)


@contextlib.contextmanager
def told():
    """Gives a list, which has the texts of rolloutd's warnings once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is rolloutd.RecordingWarning]
