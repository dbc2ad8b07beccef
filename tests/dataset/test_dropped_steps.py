"""An episode whose last steps a writer has dropped must look whole to no reader."""

import json
import pickle
import signal
import warnings

import numpy as np
import pytest
from click.testing import CliRunner

import rolloutd
from rolloutd.cli import cli
from tests.support.daemons import Daemon
from tests.support.exports import export, states

WHOLE, CUT, ENDED = 0, 1, 2


def step(episode, t, is_last=False):
    obs = np.full(500, 10 * episode + t, np.float32)
    sample = {"obs": obs, "actions": 0, "rewards": 1.0, "new_obs": obs + 1}
    return sample | {"terminateds": is_last, "eps_id": episode, "t": t}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`WHOLE` has 5 steps. `CUT` keeps 3 of its 6. `ENDED` keeps the 2 of one agent, and loses all of another's."""
    daemon = Daemon(tmp_path_factory.mktemp("dropped"))
    try:
        with daemon.start().writer("s", on_full="drop", buffer_size=1000) as writer:
            kept = [step(ENDED, t, t == 1) for t in range(2)] + [step(WHOLE, t, t == 4) for t in range(5)]
            for sample in [*kept, step(CUT, 0), step(CUT, 1)]:
                writer.append(sample | {"agent_id": "a"})
                writer.flush(60)
            daemon.process.send_signal(signal.SIGSTOP)
            with warnings.catch_warnings(action="ignore", category=rolloutd.RecordingWarning):
                for t in range(2, 6):
                    writer.append(step(CUT, t, t == 5) | {"agent_id": "a"})
                writer.append(step(ENDED, 0, True) | {"agent_id": "b"})
                daemon.process.send_signal(signal.SIGCONT)
                writer.publish()
                writer.close()
        assert writer.dropped == 4
    finally:
        daemon.close()
    return daemon.output / "s"


def command(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_episodes_have_holes_and_the_label_is_not_the_users(folder):
    for dataset in (rolloutd.Dataset(folder), pickle.loads(pickle.dumps(rolloutd.Dataset(folder)))):
        found = {episode.id: (episode.length, episode.finished, episode.has_holes) for episode in dataset.episodes()}
        assert found == {WHOLE: (5, True, False), CUT: (3, False, True), ENDED: (2, True, True)}
        assert (dataset.dropped, dataset.labels, dataset.episode(CUT).labels) == ({CUT, ENDED}, {}, {})


def test_spans_and_windows_stop_before_the_loss_and_bootstrap(folder):
    replay = rolloutd.Replay(rolloutd.Dataset(folder))
    batch = replay.sample(500, n_step=5, gamma=0.5)
    own = batch["eps_id"] == CUT
    spans = zip(batch["t"][own], batch.steps[own], batch.discounts[own], batch["new_obs"][own, 0], strict=True)
    assert set(spans) == {(0, 3, 0.125, 13), (1, 2, 0.25, 13), (2, 1, 0.5, 13)}
    assert set(replay.windows(100, 4)["eps_id"].flat) == {WHOLE}


def test_an_export_of_episodes_leaves_them_out_unless_asked(folder, tmp_path):
    said = export(folder, "--format", "episodes", "--output", tmp_path / "skip")
    assert "2 with steps missing" in said
    assert list(states(tmp_path / "skip")) == [f"{WHOLE}/a"]
    export(folder, "--format", "episodes", "--output", tmp_path / "keep", "--incomplete", "keep")
    cut = states(tmp_path / "keep")[f"{CUT}/a"]
    assert (cut["t"], cut["is_terminated"], cut["is_truncated"]) == (3, False, True)


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_an_export_of_rows_tells_of_them_or_leaves_them_out(folder, tmp_path, kind):
    assert "dropped steps: 2" in export(folder, "--format", kind, "--output", tmp_path / "keep")
    assert "left out: 2" in export(folder, "--format", kind, "--output", tmp_path / "skip", "--incomplete", "skip")
    assert rolloutd.Dataset(tmp_path / "skip").read()["eps_id"].tolist() == [WHOLE] * 5


def test_inspect_counts_them_and_keeps_them_out_of_the_returns(folder):
    figures = json.loads(command("inspect", folder, "--json"))
    episodes = figures["episodes"]
    assert (episodes["count"], episodes["with_holes"], episodes["returns"]["mean"], figures["labels"]) == (3, 2, 5, {})
    assert "in 2 episodes, whose returns and lengths are partial" in command("inspect", folder)


def test_verify_tells_of_them_and_passes(folder):
    assert "marks 2 episodes of which a writer has dropped steps" in command("verify", folder)
    report = json.loads(command("verify", folder, "--json"))
    assert [entry["dropped_episodes"] for entry in report["folders"]] == [0, 2]
