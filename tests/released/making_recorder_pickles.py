"""Makes the recorders' pickles in `v1_pickles/`. Import this module and call `main()`, with version 1 on the path."""

import pickle

from gymnasium import Env
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import rolloutd
from tests.released.making_pickles import PICKLES, SOCKET


class Solo(Env):
    observation_space = action_space = Discrete(9)

    def reset(self, seed=None, options=None):
        return 1, {}

    def step(self, action):
        return 2, 0.5, True, False, {}


class Duo(ParallelEnv):
    metadata, render_mode = {"name": "duo"}, None
    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return Solo.observation_space

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._each(1), self._each({})

    def step(self, actions):
        self.agents = []
        return tuple(map(self._each, (2, 0.5, True, False, {})))

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)


def main():
    objects = {"rllib_callback": rolloutd.rllib.RecordingCallback("s", address=SOCKET, metadata={"seed": 7})}
    for name, env in {"env": Solo(), "parallel_env": Duo(), "aec_env": parallel_to_aec(Duo())}.items():
        objects[f"recorded_{name}"] = recorded = rolloutd.record(env, "s", address=SOCKET)
        recorded.reset()
    for name, value in objects.items():
        (PICKLES / f"{name}.pickle").write_bytes(pickle.dumps(value))
