"""What version 1 of the formats stored opens whole. When this fails, mend the code, and never the fixtures."""

import shutil
from pathlib import Path

import pytest

import rolloutd
from tests.released import content_v1 as content
from tests.released.making import recover
from tests.support.daemons import cli
from tests.support.samples import assert_same
from tests.support.spaces import assert_same_space

STORED = Path(__file__).parent / "v1"


def assert_whole(folder, name, rows):
    options, modules = content.STREAMS[name]
    dataset = rolloutd.Dataset(folder / name, include_discarded=True)
    assert dataset.modules == [module for module in modules if module]
    for module, columns in modules.items():
        got = (dataset[module] if module else dataset).read()
        assert set(got.pop("run_id").tolist()) == set(dataset.runs)
        assert got.pop("written_at").all()
        assert_same(got, columns(rows))
    for run in dataset.runs.values():
        assert_same(run.metadata, content.METADATA)
    for role in options.keys() & {"observation_space", "action_space"}:
        assert_same_space(getattr(dataset, role), options[role])
    assert dataset.labels == (content.labels(rows) if name == content.LABELLED else {})


@pytest.mark.parametrize("name", content.STREAMS)
def test_its_files_open(name):
    assert_whole(STORED / "output", name, content.PARTS[0])


@pytest.fixture(scope="module")
def recovered(tmp_path_factory):
    return recover(content, shutil.copytree(STORED, tmp_path_factory.mktemp("released") / "v1"), range(18, 24))


@pytest.mark.parametrize("name", content.STREAMS)
def test_its_spool_is_published_once_and_its_streams_go_on(recovered, name):
    assert_whole(recovered, name, range(24))


def test_its_pending_cuts_keep_their_format_and_the_row_ranges_join_up(recovered):
    assert [path.suffix for path in sorted((recovered / "json/frames").iterdir())] == [".json"] * 2 + [".parquet"] * 2
    result = cli("verify", recovered / "sparse/frames")
    assert result.returncode == 0, result.stdout + result.stderr
