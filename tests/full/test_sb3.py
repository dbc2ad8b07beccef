import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env

import rolloutd
from tests.support.environments import INFO_COLUMNS, Counting, Logged, Sampling, assert_logged, episodes_of

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")


def counting():
    return [lambda length=length: Logged(Counting(length, length)) for length in (1, 2, 5)]


def play(env, steps):
    env.reset()
    for number in range(steps):
        env.step(np.arange(env.num_envs) + number)


def test_a_ppo_run_is_recorded_as_it_ran(daemon, stream, record, read):
    env = record(vec_env.DummyVecEnv([lambda: Logged(gymnasium.make("CartPole-v1", max_episode_steps=20))] * 4))
    PPO("MlpPolicy", vec_env.VecNormalize(env), n_steps=32, n_epochs=1, seed=0, device="cpu").learn(256)
    columns = read(env)
    logs = env.get_attr("log")
    for last in (rows[-1] for log in logs for rows in log if rows):
        last["truncateds"] &= not last["terminateds"]  # where both hold, SB3 tells only of the termination
    assert_logged(columns, logs)
    assert (len(columns["t"]), columns["terminateds"].any(), columns["truncateds"].any()) == (256, True, True)
    assert daemon.dataset(stream).runs[env.writer.run_id].metadata["env_id"] == "CartPole-v1"


@pytest.mark.parametrize("make", [vec_env.DummyVecEnv, lambda makers: vec_env.SubprocVecEnv(makers, "fork")])
def test_staggered_episodes_and_reset_infos_are_recorded_through_wrappers(record, read, make):
    env = record(vec_env.VecCheckNan(make(counting())))
    play(env, 7)
    play(env, 6)
    expected = env.get_attr("log")
    assert_logged(read(env), expected)


def test_final_observations_are_normalised_like_the_rest(record, read):
    normalize = vec_env.VecNormalize(vec_env.DummyVecEnv(counting()))
    normalize.obs_rms.mean += 1
    env = record(normalize)
    env.training = False
    play(env, 6)
    columns = read(env)
    assert not normalize.training
    np.testing.assert_allclose(columns["new_obs"][:, 2], columns["t"], atol=1e-5)


def test_final_observations_are_stacked_and_transposed_like_the_rest(record, read):
    base = vec_env.DummyVecEnv([lambda: Logged(Sampling(spaces.Box(0, 255, (5, 6, 1), np.uint8)))])
    env = record(vec_env.VecTransposeImage(vec_env.VecFrameStack(base, 2)))
    env.reset()
    for _ in range(2):
        env.step(env.action_space.sample()[None])
    last = base.get_attr("log")[0][0][-1]
    assert (read(env)["new_obs"][-1] == [last["obs"][..., 0], last["new_obs"][..., 0]]).all()


def test_a_final_observation_is_never_invented(record, read):
    class WithoutFinals(vec_env.DummyVecEnv):
        def step_wait(self):
            *result, infos = super().step_wait()
            return *result, [{} for _ in infos]

    env = record(WithoutFinals(counting()))
    with pytest.warns(rolloutd.RecordingWarning, match="no final observation"):
        play(env, 4)
    columns = read(env)
    assert (columns["new_obs_missing"] == columns["terminateds"]).all()
    assert not columns["new_obs"][columns["new_obs_missing"]].any()


def test_columns_and_labels_are_added_through_an_outer_wrapper(daemon, stream, record, read):
    env = vec_env.VecMonitor(record(vec_env.DummyVecEnv(counting()), infos=["count"]))
    env.reset()
    env.add(value=torch.arange(3.0, requires_grad=True), version=torch.tensor(4))
    dones = env.step(np.arange(3))[2]
    env.writer.label(env.episode_ids[dones][0], success=True)
    columns = read(env)
    assert (columns["value"].tolist(), columns["version"].tolist()) == ([0, 1, 2], [4] * 3)
    assert list(columns["infos"]) == [{"count": 1}] * 3
    assert daemon.dataset(stream).labels == {columns["eps_id"][0]: {"success": True}}


def test_dict_observations_are_recorded(record, read):
    space = spaces.Dict({"a": spaces.Box(0, 1, (2,)), "b": spaces.Discrete(9)})
    env = record(vec_env.DummyVecEnv([lambda n=n: Logged(Sampling(space, n)) for n in range(2)]))
    env.reset()
    for _ in range(5):
        env.step([space.sample(), space.sample()])
    assert_logged(read(env), env.get_attr("log"))


@pytest.mark.parametrize("convert", [torch.as_tensor, jnp.asarray], ids=["torch", "jax"])
def test_a_gymnasium_vector_environment_may_speak_in_other_arrays(record, read, convert):
    class Foreign(gymnasium.vector.VectorWrapper):
        def reset(self, **arguments):
            return convert(self.env.reset(**arguments)[0]), {}

        def step(self, actions):
            *result, infos = self.env.step(np.asarray(actions))
            finals = np.array([np.zeros(3, np.float32) if obs is None else obs for obs in infos["final_obs"]])
            return *map(convert, result), {"final_obs": convert(finals), "_final_obs": convert(infos["_final_obs"])}

    inner = gymnasium.vector.SyncVectorEnv(counting(), autoreset_mode="SameStep")
    env = record(Foreign(inner))
    env.reset()
    for number in range(6):
        env.step(convert(np.arange(3) + number))
    columns = read(env)
    assert_logged(columns, inner.get_attr("log"), ignore=INFO_COLUMNS)
    assert len(episodes_of(columns)) == 11


def test_with_on_error_warn_refused_steps_are_counted_and_marked(daemon, stream, record):
    env = record(vec_env.DummyVecEnv([lambda: Counting(length=9)] * 2), on_error="warn")
    play(env, 2)
    env.add(surprise=1)
    with pytest.warns(rolloutd.RecordingWarning, match="surprise"):
        env.step(np.array([0, 0]))
    with pytest.raises(RuntimeError, match="illegal"):
        env.step(np.array([0, 99]))
    with pytest.warns(rolloutd.RecordingWarning, match="2 samples were dropped in all"):
        env.close(publish=True)
    dataset = rolloutd.Dataset(daemon.output / stream)
    assert (len(dataset), [episode.has_holes for episode in dataset.episodes()]) == (4, [True, True])


def test_a_terminal_observation_in_mid_episode_stays_in_the_info(record, read):
    class Lives(Counting):
        def step(self, action):
            return *super().step(action)[:4], {"terminal_observation": 7}

    env = record(vec_env.DummyVecEnv([Lives]))
    play(env, 3)
    assert list(read(env)["infos"]) == [{"terminal_observation": 7}] * 2 + [{}]
