"""The examples of the recording guide run against a real daemon, and print and store what it says."""

import os
import re
import runpy
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import rolloutd
from tests.support.daemons import Daemon, cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "docs" / name for name in ("recording.md", "writer.md", "evolving.md")]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)
HEAVY = re.compile(r"^(import|from) (stable_baselines3|torch|jax)\b", re.MULTILINE)


class Example(NamedTuple):
    code: str
    output: str


def examples(*, heavy):
    """The pages' Python blocks, each with the text block after it. Heavy ones need the full environment."""
    for page in PAGES:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            if bool(HEAVY.search(block[1])) == heavy:
                line = text.count("\n", 0, block.start()) + 1
                yield pytest.param(Example(*block.groups()), id=f"{page.name}:{line}")


@pytest.fixture(scope="module")
def folder_daemon(tmp_path_factory):
    """Publishes to `rollouts` in its folder, as `rolloutd serve` does."""
    root = tmp_path_factory.mktemp("guide")
    daemon = Daemon(root, output={"path": str(root / "rollouts")})
    try:
        yield daemon.start()
    finally:
        daemon.close()


@pytest.fixture
def run(folder_daemon, tmp_path, monkeypatch, capsys):
    def as_script(code):
        (script := tmp_path / "example.py").write_text(code)
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(folder_daemon.root)
    monkeypatch.setenv("ROLLOUTD_ADDRESS", folder_daemon.address)
    return as_script


@pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")
@pytest.mark.parametrize("example", list(examples(heavy=False)))
def test_an_example_prints_what_the_page_shows(run, example):
    assert run(example.code) == example.output


def run_job(name, folder):
    """The lines that a job prints, when started by the guide's own command."""
    (command,) = re.findall(rf"^rolloutd (run .*) python (\S+/{name})$", PAGES[0].read_text(), re.MULTILINE)
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    result = cli(*shlex.split(command[0]), sys.executable, ROOT / command[1], cwd=folder, env=one_thread)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    return result.stdout.splitlines()


@pytest.mark.slow
def test_the_ppo_job_learns_and_its_seeds_are_told_apart(tmp_path):
    printed = [list(map(int, re.findall(r"\d+", line))) for line in run_job("ppo.py", tmp_path)]
    assert [seed for seed, _, _ in printed] == [0, 1, 2]
    assert all(late > 2 * early for _, early, late in printed), printed

    dataset = rolloutd.Dataset(tmp_path / "rollouts/ppo")
    rows = dataset.read()
    for run_id, entry in dataset.runs.items():
        own = rows["run_id"] == run_id
        firsts = own & (rows["t"] == 0)
        assert entry.metadata["env_id"] == "CartPole-v1"
        assert own.sum() + firsts.sum() - 64 in range(64 * 640 - 64, 64 * 640 + 1), "each step is a row or a reset"
        # The policy is logistic, so log-probabilities that are in the right rows give logits linear in obs.
        last = own & (rows["policy_version"] == 9)
        logp, obs = rows["action_logp"][last], rows["obs"][last].astype(np.float64)
        logits = (logp - np.log1p(-np.exp(logp))) * np.where(rows["actions"][last] == 1, 1, -1)
        assert logits.std() > 0.1
        np.testing.assert_allclose(obs @ np.linalg.lstsq(obs, logits, rcond=None)[0], logits, atol=1e-6)


@pytest.mark.slow
def test_the_robot_job_keeps_every_frame_and_hides_the_discarded_take(tmp_path):
    assert run_job("robot.py", tmp_path) == [
        "0 samples dropped",
        "take 0: 4 steps, success=True",
        "take 2: 6 steps, success=True",
        "take 3: 6 steps, success=False",
    ]
    obs = rolloutd.Dataset(tmp_path / "rollouts/robot/reach", include_discarded=True).read("obs")["obs"]
    assert obs["top"].shape == obs["wrist"].shape == (20, 480, 640, 3)
    for frame, position in zip(obs["top"], obs["position"], strict=True):
        assert np.argwhere(frame[..., 0] == 255)[0].tolist() == (position * (460, 620)).astype(int).tolist()


@pytest.mark.slow
def test_duckdb_finds_in_the_language_model_job_what_dataset_does(tmp_path):
    printed = run_job("language_model.py", tmp_path)
    rows = rolloutd.Dataset(tmp_path / "rollouts/lm").read()
    lengths = np.array([len(tokens) for tokens in rows["tokens"]])
    assert lengths.tolist() == [len(logprobs) for logprobs in rows["logprobs"]]
    assert {0, 1, 2} <= set(lengths)
    assert (rows["tokens"][0].dtype, rows["logprobs"][0].dtype) == (np.int32, np.float32)
    assert len(printed) == 3
    for line, prompt in zip(printed, sorted(set(rows["prompt"])), strict=True):
        own = rows["prompt"] == prompt
        empty, reward = np.sum(lengths[own] == 0), rows["rewards"][own].mean()
        logprob = np.mean([row.sum(dtype=np.float64) for row in rows["logprobs"][own] if len(row)])
        assert line == f"{prompt}: 16 completions, {empty} empty, reward {reward:.2f}, log-probability {logprob:.2f}"
