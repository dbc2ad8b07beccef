"""Recorded environments and RLlib hooks that version 1 pickled load and go on recording."""

import os
import pickle

import pytest

from tests.released.making_pickles import PICKLES


def take_turns(env):
    for _ in env.agent_iter():
        env.step(None if env.last()[2] else 3)


@pytest.fixture
def own_daemon(make_daemon, monkeypatch):
    daemon = make_daemon().start()
    monkeypatch.chdir(os.path.dirname(daemon.address))
    return daemon


@pytest.mark.parametrize(
    ("name", "play"),
    [
        ("env", lambda env: env.step(3)),
        ("parallel_env", lambda env: env.step({"a": 3, "b": 3})),
        ("aec_env", take_turns),
    ],
)
def test_a_recorded_environment_finishes_its_episode(own_daemon, name, play):
    env = pickle.loads((PICKLES / f"recorded_{name}.pickle").read_bytes())
    play(env)
    env.close()
    read = own_daemon.dataset("s").read(["obs", "actions", "rewards", "new_obs", "terminateds"])
    for rows in [read] if name == "env" else [read["a"], read["b"]]:
        got = {key: values.tolist() for key, values in rows.items()}
        assert got == {"obs": [1], "actions": [3], "rewards": [0.5], "new_obs": [2], "terminateds": [True]}


def test_an_rllib_callback_keeps_its_options(own_daemon):
    callback = pickle.loads((PICKLES / "rllib_callback.pickle").read_bytes())
    with callback.__getstate__().open({}, 0).writer as writer:
        writer.append({"x": 1})
    assert [run.metadata["seed"] for run in own_daemon.dataset("s").runs.values()] == [7]
