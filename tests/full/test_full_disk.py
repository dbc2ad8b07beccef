"""A real filesystem that fills up. The daemon has it in a mount namespace of its own."""

import contextlib
import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box

import rolloutd
from tests.faults.test_draining import IMPATIENT, leave_a_cut, rows_in_files, wait_until_published
from tests.faults.test_no_room import NOISE, assert_recovers, write_in_background
from tests.support.daemons import patched, wait_for
from tests.support.raw_client import BYTES, RawClient, batch, cells
from tests.support.samples import assert_same


@pytest.fixture
def cramp(make_daemon):
    """Starts a daemon with its spool on a 4 MiB disk, which outlives it. Returns that disk's path as we see it."""
    holders = {}

    def start(daemon, contents=None, code=""):
        if daemon not in holders:
            daemon.spool.mkdir(exist_ok=True)
            mount = 'mount -t tmpfs -o size=4m tmpfs "$0" && echo && exec cat'
            command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, daemon.spool]
            holders[daemon] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert holders[daemon].stdout.readline()
        pid = holders[daemon].pid
        disk = Path(f"/proc/{pid}/root{daemon.spool}")
        if contents:
            shutil.copytree(contents, disk, dirs_exist_ok=True)
        enter = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]
        daemon.start(command=[*enter, *patched(IMPATIENT + code)])
        return disk

    yield start
    for holder in holders.values():
        holder.communicate()


@pytest.fixture
def cramped(make_daemon, cramp):
    daemon = make_daemon()
    return daemon, cramp(daemon)


def test_more_data_than_the_disk_holds_passes_through_it(cramped):
    daemon, _ = cramped
    write_in_background(daemon, "s").join()
    assert_same(daemon.dataset("s").read()["obs"], NOISE)


def test_a_disk_that_something_else_fills_pauses_intake_until_there_is_room(cramped):
    daemon, disk = cramped
    with daemon.writer("quiet") as writer:
        writer.write({"obs": NOISE[:10]})
    with pytest.raises(OSError, match="No space left"):
        (disk / "ballast").write_bytes(bytes(8 << 20))
    thread = write_in_background(daemon, "s")
    wait_for(lambda: daemon.metric("rolloutd_backpressure", stream="s") == 1, "backpressure")
    assert "the spool's disk is full" in daemon.log
    assert "the spool's disk is full" in daemon.stream("s")["error"]
    assert daemon.stream("s")["samples"] == 0
    (disk / "ballast").unlink()
    assert_recovers(daemon, thread)
    assert_same(daemon.dataset("quiet").read()["obs"], NOISE[:10])


@pytest.mark.parametrize("restarts", [False, True])
def test_an_outage_that_fills_the_disk_spares_other_streams_and_drains(make_daemon, cramp, restarts):
    daemon = make_daemon()
    disk = cramp(daemon)
    daemon.output.mkdir()
    (daemon.output / "s").touch()  # no folder can be made here
    thread = write_in_background(daemon, "s")
    error = wait_for(lambda: "is full" in (error := daemon.stream("s").get("error") or "") and error)
    assert "stream 's' holds " in error
    assert f"the spool's disk is full ({daemon.spool} has " in error
    write_in_background(daemon, "healthy").join()
    assert_same(daemon.dataset("healthy").read()["obs"], NOISE)
    assert shutil.disk_usage(disk).free > 0
    if restarts:
        daemon.kill()
    (daemon.output / "s").unlink()
    if restarts:
        cramp(daemon)
    thread.join()
    assert_same(daemon.dataset("s").read()["obs"], NOISE)
    assert sum(rows_in_files(daemon, "s")) == len(NOISE)


def test_a_stream_with_large_spaces_drains_after_an_outage(cramped):
    """Checkpoints, new segments and footers each take a copy of the spaces."""
    daemon, _ = cramped
    daemon.output.mkdir(exist_ok=True)
    (daemon.output / "s").touch()  # no folder can be made here
    high = np.random.default_rng(0).random(10_000)
    with daemon.writer("s", action_space=Box(-high, high, dtype=np.float64), linger=0, timeout=15) as writer:
        sent = 0
        with contextlib.suppress(rolloutd.UnavailableError):
            while sent < len(NOISE):
                writer.write({"obs": NOISE[sent : (sent := sent + 10)]}, f"module{sent // 10 % 2}")
                writer.flush(1)
        assert "is full" in daemon.stream("s")["error"]
        (daemon.output / "s").unlink()
        writer.publish()
    assert len(rolloutd.Dataset(daemon.output / "s")) == sent


def test_a_cut_that_is_larger_than_the_free_space_drains(make_daemon, cramp, tmp_path):
    """Version 1 left spools like this, and could never drain them."""
    daemon = make_daemon(output={"max_num_samples_per_file": 900})
    leave_a_cut(daemon, tmp_path / "gate", NOISE[:900])
    shutil.rmtree(daemon.spool / "staging")
    cramp(daemon, contents=daemon.spool)
    wait_until_published(daemon, "s")
    assert_same(daemon.dataset("s").read()["obs"], NOISE[:900])
    assert sum(rows_in_files(daemon, "s")) == 900


def test_a_row_that_could_never_become_a_file_is_not_acknowledged(cramped):
    daemon, _ = cramped
    with RawClient(daemon.address) as client:
        client.join("s", {"x": BYTES}).send(batch(cells(NOISE[:600].tobytes())))
        wait_for(lambda: "the spool's disk is full" in (daemon.stream("s")["error"] or ""))
    assert daemon.stream("s")["samples"] == 0


def test_damage_that_is_larger_than_the_free_space_does_not_keep_the_rest_from_draining(make_daemon, cramp):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        for start in range(0, 700, 100):
            writer.write({"obs": NOISE[start : start + 100]})
            writer.flush()
    daemon.kill()
    shutil.rmtree(daemon.spool / "staging")
    (segment,) = (daemon.spool / "streams/s").glob("*.seg")
    with open(segment, "r+b") as file:
        file.seek(10_000)
        file.write(bytes(490 * NOISE[0].nbytes))
    cramp(daemon, contents=daemon.spool)
    assert_same(daemon.dataset("s").read()["obs"], NOISE[500:700])
    assert "the disk has no room for a copy of them" in daemon.log


def test_streams_whose_output_answers_and_refuses_files_leave_room_for_another(make_daemon, cramp, tmp_path):
    refusing = """
    from rolloutd.output.destination import Destination
    publish = Destination.publish
    def refusing(self, file, root, *arguments):
        if root.endswith("read-only"):
            raise OSError(30, "Read-only file system")
        return publish(self, file, root, *arguments)
    Destination.publish = refusing
    """
    daemon = make_daemon(streams={"sick*": {"path": str(tmp_path / "read-only"), "max_file_age": "10ms"}})
    cramp(daemon, code=refusing)
    for number in itertools.count():
        with RawClient(daemon.address) as client:
            client.join(name := f"sick{number}", {"x": BYTES}).send(batch(cells(NOISE[:25].tobytes())))
            wait_for(lambda: daemon.stream(name)["error"], "the stream to fail or to wait")
        if not daemon.stream(name)["samples"]:
            break
    with daemon.writer("healthy") as writer:
        writer.write({"obs": NOISE[:25]})
    assert_same(daemon.dataset("healthy").read()["obs"], NOISE[:25])


def test_a_staged_file_that_takes_the_last_room_gives_way_to_the_entry_of_its_cut(make_daemon, cramp):
    # The first file is padded until the disk is full, and each entry needs a block for a new segment.
    filling = """
    import contextlib
    from rolloutd.output.file import OpenFile
    from rolloutd.server.commit.quota import SpoolQuota
    finish, SpoolQuota.segment_size = OpenFile.finish, 1
    def filling(*arguments):
        OpenFile.finish, staged = finish, finish(*arguments)
        with contextlib.suppress(OSError), open(staged.path, "ab") as file:
            file.write(bytes(8 << 20))
        return staged
    OpenFile.finish = filling
    """
    cramp(daemon := make_daemon(), code=filling)
    with daemon.writer("s") as writer:
        writer.write({"obs": NOISE[:10]})
    assert_same(daemon.dataset("s").read()["obs"], NOISE[:10])
    assert "No space left on device" in daemon.stream("s")["last_error"]
