"""Environments whose actions are not in [-1, 1], with experts whose actions a trained policy must repeat."""

import gymnasium
import numpy as np
from gymnasium import spaces

import rolloutd

SPACES = {"observation_space": spaces.Box(-1, 1, (2,)), "action_space": spaces.Box(0, 10, (1,))}
TARGETS = {-1: 3.5, 1: 9.0}


class Dial(gymnasium.Env):
    """Shows a cue at each step, which says where the dial belongs. `moves` has each cue with its action."""

    observation_space, action_space = SPACES.values()
    STEPS = 4

    def __init__(self, config=None):
        self.moves = []

    def _look(self):
        self.cue = int(self.np_random.choice(list(TARGETS)))
        return np.float32([self.cue, self.t / self.STEPS])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._look(), {}

    def step(self, action):
        self.moves.append((self.cue, float(action[0])))
        self.t, reward = self.t + 1, -abs(float(action[0]) - TARGETS[self.cue])
        return self._look(), reward, self.t == self.STEPS, False, {}


class HiddenDial(Dial):
    """Shows its one cue only at the first step, so a policy needs memory."""

    def _look(self):
        return super()._look() if self.t == 0 else np.float32([0, self.t / self.STEPS])


def demonstrate(daemon, stream, kind=Dial, episodes=480):
    """The folder of an expert's episodes. The environments have no spec, and their rows are interleaved."""
    rng = np.random.default_rng(0)
    lanes = gymnasium.vector.SyncVectorEnv([kind] * 16, autoreset_mode="SameStep")
    env = rolloutd.record(lanes, stream, address=daemon.address)
    env.reset(seed=0)
    for _ in range(episodes // 16 * kind.STEPS):
        env.step(np.float32([[rng.normal(TARGETS[lane.cue], 0.2)] for lane in lanes.envs]))
    env.close()
    daemon.publish(stream)
    return daemon.output / stream


def write_actions(daemon, stream, actions, number=0, *, metadata=None, columns=(), **options):
    """The folder of a stream, to which one run has added one episode with these actions."""
    steps = np.arange(len(actions))
    seen = np.zeros((len(actions) + 1, 2), np.float32)
    with daemon.writer(stream, metadata=metadata or {}, **SPACES | options) as writer:
        writer.write(
            {
                "obs": seen[:-1],
                "actions": np.float32(actions).reshape(-1, 1),
                "rewards": np.zeros(len(actions)),
                "new_obs": seen[1:],
                "terminateds": steps == steps[-1],
                "truncateds": steps < 0,
                "eps_id": np.full(len(actions), number),
                "t": steps,
            }
            | dict(columns)
        )
        writer.publish()
    return daemon.output / stream
