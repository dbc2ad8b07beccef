"""What is recorded and replayed is good enough to learn from."""

import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "docs/examples/train_offline.py"


def test_the_example_learns_cartpole_from_far_worse_episodes(make_daemon, tmp_path):
    def returns(*arguments):
        environment = os.environ | {"ROLLOUTD_ADDRESS": daemon.address, "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, EXAMPLE, *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return [int(number) for number in re.findall(r"mean return (\d+)", result.stdout)]

    daemon = make_daemon(output={"path": str(tmp_path / "rollouts")}).start()
    recorded, learned = returns()
    assert recorded < 250
    assert learned > 450

    assert daemon.stop() == 0
    assert returns("rollouts/noisy-cartpole", "--seed", "1")[1] > 450
