"""Multi-agent data: by module, and all agents of a step together."""

from collections import Counter

import numpy as np
import pytest

import rolloutd
from rolloutd.dataset.modules import ModuleBatch

# Each agent's module, and the environment steps at which it acts.
AGENTS = {"wolf": ("predator", range(8)), "hare": ("prey", range(5)), "vole": ("prey", range(2, 8))}


def write(daemon, stream, episodes=(0, 1), leave_out=lambda episode, agent, env_t: False):
    with daemon.writer(stream) as writer:
        for episode in episodes:
            for env_t in range(8):
                for agent, (module, life) in AGENTS.items():
                    if env_t in life and not leave_out(episode, agent, env_t):
                        row = {"eps_id": episode, "agent_id": agent, "t": life.index(env_t), "env_t": env_t}
                        writer.append(row | {"rewards": 1, "terminateds": env_t == life[-1]}, module_id=module)
    return daemon.dataset(stream)


@pytest.fixture(scope="module")
def hunt(daemon):
    return write(daemon, "ten/replay-hunt")


def whole_steps(replay, count=2000):
    """How often each step was drawn, having checked that each draw is all rows of one step."""
    draws = [[] for _ in range(count)]
    for batch in replay.sample(count, n_step=2, together=True).values():
        for draw, *row in zip(batch.draws, batch["eps_id"], batch["env_t"], batch["agent_id"], strict=True):
            draws[draw].append(tuple(row))
    for rows in draws:
        episode, env_t, _ = rows[0]
        assert sorted(rows) == [(episode, env_t, agent) for agent in sorted(AGENTS) if env_t in AGENTS[agent][1]]
    return Counter(rows[0][:2] for rows in draws)


def test_batches_come_by_module_and_each_agent_spans_its_own_steps(hunt):
    replay = rolloutd.Replay(hunt)
    batches = replay.sample(200, n_step=3, gamma=1)
    assert isinstance(batches, ModuleBatch)
    assert (list(batches), replay.modules, batches.agent_steps) == (["predator", "prey"], ["predator", "prey"], 400)
    for batch in batches.values():
        left = [len(AGENTS[agent][1]) - t for agent, t in zip(batch["agent_id"], batch["t"], strict=True)]
        assert batch["rewards"].tolist() == np.minimum(left, 3).tolist()
    assert set(replay.windows(50, 6)["prey"]["agent_id"].ravel()) == {"vole"}
    assert list(replay.windows(1, 7)) == ["predator"]


def test_priorities_belong_to_a_module(hunt):
    replay = rolloutd.Replay(hunt, alpha=1)
    replay.update_priorities([3], [1e12], module_id="prey")
    batches = replay.sample(300)
    assert (set(batches["prey"].ids), set(batches["predator"].ids)) == ({3}, set(replay.ids["predator"]))
    with pytest.raises(rolloutd.UsageError, match="give a module_id of"):
        replay.update_priorities([3], [1])


def test_steps_are_drawn_whole_and_evenly_however_many_agents_they_have(hunt):
    counts = whole_steps(rolloutd.Replay(hunt), 4000)
    assert len(counts) == 16
    assert all(abs(count - 250) < 5 * 250**0.5 for count in counts.values())


def test_one_module_gives_plain_batches_of_its_agents_together(hunt):
    batch = rolloutd.Replay(hunt["prey"]).sample(50, together=True)
    assert np.bincount(batch.draws)[batch.draws].tolist() == [2 if 2 <= t < 5 else 1 for t in batch["env_t"]]


def test_steps_that_one_module_has_evicted_are_not_drawn(hunt):
    assert set(whole_steps(rolloutd.Replay(hunt, capacity=8))) == {(1, env_t) for env_t in range(3, 8)}


def test_steps_are_drawn_only_once_their_last_row_has_come(daemon, stream):
    def is_late(episode, agent, env_t):
        return [agent == "hare" and env_t == 3, agent == "wolf" and env_t > 5, agent == "wolf"][episode]

    replay = rolloutd.Replay(write(daemon, stream, (0, 1, 2), is_late))
    assert set(whole_steps(replay)) == {(0, t) for t in range(8) if t != 3} | {(1, t) for t in range(6)}
    assert replay.sample(2000, together="partial").env_steps == 24
    for _ in range(20):
        assert replay.sample(1, n_step=2, together="partial").env_steps == 1
    write(daemon, stream, (0, 1, 2), lambda *row: not is_late(*row))
    replay.refresh()
    assert len(whole_steps(replay)) == 24
