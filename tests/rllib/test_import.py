import fcntl
import gzip
import json
import os
import shutil
import signal
import subprocess

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner

from rolloutd import Dataset, Error
from rolloutd.cli import cli as group
from tests.rllib import truth
from tests.rllib.sources import batch, by_policy, steps, text, write
from tests.support.daemons import ROLLOUTD, cli, wait_for


def run(*arguments):
    """In this process, which spares each call the start of one."""
    return CliRunner().invoke(group, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "out/old"


@pytest.fixture
def imported(folder):
    """Imports, checks that `verify` finds nothing, and gives the figures."""

    def go(*arguments):
        result = run("import", *arguments, "--stream", "old", "--output", folder.parent, "--json")
        assert result.exit_code == 0, result.output
        assert (verified := run("verify", folder.parent)).exit_code == 0, verified.output
        return json.JSONDecoder().raw_decode(result.output, result.output.index("{\n"))[0]

    return go


def refusal(folder, *arguments, stream="old"):
    try:
        result = run("import", *arguments, "--stream", stream, "--output", folder.parent)
    except Error as error:
        return str(error)
    assert result.exit_code == 1, result.output
    return result.output


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.parquet"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "new_obs"), [*((name, "full") for name in truth.NAMES), ("jsonwriter_image", "sparse")]
)
def test_every_sample_imports_to_its_truth_once(imported, folder, name, new_obs):
    count = imported(truth.SAMPLES / name, "--max-num-samples-per-file", 9, "--new-obs", new_obs)["samples"]
    again = imported(truth.SAMPLES / name)
    assert (again["samples"], again["files"], again["present"]) == (0, 0, count)
    dataset = Dataset(folder)
    truth.assert_true_to(dataset, name)
    assert dataset.observation_space == Dataset(truth.SAMPLES / name).observation_space


def test_hundreds_of_tiny_sources_fill_files_in_their_order(imported, folder, tmp_path):
    for n in range(250):
        write(tmp_path / f"in/{n}.json", batch(n, n + 1))
    imported(tmp_path / "in", "--max-num-samples-per-file", 100)
    assert [len(Dataset(folder / name)) for name in names(folder)] == [100, 100, 50]
    assert steps(Dataset(folder)) == list(range(250))
    assert {run.metadata["source"] for run in Dataset(folder).runs.values()} == set(map(str, tmp_path.glob("in/*")))


def test_more_sources_copies_and_grown_files_add_only_what_is_new(imported, folder, tmp_path):
    source = tmp_path / "in"
    write(source / "b.json", batch(0, 5))
    (source / "c.json").write_bytes(text(batch(5, 10), batch(10, 15))[:-20])
    assert imported(source)["torn"] == 1
    write(source / "a.json", batch(15, 20))
    write(source / "c.json", batch(5, 10), batch(10, 15))
    (source / "copy.json.gz").write_bytes(gzip.compress(text(batch(0, 5)).replace(b"\n", b"\r\n")))
    assert imported(source)["samples"] == 10
    assert imported(shutil.move(source, tmp_path / "moved"))["samples"] == 0
    assert sorted(steps(Dataset(folder))) == list(range(20))


def test_files_that_only_begin_alike_are_both_imported(imported, tmp_path):
    imported(write(tmp_path / "a/data.json", batch(0, 5)))
    assert imported(write(tmp_path / "b/data.json", batch(0, 5), batch(5, 10)))["samples"] == 5
    assert imported(write(tmp_path / "c/data.json", batch(0, 5), batch(20, 25)))["samples"] == 10


def test_a_source_that_was_edited_since_is_refused(imported, folder, tmp_path):
    imported(source := write(tmp_path / "a.json", batch(0, 5), batch(10, 15)))
    write(source, batch(0, 5), batch(5, 10), batch(10, 15))
    assert "when it held other records" in refusal(folder, source)


def test_a_lost_file_is_found_by_verify_and_made_again(imported, folder, tmp_path):
    source = write(tmp_path / "a.json", by_policy(red=batch(0, 35), blue=batch(0, 12)))
    imported(source, "--max-num-samples-per-file", 10)
    before = names(folder)
    (folder / before[3]).unlink()
    assert "gap" in run("verify", folder).output
    assert imported(source, "--max-num-samples-per-file", 10)["samples"] == 10
    assert (names(folder), steps(Dataset(folder)["red"])) == (before, list(range(35)))


@pytest.mark.slow
def test_a_killed_import_goes_on_to_the_files_of_a_whole_one(imported, folder, tmp_path):
    for n in range(10):
        write(tmp_path / f"in/{n}.json", *(batch(at, at + 53) for at in range(530 * n, 530 * (n + 1), 53)))
    arguments = [tmp_path / "in", "--max-num-samples-per-file", 25]
    command = [*ROLLOUTD, "import", *map(str, arguments), "--stream", "old", "--output", str(folder.parent)]
    with subprocess.Popen(command) as process:
        wait_for(lambda: names(folder), "a first file")
        process.kill()
    assert process.returncode == -signal.SIGKILL
    kept = len(Dataset(folder))
    assert 0 < kept < 5300
    assert imported(*arguments)["samples"] == 5300 - kept
    assert steps(Dataset(folder)) == list(range(5300))
    assert len(names(folder)) == 5300 // 25
    assert not [path for path in (folder.parent / ".incoming").rglob("*") if path.is_file()]


def test_a_bad_record_stops_the_import_before_any_file_unless_it_is_skipped(folder, tmp_path):
    write(tmp_path / "in/a.json", batch(0, 5), b"oops\x1b", batch(5, 10), batch(0, 2, actions=[1]))
    (tmp_path / "in/b.parquet").write_bytes(b"PAR1 and no more")
    (tmp_path / "in/c.json").write_bytes(text(batch(10, 15), batch(15, 20))[:-9])
    command = ["import", tmp_path / "in", "--stream", "old", "--output", folder.parent]
    stopped = cli(*command)
    assert (stopped.returncode, folder.exists()) == (1, False)
    assert "a.json, line 2: it is not JSON" in stopped.stderr
    skipping = cli(*command, "--skip-bad")
    assert skipping.returncode == 0
    assert "Imported 15 samples" in skipping.stdout
    assert "Skipped 3 bad records." in skipping.stdout
    places = ["a.json, line 2", "a.json, line 4", "b.parquet: it is damaged", "c.json, line 2"]
    assert all(place in line for place, line in zip(places, skipping.stderr.splitlines(), strict=True))
    assert steps(Dataset(folder)) == list(range(15))


def test_a_later_import_keeps_the_stream_s_types_or_is_refused(imported, folder, tmp_path):
    imported(write(tmp_path / "a.json", batch(0, 2, rewards=[0, 1])))
    imported(write(tmp_path / "b.json", batch(2, 4, rewards=[0.5, 1], obs=[[0.25, 1.0]] * 2)))
    columns = Dataset(folder).read()
    assert (columns["rewards"].tolist(), columns["obs"].dtype) == ([0, 1, 0.5, 1], np.float32)
    for record, cause in [
        (batch(4, 6, obs=[[0.1, 1.0]] * 2), "float32 cannot hold"),
        (batch(4, 6, truncateds=[True] * 2), "truncateds"),
        (by_policy(red=batch(4, 6)), "single-agent data"),
    ]:
        assert cause in refusal(folder, write(tmp_path / "c.json", record))


def test_what_cannot_be_imported_is_refused_by_name(imported, folder, tmp_path):
    imported(source := write(tmp_path / "a.json", batch(0, 5)))
    assert "no JSON or Parquet file" in refusal(folder, tmp_path / "missing")
    assert "no samples" in refusal(folder, write(tmp_path / "empty.json"))
    assert "rolloutd's" in refusal(folder, folder, stream="other")
    assert "rolloutd's" in refusal(folder, folder / names(folder)[0], "--skip-bad", stream="other")
    assert "one in the other" in refusal(folder, source, stream="old/inner")
    assert "not a stream name" in refusal(folder, source, stream="../up")


def test_a_second_import_into_one_stream_is_turned_away(imported, folder, tmp_path):
    imported(source := write(tmp_path / "a.json", batch(0, 5)))
    (staging,) = (folder.parent / ".incoming").iterdir()
    fd = os.open(staging, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        assert "another import" in refusal(folder, source)
    finally:
        os.close(fd)


def test_sources_and_output_may_be_urls(tmp_path):
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(f"{root}/in/a.json", text(batch(0, 5)))
    for count in 5, 0:
        result = run("import", f"{root}/in", "--stream", "old", "--output", f"{root}/out")
        assert f"Imported {count} samples" in result.output
    assert steps(Dataset(f"{root}/out/old")) == list(range(5))


def test_the_daemon_records_on_into_an_imported_stream(daemon, stream, tmp_path):
    source = write(tmp_path / "a.json", batch(0, 5))
    assert run("import", source, "--stream", stream, "--output", daemon.output).exit_code == 0
    columns = Dataset(write(tmp_path / "b.json", batch(5, 10))).read(list(batch(0, 1))[1:])
    with daemon.writer(stream) as writer:
        writer.write(columns)
        writer.publish()
    assert steps(Dataset(daemon.output / stream)) == list(range(10))
    assert run("verify", daemon.output / stream).exit_code == 0
