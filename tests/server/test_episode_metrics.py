import gymnasium as gym
import numpy as np
import pytest

import rolloutd
from tests.support.daemons import patched

NAMES = ("episodes", "measured_episodes", "episode_steps", "episode_gains", "episode_losses")


def counts(daemon, stream):
    return [daemon.metric(f"rolloutd_{name}_total", stream=stream) for name in NAMES]


def episode(number, rewards, ends=True):
    last = len(rewards) - 1 if ends else None
    return [{"eps_id": number, "t": t, "rewards": float(r), "terminateds": t == last} for t, r in enumerate(rewards)]


def send(daemon, stream, rows, batch=1000, **options):
    with daemon.writer(stream) as writer:
        for number, row in enumerate(rows, 1):
            writer.append(row, **options)
            if number % batch == 0:
                writer.flush()


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 7, 1000])
@pytest.mark.parametrize("form", ["in order", "interleaved", "text ids", "agents", "no t", "no eps_id", "neither"])
def test_counts_match_a_plain_sum(daemon, stream, form, batch):
    rng = np.random.default_rng(batch)
    rewards = [rng.integers(-3, 4, rng.integers(1, 9)) for _ in range(12)]
    rows = [row for number, own in enumerate(rewards) for row in episode(2**62 + number, own)]
    rows += episode(5, [100, 100], ends=False)
    if form in ("interleaved", "text ids", "agents", "no t"):
        rows.sort(key=lambda row: row["t"])
    for row in rows:
        if form == "text ids":
            row["eps_id"] = str(row["eps_id"])
        if form == "agents":
            row["eps_id"], row["agent_id"] = row["eps_id"] // 3, f"agent {row['eps_id'] % 3}"
        for name in {"no t": ["t"], "no eps_id": ["eps_id"], "neither": ["t", "eps_id"]}.get(form, []):
            del row[name]
    send(daemon, stream, rows, batch)
    returns = [int(own.sum()) for own in rewards]
    gains, losses = sum(r for r in returns if r > 0), -sum(r for r in returns if r < 0)
    assert counts(daemon, stream) == [12, 12, sum(map(len, rewards)), gains, losses]


def test_a_vector_env_matches_its_dataset(daemon, record, stream):
    env = record(gym.make_vec("CartPole-v1", 4, vectorization_mode="sync"))
    env.reset(seed=0)
    for _ in range(200):
        env.step(np.ones(4, int))
    env.close()
    lengths = [len(e["t"]) for e in daemon.dataset(stream).episodes() if e["terminateds"][-1]]
    assert counts(daemon, stream) == [len(lengths), len(lengths), sum(lengths), sum(lengths), 0]


def test_what_cannot_be_measured_ends_and_spoils_no_sum(daemon, stream):
    odd = [*episode(1, [np.nan]), *episode(2, [1e308, 1e308]), *episode(3, [np.inf, -np.inf]), *episode(4, [9, 9])[1:]]
    send(daemon, stream, odd + episode(5, [1, 2]))
    assert counts(daemon, stream) == [5, 1, 2, 3, 0]
    send(daemon, f"{stream}-bare", [{"truncateds": n == 2, "rewards": "high"} for n in range(3)])
    assert counts(daemon, f"{stream}-bare") == [1, 0, 0, 0, 0]


def test_unfinished_episodes_are_forgotten_past_a_bound_and_never_mismeasured(make_daemon):
    daemon = make_daemon().start(command=patched("from rolloutd.server.observe import episodes; episodes.MAX_OPEN = 3"))
    first, second = zip(*(episode(number, [1, 10]) for number in range(5)), strict=True)
    send(daemon, "s", first)
    assert counts(daemon, "s") == [0] * 5
    send(daemon, "s", second)
    assert counts(daemon, "s") == [5, 3, 6, 33, 0]


def test_raw_bytes_are_the_same_sparse_or_full_and_workers_are_counted(daemon, stream):
    obs = np.zeros((11, 1000), np.uint8)
    for name in (f"ten/{stream}", f"sparse/{stream}"):
        with rolloutd.Writer(name, daemon.address) as writer:
            writer.write({"obs": obs[:-1], "new_obs": obs[1:]})
            writer.publish()
        assert daemon.metric("rolloutd_published_raw_bytes_total", stream=name) == 10 * (2000 + 16)
    assert daemon.metric("rolloutd_worker_busy_seconds_total", pool="encode") > 0


_GATED = """
    import os, time
    from rolloutd.server.observe import episodes
    from rolloutd.server import shared
    shared._LEAST_FOR_EPISODES, count = 0, episodes.EpisodeCounter._count
    def gated(*arguments):
        while not os.path.exists({gate!r}):
            time.sleep(0.01)
        count(*arguments)
    episodes.EpisodeCounter._count = gated
"""


def test_counting_that_hangs_holds_up_no_writer_and_says_what_it_left_out(make_daemon, tmp_path):
    daemon = make_daemon(max_memory="1MiB").start(command=patched(_GATED.format(gate=str(tmp_path / "gate"))))
    with daemon.writer("s") as writer:
        for start in range(0, 50_000, 5000):
            writer.write({"eps_id": np.arange(start, start + 5000), "terminateds": np.ones(5000, bool)})
            writer.flush()
    assert len(daemon.dataset("s")) == 50_000
    (tmp_path / "gate").touch()
    counted, left_out = counts(daemon, "s")[0], daemon.metric("rolloutd_uncounted_samples_total", stream="s")
    assert left_out > 0
    assert counted + left_out == 50_000
    assert daemon.log.count("the episode metrics cannot keep up") == 1


def test_an_episode_is_counted_in_order_across_a_change_of_layout(daemon, stream):
    def step(number, t, reward):
        return {"eps_id": number, "t": t, "rewards": reward, "terminateds": t == 1}

    with daemon.writer(stream, evolve=True) as late, daemon.writer(stream, evolve=True) as early:
        late.append(step(1, 0, np.float32(1))), late.append(step(1, 1, np.float32(1))), late.flush()
        assert counts(daemon, stream)[0] == 1
        # Rows of the wide layout wait before and after this writer's last row of the narrow one.
        early.append(step(2, 0, 0.1)), early.flush()
        late.append(step(3, 0, np.float32(2))), late.flush()
        late.append(step(3, 1, 0.1)), late.flush()
    assert counts(daemon, stream) == [2, 2, 4, pytest.approx(4.1), 0]
