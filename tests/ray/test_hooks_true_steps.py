"""Whatever RLlib does to steps on their way to a hook, the true ones are stored, or a warning names the setting."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOTorchPolicy
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.policy.sample_batch import concat_samples

from rolloutd.rllib import RecordingCallback, record
from tests.support.rllib_envs import OBSERVATIONS, Earning
from tests.support.rllib_runners import STACKS, on_stack, ppo, runner_of, told

pytestmark = pytest.mark.no_cluster


def discrete(config=None):
    return TransformAction(Earning(), lambda action: np.float32([action]), spaces.Discrete(2))


def nested(config=None):
    return TransformObservation(Earning(), lambda obs: {"seen": obs}, spaces.Dict(seen=OBSERVATIONS))


def wide(config=None):
    return TransformObservation(Earning(), lambda obs: obs + np.float64([0, 0, 0.1]), spaces.Box(0, 2**25, (3,), float))


class Bonus(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        for episode in filter(len, episodes):
            episode.set_rewards(new_data=-1.0, at_indices=-1)
        return batch


class Idle(ConnectorV2):
    def __call__(self, *, batch, **_):
        return batch


class Meddling(RLlibCallback):
    def on_postprocess_trajectory(self, *, postprocessed_batch, **_):
        for name in ("obs", "new_obs", "rewards", "actions", "terminateds"):
            postprocessed_batch[name][:] = 0

    def on_sample_end(self, *, samples, worker=None, **_):
        if worker:
            samples["default_policy"]["rewards"] *= 2
        for episode in () if worker else filter(len, samples):
            episode.rewards.data[:] = 0


def off_policy(config, env):
    config = on_stack(config, "old").environment(env).env_runners(rollout_fragment_length=5, num_env_runners=0)
    return config.training(replay_buffer_config={"type": "MultiAgentPrioritizedReplayBuffer"}, n_step=3)


def connected(connectors, env=Earning):
    return ppo("new", env).env_runners(env_to_module_connector=lambda *_, **__: connectors())


CURIOSITY = {"type": "Curiosity", "feature_dim": 4, "sub_exploration": {"type": "StochasticSampling"}}


@pytest.fixture
def sample(daemon, stream):
    """Returns the rows, the warnings, the metadata's list of settings, and what the algorithm got."""

    def sample(config, policy_class=None, is_hooked=False):
        with told() as said:
            runner = runner_of(config if is_hooked else record(config, stream, address=daemon.address), policy_class)
            samples = [runner.sample() for _ in range(4)]
            runner.stop()
        dataset = daemon.dataset(stream)
        [run] = dataset.runs.values()
        return dataset.read(), said, run.metadata.get("altered_by"), samples

    return sample


def assert_true(rows):
    t, episode = rows["t"], rows["obs"][:, 0]
    assert len(t) >= 20
    np.testing.assert_array_equal(rows["obs"][:, 1:], np.stack([t, t * 0 + 50], 1))
    np.testing.assert_array_equal(rows["new_obs"], np.stack([episode, t + 1, t * 0 + 50], 1))
    np.testing.assert_array_equal(rows["rewards"], t + 10)
    np.testing.assert_array_equal(rows["terminateds"], t == 5)
    assert rows["actions"].any()


REWRITERS = {
    "sac n_step": lambda: off_policy(SACConfig(), Earning),
    "dqn n_step": lambda: off_policy(DQNConfig(), discrete),
    "impala": lambda: (
        on_stack(IMPALAConfig().resources(num_gpus=0), "old").environment(Earning).env_runners(num_env_runners=0)
    ),
    "clip_rewards": lambda: ppo("old", Earning).environment(clip_rewards=True),
    "clip_rewards to a limit": lambda: ppo("old", Earning).environment(clip_rewards=0.5),
    "observation_filter": lambda: ppo("old", Earning).env_runners(observation_filter="MeanStdFilter"),
    "compress_observations": lambda: ppo("old", Earning).env_runners(compress_observations=True),
    "curiosity": lambda: ppo("old", discrete).env_runners(exploration_config=CURIOSITY),
    "old callbacks": lambda: ppo("old", Earning).callbacks(Meddling),
    "new callbacks": lambda: ppo("new", Earning).callbacks(Meddling),
    "reward connector": lambda: connected(Bonus),
    "filter connector": lambda: connected(MeanStdFilter),
}


@pytest.mark.parametrize("name", REWRITERS)
def test_rewritten_steps_are_stored_as_the_environment_gave_them(sample, name):
    rows, said, altered_by, _ = sample(REWRITERS[name]())
    assert_true(rows)
    assert (said, altered_by) == ([], None)


def test_the_algorithm_still_gets_the_rewritten_steps(sample):
    batch = sample(ppo("old", Earning).environment(clip_rewards=True))[3][0]
    assert set(batch["default_policy"]["rewards"]) == {1}


def test_the_old_stack_stores_flattened_observations_unfiltered(sample):
    rows, said, altered_by, _ = sample(ppo("old", nested).env_runners(observation_filter="MeanStdFilter"))
    assert_true(rows)
    assert (said, altered_by) == ([], ["preprocessor_pref"])


def test_flattening_is_noted_without_a_warning(sample):
    rows, said, altered_by, _ = sample(connected(FlattenObservations, nested))
    assert_true(rows)
    assert (said, altered_by) == ([], ["env_to_module_connector"])


@STACKS
def test_float64_observations_are_not_rounded(sample, stack):
    assert set(sample(ppo(stack, wide))[0]["new_obs"][:, 2].tolist()) == {50.1}


def in_parts(config=None):
    return TransformAction(Earning(), lambda action: action[0], spaces.Tuple([Earning.action_space] * 2))


def clipping(stack):
    return ppo(stack, Earning).environment(normalize_actions=False, clip_actions=True)


def acting_through_a_connector():
    config = ppo("new", Earning).environment(normalize_actions=False)
    return config.env_runners(module_to_env_connector=lambda *_, **__: Idle())


@pytest.mark.parametrize(
    ("setting", "config"),
    [
        ("env_to_module_connector", lambda: connected(lambda: [FlattenObservations(), MeanStdFilter()], nested)),
        ("module_to_env_connector", acting_through_a_connector),
        ("clip_actions", lambda: clipping("new")),
        ("clip_actions", lambda: clipping("old")),
        ("_disable_action_flattening", lambda: ppo("old", in_parts)),
    ],
)
def test_what_cannot_be_undone_is_told_once_and_noted(sample, setting, config):
    _, [warning], altered_by, _ = sample(config())
    assert setting in warning
    assert altered_by == [setting]


@pytest.mark.parametrize(
    ("setting", "name"), [("env_to_module_connector", "reward connector"), ("callbacks", "new callbacks")]
)
def test_the_callback_alone_names_what_comes_before_it(sample, daemon, stream, setting, name):
    config = REWRITERS[name]().callbacks(on_sample_end=RecordingCallback(stream, address=daemon.address))
    _, [warning], altered_by, _ = sample(config, is_hooked=True)
    assert setting in warning
    assert "rolloutd.rllib.record" in warning
    assert altered_by == [setting]


def postprocessing(change):
    class Changing(PPOTorchPolicy):
        def postprocess_trajectory(self, batch, others=None, episode=None):
            batch = super().postprocess_trajectory(batch, others, episode)
            return batch if episode is None else change(batch)

    return Changing


def test_copies_of_rows_that_postprocessing_adds_are_left_out(sample):
    def with_hindsight(batch):
        relabelled = batch.copy()
        relabelled["rewards"][:] = 0
        return concat_samples([batch, relabelled])

    rows, said, _, _ = sample(ppo("old", Earning), postprocessing(with_hindsight))
    assert_true(rows)
    assert len(set(zip(rows["eps_id"], rows["t"], strict=True))) == len(rows["t"])
    assert said == []


def imagining(batch):
    imagined = batch.copy()
    imagined["t"] += 1000
    return concat_samples([batch, imagined])


@pytest.mark.parametrize(
    ("change", "text"), [(imagining, "added rows"), (lambda batch: batch[:1].copy(), "removed steps")]
)
def test_other_rows_that_postprocessing_adds_or_removes_are_told(sample, change, text):
    rows, [warning], altered_by, _ = sample(ppo("old", Earning), postprocessing(change))
    assert text in warning
    assert altered_by == ["postprocessing"]
    made = rows["t"] < 1000
    np.testing.assert_array_equal(rows["rewards"][made], rows["t"][made] + 10)


def test_two_hooks_get_the_same_steps(daemon, stream):
    config = connected(Bonus)
    for name in (stream, f"{stream}-too"):
        record(config, name, address=daemon.address)
    runner_of(config).sample(num_timesteps=20)
    for name in (stream, f"{stream}-too"):
        assert_true(daemon.dataset(name).read())


class Scoring(Earning):
    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"training_enabled": bool(self.obs[1] != 6)}


def test_steps_that_the_environment_keeps_from_training_are_told(sample):
    _, [warning], _, _ = sample(ppo("old", Scoring))
    assert "training_enabled" in warning


class Failing(Earning):
    steps = 0

    def step(self, action):
        Failing.steps += 1
        if Failing.steps % 17 == 0:
            raise RuntimeError("the simulator has crashed")
        return super().step(action)


@STACKS
def test_steps_stay_true_when_rllib_restarts_an_environment(sample, stack):
    assert_true(sample(ppo(stack, Failing).fault_tolerance(restart_failed_sub_environments=True))[0])
