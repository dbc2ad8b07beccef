import pickle
from collections import defaultdict

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv

from rolloutd import names
from rolloutd.columns.module_ids import of_agent
from rolloutd.errors import ColumnError, RecordingWarning, UsageError

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")


class Field(ParallelEnv):
    """Each agent lives from one time to another. Observations, rewards and infos tell the time, and are reused."""

    def __init__(self, lives, spaces=None, unseen=(), keeps_dead=False):
        self.lives, self.unseen, self.keeps_dead = lives, unseen, keeps_dead
        self.possible_agents = list(lives)
        self.spaces = {agent: Box(0, 99, (1,)) for agent in lives} | (spaces or {})
        self.cells = {agent: np.zeros(self.spaces[agent].shape or 1, np.float32) for agent in lives}
        self.info, self.time = {}, None

    def observation_space(self, agent):
        return self.spaces[agent]

    def action_space(self, agent):
        return Box(0, 99, (1,))

    def reset(self, seed=None, options=None):
        self.time = -1
        obs, _, _, _, infos = self.step({})
        return obs, infos

    def step(self, actions):
        self.time = self.info["time"] = time = self.time + 1
        for array in [*self.cells.values(), *(action for action in actions.values() if action is not None)]:
            array[:] = time
        here = [agent for agent, (born, dies) in self.lives.items() if born <= time <= dies]
        self.agents = [a for a, (born, dies) in self.lives.items() if born <= time and (time < dies or self.keeps_dead)]
        obs = {agent: self.cells[agent] for agent in here if (agent, time) not in self.unseen}
        ends = {agent: time == self.lives[agent][1] for agent in here}
        return obs, dict.fromkeys(here, time), ends, dict.fromkeys(here, False), dict.fromkeys(here, self.info)


@pytest.fixture
def rows(read):
    def as_lists(env):
        tables = read(env)
        return {module: {k: np.ravel(v).tolist() for k, v in table.items()} for module, table in tables.items()}

    return as_lists


def act(env, steps=1, agents=None):
    for _ in range(steps):
        env.step({agent: np.float32([50]) for agent in (env.agents if agents is None else agents)})


def test_agents_join_and_leave_with_spaces_of_their_own(daemon, stream, record, rows):
    env = record(Field({"a": (0, 2), "b": (1, 3)}, spaces={"b": Box(0, 9, (2,))}))
    env.reset()
    act(env, 3)

    a, b = rows(env).values()
    assert (a["obs"], a["new_obs"], a["actions"], a["rewards"]) == ([0, 1], [1, 2], [50, 50], [1, 2])
    assert (b["obs"], b["new_obs"]) == ([1, 1, 2, 2], [2, 2, 3, 3])
    assert (a["t"], a["env_t"], b["t"], b["env_t"]) == ([0, 1], [0, 1], [0, 1], [1, 2])
    assert a["terminateds"] == b["terminateds"] == [False, True]
    assert a["eps_id"] == b["eps_id"] == [env.episode_id] * 2
    assert (b["reset_infos"], b["infos"]) == ([{"time": 1}, {}], [{"time": 2}, {"time": 3}])
    assert b["rewards"] == [1 + 2, 3], "the reward of the step that it joined in is in its first row"
    assert daemon.dataset(stream)["b"].observation_space == Box(0, 9, (2,))


@pytest.mark.parametrize("keeps_dead", [False, True])
def test_actions_for_agents_that_are_not_live_make_no_rows(record, rows, keeps_dead):
    env = record(Field({"a": (0, 1), "b": (2, 3)}, keeps_dead=keeps_dead))
    env.reset()
    act(env, 4, agents="ab")
    assert {module: table["env_t"] for module, table in rows(env).items()} == {"a": [0], "b": [2]}


@pytest.mark.parametrize("module_of", [{"a": "team", "b": "team"}, defaultdict(lambda: "team"), lambda agent: "team"])
def test_agents_that_share_a_module_are_stored_in_runs(record, rows, module_of):
    env = record(Field({"a": (0, 9), "b": (0, 9)}), module_of=module_of, linger=600, infos=False)
    env.reset()
    act(env, 3)

    team = rows(env)["team"]
    assert (team["agent_id"], team["t"], team["module_id"]) == (list("aaabbb"), [0, 1, 2] * 2, ["team"] * 6)
    assert not {"infos", "reset_infos"} & set(team)


def test_default_modules_are_valid_and_differ():
    agents = ["a_b", "a b", "a/b", of_agent("a b"), "", "_", "é", "x" * 300, "x" * 301, ("a", 1), 7, "a_b\n"]
    modules = [names.check_module(of_agent(agent)) for agent in agents]
    assert len(set(modules)) == len(agents)
    assert (modules[0], modules[-2]) == ("a_b", "7")


def test_an_agent_of_any_name_is_recorded_under_that_name(record, rows):
    env = record(Field({("red", 1): (0, 1), 2: (0, 1)}))
    env.reset()
    act(env)
    assert sorted(table["agent_id"] for table in rows(env).values()) == [["('red', 1)"], ["2"]]


@pytest.mark.parametrize(
    ("agents", "module_of", "message"),
    [
        ("ab", {"a": "x"}, "no module for agent 'b'"),
        ("ab", {"a": "x", "b": "x/y"}, "agent 'b': 'x/y' is not a module id"),
        ("ab", lambda agent: None, "agent 'a': None is not a module id"),
        ("ab", "team", "a mapping or a function"),
        ([1, "1"], None, "both have the agent_id '1'"),
    ],
)
def test_an_agent_without_a_place_of_its_own_is_refused(record, agents, module_of, message):
    with pytest.raises(UsageError, match=message):
        record(Field(dict.fromkeys(agents, (0, 1))), module_of=module_of)


def test_different_spaces_in_one_module_are_refused_before_any_step(record):
    x, y = ("x", Discrete(2)), ("y", Discrete(2))
    game = Field({"a": (0, 9), "late": (5, 9)}, spaces={"a": Dict([x, y]), "late": Dict([y, x])})
    env = record(game, module_of=lambda agent: "team")
    for call in (env.reset, lambda: act(env)):
        with pytest.raises(UsageError, match=r"module 'team' has the observation_space .* agent 'late'"):
            call()
    assert game.time == 0


def test_an_unannounced_agent_is_checked_before_its_first_step(record, rows):
    game = Field({"a": (0, 9), "late": (1, 9)}, spaces={"late": Box(0, 9, (2,))})
    del game.possible_agents
    env = record(game, module_of=lambda agent: "team")
    env.reset()
    act(env)
    with pytest.raises(UsageError, match="agent 'late'"):
        act(env)
    assert game.time == 1
    with pytest.warns(RecordingWarning, match="'late' .* got a reward"):
        assert rows(env)["team"]["agent_id"] == ["a"]


def test_a_missing_observation_is_flagged_and_never_acted_on(record, rows):
    env = record(Field({"a": (0, 4)}, unseen={("a", 2), ("a", 4)}))
    env.reset()
    with pytest.warns(RecordingWarning) as caught:
        act(env, 4)

    assert ["new_obs_missing" in str(warning.message) for warning in caught] == [True, False]
    a = rows(env)["a"]
    assert (a["t"], a["obs"], a["new_obs_missing"]) == ([0, 1, 3], [0, 1, 3], [False, True, True])
    assert (a["new_obs"], a["terminateds"]) == ([1, 0, 0], [False, False, True])


def test_an_agent_that_sits_a_step_out_keeps_its_reward(record, rows):
    env = record(Field({"a": (0, 9)}))
    env.reset()
    act(env)
    with pytest.warns(RecordingWarning, match="'a' .* got an info with no action"):
        env.step({"a": None})
    act(env)

    a = rows(env)["a"]
    assert (a["t"], a["env_t"], a["obs"], a["rewards"]) == ([0, 1], [0, 2], [0, 2], [1, 2 + 3])


def test_an_observation_that_no_row_can_hold_is_warned_of(record):
    with record(Field({"a": (0, 9)}), infos=False) as env:
        env.reset()
        act(env)
        env.step({})
        with pytest.warns(RecordingWarning, match="got an observation that it did not act on"):
            env.step({})
        act(env)


@pytest.mark.parametrize("part", [0, 4], ids=["observation", "info"])
def test_what_is_given_to_no_agent_is_warned_of(record, part):
    class Refereed(Field):
        def step(self, actions):
            result = super().step(actions)
            result[part].update({"__common__": {"score": 1}} if actions else {})
            return result

    with record(Refereed({"a": (0, 9)})) as env:
        env.reset()
        with pytest.warns(RecordingWarning, match="'__common__' .* is not a live agent"):
            act(env)


def test_an_end_that_no_row_can_hold_is_warned_of(record):
    env = record(Field({"a": (0, 2)}))
    env.reset()
    act(env)
    with pytest.warns(RecordingWarning) as caught:
        env.step({})
    assert ["no end flag" in str(warning.message) for warning in caught] == [True, False]
    env.close()


def test_extra_columns_are_by_agent_or_for_all(record, rows):
    env = record(Field({"a": (0, 9), "b": (0, 9)}))
    env.reset()
    env.add(logp={"a": -1.0, "b": -2.0}, value={"a": 0.5}, version=7)
    act(env)

    a, b = rows(env).values()
    assert (a["logp"], a["value"], a["version"], b["logp"], b["version"]) == ([-1], [0.5], [7], [-2], [7])
    assert "value" not in b


def test_a_refused_row_leaves_a_hole_and_spares_the_other_agents(record, rows):
    env = record(Field({"a": (0, 9), "b": (0, 9)}))
    env.reset()
    env.add(logp=0.0)
    act(env)
    env.add(logp={"a": "high", "b": 0.0})
    with pytest.raises(ColumnError, match="logp"):
        act(env)
    env.add(logp=0.0)
    act(env)

    a, b = rows(env).values()
    assert (a["t"], a["obs"], a["rewards"], b["t"]) == ([0, 2], [0, 2], [1, 3], [0, 1, 2])


def test_a_step_before_a_reset_is_refused(record):
    with pytest.raises(UsageError, match="reset"):
        record(Field({"a": (0, 9)})).step({})


def test_an_unpickled_copy_goes_on_as_an_episode_of_its_own(record, rows):
    env = record(Field({"a": (0, 9)}))
    env.reset()
    act(env)
    env.writer.flush()
    copy = pickle.loads(pickle.dumps(env))
    act(copy)
    copy.close()

    assert copy.episode_id != env.episode_id
    assert rows(env)["a"]["eps_id"] == [env.episode_id, copy.episode_id]
