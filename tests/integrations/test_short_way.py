"""A recorder queues usual steps as bare rows. Whichever way a step goes, the same is stored, or the same raised."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rolloutd
from rolloutd.client.rows import TransitionRows
from tests.support.samples import assert_same

DISCRETE, BOX = spaces.Discrete(5), spaces.Box(-9, 9, (2,), np.float32)
SMALL, LARGE = spaces.Box(-9, 9, (2, 2), np.float32), spaces.Box(-9, 9, (20, 20), np.float32)
NAN = np.frombuffer(b"\1\0\0\0\0\0\xf8\xff")[0]

# Each is put in the place of a usual value, for one step.
ODDITIES = {
    "obs": [
        np.asfortranarray,
        lambda obs: obs[::-1],
        lambda obs: obs.astype(">f4"),
        lambda obs: obs.astype(np.int16),
        lambda obs: obs.astype(np.float64) + 1e-12,
        lambda obs: obs.ravel(),
        lambda obs: obs.tolist(),
        lambda obs: obs * np.nan,
        lambda obs: None,
    ],
    "reward": [0, -0.0, True, 2**53, 2**53 + 1, 2**70, np.float32(0.1), np.float64(0.1), NAN, np.int8(3), "1", None],
    "terminated": [True, np.True_, 1, 0, 2, None, np.array(False)],
    "truncated": [True, np.True_, 0.0],
    "info": [{"a": np.arange(2)}, {1: (None,)}, None, [], 0],
    "action": [
        *(3, -1, True, 2**63 - 1, -(2**63), 2**63, np.int64(2), np.int32(2), np.uint64(2**63), 1.0, 1.5, None),
        *(np.array(2), np.array([2]), np.float32([1, 2]), np.float64([0.1, 2]), np.float32([1, 2, 3, 4])[::2], [1, 2]),
    ],
}


class Scripted(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.count, self.odd = 0, {}

    def _obs(self):
        self.count += 1
        shape = self.observation_space.shape
        return np.arange(self.count, self.count + np.prod(shape), dtype=np.float32).reshape(shape)

    def reset(self, *, seed=None, options=None):
        return self._obs(), {"count": self.count} if self.count % 2 else {}

    def step(self, action):
        usual = {"reward": self.count / 4, "terminated": False, "truncated": False, "info": {}}
        return self.odd.get("obs", np.copy)(self._obs()), *(self.odd.get(key, value) for key, value in usual.items())


def play(env):
    """Every oddity between usual steps. Returns what was raised."""
    raised, usual = [], 1 if env.action_space is DISCRETE else np.float32([1, 2])
    env.reset()
    for odd in [{key: value} for key, values in ODDITIES.items() for value in values]:
        for env.unwrapped.odd in ({}, {}, odd, {}, {}):
            try:
                if any(env.step(env.unwrapped.odd.get("action", usual))[2:4]):
                    env.unwrapped.odd = {}
                    env.reset()
            except rolloutd.Error as error:
                raised.append(repr(error))
                env.reset()
    env.close()
    return raised


@pytest.mark.parametrize("infos", [True, False, ["a"]], ids=str)
@pytest.mark.parametrize("roles", [(SMALL, DISCRETE), (SMALL, BOX), (LARGE, DISCRETE)], ids=["small", "box", "large"])
def test_both_ways_store_the_same_and_refuse_the_same(daemon, stream, monkeypatch, roles, infos):
    outcomes, appended, append = [], [], rolloutd.Writer.append
    monkeypatch.setattr(rolloutd.Writer, "append", lambda *given: appended.append(1) or append(*given))
    for name in (f"{stream}-short", f"{stream}-long"):
        appended.clear()
        raised = play(rolloutd.record(Scripted(*roles), name, address=daemon.address, infos=infos))
        columns = daemon.dataset(name).read()
        columns["eps_id"] -= columns["eps_id"][0]
        del columns["run_id"], columns["written_at"]
        outcomes.append((raised, columns, len(appended)))
        monkeypatch.setattr(TransitionRows, "of", lambda *_: None)
    short, long = outcomes
    assert_same(short[:2], long[:2])
    assert len(long[0]) > 10
    assert short[2] < long[2] / 2


def test_extra_columns_are_refused_though_steps_go_the_short_way(record, read):
    env = record(Scripted(SMALL, DISCRETE))
    env.reset()
    for _ in range(3):
        env.step(1)
    env.add(value=0.5)
    with pytest.raises(rolloutd.ColumnError, match="'value' is new"):
        env.step(1)
    env.step(1)
    assert read(env)["t"].tolist() == [0, 1, 2, 4]


def test_a_step_after_close_raises(record):
    env = record(Scripted(SMALL, DISCRETE))
    env.reset()
    for _ in range(3):
        env.step(1)
    env.close()
    with pytest.raises(rolloutd.UsageError, match="is closed"):
        env.step(1)


@pytest.mark.slow
def test_steps_are_dropped_and_counted_when_the_buffer_is_full(make_daemon):
    daemon = make_daemon().start()
    env = rolloutd.record(Scripted(SMALL, DISCRETE), "s", address=daemon.address, on_full="drop", buffer_size=50_000)
    env.reset()
    for _ in range(3):
        env.step(1)
        env.writer.flush()
    assert daemon.stop() == 0
    with pytest.warns(rolloutd.RecordingWarning, match="samples dropped so far"):  # noqa: PT031
        for _ in range(2000):
            env.step(1)
    daemon.start()
    env.close()
    columns = daemon.dataset("s").read()
    assert 3 < len(columns["t"]) == 2003 - env.writer.dropped < 1000
    assert columns["obs"][:, 0, 0].tolist() == (columns["t"] + 1).tolist()
    assert columns["new_obs"][:, 0, 0].tolist() == (columns["t"] + 2).tolist()


def test_a_step_too_large_for_a_frame_raises_at_once(make_daemon):
    daemon = make_daemon(limits={"max_frame_size": "1MiB"}).start()
    with rolloutd.record(Scripted(spaces.Box(0, np.inf, (100_000,)), DISCRETE), "s", address=daemon.address) as env:
        env.reset()
        for _ in range(3):
            env.step(1)
        env.unwrapped.odd = {"info": {"text": "x" * 300_000}}
        with pytest.raises(rolloutd.LimitError, match="one sample takes"):
            env.step(1)
    assert daemon.dataset("s").read()["t"].tolist() == [0, 1, 2]
