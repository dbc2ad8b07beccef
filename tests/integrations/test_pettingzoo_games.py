"""Real games, against a log that is kept of an unrecorded twin."""

import numpy as np
import pytest
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.utils import parallel_to_aec
from pettingzoo.utils.wrappers import BaseParallelWrapper

import rolloutd
from tests.support.samples import assert_same


def stacked(values):
    if isinstance(values[0], dict):
        return {key: stacked([value[key] for value in values]) for key in values[0]}
    return np.array(values)


def assert_logged(dataset, log, env):
    assert dataset.modules == sorted(log)
    for agent, rows in log.items():
        table = dataset[agent]
        got = table.read()
        for name, expected in stacked(rows).items():
            assert_same(got[name], expected, f"{agent} {name}")
        assert set(got["agent_id"]) == set(got["module_id"]) == {agent}
        assert not got["new_obs_missing"].any()
        assert (table.observation_space, table.action_space) == (env.observation_space(agent), env.action_space(agent))


def play_in_turns(env, episodes):
    log, rng = {agent: [] for agent in env.possible_agents}, np.random.default_rng(0)
    for episode in range(episodes):
        env.reset(seed=episode)
        moves = dict.fromkeys(env.agents, 0)
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            if moves[agent]:
                log[agent][-1].update(new_obs=obs, rewards=float(reward), terminateds=terminated, truncateds=truncated)
            action = None
            if not (terminated or truncated):
                action = rng.choice(np.flatnonzero(obs["action_mask"]) if isinstance(obs, dict) else 3)
                log[agent].append({"obs": obs, "actions": action, "t": moves[agent], "env_t": sum(moves.values())})
                moves[agent] += 1
            env.step(action)
    env.close()
    return log


def play_at_once(env, episodes):
    log, rng = {agent: [] for agent in env.possible_agents}, np.random.default_rng(0)
    for episode in range(episodes):
        (obs, _), t = env.reset(seed=episode), 0
        while env.agents:
            actions = {agent: rng.integers(3) for agent in env.agents}
            new_obs, rewards, terminations, truncations, _ = env.step(actions)
            for agent, action in actions.items():
                row = {"obs": obs[agent], "actions": action, "new_obs": new_obs[agent], "t": t, "env_t": t}
                ends = {"terminateds": terminations[agent], "truncateds": truncations[agent]}
                log[agent].append(row | ends | {"rewards": float(rewards[agent])})
            obs, t = new_obs, t + 1
    env.close()
    return log


@pytest.mark.parametrize(
    ("make", "play"),
    [
        pytest.param(tictactoe.env, play_in_turns, id="tic-tac-toe"),
        pytest.param(connect_four.env, play_in_turns, id="connect four"),
        pytest.param(rps.env, play_in_turns, id="rock-paper-scissors in turns"),
        pytest.param(rps.parallel_env, play_at_once, id="rock-paper-scissors at once"),
    ],
)
def test_the_rows_of_a_game_equal_an_independent_log(daemon, stream, record, make, play):
    twin = make()
    log = play(twin, 4)
    assert_same(play(record(make()), 4), log)

    dataset = daemon.dataset(stream)
    assert_logged(dataset, log, twin)
    first, second = (list(dict.fromkeys(columns["eps_id"])) for columns in dataset.read("eps_id").values())
    assert first == second
    assert len(first) == 4
    assert [run.metadata["env_id"] for run in dataset.runs.values()] == [twin.metadata["name"]]


def test_an_illegal_move_is_recorded_with_its_penalty(daemon, stream, record):
    env = record(tictactoe.env())
    env.reset()
    env.step(4)
    env.step(4)
    env.close()

    rows = daemon.dataset(stream).read()
    assert [rows[agent]["rewards"].tolist() for agent in env.possible_agents] == [[0.0], [-1.0]]
    assert all(columns["terminateds"].all() for columns in rows.values())


def test_a_move_that_is_cut_short_does_not_get_the_reward_of_the_one_before(daemon, stream, record):
    # The wrapper keeps `parallel_to_aec` from just handing back the turn-based original.
    env = record(parallel_to_aec(BaseParallelWrapper(rps.parallel_env())))
    env.reset()
    for action in (1, 0, 1):
        env.step(action)
    env.close()

    assert daemon.dataset(stream)["player_0"].read()["rewards"].tolist() == [1.0, 0.0]


@pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo")
@pytest.mark.parametrize(("make", "check"), [(tictactoe.env, api_test), (rps.parallel_env, parallel_api_test)])
def test_a_recorded_game_passes_pettingzoos_own_checks(record, make, check):
    game = make()
    env = record(game)
    check(env, num_cycles=20)
    assert (env.unwrapped, env.metadata, env.agents, str(env)) == (
        game.unwrapped,
        game.metadata,
        game.agents,
        str(game),
    )
    assert isinstance(env.writer, rolloutd.Writer)
    env.close()
