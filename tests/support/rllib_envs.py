"""Environments for RLlib whose observations say where they came from, so that each row can be checked by itself."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv

OBSERVATIONS = spaces.Box(0, 1 << 24, (3,), np.float32)


def _draw():
    return int.from_bytes(os.urandom(3))


class Counting(gymnasium.Env):
    """Observes (episode, step, last action). An even episode terminates after 7 steps, an odd one is cut after 12."""

    observation_space = OBSERVATIONS
    action_space = spaces.Discrete(3)

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = _draw(), 0
        return np.float32([self.episode, 0, 0]), {"start": True}

    def step(self, action):
        self.t += 1
        ends = self.episode % 2 == 0 and self.t == 7, self.t == 12
        return np.float32([self.episode, self.t, action]), self.t / 2, *ends, {"t": self.t}


class Turns(MultiAgentEnv):
    """Each agent observes (episode, shared step, 100 x its number + its own step) in its `TURNS`, and then acts.

    At step 12 the episode ends, with a last observation for all but `slow`. `brief` has left at step 4.
    """

    TURNS = (("steady", range(13)), ("slow", range(0, 12, 3)), ("late", range(6, 13, 2)), ("brief", range(5)))

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = [agent for agent, _ in self.TURNS]
        self.observation_spaces = dict.fromkeys(self.agents, OBSERVATIONS)
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(3))
        self.observation_space, self.action_space = (
            spaces.Dict(self.observation_spaces),
            spaces.Dict(self.action_spaces),
        )

    def _observe(self):
        due = [(agent, 100 * n + turns.index(self.t)) for n, (agent, turns) in enumerate(self.TURNS) if self.t in turns]
        return {agent: np.float32([self.episode, self.t, own]) for agent, own in due}

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = _draw(), 0
        return self._observe(), {}

    def step(self, actions):
        self.t += 1
        obs = self._observe()
        ends = {"__all__": self.t == 12} | ({"brief": True} if self.t == 4 else {})
        return obs, dict.fromkeys(obs, 1.0), ends, {"__all__": False}, {}
