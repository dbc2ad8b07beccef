"""Who may take a spool over. tests/full/test_shared_filesystem.py has real daemons on real mounts."""

import errno
import fcntl
import os
import shutil
import subprocess
from contextlib import closing

import pytest

from rolloutd.disk import Disk
from rolloutd.errors import InUseError
from rolloutd.spool.folder import Spool
from rolloutd.spool.lock import OwnerInDoubtError, SpoolLock, is_alive
from rolloutd.spool.owner import Mount, Owner

ENDED = {"started": "1"}  # Its process id has since gone to another process.
OTHER_MOUNT = {"device": 1}
CONTAINER = {"host": "pod", "machine": "", "namespaces": "other"}
OTHER_HOST = {"host": "node2", "machine": "other", "boot": "other"}


@pytest.mark.parametrize(
    ("lock", "differences", "alive"),
    [
        ("shared", OTHER_MOUNT, True),
        ("shared", OTHER_MOUNT | {"host": "node2"}, True),
        ("shared", OTHER_MOUNT | ENDED, False),
        ("shared", {"boot": "earlier"}, False),
        ("shared", {"boot": "other", "machine": "other"}, None),
        ("shared", {"boot": "other", "host": "node2"}, None),
        ("shared", {"boot": ""}, None),
        ("shared", OTHER_HOST, None),
        ("shared", CONTAINER, False),
        ("shared", CONTAINER | OTHER_MOUNT, None),
        ("shared", {"namespaces": "other"} | OTHER_MOUNT, None),
        ("shared", OTHER_HOST | {"lock": "local"}, None),
        ("none", {}, True),
        ("none", ENDED, False),
        ("none", CONTAINER, None),
        ("local", {}, True),
        ("local", CONTAINER, False),
        ("local", CONTAINER | {"boot": "earlier"}, False),
        ("local", OTHER_HOST | {"lock": "shared"}, None),
    ],
    ids=str,
)
def test_an_owner_with_a_free_lock_is_dead_only_by_proof(tmp_path, lock, differences, alive):
    us = Owner.this_process(str(tmp_path), lock)
    assert is_alive(Owner.parse(us._replace(**differences).file_name), us) is alive


def test_an_owner_that_waits_for_its_parent_has_ended(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process, open(f"/proc/{process.pid}/stat") as stat:
        owner = Owner.this_process(str(tmp_path), "none")._replace(pid=process.pid, started=stat.read().split()[21])
        assert owner.is_running()
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert not owner.is_running()


def fail_flock(monkeypatch, number=errno.ENOLCK):
    def flock(fd, flags):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


def opened(path):
    return closing(Spool(str(path), Disk()))


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_without_flock_a_spool_still_has_one_owner(tmp_path, monkeypatch, number):
    fail_flock(monkeypatch, number)
    for _ in range(2):
        with opened(tmp_path) as spool:
            with pytest.raises(InUseError, match=f"process {os.getpid()}"):
                opened(tmp_path)
            with pytest.raises(InUseError, match="in use"):
                SpoolLock(str(tmp_path), [os.uname().nodename]).acquire()
            assert not spool.restore()


def test_a_host_that_comes_at_the_same_moment_is_noticed(tmp_path, monkeypatch):
    rival = tmp_path / Owner.this_process(str(tmp_path), "shared")._replace(**OTHER_HOST).file_name
    real = os.listdir

    def list_just_before_the_rival(path):
        names = real(path)
        rival.touch()
        return names

    monkeypatch.setattr(os, "listdir", list_just_before_the_rival)
    with pytest.raises(OwnerInDoubtError, match="--host node2"):
        SpoolLock(str(tmp_path)).acquire()
    assert set(real(tmp_path)) == {"lock", rival.name}


def test_a_copy_of_a_live_spool_is_free(tmp_path):
    with opened(tmp_path / "live") as live:
        shutil.copytree(tmp_path / "live", tmp_path / "copy")
        with opened(tmp_path / "copy") as copy:
            assert copy.id == live.id


def test_a_live_owner_whose_lock_file_was_removed_keeps_its_spool(tmp_path):
    with opened(tmp_path) as spool:
        (tmp_path / "lock").unlink()
        with pytest.raises(InUseError):
            opened(tmp_path)
        assert spool.restore()


@pytest.mark.parametrize("files", [{"lock": f"{123:<16}"}, {".owner": ""}], ids=["serve", "starting run"])
@pytest.mark.parametrize(
    ("kind", "options", "is_taken"),
    [
        ("ext4", "rw", True),
        ("nfs4", "rw,local_lock=none", True),
        ("nfs", "rw,nolock,local_lock=all", False),
        ("lustre", "rw,flock", True),
        ("lustre", "rw,localflock", False),
        ("gpfs", "rw", False),
    ],
)
def test_version_1_is_taken_for_dead_only_where_its_lock_would_show(
    tmp_path, monkeypatch, files, kind, options, is_taken
):
    monkeypatch.setattr(Mount, "of", lambda fd: Mount(kind, options.split(",")))
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    if not is_taken:
        with pytest.raises(OwnerInDoubtError, match="--host unknown"):
            opened(tmp_path)
        lock = SpoolLock(str(tmp_path), ["unknown"])
        lock.acquire()
        lock.release()
    with opened(tmp_path) as spool:
        assert not spool.restore()


def test_a_run_of_version_1_that_is_starting_keeps_its_spool(tmp_path):
    with open(tmp_path / ".owner", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(InUseError):
            opened(tmp_path)
