"""Random environments, loose with their types, and columns that change: each value comes back exact, or was told of."""

import copy
import random
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import rolloutd
from rolloutd.columns import trees

STEPS = 40
EXTRAS = {"value", "count", "note"}
# These stay the same in all runs of a stream, and the others are drawn anew for each.
SPACE_HABITS = ["dict", "wrong shape", "unused key"]
LOOP_HABITS = ["odd actions", "infos", "extras", "misfits", "wide obs", "list obs", "odd rewards"]
# gymnasium's own vector environments refuse these, or change the values before the recorder sees them.
NOT_UNDER_GYMNASIUM = {"wrong shape", "unused key", "wide obs", "list obs", "odd rewards"}


class Sloppy(gymnasium.Env):
    """It logs each step as it gave it. An observation's first number is the step's own, which finds its row."""

    def __init__(self, habits, seed, member):
        self.habits, self.rng, self.log = habits, random.Random(f"{seed}/{member}"), {}
        self.count, self.extras = 1000 * member, {}
        box = Box(-np.inf, np.inf, (4,) if "wrong shape" in habits else (3,))
        unused = {"never": Box(0, 1, (1,))} if "unused key" in habits else {}
        self.observation_space = Dict(x=box, k=Discrete(5), **unused) if "dict" in habits else box
        self.action_space = Box(-1, 1, (1,))

    def observe(self):
        self.count += 1
        is_wide = "wide obs" in self.habits and self.rng.random() < 0.3
        x = np.array([self.count, self.rng.random(), self.rng.random()], np.float64 if is_wide else np.float32)
        x = x.tolist() if "list obs" in self.habits and self.rng.random() < 0.3 else x
        self.obs = {"x": x, "k": self.rng.randrange(5)} if "dict" in self.habits else x
        return self.obs

    def reset(self, *, seed=None, options=None):
        self.episode = self.count
        return self.observe(), {}

    def step(self, action, ended=None):
        rng, before = self.rng, self.obs
        forms = [float, np.float32, lambda r: int(9 * r), lambda r: np.array([r])]
        reward = rng.choice(forms if "odd rewards" in self.habits else forms[:1])(rng.random())
        ended = rng.random() < 0.15 if ended is None else ended
        info = {"k": rng.choice([0.25, rng.random()])} if "infos" in self.habits and rng.random() < 0.5 else {}
        self.observe()
        self.log[self.count] = {
            "obs": before,
            "actions": np.array(action),
            "rewards": copy.copy(reward),
            "new_obs": self.obs,
            "terminateds": ended,
            "infos": info,
            "extras": self.extras,
            "episode": self.episode,
        }
        return self.obs, reward, ended, False, info


class Batch(gymnasium.Env):
    """A simulator with its own batching, which resets only when it is told to."""

    def __init__(self, bases):
        self.bases, self.num_envs, self.metadata = bases, len(bases), {"autoreset_mode": "Disabled"}
        self.single_observation_space, self.single_action_space = bases[0].observation_space, bases[0].action_space

    def observe(self):
        return trees.map(lambda *parts: np.stack(parts), *(base.obs for base in self.bases))

    def reset(self, *, seed=None, options=None):
        for index in options["env_idx"] if options else range(self.num_envs):
            self.bases[index].reset()
        return self.observe(), {}

    def step(self, actions):
        _, rewards, ended, cut, infos = zip(*map(Sloppy.step, self.bases, actions), strict=True)
        return self.observe(), list(rewards), np.array(ended), np.array(cut), list(infos)


class Team(ParallelEnv):
    def __init__(self, bases):
        self.bases = {f"agent_{index}": base for index, base in enumerate(bases)}
        self.possible_agents, self.metadata, self.render_mode = list(self.bases), {"name": "team"}, None

    def observation_space(self, agent):
        return self.bases[agent].observation_space

    def action_space(self, agent):
        return self.bases[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.bases)
        return self.by_agent([base.reset() for base in self.bases.values()])

    def step(self, actions):
        ended = self.bases["agent_0"].rng.random() < 0.15
        self.agents = [] if ended else self.agents
        return self.by_agent([base.step(actions[agent], ended) for agent, base in self.bases.items()])

    def by_agent(self, results):
        return tuple(dict(zip(self.bases, part, strict=True)) for part in zip(*results, strict=True))


def draw_action(rng, habits):
    forms = [lambda a: np.float32([a]), lambda a: np.array([a]), lambda a: [a], lambda a: [round(a)]]
    return rng.choice(forms if "odd actions" in habits else forms[:1])(rng.uniform(-1, 1))


def draw_extras(rng, habits):
    choices = {
        "value": [np.float32(0.5), rng.random(), None, 3],
        "count": [np.uint8(200), np.int16(-300), 2**40],
        "note": ["text", ""],
    }
    if "misfits" in habits:
        choices["count"] += [0.5, "many"]
        choices["note"] += [np.zeros(2)]
    drawn = {name: rng.choice(values) for name, values in choices.items() if "extras" in habits and rng.random() < 0.4}
    # A column that begins as a Python integer is int64, which no float can join.
    return drawn | ({"value": 3.0} if type(drawn.get("value")) is int else {})


def same(stored, given):
    if isinstance(given, dict):
        return stored.keys() == given.keys() and all(same(stored[key], given[key]) for key in given)
    return np.ravel(stored).tolist() == np.ravel(given).tolist()


def add_extras(env, rng, bases):
    extras = draw_extras(rng, bases[0].habits)
    if hasattr(env, "num_envs"):
        env.add(**{name: [value] * env.num_envs for name, value in extras.items()})
    else:
        env.add(**extras)
    for base in bases:
        base.extras = extras
    return [draw_action(rng, base.habits) for base in bases]


def step_single(env, rng, bases):
    if env.step(*add_extras(env, rng, bases))[2]:
        env.reset()


def step_vector(env, rng, bases):
    env.step(add_extras(env, rng, bases))


def step_batch(env, rng, bases):
    if (ended := env.step(add_extras(env, rng, bases))[2]).any():
        env.reset(options={"env_idx": np.flatnonzero(ended)})


def step_parallel(env, rng, bases):
    env.step(dict(zip(env.agents, add_extras(env, rng, bases), strict=True)))
    if not env.agents:
        env.reset()


def step_turns(env, rng, bases):
    for base in bases:
        env.step(*add_extras(env, rng, [base]))
    if all(env.terminations.values()):
        for _ in bases:
            env.step(None)
        env.reset()


def vectorised(mode):
    return lambda bases: gymnasium.vector.SyncVectorEnv([lambda b=b: b for b in bases], autoreset_mode=mode)


KINDS = {
    "single": (1, lambda bases: bases[0], step_single),
    "next step": (3, vectorised("NextStep"), step_vector),
    "same step": (3, vectorised("SameStep"), step_vector),
    "batch": (3, Batch, step_batch),
    "parallel": (2, Team, step_parallel),
    "turns": (2, lambda bases: parallel_to_aec(Team(bases)), step_turns),
}


def number_of(obs):
    return int((obs["x"] if isinstance(obs, dict) else obs)[0])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", KINDS)
def test_each_value_comes_back_exact_or_was_warned_of(daemon, stream, record, kind, seed):
    rng, (size, make, step) = random.Random(f"{kind}/{seed}"), KINDS[kind]
    impossible = NOT_UNDER_GYMNASIUM if step is step_vector else set()
    options = {"module_of": lambda agent: "team"} if size == 2 else {}
    spaces = {habit for habit in SPACE_HABITS if rng.random() < 0.4}
    log, dropped, may_lose = {}, 0, False
    for run in range(3):
        habits = (spaces | {habit for habit in LOOP_HABITS if rng.random() < 0.5}) - impossible
        bases = [Sloppy(habits, seed, 3 * run + member) for member in range(size)]
        # A misfit may also give its column a type that the sound values of a later run do not have.
        may_lose |= {"extras", "misfits"} <= habits
        with warnings.catch_warnings(record=True, action="always") as said:
            env = record(make(bases), evolve=True, on_error="warn" if may_lose else "raise", **options)
            env.reset()
            for _ in range(STEPS):
                step(env, rng, bases)
            env.close(publish=rng.random() < 0.5)
        told = [str(each.message) for each in said if each.category is rolloutd.RecordingWarning]
        assert any(f" {env.writer.dropped} samples were dropped" in text for text in told) == bool(env.writer.dropped)
        dropped += env.writer.dropped
        log |= {number: logged for base in bases for number, logged in base.log.items()}

    dataset = daemon.dataset(stream)
    dataset = dataset["team"] if options else dataset
    rows, ids = dataset.read(), {}
    for index in range(len(dataset)):
        row = trees.map(lambda column, index=index: column[index], rows)
        logged = log.pop(number_of(row["new_obs"]))
        ids[logged.pop("episode")] = row["eps_id"]
        extras = dict.fromkeys(rows.keys() & EXTRAS) | logged.pop("extras")
        for name, given in (logged | extras).items():
            assert same(row[name], given), (name, row[name], given)
    assert len(log) == dropped
    assert all(lost["extras"].keys() & {"count", "note"} for lost in log.values()), "only a misfit costs a row"
    holed = {ids[lost["episode"]] for lost in log.values() if lost["episode"] in ids}
    assert {episode.id for episode in dataset.episodes(["t"]) if episode.has_holes} >= holed
    assert len(dataset.dropped) <= len({lost["episode"] for lost in log.values()})
