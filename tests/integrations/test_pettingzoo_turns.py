import multiprocessing

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv

from rolloutd.errors import ColumnError, RecordingWarning

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")


class Table(AECEnv):
    """Agents move in the given order, and each move pays 1 to all. An observation is [moves, observations]."""

    def __init__(self, order, joins=None, dies=None, vanishes=None):
        self.order, self.joins, self.dies, self.vanishes = order, joins or {}, dies or {}, vanishes or {}
        self.cell, self.info, self.looks = np.zeros(2, np.float32), {}, 0

    def observation_space(self, agent):
        return Box(0, 99, (2,))

    def action_space(self, agent):
        return Discrete(9)

    def observe(self, agent):
        self.looks += 1
        self.cell[:] = self.moves, self.looks
        return self.cell

    def reset(self, seed=None, options=None):
        self.agents, self.moves = [], 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = {}, {}, {}, {}, {}
        self._next_turn()

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        if action not in range(9):
            raise ValueError("no such move")
        self.moves += 1
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = dict.fromkeys(self.agents, 1)
        self._accumulate_rewards()
        self._next_turn()

    def _next_turn(self):
        self.info["moves"] = self.moves
        for agent in sorted({*self.order, *self.dies}):
            if self.moves == self.joins.get(agent, 0):
                self.agents.append(agent)
                self.rewards[agent] = self._cumulative_rewards[agent] = 0
                self.terminations[agent], self.truncations[agent], self.infos[agent] = False, False, self.info
            if self.moves == self.vanishes.get(agent):
                self.agents.remove(agent)
        for agent in self.agents:
            self.terminations[agent] = self.moves == self.dies.get(agent, len(self.order))
        self.agent_selection = self.order[self.moves % len(self.order)]
        self._deads_step_first()


@pytest.fixture
def rows(read):
    def as_lists(env):
        tables = read(env)
        for table in tables.values():
            table["seen"] = table["obs"]
            table["obs"], table["new_obs"] = table["obs"][:, 0], table["new_obs"][:, 0]
        return {module: {k: np.asarray(v).tolist() for k, v in table.items()} for module, table in tables.items()}

    return as_lists


def play(env, turns=99):
    for _ in env.agent_iter(turns):
        obs, _, terminated, _, _ = env.last()
        obs[:] = -1
        env.step(None if terminated else 0)


def test_a_row_runs_from_an_agents_turn_to_its_next(record, rows):
    env = record(Table("aabacbc", joins={"c": 4}, dies={"a": 5}))
    env.reset()
    play(env)

    a, b, c = rows(env).values()
    assert (a["obs"], a["new_obs"], a["rewards"], a["t"]) == ([0, 1, 3], [1, 3, 5], [1, 2, 2], [0, 1, 2])
    assert (c["obs"], c["new_obs"], c["rewards"], c["t"]) == ([4, 6], [6, 7], [2, 1], [0, 1])
    assert (a["env_t"], b["env_t"], c["env_t"]) == ([0, 1, 3], [2, 5], [4, 6])
    assert (a["terminateds"], c["terminateds"]) == ([False, False, True], [False, True])
    assert (c["reset_infos"], c["infos"]) == ([{"moves": 4}, {}], [{"moves": 6}, {"moves": 7}])
    assert {*a["eps_id"], *b["eps_id"], *c["eps_id"]} == {env.episode_id}


def test_rewards_before_an_agents_first_action_are_in_its_first_row(record, rows):
    env = record(Table("aabb"))
    env.reset()
    play(env)
    assert rows(env)["b"]["rewards"] == [2 + 1, 1]


def test_the_reward_of_an_agent_that_never_acts_is_warned_of(record, rows):
    env = record(Table("aa", dies={"b": 1}))
    env.reset()
    with pytest.warns(RecordingWarning, match="'b' .* (ended before its first action|got a reward)") as caught:
        play(env)
    assert (list(rows(env)), len(caught)) == (["a"], 2)


def test_an_info_for_no_agent_is_warned_of(record):
    with record(Table("aa")) as env:
        env.reset()
        env.infos["__common__"] = {"pot": 3}
        with pytest.warns(RecordingWarning, match="'__common__' .* is not a live agent"):
            env.step(0)


def test_the_recorder_keeps_the_callers_observations_and_makes_none_of_its_own(record, rows):
    game, twin = Table("abab"), Table("abab")
    env = record(game)
    for each in (env, twin):
        each.reset()
        play(each)
    assert rows(env)["b"]["seen"] == [[1, 2], [3, 4]]
    assert game.looks == twin.looks


def test_a_caller_that_never_observes_is_recorded_with_one_observation_a_turn(record, rows):
    env = record(Table("ab"))
    env.reset()
    for action in (0, 0, None, None):
        env.last(observe=False)
        env.step(action)
    assert (rows(env)["b"]["new_obs"], env.looks) == ([2], 4)


def test_a_reset_or_close_in_mid_episode_loses_no_move_and_invents_no_end(record, rows):
    env = record(Table("ababab"))
    ids = []
    for turns in (3, 2):
        env.reset()
        ids.append(env.episode_id)
        play(env, turns)

    a, b = rows(env).values()
    assert (a["obs"], a["new_obs"], a["rewards"], a["t"]) == ([0, 2, 0], [2, 3, 2], [2, 1, 2], [0, 1, 0])
    assert (a["eps_id"], b["eps_id"]) == ([ids[0], *ids], ids)
    assert not any(a["terminateds"] + a["truncateds"] + b["terminateds"] + b["truncateds"])
    env.close()


def test_a_loop_that_skips_the_dead_agents_turns_still_has_their_ends(record, rows):
    env = record(Table("ab"))
    env.reset()
    play(env, 2)
    assert [(table["new_obs"], table["terminateds"]) for table in rows(env).values()] == [([2], [True])] * 2


def test_an_agent_that_is_removed_without_a_last_turn_is_flagged(record, rows):
    env = record(Table("abb", vanishes={"a": 2}))
    env.reset()
    with pytest.warns(RecordingWarning, match="new_obs_missing"):
        play(env)
    a = rows(env)["a"]
    assert (a["new_obs_missing"], a["terminateds"], a["rewards"]) == ([True], [False], [2])


def test_extra_columns_stay_with_the_move_that_they_were_added_for(record, rows):
    env = record(Table("aba"))
    env.reset()
    for turn, action in enumerate([0, 0, 0, None, None]):
        env.add(turn=turn)
        env.step(action)
    assert [table["turn"] for table in rows(env).values()] == [[0, 2], [1]]


def test_an_action_that_the_game_refuses_leaves_no_trace(record, rows):
    env = record(Table("aa"))
    env.reset()
    env.step(1)
    with pytest.raises(ValueError, match="no such move"):
        env.step(99)
    env.step(2)
    a = rows(env)["a"]
    assert (a["actions"], a["t"], a["rewards"]) == ([1, 2], [0, 1], [1, 1])


def test_a_refused_row_leaves_a_hole(record, rows):
    env = record(Table("aaa"))
    env.reset()
    for logp in (0.0, "high"):
        env.add(logp=logp)
        env.step(0)
    env.add(logp=0.0)
    with pytest.raises(ColumnError, match="logp"):
        env.step(0)
    a = rows(env)["a"]
    assert (a["t"], a["obs"], a["new_obs"], a["rewards"]) == ([0, 2], [0, 2], [1, 3], [1, 1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_copy_leaves_open_moves_to_the_original(record, rows):
    def go_on():
        play(env)
        env.close()

    env = record(Table("abab"))
    env.reset()
    play(env, 2)
    child = multiprocessing.get_context("fork").Process(target=go_on)
    child.start()
    child.join()
    assert child.exitcode == 0

    a = rows(env)["a"]
    own = [eps_id == env.episode_id for eps_id in a["eps_id"]]
    assert sorted(zip(a["t"], a["rewards"], own, strict=True)) == [(0, 2, True), (1, 2, False)]
