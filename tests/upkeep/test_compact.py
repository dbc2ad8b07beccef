"""`rolloutd compact`, and the readers and daemons that work beside it."""

import json
import os
import pickle
import shutil
import signal
import subprocess

import duckdb
import numpy as np
import pytest

import rolloutd
from rolloutd.table import listing
from rolloutd.upkeep import lock
from tests.support import evolved, upkeep
from tests.support.daemons import cli, patched, wait_for
from tests.support.releases import first_release  # noqa: F401
from tests.support.samples import IMAGE, assert_numbered, assert_same, numbered

pytestmark = pytest.mark.filterwarnings("error::rolloutd.errors.DatasetWarning")


def everything(dataset):
    return dict(dataset.read()), repr(dataset.runs), dict(dataset.labels), repr(dataset.observation_space)


@pytest.mark.parametrize(
    ("prefix", "modules", "shape"),
    [("ten/", [None], (4,)), ("sparse/", [None], IMAGE), ("json/", [None], (4,)), ("sparse/", ["a", "b"], (4,))],
)
def test_nothing_changes_but_the_files(fill, prefix, modules, shape):
    folder, _ = fill(prefix, modules, shape)
    opened = rolloutd.Dataset(folder)
    before, copy = everything(opened), pickle.dumps(opened)
    assert upkeep.compact(folder, rows=60).written_files == 2 * len(modules) + 1
    assert len(rolloutd.Dataset(folder).files) == 2 * len(modules)
    assert len(os.listdir(f"{folder}@labels")) == 1
    for dataset in (rolloutd.Dataset(folder), opened, pickle.loads(copy)):
        assert_same(everything(dataset), before)
    unchanged = upkeep.tree(f"{folder}@deleted")
    assert upkeep.compact(folder, rows=60).removed_files == 0
    assert upkeep.tree(f"{folder}@deleted") == unchanged


def test_the_command_aims_for_the_daemons_size_and_leaves_a_sound_stream(daemon, fill):
    folder, _ = fill()
    (folder / "notes.txt").write_text("mine")
    assert "Nothing to join" in cli("compact", folder, "--config", daemon.config).stdout
    result = cli("compact", folder, "--config", daemon.config, "--max-num-samples-per-file", 1000, "--json")
    assert json.loads(result.stdout)["removed_files"] == 11 + 5, result.stderr
    (folder / "notes.txt").unlink()
    assert cli("verify", folder).returncode == 0
    assert duckdb.sql(f"SELECT count(*) FROM '{folder}/*.parquet'").fetchall() == [(105,)]
    assert "give one in it" in cli("compact", folder.parent).stderr
    assert f"own folder, {folder}" in cli("compact", f"{folder}@labels").stderr


def test_files_keep_their_columns_and_a_new_daemon_goes_on_from_the_latest(daemon, make_daemon, stream):
    folder = evolved.publish_evolved(daemon, f"ten/{stream}")
    assert upkeep.compact(folder).written_files == 2
    evolved.assert_rows(rolloutd.Dataset(folder).read())
    other = make_daemon(output={"path": str(daemon.output)}).start()
    with other.writer(f"ten/{stream}", evolve=True) as writer:
        writer.write(evolved.written(42, 48))
        writer.publish()
    assert len(rolloutd.Dataset(folder)) == evolved.ROWS + 6


def test_a_follower_a_cursor_and_a_replay_go_on_exactly(daemon, fill, steps, stream):
    folder, _ = fill()
    dataset = rolloutd.Dataset(folder)
    follower, replay = dataset.follow(timeout=0), rolloutd.Replay(dataset)
    first, cursor = [next(follower) for _ in range(3)], follower.cursor
    upkeep.compact(folder)
    with daemon.writer(f"ten/{stream}") as writer:
        writer.write(steps(35, 40))
        writer.publish()
    for rest in (follower, rolloutd.Dataset(folder).follow(cursor, timeout=0)):
        batches = [*first, *rest]
        columns = {name: np.concatenate([batch[name] for batch in batches]) for name in numbered(0, 1)}
        assert_numbered(columns, {0: 40, 1: 35, 2: 35})
    assert (replay.refresh(), len(replay)) == (5, 110)
    # It has let go of all removed files but the first.
    assert len(follower.found(None).files) == 3


def test_a_listing_that_misses_both_the_old_files_and_the_new_is_made_again(fill, monkeypatch):
    folder, _ = fill()
    before, find, looks = everything(rolloutd.Dataset(folder)), listing.find, []

    def overtaken(source):
        looks.append(found := find(source))
        if len(looks) > 1:
            return found
        upkeep.compact(folder, rows=60)
        return found[-1:]

    monkeypatch.setattr(listing, "find", overtaken)
    assert_same(everything(rolloutd.Dataset(folder)), before)


def test_new_files_are_as_open_as_the_old_ones(fill):
    folder, _ = fill()
    for path in folder.iterdir():
        path.chmod(0o640)
    folder.chmod(0o750)
    upkeep.compact(folder)
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o640]
    assert os.stat(f"{folder}@deleted").st_mode & 0o777 == 0o750


def test_a_damaged_file_stops_it_before_any_row_is_lost(fill):
    folder, _ = fill()
    victim = sorted(folder.iterdir())[3]
    victim.write_bytes((data := victim.read_bytes())[:60] + bytes(40) + data[100:])
    before = upkeep.tree(folder)
    with pytest.raises(rolloutd.DatasetError, match=victim.name):
        upkeep.compact(folder)
    assert upkeep.tree(folder) == before


def test_old_files_stay_if_their_replacement_has_been_damaged(fill, tmp_path):
    folder, _ = fill()
    shutil.copytree(folder, tmp_path / "old")
    upkeep.compact(folder)
    (joined,) = folder.iterdir()
    joined.write_bytes((data := joined.read_bytes())[:60] + bytes(40) + data[100:])
    shutil.copytree(tmp_path / "old", folder, dirs_exist_ok=True)
    with pytest.raises(rolloutd.DatasetError, match=joined.name):
        upkeep.compact(folder)
    assert len(os.listdir(folder)) == 12


_STOP_AT_THE_FIRST_REMOVAL = """
    import os, signal
    from rolloutd.disk import Disk
    unlink = Disk.unlink
    def stopping(disk, path):
        unlink(disk, path)
        if path.endswith(".parquet"):
            os.kill(os.getpid(), signal.SIGSTOP)
    Disk.unlink = stopping
"""


@pytest.mark.slow
def test_a_second_maintainer_is_refused_by_name_until_the_first_is_killed(fill):
    folder, runs = fill()
    before, oldest = everything(rolloutd.Dataset(folder)), min(folder.iterdir())
    with subprocess.Popen([*patched(_STOP_AT_THE_FIRST_REMOVAL), "compact", folder]) as first:
        try:
            wait_for(lambda: not oldest.exists())
            for second in (["compact"], ["drop", "--run", runs[0], "--yes"]):
                assert f"rolloutd compact by {lock.who()} (process {first.pid})" in cli(*second, folder).stderr
        finally:
            first.send_signal(signal.SIGKILL)
    assert_same(everything(rolloutd.Dataset(folder)), before)
    assert "until `rolloutd compact` has finished" in cli("verify", folder).stdout
    assert cli("compact", folder).returncode == cli("verify", folder).returncode == 0
    assert_same(everything(rolloutd.Dataset(folder)), before)


def test_a_lock_is_renewed_and_a_holder_that_has_been_overtaken_stops(fill, monkeypatch):
    monkeypatch.setattr(lock, "_RENEW_SECONDS", 0.01)
    folders = upkeep.inventory(fill()[0]).folders
    with lock.locked(folders, "the first") as held:
        wait_for(lambda: "000000000001.lock" not in os.listdir(folders.records))
        with pytest.raises(rolloutd.Error, match="the first by"):
            lock.refuse_if_held(folders)
        folders.write("000001000000.done", b"{}")
        wait_for(lambda: held._is_lost)
        with pytest.raises(rolloutd.Error, match="has taken"):
            held.check()


@pytest.mark.slow
@pytest.mark.parametrize("work", ["compact", "drop"])
def test_a_daemon_that_died_before_it_noted_a_file_does_not_publish_it_again(make_daemon, work):
    dying = """
        import os
        from rolloutd.output.destination import Destination
        publish = Destination.publish
        def then_die(destination, file, *rest):
            is_new = publish(destination, file, *rest)
            return os._exit(9) if file.metadata.ranges[0].start else is_new
        Destination.publish = then_die
    """
    daemon = make_daemon(output={"max_num_samples_per_file": 10}).start(command=patched(dying))
    folder, writer = daemon.output / "s", daemon.writer("s")
    writer.write(numbered(0, 20))
    daemon.process.wait(60)
    assert (
        cli(*(["compact"] if work == "compact" else ["drop", "--run", writer.run_id, "--yes"]), folder).returncode == 0
    )
    daemon.start()
    writer.write(numbered(20, 25))
    writer.close(publish=True)
    found = duckdb.sql(f"SELECT index FROM '{folder}/*.parquet' ORDER BY index").fetchnumpy()["index"]
    assert found.tolist() == list(range(0 if work == "compact" else 20, 25))
    assert cli("verify", folder).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["parquet", "json"])
def test_the_first_releases_files_and_cursors_go_on_and_it_reads_the_result(make_daemon, first_release, file_format):  # noqa: F811
    daemon = make_daemon(output={"max_num_samples_per_file": 10, "format": file_format})
    for start in (0, 25):
        daemon.start(command=first_release.command)
        with daemon.writer("s") as writer:
            writer.write(numbered(start, start + 25))
        assert daemon.stop() == 0
    folder = daemon.output / "s"

    def old(code):
        return first_release.run(f"import sys, rolloutd; d = rolloutd.Dataset(sys.argv[1]); {code}", folder)

    cursor = old("f = d.follow(); next(f); print(f.cursor)")
    assert upkeep.compact(folder).written_files == 1
    assert old("print(d.read()['index'].tolist())") == str(list(range(50)))
    assert subprocess.run([*first_release.command, "verify", daemon.output], check=False).returncode == 0
    batches = rolloutd.Dataset(folder).follow(cursor, timeout=0)
    assert np.concatenate([batch["index"] for batch in batches]).tolist() == list(range(10, 50))
