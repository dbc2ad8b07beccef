"""The two examples of docs/live.md, as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "docs/examples"

pytestmark = pytest.mark.slow


def run(name, folder):
    """The numbers that it prints. The examples' small matrices are slower with BLAS's threads."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, EXAMPLES / name], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return [float(number.replace(",", "")) for number in re.findall(r"-?\d[\d,.]*\d", done.stdout)]


@pytest.mark.timeout(300)
def test_an_off_policy_agent_learns_cartpole_from_other_processes(tmp_path):
    score, steps = run("train_online.py", tmp_path)
    assert score >= 195
    assert steps > 2000


def test_a_group_based_loop_learns_from_a_separate_reward_worker(tmp_path):
    groups, first, last = run("train_on_groups.py", tmp_path)
    assert groups == 180
    assert first < 0.5
    assert last > 0.9
