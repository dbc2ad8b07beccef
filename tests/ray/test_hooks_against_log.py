"""The hooks' rows are the moves in the environment's own log, over random turns, fragments and look-backs."""

import itertools
import random

import pytest

from rolloutd.rllib import RecordingCallback, record
from tests.support.rllib_envs import RandomTurns
from tests.support.rllib_runners import ppo, runner_of, told

pytestmark = pytest.mark.no_cluster

SEEDS = pytest.mark.parametrize("seed", range(8))
COMMON = ("agent_id", "t", "env_t", "obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")


def game(stack, seed):
    log, chance, episodes = [], random.Random(seed), itertools.count()
    # RLlib copies the config, and with it all but functions.
    shared = {"log": lambda: log, "chance": lambda: chance, "episodes": lambda: episodes}
    config = ppo(stack, RandomTurns).environment(env_config=shared, disable_env_checking=True)
    config.env_runners(num_envs_per_env_runner=1 + seed % 2, episode_lookback_horizon=[1, 2, 4, 20][seed // 2 % 4])
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    return config, log, chance


def by_move(moves, names):
    found = {(move["obs"][0], move["agent_id"], move["t"]): {name: move[name] for name in names} for move in moves}
    assert len(found) == len(moves) > 50
    return found


def stored(daemon, stream):
    rows = {name: values.tolist() for name, values in daemon.dataset(stream)["shared"].read().items()}
    return [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]


def play(config, chance, samples=40):
    runner = runner_of(config)
    with told() as said:
        for _ in range(samples):
            runner.sample(num_timesteps=chance.choice([1, 1, 2, 3, 5, 9]))
    return said


@SEEDS
def test_the_new_stack_stores_every_move(daemon, stream, seed):
    config, log, chance = game("new", seed)
    assert play(record(config, stream, address=daemon.address), chance) == []
    rows, names = stored(daemon, stream), (*COMMON, "new_obs_missing")
    assert by_move(rows, names) == by_move(log, names)
    assert all(row["infos"] == ({} if row["new_obs_missing"] else {"t": row["new_obs"][1]}) for row in rows)
    assert all(row["reset_infos"] == ({} if row["t"] else {"t": row["env_t"]}) for row in rows)


@SEEDS
def test_the_callback_alone_stores_every_move_that_rllib_keeps(daemon, stream, seed):
    config, log, chance = game("new", seed)
    said = play(config.callbacks(on_sample_end=RecordingCallback(stream, address=daemon.address)), chance)
    names = (*COMMON, "new_obs_missing")
    rows, moves = by_move(stored(daemon, stream), names), by_move(log, names)
    lost = [moves.pop(key) for key in moves.keys() - rows.keys()]
    assert rows == moves
    assert all(move["new_obs_missing"] for move in lost)
    assert ["dropped its last move" in text for text in said] == [True] * bool(lost)


@SEEDS
def test_the_old_stack_stores_every_move(daemon, stream, seed):
    config, log, chance = game("old", seed)
    config.environment(clip_rewards=True).env_runners(rollout_fragment_length=[4, 5, 6, 7][seed // 2 % 4])
    said = play(record(config, stream, address=daemon.address), chance, samples=20)
    rows = stored(daemon, stream)
    moves = by_move([move | {"env_t": move["seen_at"] - 1} for move in log], COMMON)
    found = by_move(rows, COMMON)
    # A worker is a step ahead of its batches, and holds back each environment's fragment until it is full.
    whole = max(episode for episode, _, _ in found) - 8
    assert found.items() <= moves.items()
    assert {key for key in moves if key[0] < whole} <= found.keys()
    assert all(row["infos"] == {"t": row["obs"][1]} for row in rows)
    assert ["no last observation" in text for text in said] == [True]
