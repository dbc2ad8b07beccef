"""Real environments in processes of their own, against logs that they keep without rolloutd."""

import subprocess
import sys

import duckdb
import numpy as np
import polars as pl
import pytest

import rolloutd
from tests.support.daemons import Daemon
from tests.support.samples import assert_same

# Each environment's seeds, which are one process each, and the steps that each takes.
PLAYS = {"CartPole-v1": ([0, 1, 2, 3], 700), "ALE/Pong-v5": ([4, 5], 130)}
ROWS_PER_FILE = 100

PLAYER = """
import sys
import gymnasium, numpy as np, rolloutd

name, seed, steps, address, path = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:]
env = gymnasium.make(f"ale_py:{name}" if name.startswith("ALE/") else name, max_episode_steps=40)
env = rolloutd.record(env, name, address=address, metadata={"seed": seed})
env.action_space.seed(seed)
obs, t, log = env.reset(seed=seed)[0].copy(), 0, []
# All players start together, once the test closes their input.
print(flush=True)
sys.stdin.read()
for _ in range(steps):
    action = env.action_space.sample()
    new_obs, reward, terminated, truncated, _ = env.step(action)
    log.append((obs, action, reward, new_obs.copy(), terminated, truncated, t))
    obs, t = (env.reset()[0].copy(), 0) if terminated or truncated else (new_obs.copy(), t + 1)
env.close()
names = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "t")
np.savez(path, **{name: np.array(column) for name, column in zip(names, zip(*log))})
"""


def record_all(root):
    """For each environment, its folder and each process's log by the `run_id` of its rows."""
    daemon = Daemon(root, output={"max_num_samples_per_file": ROWS_PER_FILE})
    players = []
    try:
        daemon.start()
        for name, (seeds, steps) in PLAYS.items():
            for seed in seeds:
                argv = [sys.executable, "-c", PLAYER, name, str(seed), str(steps), daemon.address, root / f"{seed}.npz"]
                players.append(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        for player in players:
            player.stdout.readline()
        for player in players:
            player.stdin.close()
        assert [player.wait(120) for player in players] == [0] * len(players)
        assert daemon.stop() == 0
    finally:
        for player in players:
            with player:
                player.kill()
        daemon.close()

    def logs(name):
        runs = rolloutd.Dataset(daemon.output / name).runs
        assert sorted(run.metadata["seed"] for run in runs.values()) == PLAYS[name][0]
        return {run_id: dict(np.load(root / f"{run.metadata['seed']}.npz")) for run_id, run in runs.items()}

    return {name: (daemon.output / name, logs(name)) for name in PLAYS}


def read_with_rolloutd(folder):
    return rolloutd.Dataset(folder).read()


def read_with_duckdb(folder):
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=offline) as database:
        result = database.execute(f"SELECT * FROM '{folder}/*.parquet'")
        names = [name for name, *_ in result.description]
        return dict(zip(names, zip(*result.fetchall(), strict=True), strict=True))


def read_with_polars(folder):
    return pl.read_parquet(folder).to_dict(as_series=False)


def as_array(values, like):
    """Python values as an array. An image is a cell of bytes, and any other value must convert with no loss."""
    if isinstance(values[0], bytes):
        return np.frombuffer(b"".join(values), like.dtype).reshape(-1, *like.shape[1:])
    array = np.array(values, like.dtype)
    assert np.array_equal(array, np.array(values))
    return array


def assert_equal_to_logs(folder, logs, read):
    columns = read(folder)
    run_ids = np.array(columns["run_id"])
    assert set(run_ids.tolist()) == logs.keys()
    for run_id, log in logs.items():
        assert log["truncateds"].any() or log["terminateds"].any()
        for column, expected in log.items():
            values = columns[column] if read is read_with_rolloutd else as_array(columns[column], expected)
            assert_same(values[run_ids == run_id], expected, f"{folder.name}, {read.__name__}: {column}")


def assert_one_id_an_episode(folder, logs):
    columns = rolloutd.Dataset(folder).read(["eps_id", "run_id"])
    assert len(set(columns["eps_id"])) == sum((log["t"] == 0).sum() for log in logs.values())
    for run_id, log in logs.items():
        assert_same(np.diff(columns["eps_id"][columns["run_id"] == run_id]) != 0, log["t"][1:] == 0)


def assert_full_but_the_last(folder, logs):
    full, rest = divmod(sum(len(log["t"]) for log in logs.values()), ROWS_PER_FILE)
    sizes = [len(rolloutd.Dataset(file)) for file in sorted(folder.iterdir())]
    assert sizes == [ROWS_PER_FILE] * full + [rest] * bool(rest)


# One test, because each of pytest's parallel workers would repeat a shared recording.
@pytest.mark.slow
def test_every_reader_finds_what_cartpole_and_atari_produced_bit_for_bit(tmp_path):
    for folder, logs in record_all(tmp_path).values():
        for read in (read_with_rolloutd, read_with_duckdb, read_with_polars):
            assert_equal_to_logs(folder, logs, read)
        assert_one_id_an_episode(folder, logs)
        assert_full_but_the_last(folder, logs)
