"""The record of a spool's owner: a process, its host, and the filesystem as that host sees it.

A record is the name of an empty file, so it appears in one step and needs no block on a full disk.
"""

import hashlib
import os
import re
import socket
from pathlib import Path
from typing import NamedTuple, Self

PREFIX = "owner,"

# Only one kernel at a time mounts one of these.
_LOCAL_FILESYSTEMS = frozenset(
    {"bcachefs", "btrfs", "exfat", "ext2", "ext3", "ext4", "f2fs", "jfs", "nilfs2", "ntfs3", "overlay", "ramfs"}
    | {"reiserfs", "rootfs", "tmpfs", "vfat", "xfs", "zfs"}
)
_RECORD = re.compile(PREFIX + r"([\w.-]+),(\w*),(\w*),(\w*),([1-9]\d{0,8}),(\d*),(local|shared|none),(\d+),(\d+)")


class Mount(NamedTuple):
    kind: str
    options: list[str]
    # This folder of the filesystem is seen at `mount_point`.
    root: str = ""
    mount_point: str = ""

    @classmethod
    def by_id(cls) -> dict[str, Self]:
        """This process's mounts. There are none where /proc does not tell."""
        mounts = {}
        for line in filter(None, _read("/proc/self/mountinfo").split("\n")):
            mount_id, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
            mounts[mount_id] = cls(kind, options.split(","), root, mount_point)
        return mounts

    @classmethod
    def of(cls, fd: int) -> Self:
        """The mount that an open file is on. Its kind is empty where /proc does not tell."""
        found = re.search(r"mnt_id:\s*(\d+)", _read(f"/proc/self/fdinfo/{fd}"))
        return cls.by_id().get(found[1] if found else "", cls("", []))

    @property
    def is_local(self) -> bool:
        return self.kind in _LOCAL_FILESYSTEMS

    @property
    def shares_locks(self) -> bool:
        """Whether it is a network filesystem that is mounted to hold `flock` between hosts."""
        if self.kind in ("nfs", "nfs4"):
            return "local_lock=none" in self.options and "nolock" not in self.options
        return self.kind == "ceph" or (self.kind == "lustre" and "flock" in self.options)


class Owner(NamedTuple):
    """A field that could not be found out is empty."""

    host: str
    machine: str
    boot: str
    # The namespaces in which `pid` and `started` have their meaning.
    namespaces: str
    pid: int
    started: str
    # "local" for a lock on a local filesystem, "shared" for one on any other, and "none" where `flock` fails.
    lock: str
    # These two are the spool folder's.
    device: int
    inode: int

    @classmethod
    def this_process(cls, folder: str, lock: str) -> Self:
        stat, pid = os.stat(folder), os.getpid()
        # A /proc that was mounted in another pid namespace shows other processes under our numbers.
        is_our_proc = _link("/proc/self") == str(pid)
        return cls(
            host=host_name(socket.gethostname()),
            machine=_digest(_read("/etc/machine-id")),
            boot=_digest(_read("/proc/sys/kernel/random/boot_id")),
            namespaces=_digest(_link("/proc/self/ns/pid") + _link("/proc/self/ns/time")) if is_our_proc else "",
            pid=pid,
            started=_start_time(pid) or "",
            lock=lock,
            device=stat.st_dev,
            inode=stat.st_ino,
        )

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if not (match := _RECORD.fullmatch(name)):
            return None
        host, machine, boot, namespaces, pid, started, lock, device, inode = match.groups()
        return cls(host, machine, boot, namespaces, int(pid), started, lock, int(device), int(inode))

    @property
    def file_name(self) -> str:
        return PREFIX + ",".join(map(str, self))

    def is_running(self) -> bool:
        """Only for a process of our own boot and namespaces. One that is suspended counts as running."""
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass  # it is another user's, whose start time /proc may hide
        return _start_time(self.pid) in (self.started, "")


def host_name(name: str) -> str:
    """A host's name as records spell it."""
    return re.sub(r"[^A-Za-z0-9.-]", "_", name) or "_"


def _start_time(pid: int) -> str | None:
    """In ticks since the boot. It is None for a process that has ended and waits for its parent."""
    if not (fields := _read(f"/proc/{pid}/stat").rpartition(")")[2].split()):
        return ""
    state, threads, started = fields[0], fields[17], fields[19]
    return None if state in "ZX" and int(threads) <= 1 else started


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else ""


def _read(path: str) -> str:
    try:
        return Path(path).read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
