"""`info_columns`: keys of the info as typed columns."""

import duckdb
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo.classic.rps import rps

import rolloutd
from tests.support.samples import assert_same

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")


class Reaching(gymnasium.Env):
    """Its episodes last three steps, and only the last step's info has `score`."""

    observation_space, action_space = gymnasium.spaces.Box(0, 9, (4,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(4, np.float32), {"level": 1}

    def step(self, action):
        self.t += 1
        info = {"success": self.t == 3, "distance": np.float32(3 - self.t), "pose": np.full(2, self.t, np.int8)}
        return np.full(4, self.t, np.float32), 0.0, self.t == 3, False, info | ({"score": 7.5} if self.t == 3 else {})


def vector(mode):
    return lambda: SyncVectorEnv([Reaching] * 2, autoreset_mode=mode)


KINDS = {"single": Reaching, "next step": vector(AutoresetMode.NEXT_STEP), "same step": vector(AutoresetMode.SAME_STEP)}
every_kind = pytest.mark.parametrize("kind", KINDS)


def play(env):
    env.reset(seed=0)
    for _ in range(20):
        if env.step(env.action_space.sample())[2] is True:
            env.reset()
    return env


@every_kind
@pytest.mark.parametrize("infos", [True, False, ["success", "level"]], ids=str)
def test_keys_become_columns_and_infos_stay_as_they_are(daemon, stream, record, read, kind, infos):
    columns = read(play(record(KINDS[kind](), infos=infos, info_columns=["success", "distance", "pose"])))
    t = columns["t"] + 1
    expected = {"success": t == 3, "distance": np.float32(3 - t), "pose": np.int8([t, t]).T.copy()}
    assert_same({name: columns[name] for name in expected}, expected)

    play(rolloutd.record(KINDS[kind](), f"{stream}-plain", address=daemon.address, infos=infos)).close()
    plain = daemon.dataset(f"{stream}-plain").read()
    assert columns.keys() - plain.keys() == expected.keys()
    for name in ("infos", "reset_infos") if infos else ():
        assert_same(columns[name], plain[name])

    query = f"select sum(distance) from '{daemon.output / stream}/*.parquet' where not success"
    assert duckdb.sql(query).fetchall() == [(expected["distance"].sum(),)]


@every_kind
def test_a_key_that_some_steps_lack_must_be_declared(record, read, kind):
    with pytest.raises(rolloutd.ColumnError, match=r"has no 'score'.*optional=True"):
        play(record(KINDS[kind](), info_columns=["score"]))
    declared = {"score": rolloutd.Column("float64", optional=True)}
    columns = read(play(record(KINDS[kind](), info_columns=["score"], columns=declared)))
    assert columns["score"].tolist() == [7.5 if t == 2 else None for t in columns["t"]]


@every_kind
def test_an_evolving_stream_takes_such_a_key_with_a_warning(record, read, kind):
    with pytest.warns(rolloutd.RecordingWarning, match="has no 'score'"):
        columns = read(play(record(KINDS[kind](), info_columns=["score"], evolve=True)))
    assert columns["score"].tolist() == [7.5 if t == 2 else None for t in columns["t"]]


def test_each_agent_has_its_own_values(daemon, stream, record):
    class Telling(type(rps.parallel_env())):
        def step(self, actions):
            *result, _ = super().step(actions)
            return *result, {agent: {"move": action} for agent, action in actions.items()}

    bare = rps.parallel_env()
    bare.__class__ = Telling
    with record(bare, infos=False, info_columns=["move"]) as env:
        env.reset()
        env.step({"player_0": 1, "player_1": 2})
    assert [rows["move"].tolist() for rows in daemon.dataset(stream).read().values()] == [[1], [2]]


@pytest.mark.parametrize("keys", ["success", {"success": bool}, [1], ["t"]], ids=str)
def test_wrong_keys_are_refused_at_once(record, keys):
    with pytest.raises(rolloutd.UsageError, match=r"info_columns is a list|writes \['t'\] itself"):
        record(Reaching(), info_columns=keys)


def test_add_refuses_the_name_of_such_a_column(record):
    with record(Reaching(), info_columns=["success"]) as env, pytest.raises(rolloutd.UsageError, match="success"):
        env.add(success=True)
