"""Environments with their own batching, of which the recorder knows nothing beforehand."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import rolloutd
from tests.support.environments import INFO_COLUMNS, Counting, Fleet, assert_logged, episodes_of

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")


def play(env, steps, select=np.flatnonzero):
    env.reset()
    for number in range(steps):
        _, _, terminated, truncated, _ = env.step(np.arange(env.num_envs) + number)
        if select and (done := terminated | truncated).any():
            env.reset(options={env.unwrapped.option: select(done)})


class SelfResetting(Fleet):
    def __init__(self, finals=lambda cells, done: {"final_obs": cells}):
        super().__init__()
        self.finals, self.metadata = finals, {"autoreset_mode": "SameStep"}

    def step(self, actions):
        obs, rewards, terminated, truncated, info = super().step(actions)
        info |= self.finals(obs.copy(), terminated | truncated)
        self.restart(np.flatnonzero(terminated | truncated))
        return obs, rewards, terminated, truncated, info


@pytest.mark.parametrize("lengths", [(2, 3, 5), (2,)])
@pytest.mark.parametrize(("option", "named"), [("env_idx", None), ("env_ids", None), ("which", "which")])
def test_members_that_are_not_reset_keep_their_episodes(record, read, lengths, option, named):
    fleet = Fleet(lengths, option)
    env = record(gymnasium.wrappers.OrderEnforcing(fleet), autoreset_mode="Disabled", reset_option=named)
    assert isinstance(env, gymnasium.Env)
    play(env, 11)
    columns = read(env)
    assert_logged(columns, fleet.logs, ignore=INFO_COLUMNS)
    assert list(columns["infos"]) == [{"count": t + 1} for t in columns["t"]]


def test_an_unknown_reset_option_is_warned_of(record):
    with record(Fleet(option="which"), autoreset_mode="Disabled") as env:
        env.reset(options={"level": 2})  # no episode is under way, so nothing is in doubt
        with pytest.warns(rolloutd.RecordingWarning, match="reset_option=") as caught:
            play(env, 6)
    assert len(caught) == 1


def test_a_usual_option_that_the_environment_ignores_is_warned_of(record, read):
    env = record(fleet := Fleet(option="which"), autoreset_mode="Disabled")
    play(env, 1)
    with pytest.warns(rolloutd.RecordingWarning, match="cannot tell which"):
        env.reset(options={"env_idx": [0]})
    env.step([0, 0, 0])
    assert_logged(read(env), fleet.logs, ignore=INFO_COLUMNS)


def test_a_reset_info_for_a_member_that_goes_on_is_warned_of(record):
    class Talkative(Fleet):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"level": np.ones(3)}

    with record(Talkative(), autoreset_mode="Disabled") as env, pytest.warns(match="infos for the others"):
        play(env, 2)


def test_what_cannot_be_known_is_refused(record):
    with pytest.raises(rolloutd.UsageError, match="an autoreset_mode"):
        record(Fleet())
    with record(Fleet(), autoreset_mode="Disabled") as env, pytest.raises(rolloutd.UsageError, match="env_idx is nei"):
        env.reset(options={"env_idx": [7]})
    undeclared = Fleet()
    del undeclared.num_envs
    undeclared.restart = lambda indices: [member.reset() for member in undeclared.members]
    with record(undeclared) as env:
        env.reset()
        with pytest.raises(rolloutd.UsageError, match=r"3 end flags .* num_envs"):
            env.step([0, 0, 0])


def test_without_final_info_the_last_row_keeps_the_steps_info(record, read):
    env = record(fleet := SelfResetting())
    with pytest.warns(rolloutd.RecordingWarning, match="no final_info"):
        play(env, 7, select=None)
    columns = read(env)
    assert_logged(columns, fleet.logs, ignore=INFO_COLUMNS)
    assert list(columns["infos"]) == [{"count": t + 1} for t in columns["t"]]
    assert not any(columns["reset_infos"])


@pytest.mark.parametrize(
    ("finals", "warning"),
    [
        (lambda cells, done: {"final_obs": cells[done]}, "no final observation"),
        (lambda cells, done: {"final_obs": cells.astype(float) + 1e-12}, "is rounded"),
        (lambda cells, done: {"final_obs": cells, "_final_obs": np.ones(3, bool)}, "and no end flag"),
    ],
)
def test_a_final_observation_that_is_not_stored_as_it_came_is_warned_of(record, finals, warning):
    with record(SelfResetting(finals), infos=False) as env, pytest.warns(rolloutd.RecordingWarning, match=warning):
        play(env, 2, select=None)


def test_an_info_key_that_only_looks_like_a_mask_is_kept(record, read):
    env = record(SelfResetting(lambda cells, done: {"_count": np.array([0, 5, 0])}))
    play(env, 1)
    assert list(read(env)["infos"]) == [{"count": 1, "_count": value} for value in (0, 5, 0)]


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_reward_for_a_step_that_only_resets_is_warned_of(record, is_vector):
    wrappers = gymnasium.wrappers.vector if is_vector else gymnasium.wrappers
    inner = gymnasium.vector.SyncVectorEnv([Counting]) if is_vector else wrappers.Autoreset(Counting())
    with record(wrappers.TransformReward(inner, lambda reward: reward - 1)) as env:
        env.reset()
        for _ in range(3):
            env.step([0] if is_vector else 0)
        with pytest.warns(rolloutd.RecordingWarning, match="gave a reward, which is in no row"):
            env.step([0] if is_vector else 0)


def test_a_pickled_copy_goes_on_with_episodes_of_its_own(record, read):
    env = record(Fleet(), autoreset_mode="Disabled")
    play(env, 1)
    with pickle.loads(pickle.dumps(env)) as copy:
        copy.step([7, 7, 7])
    assert sorted(map(len, episodes_of(read(env)))) == [1] * 6


def test_an_observation_that_gains_a_dimension_of_one_is_taken_with_evolve(record, read):
    class Drifting(Counting):
        observation_space = Box(-1, 9, (3,))

        def step(self, action):
            obs, *rest = super().step(action)
            return obs[:, None], *rest

    env = record(Drifting(), evolve=True)
    env.reset()
    with pytest.warns(rolloutd.RecordingWarning, match="'new_obs' disagrees with its space"):
        env.step(0)
    env.step(0)
    columns = read(env)
    assert columns["obs"].tolist() == [[1, 0, 0], [1, 0, 1]]
    assert columns["new_obs"].tolist() == [[[1], [0], [1]], [[1], [0], [2]]]
