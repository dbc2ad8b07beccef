"""Environments whose every value tells where it came from, and logs to hold recordings against."""

import copy

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.samples import assert_same

COLUMNS = ["obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "eps_id", "t", "new_obs_missing"]
INFO_COLUMNS = ["infos", "reset_infos"]
NESTED = spaces.Dict(
    {
        "box": spaces.Box(-1, 1, (2, 2)),
        "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
        "one_of": spaces.OneOf([spaces.Box(0, 1, (2,)), spaces.Text(3)]),
        "pair": spaces.Tuple([spaces.Discrete(5, start=1), spaces.Text(4)]),
        "sequence": spaces.Sequence(spaces.Discrete(4)),
        "stacked": spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
        "text": spaces.Text(6),
    }
)


class Counting(gymnasium.Env):
    """Observes [name, episode, step]. Even episodes terminate after `length` steps, and odd ones are truncated."""

    observation_space = spaces.Box(-1, 1e6, (3,), np.float32)
    action_space = spaces.Discrete(100)

    def __init__(self, name=1, length=3, reuses=False):
        self.name, self.length, self.reuses = name, length, reuses
        self.episode, self.count = -1, 0
        self._obs, self._info = np.zeros(3, np.float32), {}

    def _show(self, info):
        if not self.reuses:
            self._obs, self._info = np.zeros(3, np.float32), {}
        self._obs[:] = self.name, self.episode, self.count
        self._info.clear()
        self._info.update(info)
        return self._obs, self._info

    def reset(self, *, seed=None, options=None):
        self.episode, self.count = self.episode + 1, 0
        return self._show({"began": self.episode, "nested": {"name": f"env {self.name}"}})

    def step(self, action):
        if action == 99:
            raise RuntimeError("an illegal move")
        self.count += 1
        is_over, is_odd = self.count >= self.length, self.episode % 2 == 1
        last = {"nested": {"score": 0.5, 7: np.arange(2)}, "_private": True} if is_over else {}
        obs, info = self._show({"count": self.count} | last)
        return obs, 0 if self.count == 1 else action / 2, is_over and not is_odd, is_over and is_odd, info


class Sampling(gymnasium.Env):
    """Observes samples of its space for two steps an episode."""

    def __init__(self, space=NESTED, seed=0):
        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)
        self.observation_space.seed(seed)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.count += 1
        return self.observation_space.sample(), 1.0, self.count == 2, False, {}


class Logged(gymnasium.Wrapper):
    """Keeps what one environment really did, beneath whatever vectorises and records it."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, **arguments):
        result = self.env.reset(**arguments)
        self._obs, self._reset_info = copy.deepcopy(result)
        self.log.append([])
        return result

    def step(self, action):
        taken = copy.deepcopy(action)
        result = self.env.step(action)
        obs, reward, terminated, truncated, info = copy.deepcopy(result)
        row = {"obs": self._obs, "actions": taken, "rewards": float(reward), "new_obs": obs}
        row |= {"terminateds": terminated, "truncateds": truncated, "t": len(self.log[-1]), "new_obs_missing": False}
        self.log[-1].append(row | {"infos": info, "reset_infos": self._reset_info})
        self._obs, self._reset_info = obs, {}
        return result


def plain(value):
    """Lists, dicts and Python's numbers, in which rows can be compared whatever held them."""
    if isinstance(value, dict):
        return {key: plain(value[key]) for key in sorted(value, key=repr)}
    if isinstance(value, np.ndarray) and value.size > 1000:
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def _row(column, index):
    if isinstance(column, dict):
        return {key: _row(item, index) for key, item in column.items()}
    return tuple(_row(item, index) for item in column) if isinstance(column, tuple) else column[index]


def episodes_of(columns):
    """The rows of each episode, in the order in which they are stored."""
    episodes = {}
    for index, episode_id in enumerate(columns["eps_id"].tolist()):
        episodes.setdefault(episode_id, []).append(_row(columns, index))
    return list(episodes.values())


def assert_logged(columns, logs, ignore=()):
    """`columns` holds exactly the episodes of `logs`, which has the `log` of each environment."""
    names = [name for name in COLUMNS + INFO_COLUMNS if name not in ("eps_id", *ignore)]

    def ordered(episodes):
        return sorted(([plain({name: row[name] for name in names}) for row in rows] for rows in episodes), key=repr)

    expected = ordered(rows for log in logs for rows in log if rows)
    assert expected
    assert_same(ordered(episodes_of(columns)), expected)


class Fleet(gymnasium.Env):
    """`Counting` environments in a simulator's own batch. `reset` takes indices under `option`.

    It writes each result into the array that it gave the last time, as simulators do with their tensors.
    """

    single_observation_space, single_action_space = Counting.observation_space, Counting.action_space

    def __init__(self, lengths=(2, 3, 5), option="env_idx", convert=np.asarray):
        self.members = [Logged(Counting(name, length)) for name, length in enumerate(lengths, 1)]
        self.num_envs, self.option, self.convert = len(lengths), option, convert
        self.observation_space = gymnasium.vector.utils.batch_space(Counting.observation_space, self.num_envs)
        self.action_space = gymnasium.vector.utils.batch_space(Counting.action_space, self.num_envs)
        self.cells = np.zeros((self.num_envs, 3), np.float32)

    @property
    def logs(self):
        return [member.log for member in self.members]

    def counts(self):
        return self.convert(self.cells[:, 2].astype(int))

    def restart(self, indices):
        for index in range(self.num_envs) if indices is None else indices:
            self.cells[int(index)] = self.members[int(index)].reset()[0]

    def advance(self, actions):
        results = [member.step(int(action)) for member, action in zip(self.members, actions, strict=True)]
        self.cells[:], rewards, terminated, truncated, _ = zip(*results, strict=True)
        return map(self.convert, (np.float32(rewards), np.array(terminated), np.array(truncated)))

    def reset(self, *, seed=None, options=None):
        self.restart((options or {}).get(self.option))
        return self.convert(self.cells), {}

    def step(self, actions):
        results = self.advance(actions)
        return self.convert(self.cells), *results, {"count": self.counts()}
