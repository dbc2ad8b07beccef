"""Same-step autoreset, where a final observation can look like the next first one, or be overwritten by it."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rolloutd
from tests.support.environments import Counting

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")
every_kind = pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
CELL = spaces.Box(0, 9, (1,))


class Walk(gymnasium.Env):
    """Visits the cells of `path`. Its observations are rows of a table that never changes."""

    observation_space, action_space = CELL, spaces.Discrete(1)

    def __init__(self, path):
        self.path, self.table = path, np.arange(10, dtype=np.float32)[:, None]

    def show(self, cell):
        return self.table[cell]

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.show(self.path[0]), {}

    def step(self, action):
        self.count += 1
        return self.show(self.path[self.count]), 0, self.count == len(self.path) - 1, False, {}


class WalkWithGoal(Walk):
    """`reuses` names what it writes to again. The goal is always the same array."""

    observation_space = spaces.Dict({"cell": CELL, "goal": CELL})

    def __init__(self, path, reuses):
        super().__init__(path)
        self.reuses, self.obs = reuses, {"cell": np.zeros(1, np.float32), "goal": self.table[9]}

    def show(self, cell):
        if self.reuses == "array":
            self.obs["cell"][:] = cell
        else:
            self.obs["cell"] = np.float32([cell])
        return self.obs if self.reuses == "dict" else dict(self.obs)


@pytest.fixture
def play(record, read):
    def for_steps(kind, make, steps):
        env = record(kind([make], autoreset_mode="SameStep"))
        env.reset()
        for _ in range(steps):
            env.step([0])
        return read(env)

    return for_steps


@every_kind
def test_a_bandits_constant_observation_is_kept_without_a_word(play, kind):
    columns = play(kind, partial(Walk, [7, 7]), 3)
    assert columns["new_obs"].tolist() == [[7]] * 3
    assert not columns["new_obs_missing"].any()


@every_kind
def test_a_walk_that_ends_where_it_starts_is_kept_and_not_flagged(play, kind):
    with pytest.warns(rolloutd.RecordingWarning, match="stored as it came") as caught:
        columns = play(kind, partial(Walk, [3, 4, 3]), 4)
    assert len(caught) == 1
    assert columns["new_obs"].ravel().tolist() == [4, 3, 4, 3]
    assert not columns["new_obs_missing"].any()


def test_a_final_observation_that_the_reset_has_overwritten_is_flagged_and_kept(play):
    with pytest.warns(rolloutd.RecordingWarning, match="new_obs_missing set; .* return copies"):
        columns = play(SyncVectorEnv, partial(Counting, length=2, reuses=True), 4)
    assert columns["new_obs_missing"].tolist() == [False, True] * 2
    assert columns["new_obs"][1].tolist() == [1, 1, 0]


def test_reuse_in_a_worker_process_cannot_be_proved_and_is_warned_of(play):
    with pytest.warns(rolloutd.RecordingWarning, match="stored as it came; .* return copies"):
        columns = play(AsyncVectorEnv, partial(Counting, length=2, reuses=True), 4)
    assert not columns["new_obs_missing"].any()


@pytest.mark.parametrize("reuses", ["array", "dict"])
def test_a_reused_part_of_an_observation_is_flagged(play, reuses):
    with pytest.warns(rolloutd.RecordingWarning, match="new_obs_missing"):
        columns = play(SyncVectorEnv, partial(WalkWithGoal, [1, 2, 3], reuses), 2)
    assert columns["new_obs_missing"].tolist() == [False, True]


def test_a_shared_constant_is_no_reuse(play):
    columns = play(SyncVectorEnv, partial(WalkWithGoal, [1, 2, 3], None), 2)
    assert columns["new_obs"]["cell"].ravel().tolist() == [2, 3]
    assert not columns["new_obs_missing"].any()
