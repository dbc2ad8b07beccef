import getpass
import json
import socket
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import rolloutd
from rolloutd.formats import parquet
from tests.support.samples import assert_numbered, numbered


@pytest.fixture
def folder(daemon, stream):
    with daemon.writer(f"ten/{stream}") as writer:
        writer.write(numbered(0, 25))
        writer.publish()
    return daemon.output / "ten" / stream


def test_a_folder_a_url_a_file_and_a_list_open(folder):
    files = sorted(folder.iterdir())
    for paths in (folder, f"{folder}/", f"file://{folder}", files[::-1], [folder, files[0]]):
        assert_numbered(rolloutd.Dataset(paths).read(), {0: 25})
    assert len(rolloutd.Dataset(files[2])) == 5


def test_len_reads_no_data(folder, monkeypatch):
    monkeypatch.delattr(parquet.ParquetReader, "read")
    assert len(rolloutd.Dataset(folder)) == 25


def test_read_takes_columns_by_name_and_gives_writable_arrays(folder):
    dataset = rolloutd.Dataset(folder)
    columns = dataset.read(["index", "obs"])
    assert list(columns) == ["index", "obs"]
    assert all(column.flags.writeable and column.flags.c_contiguous for column in columns.values())
    with pytest.raises(rolloutd.UsageError, match=r"no column 'obz'; it has \['obs'"):
        dataset.read(["obz"])


def test_runs_and_spaces_say_who_wrote_what(daemon, stream):
    box, began, ids = spaces.Box(-1, 1, (2,)), time.time_ns(), []
    for seed in (1, 2):
        with daemon.writer(stream, observation_space=box, metadata={"seed": seed, "sizes": (64, 64)}) as writer:
            writer.write({"obs": np.zeros((seed, 2), np.float32)})
            ids.append(writer.run_id)
    dataset = daemon.dataset(stream)
    assert (dataset.observation_space, dataset.action_space) == (box, None)
    assert list(dataset.runs) == ids
    run = dataset.runs[ids[1]]
    assert (run.metadata, run.host, run.user) == (
        {"seed": 2, "sizes": (64, 64)},
        socket.gethostname(),
        getpass.getuser(),
    )
    columns = dataset.read()
    assert columns["run_id"].tolist() == [ids[0], ids[1], ids[1]]
    assert all(began < when < time.time_ns() for when in columns["written_at"])


def test_a_wrong_path_is_explained(folder, tmp_path):
    for path, message in [
        (tmp_path / "absent", "absent does not exist"),
        (tmp_path, "holds no data files.*rolloutd publish"),
        (folder.parent, "is not a stream's folder; open one in it"),
    ]:
        with pytest.raises(rolloutd.DatasetError, match=message):
            rolloutd.Dataset(path)


def test_files_whose_columns_disagree_are_named(daemon, stream, folder):
    with daemon.writer(stream) as writer:
        writer.write(numbered(0, 1, shape=(5,)))
        writer.publish()
    with pytest.raises(rolloutd.DatasetError, match=r"parquet disagree with .*'obs' is float32\[.\] in one"):
        rolloutd.Dataset([folder, daemon.output / stream])


def rewrite(path, change):
    table, pairs = pq.read_table(path), dict(pq.read_metadata(path).metadata)
    del pairs[b"ARROW:schema"]
    table, pairs = change(table, pairs)
    pq.write_table(table.replace_schema_metadata(pairs), path)


def newer(table, pairs):
    return table, pairs | {b"rolloutd": json.dumps({"version": 3})}


def altered(table, pairs):
    return table, pairs | {b"rolloutd": pairs[b"rolloutd"].replace(b"float32", b"uint32 ")}


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), rolloutd.DatasetError, "is damaged or is no Parquet"),
        (lambda path: path.write_bytes(b""), rolloutd.DatasetError, "is damaged or is no Parquet"),
        (lambda path: pq.write_table(pa.table({"x": [1]}), path), rolloutd.DatasetError, "was not written by rolloutd"),
        (lambda path: rewrite(path, lambda t, p: (t[:9], p)), rolloutd.DatasetError, "is damaged.*9 rows and should"),
        (lambda path: rewrite(path, altered), rolloutd.DatasetError, "is damaged: its metadata fails its checksum"),
        (lambda path: rewrite(path, newer), rolloutd.VersionError, "has format version 3, and this rolloutd reads up"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(folder, spoil, error, message):
    path = sorted(folder.iterdir())[1]
    spoil(path)
    with pytest.raises(error, match=f"{path.name} {message}"):
        rolloutd.Dataset(folder)
