"""The daemon, a producer, a reward worker and two learners are killed at random moments. `make soak` has 200 kills."""

import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.support.daemons import wait_for
from tests.support.learners import GROUP, read_journal

ROUNDS = 200 if os.environ.get("ROLLOUTD_SOAK") else 10
ROLES = ["produce", "follow", "reward", "group"]


@pytest.mark.slow
@pytest.mark.timeout(30 * ROUNDS)
def test_each_row_and_each_group_comes_exactly_once(make_daemon, tmp_path):
    seed = random.randrange(1 << 32)
    print("seed", seed)
    rng = random.Random(seed)
    daemon = make_daemon(spool={"max_size": "1MiB"}, output={"max_num_samples_per_file": 397}).start()
    processes = {}

    def start(role):
        command = [sys.executable, "-m", "tests.support.learners", role, daemon.address, daemon.output / "s"]
        with (tmp_path / "errors").open("a") as errors:
            processes[role] = subprocess.Popen([*command, tmp_path / role], stderr=errors)

    def kill(role):
        assert processes[role].poll() is None, (tmp_path / "errors").read_text()
        processes[role].kill()
        processes.pop(role).wait()

    def size(role):
        assert processes[role].poll() is None, (tmp_path / "errors").read_text()
        return (tmp_path / role).stat().st_size if (tmp_path / role).exists() else 0

    def taken(role):
        assert processes[role].poll() is None, (tmp_path / "errors").read_text()
        return [entry["taken"] for entry in read_journal(tmp_path / role)]

    try:
        for role in ROLES:
            start(role)
        for victim in [victim for _ in range(ROUNDS // 5) for victim in rng.sample([*ROLES, "daemon"], 5)]:
            before = {role: size(role) for role in ROLES}
            wait_for(lambda: all(size(role) > before[role] for role in ROLES), "all to go on")  # noqa: B023
            time.sleep(rng.uniform(0, 0.1))  # the random moment
            if victim == "daemon":
                daemon.kill()
                daemon.start()
            else:
                kill(victim)
                start(victim)
        acknowledged = dict(taken("produce"))
        kill("produce")
        wait_for(lambda: daemon.stream("s")["producers"] <= 1, "the producer's last batch")
        stored = daemon.dataset("s").read(["eps_id", "source"])
        ids = stored["eps_id"].tolist()
        numbers, counts = np.unique(stored["eps_id"] // GROUP, return_counts=True)
        groups = [list(range(GROUP * number, GROUP * (number + 1))) for number in numbers[counts == GROUP].tolist()]
        wait_for(lambda: sum(map(len, taken("follow"))) >= len(ids) and len(taken("group")) >= len(groups), "the rest")
        assert [one for batch in taken("follow") for one in batch] == ids
        assert sorted(taken("group")) == groups
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
    assert all(np.count_nonzero(stored["source"] == source) >= count for source, count in acknowledged.items())
    assert (tmp_path / "errors").read_text() == ""
    print(f"{ROUNDS} kills, {len(ids)} rows and {len(groups)} groups")
