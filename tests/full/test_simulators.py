"""Small environments with the interfaces of Isaac Lab and ManiSkill, which give PyTorch's CPU tensors.

The recorder knows a simulator by the package of its class, so these classes claim the simulators' modules.
"""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from tensordict import TensorDict

import rolloutd
from tests.support.environments import INFO_COLUMNS, Counting, Fleet, assert_logged, episodes_of

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")


class IsaacLab(Fleet):
    """It resets within `step`, and gives the same `extras` each time, in which old entries stay."""

    __module__ = "isaaclab.envs"
    single_observation_space = Dict(policy=Counting.observation_space)
    episode_length_buf = property(Fleet.counts)

    def __init__(self, gives_finals=True, group=dict):
        super().__init__(convert=torch.from_numpy)
        self.gives_finals, self.group, self.extras = gives_finals, group, {}

    def observe(self):
        return self.group({"policy": self.convert(self.cells)})

    def reset(self, seed=None, env_ids=None, options=None):
        self.restart(env_ids)
        return self.observe(), self.extras

    def step(self, actions):
        rewards, terminated, truncated = self.advance(actions)
        self.extras["count"] = self.counts()
        if len(ended := (terminated | truncated).nonzero()[:, 0]):
            if self.gives_finals:
                self.extras["final_obs"] = self.group({"policy": torch.tensor(self.cells)})
            self.extras["log"] = {"ended": len(ended)}
            self.restart(ended)
        return self.observe(), rewards, terminated, truncated, self.extras


class ManiSkill(Fleet):
    """It never resets itself, whatever its metadata says."""

    __module__ = "mani_skill.envs"
    elapsed_steps = property(Fleet.counts)

    def __init__(self, lengths=(2, 3, 5)):
        super().__init__(lengths, convert=torch.from_numpy)
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}

    def reset(self, seed=None, options=None):
        return super().reset(options=options)[0], {"count": self.counts(), "reconfigure": False}


class ManiSkillVector(gymnasium.vector.VectorEnv):
    """When any member ends, the step's whole info moves into `final_info`."""

    def __init__(self, base, auto_reset):
        self.base, self.auto_reset, self.reset = base, auto_reset, base.reset
        for name in ("num_envs", "metadata", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(base, name))

    @property
    def unwrapped(self):
        return self.base

    def step(self, actions):
        obs, rewards, terminated, truncated, info = self.base.step(actions)
        if self.auto_reset and (done := terminated | truncated).any():
            finals = {"final_observation": obs.clone(), "final_info": info}
            obs, info = self.reset(options={"env_idx": done.nonzero()[:, 0]})
            info |= finals | dict.fromkeys(["_final_observation", "_final_info", "_count"], done)
        return obs, rewards, terminated, truncated, info


def play(env, steps, resets=False):
    for number in range(steps):
        env.add(value=torch.ones(env.num_envs, requires_grad=True))
        _, _, terminated, truncated, _ = env.step(torch.arange(env.num_envs) + number)
        if resets and (done := terminated | truncated).any():
            env.reset(options={"env_idx": done.nonzero()[:, 0]})


def ungrouped(columns):
    return columns | {name: columns[name]["policy"] for name in ("obs", "new_obs")}


@pytest.mark.parametrize("group", [dict, lambda obs: TensorDict(obs, [3])], ids=["dict", "TensorDict"])
def test_isaac_lab_is_recorded_as_it_ran(record, read, group):
    env = record(simulator := IsaacLab(group=group))
    assert env.reset()[0]["policy"].data_ptr() == simulator.cells.ctypes.data
    play(env, 7)
    env.reset(env_ids=torch.tensor([2]))
    play(env, 4)
    columns = ungrouped(read(env))
    assert_logged(columns, simulator.logs, ignore=INFO_COLUMNS)
    assert [info["count"] for info in columns["infos"]] == (columns["t"] + 1).tolist()
    assert all("log" in info for info in columns["infos"][columns["terminateds"]])
    assert not any("final_obs" in info for name in INFO_COLUMNS for info in columns[name])


def test_a_final_observation_that_isaac_lab_does_not_give_is_flagged(record, read):
    env = record(gymnasium.wrappers.OrderEnforcing(simulator := IsaacLab(gives_finals=False)))
    env.reset()
    with pytest.warns(rolloutd.RecordingWarning, match="compute_final_obs"):
        play(env, 7)
    columns = ungrouped(read(env))
    assert (columns["new_obs_missing"] == columns["terminateds"] | columns["truncateds"]).all()
    assert_logged(columns, simulator.logs, ignore=[*INFO_COLUMNS, "new_obs", "new_obs_missing"])


def test_a_reset_beneath_the_recorder_is_noticed_and_spoils_no_row(record, read):
    env = record(IsaacLab())
    env.reset()
    play(env, 1)
    env.unwrapped.reset(env_ids=[2])
    with pytest.warns(rolloutd.RecordingWarning) as caught:
        play(env, 7)
    assert "reset without the recorder" in str(caught[0].message)
    columns = ungrouped(read(env))
    assert (columns["new_obs"] - columns["obs"] == [0, 0, 1]).all()
    assert columns["obs"][columns["obs"][:, 0] == 3, 1:].tolist() == [[0, 0], [2, 0], [2, 1]]


@pytest.mark.parametrize("auto_reset", [None, False, True], ids=["bare", "vector", "vector that resets"])
def test_maniskill_is_recorded_as_it_ran(record, read, auto_reset):
    simulator = ManiSkill()
    env = record(simulator if auto_reset is None else ManiSkillVector(simulator, auto_reset))
    env.reset()
    play(env, 11, resets=not auto_reset)
    columns = read(env)
    assert_logged(columns, simulator.logs, ignore=INFO_COLUMNS)
    assert list(columns["infos"]) == [{"count": t + 1} for t in columns["t"]]
    assert list(columns["reset_infos"]) == [{} if t else {"count": 0, "reconfigure": False} for t in columns["t"]]


class Arm(ManiSkill):
    __module__ = ManiSkill.__module__
    single_action_space = Box(-1, 1, (2,))

    def step(self, actions):
        return super().step([0])


def test_a_batch_of_one_takes_its_action_with_or_without_the_batch_dimension(record, read):
    env = record(Arm([5]))
    env.reset()
    env.step(np.float32([0.5, 1]))
    env.step(torch.tensor([[0.25, 0]]))
    assert read(env)["actions"].tolist() == [[0.5, 1], [0.25, 0]]


def test_a_batch_of_one_that_a_wrapper_has_unbatched_is_a_plain_environment(record, read):
    class Unbatched(gymnasium.Wrapper):
        observation_space, action_space = Counting.observation_space, Counting.action_space

        def reset(self, **arguments):
            return self.env.reset()[0][0], {}

        def step(self, action):
            return *(part[0] for part in self.env.step([action])[:4]), {}

    env = record(Unbatched(ManiSkill([2])))
    env.reset()
    env.step(1)
    env.step(1)
    [rows] = episodes_of(read(env))
    assert [(row["eps_id"], row["terminateds"]) for row in rows] == [(env.episode_id, False), (env.episode_id, True)]
