"""A real filesystem that fills up. The daemon has it in a mount namespace of its own."""

from pathlib import Path

import pytest

from tests.faults.test_no_room import NOISE, assert_recovers, write_in_background
from tests.support.daemons import ROLLOUTD, wait_for
from tests.support.samples import assert_same


@pytest.fixture
def cramped(make_daemon):
    """A daemon whose spool is on a 4 MiB disk, and that disk's path as we see it."""
    daemon = make_daemon()
    daemon.spool.mkdir()
    mount = 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"'
    daemon.start(command=["unshare", "--map-root-user", "--mount", "sh", "-c", mount, daemon.spool, *ROLLOUTD])
    return daemon, Path(f"/proc/{daemon.process.pid}/root{daemon.spool}")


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
