"""A vector recorder queues a step as one row where it can. Whichever way a step goes, the same is stored or raised."""

import contextlib
import warnings
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import rolloutd
from rolloutd.client.lane_rows import LaneRows
from rolloutd.integrations.lanes import Lanes
from tests.support.samples import IMAGE, assert_same

COUNT = 3
SPACES = {
    "vector": spaces.Box(-np.inf, np.inf, (5,), np.float32),
    "tiny": spaces.Box(-np.inf, np.inf, (2,), np.float32),
    "image": spaces.Box(-np.inf, np.inf, IMAGE, np.float32),
    "tree": spaces.Dict(
        b=spaces.Box(-np.inf, np.inf, (4,), np.float32), a=spaces.Tuple([spaces.Box(-np.inf, np.inf, (), np.float32)])
    ),
}
SOME = np.array([True, False, True])
# Each is put in the place of a usual value, for one step.
ODDITIES = {
    "rewards": [
        np.float32([0, 0.1, 0]),
        np.int32([1, 0, 0]),
        np.int64([2**53 + 1, 0, 0]),
        [0.0, 0.5, 0],
        np.zeros((3, 2)),
    ],
    "actions": [np.int32([1, 2, 3]), np.float64([1, 2, 3]), np.float64([1.5, 2, 3]), [1, 2, 3], np.arange(6)[::2]],
    "infos": [
        {"x": np.float64([np.nan, -np.inf, -0.0]), "y": np.float32([np.inf, 0.1, 1e-9]), "_y": SOME},
        {"x": np.arange(6, dtype=np.uint8).reshape(3, 2), "_x": np.zeros(3, bool), "_lone": SOME},
        {"big": np.ones((3, 65), np.float16), "none": np.zeros((3, 0)), "swapped": np.arange(3, dtype=">i8")},
        {"episode": {"r": np.float64([1, 2, 3]), "_r": SOME}, "_episode": SOME, "clock": 7, "log": {"a": np.int8(1)}},
        {"text": np.array(["a", "b", "c"]), "things": np.array([None, {1: 2}, object], object), 5: [1, 2, 3]},
        {"$float": np.ones(3)},
        {'quo"te': np.ones(3), "é": np.ones(3)},
        {"short": np.ones(2), "masked": np.ma.array([1, 2, 3], mask=SOME)},
        [{"a": 1}, {}, {"b": (2,)}],
        None,
    ],
}


class Scripted(gymnasium.vector.VectorEnv):
    """The episodes of its environments last 3, 11 and 90 steps."""

    num_envs = COUNT
    single_action_space = spaces.Discrete(9)

    def __init__(self, space, mode):
        self.single_observation_space, self.metadata = space, {"autoreset_mode": mode}
        self.number, self.ages, self.ended, self.odd = 0, np.zeros(COUNT, int), np.zeros(COUNT, bool), {}

    def _obs(self, space, offset=0.0):
        if isinstance(space, spaces.Dict):
            return {key: self._obs(inner, offset) for key, inner in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._obs(inner, offset) for inner in space)
        values = np.arange(COUNT, dtype=np.float32) * 1000 + self.number + offset
        return np.tile(values.reshape(-1, *[1] * len(space.shape)), (1, *space.shape))

    def reset(self, *, seed=None, options=None):
        return self._obs(self.single_observation_space), {"seeded": np.ones(COUNT, bool)}

    def step(self, actions):
        self.number += 1
        is_same_step = self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        self.ages = np.where(self.ended, int(is_same_step), self.ages + 1)
        self.ended = self.ages == [3, 11, 90]
        infos = {"x": self.ages / 4, "_x": self.ages > 0} if self.number % 40 > 20 else {}
        infos = self.odd.get("infos", infos)
        if is_same_step and self.ended.any() and isinstance(infos, dict):
            final = {"final_obs": self._obs(self.single_observation_space, 0.5), "final_info": {"age": self.ages}}
            infos = infos | final
        rewards = self.odd.get("rewards", self.ages / 2)
        return self._obs(self.single_observation_space), rewards, self.ended & SOME, self.ended & ~SOME, infos


def play(env):
    """Every oddity between usual steps, and then a long stretch of those. Returns what was raised and told."""
    raised, odds = [], [{key: value} for key, values in ODDITIES.items() for value in values]
    with warnings.catch_warnings(record=True, action="always") as told:
        env.reset()
        for env.unwrapped.odd in [step for odd in odds for step in ({}, {}, odd, odd, {})] + [{}] * 150:
            try:
                env.step(env.unwrapped.odd.get("actions", np.arange(COUNT)))
            except rolloutd.Error as error:
                raised.append(repr(error))
            raised.append((env.episode_ids - env.writer.run_id).tolist())
        env.close()
    return raised, [str(w.message).partition(":")[2] for w in told if w.category is rolloutd.RecordingWarning]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], ids=lambda mode: mode.value)
@pytest.mark.parametrize(
    ("space", "infos"), [*((space, True) for space in SPACES), ("vector", False), ("vector", ["x", "log"])], ids=str
)
def test_both_ways_store_the_same_and_refuse_the_same(daemon, stream, monkeypatch, mode, space, infos):
    outcomes, written, write = [], [], rolloutd.Writer.write
    monkeypatch.setattr(rolloutd.Writer, "write", lambda *given, **named: written.append(1) or write(*given, **named))
    for name in (f"{stream}-short", f"{stream}-long"):
        written.clear()
        told = play(rolloutd.record(Scripted(SPACES[space], mode), name, address=daemon.address, infos=infos))
        columns = daemon.dataset(name).read()
        columns["eps_id"] -= columns.pop("run_id")
        del columns["written_at"]
        order = np.argsort(columns["eps_id"], kind="stable")
        outcomes.append((told, rolloutd.columns.trees.take(columns, order), len(written)))
        monkeypatch.setattr(LaneRows, "of", lambda *_: None)
    short, long = outcomes
    assert_same(short[:2], long[:2])
    assert any("ColumnError" in str(each) for each in long[0][0])
    assert short[2] < long[2] / 10


def test_usual_steps_take_the_steady_way(record, read, monkeypatch):
    general, after_step = [], Lanes.after_step
    monkeypatch.setattr(Lanes, "after_step", lambda *given: general.append(1) or after_step(*given))
    env = record(gymnasium.make_vec("CartPole-v1", 8, "sync"))
    env.reset(seed=0)
    ends = [np.logical_or(*env.step(np.zeros(8, np.int64))[2:4]).sum() for _ in range(100)]
    assert len(general) == 1
    assert len(read(env)["t"]) == 800 - sum(ends[:-1])


def test_queued_steps_are_counted_by_their_rows(record):
    env = record(Scripted(SPACES["vector"], AutoresetMode.NEXT_STEP), linger=3600)
    env.reset()
    for _ in range(5):
        env.step(np.arange(COUNT))
    assert env.writer.unacknowledged == 5 * COUNT - 1
    env.close()


def test_dropped_steps_are_counted_and_the_others_are_whole(make_daemon):
    daemon = make_daemon().start()
    bare = Scripted(SPACES["vector"], AutoresetMode.SAME_STEP)
    env = rolloutd.record(bare, "s", address=daemon.address, on_full="drop", buffer_size=50_000, infos=False)
    env.reset()
    env.step(np.arange(COUNT))
    env.writer.flush()
    assert daemon.stop() == 0
    with pytest.warns(rolloutd.RecordingWarning, match="samples dropped so far"):  # noqa: PT031
        for _ in range(999):
            env.step(np.arange(COUNT))
    daemon.start()
    env.close()
    columns = daemon.dataset("s").read()
    assert COUNT < len(columns["t"]) == 1000 * COUNT - env.writer.dropped < 2000
    ends = columns["terminateds"] | columns["truncateds"]
    assert (columns["new_obs"] - columns["obs"])[:, 0].tolist() == (1 + ends / 2).tolist()


def test_a_write_that_raises_costs_only_its_own_step(record, read, monkeypatch):
    env = record(Scripted(SPACES["vector"], AutoresetMode.NEXT_STEP), infos=False)
    env.reset()
    for number in range(1, 8):
        with monkeypatch.context() as patch, contextlib.suppress(rolloutd.UnavailableError):
            if number == 3:
                patch.setattr(rolloutd.Writer, "_put_step", mock.Mock(side_effect=rolloutd.UnavailableError("away")))
            env.step(np.arange(COUNT))
    columns = read(env)
    assert columns["t"][columns["actions"] == 0].tolist() == [0, 1, 0, 1, 2]


def test_a_masked_entry_of_an_info_is_none(record, read):
    env = record(Scripted(SPACES["vector"], AutoresetMode.NEXT_STEP))
    env.reset()
    env.unwrapped.odd = {"infos": {"m": np.ma.array([1.5, 2.5, 3.5], mask=SOME)}}
    env.step(np.arange(COUNT))
    assert read(env)["infos"].tolist() == [{"m": None}, {"m": 2.5}, {"m": None}]
