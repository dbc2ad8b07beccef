import copy

import ale_py
import gymnasium
import numpy as np
import pytest

import rolloutd
from tests.support.environments import COLUMNS, INFO_COLUMNS, Counting, Logged, Sampling, assert_logged

gymnasium.register_envs(ale_py)
pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")


def play(env, steps):
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "FrozenLake-v1", "Pendulum-v1", "ALE/Pong-v5"])
def test_real_environments_are_recorded_as_they_ran(daemon, stream, record, read, name):
    logged = Logged(gymnasium.make(name, max_episode_steps=15))
    env = record(logged, metadata={"seed": 0})
    play(env, 40)
    columns = read(env)
    assert_logged(columns, [logged.log])
    assert list(columns)[:11] == COLUMNS + INFO_COLUMNS
    dataset = daemon.dataset(stream)
    assert (dataset.observation_space, dataset.action_space) == (logged.observation_space, logged.action_space)
    metadata = dataset.runs[env.writer.run_id].metadata
    assert (metadata["env_id"], metadata["env_spec"]["max_episode_steps"], metadata["seed"]) == (name, 15, 0)


@pytest.mark.parametrize(
    "make", [lambda: Counting(reuses=True), lambda: Counting(length=1), Sampling], ids=["reused", "one step", "nested"]
)
def test_awkward_environments_are_recorded_as_they_ran(record, read, make):
    logged = Logged(make())
    env = record(logged)
    play(env, 8)
    assert_logged(read(env), [logged.log])


def test_a_reset_or_close_in_mid_episode_loses_no_step(record, read):
    env = record(Counting(length=9))
    play(env, 2)
    play(env, 3)
    assert read(env)["t"].tolist() == [0, 1, 0, 1, 2]


def test_an_action_is_stored_as_it_was_before_the_environment_clipped_it(record, read):
    clipping = gymnasium.wrappers.TransformAction(gymnasium.make("Pendulum-v1"), lambda a: a.clip(-2, 2, out=a), None)
    env = record(clipping)
    env.reset()
    env.step(np.float32([5]))
    assert read(env)["actions"].tolist() == [[5]]


def test_observations_may_be_wider_from_step_than_from_reset(record, read):
    class Drifting(Counting):
        def step(self, action):
            obs, *rest = super().step(action)
            return obs + np.float64(0.1), *rest

    logged = Logged(Drifting())
    env = record(logged)
    play(env, 5)
    assert_logged(read(env), [logged.log])


def test_the_reset_step_of_an_autoreset_wrapper_is_no_transition(record, read):
    logged = Logged(Counting(length=2))
    env = record(gymnasium.wrappers.Autoreset(logged))
    env.reset()
    for action in range(8):
        env.step(action)
    assert_logged(read(env), [logged.log])


def test_steps_after_the_end_are_left_out_with_a_warning(record, read):
    env = record(Counting(length=1))
    env.reset()
    env.step(0)
    with pytest.warns(rolloutd.RecordingWarning, match="after an episode's end"):
        env.step(0)
    assert read(env)["t"].tolist() == [0]


def test_infos_are_narrowed_to_the_given_keys(record, read):
    env = record(Counting(), infos=["count"])
    play(env, 3)
    columns = read(env)
    assert list(columns["infos"]) == [{"count": 1}, {"count": 2}, {"count": 3}]
    assert list(columns["reset_infos"]) == [{}] * 3


def test_infos_can_be_left_out(record, read):
    env = record(Counting(), infos=False)
    play(env, 1)
    assert not set(INFO_COLUMNS) & set(read(env))


def test_a_write_that_raises_leaves_a_hole_and_no_wrong_row(record, read):
    env = record(Counting())
    env.reset()
    env.add(logp=0.5)
    env.step(0)
    with pytest.raises(rolloutd.ColumnError, match="logp"):
        env.step(0)
    env.add(logp=1.5)
    env.step(0)
    columns = read(env)
    assert columns["t"].tolist() == columns["obs"][:, 2].tolist() == [0, 2]
    assert columns["logp"].tolist() == [0.5, 1.5]


def test_an_episode_is_labelled_by_its_id(daemon, stream, record, read):
    env = record(Counting())
    play(env, 2)
    env.writer.label(env.episode_id, success=True)
    (episode_id,) = set(read(env)["eps_id"].tolist())
    assert daemon.dataset(stream).labels == {episode_id: {"success": True}}


def test_a_copy_goes_on_as_an_episode_of_its_own(record, read):
    env = record(Counting())
    play(env, 1)
    with copy.deepcopy(env) as twin:
        twin.step(0)
    env.step(0)
    assert len(set(read(env)["eps_id"].tolist())) == 2


def test_attributes_and_spec_are_those_of_the_environment(record):
    inner = Counting()
    with record(inner) as env:
        env.length = 5
        env.set_wrapper_attr("name", 4)
        assert (inner.length, inner.name, env.length) == (5, 4, 5)
        assert not hasattr(env, "absent")
    with record(gymnasium.make("CartPole-v1")) as env:
        env.set_wrapper_attr("gravity", 1.0)
        assert env.unwrapped.gravity == 1.0
        assert gymnasium.make(env.spec).spec.id == "CartPole-v1"


def test_mistakes_are_named(record):
    with pytest.raises(rolloutd.UsageError, match="cannot record a str"):
        record("CartPole-v1")
    with pytest.raises(rolloutd.UsageError, match="list of keys"):
        record(Counting(), infos="count")
    with record(Counting()) as env:
        with pytest.raises(rolloutd.UsageError, match="another name"):
            env.add(rewards=1)
        with pytest.raises(rolloutd.UsageError, match="reset"):
            env.step(0)
