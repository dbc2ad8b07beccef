"""What version 2 of the formats stored opens whole. When this fails, mend the code, and never the fixtures."""

import json
import shutil
from pathlib import Path

import pytest

import rolloutd
from rolloutd.columns import trees
from rolloutd.columns.decode import select
from tests.released import content_v2 as content
from tests.released.making import recover
from tests.released.making_upkeep import REPLAY
from tests.support.daemons import cli
from tests.support.samples import assert_same

pytestmark = pytest.mark.filterwarnings("error::rolloutd.DatasetWarning")

STORED = Path(__file__).parent / "v2"
KEPT = STORED / "upkeep"
LATER = range(18, 24)


def assert_whole(folder, name, parts):
    """Each part has the columns that it was given, and None in the stream's others."""
    dataset, columns = rolloutd.Dataset(folder / name), content.STREAMS[name][1][None]
    assert len(dataset) == parts[-1].stop
    whole = dataset.read([column for column in dataset.columns if column not in ("run_id", "written_at")])
    for rows in parts:
        given = columns(rows)
        for got in (select(whole, slice(rows.start, rows.stop)), dataset.take(rows, list(whole))):
            assert all(value is None for column in got.keys() - given.keys() for value in got[column])
            if name.endswith(("changing", "late")):
                assert {key: [v.tolist() for v in got[key]] for key in given} == {
                    k: v.tolist() for k, v in given.items()
                }
            else:
                assert_same(got, given)
    assert [run.metadata for run in dataset.runs.values()] == [content.METADATA] * len(dataset.runs)
    labels = {episode: own for rows in parts for episode, own in content.labels(rows).items()}
    assert dataset.labels == (labels if name == content.LABELLED else {})


@pytest.mark.parametrize("name", content.STREAMS)
def test_its_files_open(name):
    assert_whole(STORED / "output", name, content.PARTS[:1])


@pytest.fixture(scope="module")
def recovered(tmp_path_factory):
    return recover(content, shutil.copytree(STORED, tmp_path_factory.mktemp("released") / "v2"), LATER)


@pytest.mark.parametrize("name", content.STREAMS)
def test_its_spool_is_published_once_and_its_streams_go_on(recovered, name):
    assert_whole(recovered, name, [*content.PARTS, LATER])


def test_its_changed_columns_open_as_one_table():
    dataset = rolloutd.Dataset(KEPT / "output/changed")
    got = dataset.read(["score", "value", "actions"])
    assert got["score"].tolist() == [*range(12), *(row + 0.1 for row in range(12, 18))]
    assert got["value"].tolist() == [None] * 6 + list(range(6, 18))
    assert got["actions"].tolist() == [0, 1] * 6 + [None] * 6


@pytest.mark.parametrize(
    ("name", "rows", "labelled"),
    [("compacted", range(12), [0, 2]), ("dropped", range(6, 12), [0, 2]), ("saved", range(3, 9), [2])],
)
def test_its_streams_open_after_upkeep(name, rows, labelled):
    dataset, given = rolloutd.Dataset(KEPT / "output" / name), content.kept_rows(rows)
    assert_same(dataset.read(list(given)), given)
    assert dataset.labels == {episode: {"first": 3 * episode} for episode in labelled}


def test_all_that_it_stored_verifies(recovered):
    for folder in (recovered, KEPT / "output"):
        result = cli("verify", folder)
        assert result.returncode == 0, result.stdout + result.stderr


def test_its_cursors_go_on_where_they_were_before_compaction():
    dataset = rolloutd.Dataset(KEPT / "output/compacted")
    rest = trees.concat(list(dataset.follow((KEPT / "follower.cursor").read_text(), timeout=0)))
    assert_same(rest["obs"], content.kept_rows(range(4, 12))["obs"])
    groups = dataset.groups("eps_id", 3, cursor=(KEPT / "groups.cursor").read_text(), timeout=0)
    assert [(group.id, group["t"].tolist()) for group in groups] == [(episode, [0, 1, 2]) for episode in (1, 2, 3)]


@pytest.mark.parametrize("on_disk", [False, True])
def test_its_replay_goes_on_with_the_same_draws(on_disk):
    then, dataset = json.loads((KEPT / "replay.json").read_text()), rolloutd.Dataset(KEPT / "output/compacted")
    replay = rolloutd.Replay(dataset, **REPLAY, on_disk=on_disk, state=KEPT / "replay.npz")
    assert (replay.ids.tolist(), replay.times_drawn.tolist()) == (then["ids"], then["times_drawn"])
    batch = replay.sample(20, n_step=2)
    assert batch.ids.tolist() == then["next_ids"]
    assert_same(batch["obs"], trees.take(content.kept_rows(range(12))["obs"], batch.ids))
