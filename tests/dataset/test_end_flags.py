"""Every reader goes by one rule for end flags."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import rolloutd
from rolloutd.cli import cli
from tests.support.exports import episode, export, publish, records, states

# How each spelling is made from `terminateds` and `truncateds`.
SPELLINGS = {
    "gymnasium": lambda terminated, truncated: {"terminated": terminated, "truncated": truncated},
    "dones-truncateds": lambda terminated, truncated: {"dones": terminated | truncated, "truncateds": truncated},
    "terminateds-dones": lambda terminated, truncated: {"terminateds": terminated, "dones": terminated | truncated},
    "floats": lambda terminated, truncated: {"terminated": terminated[:, None] * 1.0, "done": terminated | truncated},
}


def written(daemon, stream, spell):
    """Episode 0 terminates after 3 steps, and episode 1 is truncated after 2."""
    episodes = [episode(0, 3), episode(1, 2, end="truncateds")]
    for columns in episodes:
        columns |= spell(columns.pop("terminateds"), columns.pop("truncateds"))
    return publish(daemon, stream, episodes)


@pytest.fixture(scope="module", params=SPELLINGS)
def folder(daemon, request):
    return written(daemon, f"flags-{request.param}", SPELLINGS[request.param])


@pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning")
def test_readers_and_metrics_see_both_ends(daemon, folder):
    dataset = rolloutd.Dataset(folder)
    assert dataset.episodes().finished.tolist() == [True, True]
    assert json.loads(CliRunner().invoke(cli, ["inspect", str(folder), "--json"]).stdout)["episodes"]["finished"] == 2
    assert daemon.metric("rolloutd_episodes_total", stream=folder.name) == 2
    batch = rolloutd.Replay(dataset, columns=["eps_id", "t"]).sample(200, gamma=0.5)
    assert batch.discounts.tolist() == np.where((batch["eps_id"] == 2**62) & (batch["t"] == 2), 0, 0.5).tolist()


def test_no_export_takes_a_truncation_for_a_termination(folder, tmp_path):
    for kind in ("episodes", "parquet", "json"):
        export(folder, "--format", kind, "--output", tmp_path / kind)
    ends = [(state["is_terminated"], state["is_truncated"]) for state in states(tmp_path / "episodes").values()]
    assert ends == [(True, False), (False, True)]
    rows = pq.read_table(tmp_path / "parquet").to_pydict()
    assert (rows["terminateds"], rows["truncateds"]) == ([0, 0, 1, 0, 0], [0, 0, 0, 0, 1])
    # RLlib renames `dones` as it reads a record, so the later of the two columns holds.
    lines = [{key.replace("dones", "terminateds"): v for key, v in r.items()} for r in records(tmp_path / "json")]
    assert [(line["terminateds"][-1], line["truncateds"][-1]) for line in lines] == ends


def test_flags_that_are_not_understood_get_a_warning(daemon, stream, tmp_path):
    folder = written(daemon, stream, lambda terminated, truncated: {"terminals": terminated, "dones": {"a": truncated}})
    dataset, named = rolloutd.Dataset(folder), "['terminals', 'dones'] look like end flags"
    for read in (dataset.episodes, lambda: rolloutd.Replay(dataset, columns=["obs"])):
        with pytest.warns(rolloutd.DatasetWarning) as caught:
            read()
        assert named in str(caught[0].message)
    assert named in export(folder, "--format", "parquet", "--output", tmp_path / "out")
    assert daemon.metric("rolloutd_episodes_total", stream=stream) == 0
    assert f"stream {stream!r}: the columns {named}" in daemon.log
