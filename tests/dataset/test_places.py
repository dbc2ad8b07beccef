import pickle
import random
import shutil
from types import SimpleNamespace

import fsspec
import pyarrow.fs
import pytest

import rolloutd
from rolloutd.dataset.files import DataFile
from rolloutd.formats.metadata import RowRange
from rolloutd.table.rows import RowSet
from tests.support.samples import assert_numbered, numbered


def test_globs_match_files_and_folders_and_pass_over_labels(daemon, stream):
    for source in (0, 1):
        with daemon.writer(f"ten/{stream}/seed-{source}") as writer:
            writer.write(numbered(0, 15, source))
            writer.label(1, note="beside the stream")
            writer.publish()
    root = daemon.output / "ten" / stream
    for pattern in ("seed-*", "*/*.parquet", "**/*.parquet"):
        assert_numbered(rolloutd.Dataset(root / pattern).read(), {0: 15, 1: 15})
    assert len(rolloutd.Dataset(root / "seed-0/*10.parquet")) == 5
    with pytest.raises(rolloutd.DatasetError, match=r"nothing-\* matches no data file"):
        rolloutd.Dataset(root / "nothing-*")


def test_a_folder_whose_name_looks_like_a_pattern_is_a_folder(hundred, tmp_path):
    assert len(rolloutd.Dataset(shutil.copytree(hundred, tmp_path / "run [1]::a*"))) == 100


def test_filesystems_of_fsspec_and_pyarrow(hundred, stream):
    memory = fsspec.filesystem("memory")
    memory.put(str(hundred), f"/{stream}", recursive=True)
    for dataset in (
        rolloutd.Dataset(f"memory://{stream}"),
        rolloutd.Dataset(stream, filesystem=memory),
        rolloutd.Dataset(stream, filesystem="memory"),
        rolloutd.Dataset(hundred, filesystem=pyarrow.fs.LocalFileSystem()),
        rolloutd.Dataset(
            "hundred", filesystem=pyarrow.fs.SubTreeFileSystem(str(hundred.parent), pyarrow.fs.LocalFileSystem())
        ),
    ):
        assert_numbered(pickle.loads(pickle.dumps(dataset)).read(), {0: 100})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"paths": []}, rolloutd.UsageError, "a dataset is a path"),
        ({"paths": ""}, rolloutd.UsageError, "a dataset is a path"),
        ({"paths": "x", "filesystem": 3}, rolloutd.UsageError, "filesystem is one of"),
        ({"paths": "nosuch://x"}, rolloutd.DatasetError, "cannot open 'nosuch' paths"),
    ],
)
def test_a_wrong_argument_is_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        rolloutd.Dataset(**arguments)


def test_a_copy_of_a_file_adds_no_rows(hundred, tmp_path):
    assert_numbered(rolloutd.Dataset([hundred, shutil.copytree(hundred, tmp_path / "copy")]).read(), {0: 100})


def test_a_file_that_goes_or_changes_after_opening_is_named(hundred, tmp_path):
    first, second, *_ = sorted(shutil.copytree(hundred, tmp_path / "copy").iterdir())
    dataset = rolloutd.Dataset(tmp_path / "copy")
    second.replace(first)
    with pytest.raises(rolloutd.DatasetError, match=f"{first.name} has been replaced"):
        dataset.read()
    first.unlink()
    with pytest.raises(rolloutd.DatasetError, match=f"cannot read .*{first.name}: it has gone since it was listed"):
        dataset.read()


def test_seen_rows_agree_with_a_plain_set():

    rng = random.Random(0)
    for _ in range(200):
        seen, plain = RowSet(), set()
        for _ in range(8):
            a, b, c, d = sorted(rng.sample(range(40), 4))
            rows = [*range(a, b), *range(c, d)]
            metadata = SimpleNamespace(table_id="s:", ranges=[RowRange("log", a, b), RowRange("log", c, d)])
            first = rng.randrange(1, len(rows))
            for chunk in DataFile(None, metadata, [first, len(rows) - first]).chunks():
                own, new = rows[chunk.start : chunk.start + chunk.rows], chunk.add_to(seen)
                assert ([True] * new.rows if new.mask is None else new.mask.tolist()) == [r not in plain for r in own]
                plain.update(own)
            assert seen.edges["s::log"] == [row for row in range(41) if (row in plain) != (row - 1 in plain)]


def test_discarded_episodes_stay_out_through_links(daemon, stream, tmp_path):
    with daemon.writer(stream) as writer:
        writer.write({"eps_id": [1, 1, 2]})
        writer.label(1, discard=True)
        writer.publish()
    (tmp_path / "folder").symlink_to(daemon.output / stream)
    (tmp_path / "one.parquet").symlink_to(daemon.files(stream)[0])
    for link in ("folder", "one.parquet"):
        assert rolloutd.Dataset(tmp_path / link).read()["eps_id"].tolist() == [2]
