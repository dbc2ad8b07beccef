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


class Earning(gymnasium.Env):
    """Observes (episode, step, 50), and pays 10 + step. It ends after 6 steps, and reuses its observation's array."""

    observation_space = OBSERVATIONS
    action_space = spaces.Box(-2, 2, (1,), np.float32)

    def __init__(self, config=None):
        self.obs = np.float32([0, 0, 50])

    def reset(self, *, seed=None, options=None):
        self.obs[:2] = _draw(), 0
        return self.obs, {"t": 0}

    def step(self, action):
        self.obs[1] += 1
        t = int(self.obs[1])
        return self.obs, 9.0 + t, t == 6, False, {"t": t}


class RandomTurns(MultiAgentEnv):
    """Agents join, wait, earn and leave at random. Each observes (episode, shared step, its number).

    `config["log"]` gives a list, to which the environment adds a dict for each move once the move's outcome is known.
    """

    def __init__(self, config):
        super().__init__()
        self.agents = self.possible_agents = list("abcd")
        self.observation_spaces = dict.fromkeys(self.agents, OBSERVATIONS)
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(3))
        self.observation_space = spaces.Dict(self.observation_spaces)
        self.action_space = spaces.Dict(self.action_spaces)
        self.log, self.chance, self.episodes = config["log"](), config["chance"](), config["episodes"]()

    def _some(self, agents, share):
        return [agent for agent in agents if self.chance.random() < share]

    def _observe(self, agents):
        return {agent: np.float32([self.episode, self.t, "abcd".index(agent)]) for agent in agents}

    def reset(self, *, seed=None, options=None):
        self.episode, self.t, self.length = next(self.episodes), 0, self.chance.randint(2, 14)
        self.moves, self.counts, self.gone = {}, dict.fromkeys(self.agents, 0), set()
        self.obs = self._observe(sorted({"a", *self._some("bc", 0.3)}))
        return self.obs, {agent: {"t": 0} for agent in self.obs}

    def step(self, actions):
        assert actions.keys() == self.obs.keys() - self.gone
        for agent, action in actions.items():
            move = {"agent_id": agent, "t": self.counts[agent], "env_t": self.t, "obs": self.obs[agent].tolist()}
            self.moves[agent] = move | {"actions": int(action), "rewards": 0.0}
            self.counts[agent] += 1
        self.t += 1
        is_over = self.t == self.length
        is_cut = is_over and self.chance.random() < 0.3
        playing = sorted(self.moves)
        # Agent `a` stays to the end, so that the episode goes on until then.
        ending = playing if is_over else self._some([agent for agent in playing if agent != "a"], 0.1)
        if is_over:
            seeing = playing if is_cut else self._some(playing, 0.6)
        else:
            staying = [agent for agent in self.agents if agent not in self.gone and agent not in ending]
            seeing = (self._some(staying, 0.35) or [self.chance.choice(staying)]) + ending
        self.obs = self._observe(seeing)
        earning = sorted({*self._some(playing, 0.4), *(agent for agent in playing if agent in seeing)})
        rewards = {agent: float(self.chance.randint(1, 9)) for agent in earning}
        for agent in playing:
            self.moves[agent]["rewards"] += rewards.get(agent, 0.0)
            if agent in seeing or is_over:
                move = self.moves.pop(agent)
                new_obs = self.obs[agent].tolist() if agent in seeing else move["obs"]
                ends = {"terminateds": agent in ending and not is_cut, "truncateds": is_cut}
                outcome = {"new_obs": new_obs, "new_obs_missing": agent not in seeing, "seen_at": self.t}
                self.log.append(move | ends | outcome)
        self.gone.update(ending)
        terminateds = {"__all__": is_over and not is_cut} | ({} if is_over else dict.fromkeys(ending, True))
        return self.obs, rewards, terminateds, {"__all__": is_cut}, {agent: {"t": self.t} for agent in seeing}
