"""Which process owns a spool, and when another may take it over.

On many cluster filesystems `flock` holds only within a node, and on some it fails. So an owner also leaves a record in
the folder, and removes it at its end. A process owns the spool once it has made its record and then found no other,
but for those of owners that are proven dead. Silence proves nothing, because an owner may be suspended for days.
"""

import contextlib
import errno
import fcntl
import os
import random
import shlex
import time
from collections.abc import Collection
from logging import getLogger

from rolloutd.disk import NO_ROOM
from rolloutd.errors import InUseError
from rolloutd.spool.owner import PREFIX, Mount, Owner, host_name

logger = getLogger(__name__)

# The name that stands for the host of an owner that has left no readable record.
UNKNOWN_HOST = "unknown"

_LOCK = "lock"
# Version 1 locked this file in a private spool, from before it made `lock` until it had deleted the spool.
_OLD_LOCK = ".owner"
_NOTE_SIZE = 16
_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_ATTEMPTS = 8


class OwnerInDoubtError(InUseError):
    """The spool's owner cannot be seen from here, so it may be alive or dead."""

    def __init__(self, folder: str, host: str) -> None:
        super().__init__(
            f"the spool {folder} belongs to a rolloutd on {describe_hosts([host])}, which may still be running; give "
            f"each host a spool.path of its own, or, if that rolloutd is gone, run `{drain_command(folder, host)}` "
            "with the --config or --output that it had"
        )
        self.host = host


def describe_hosts(hosts: Collection[str]) -> str:
    named = [f"host {host}" for host in sorted(hosts) if host != UNKNOWN_HOST]
    return ", ".join(named + ["an unknown host (version 1 recorded none)"] * (UNKNOWN_HOST in hosts))


def drain_command(folder: str, host: str) -> str:
    return shlex.join(["rolloutd", "drain", "--spool", folder, "--host", host])


def is_alive(owner: Owner, us: Owner) -> bool | None:
    """Whether `owner` still has the spool whose lock `us` has found free. It is None where nothing tells."""
    same_boot = bool(us.boot) and owner.boot == us.boot
    same_processes = same_boot and bool(us.namespaces) and owner.namespaces == us.namespaces
    both_local = owner.lock == us.lock == "local"
    if both_local and (owner.device, owner.inode) != (us.device, us.inode):
        return False  # the record has come with a copy of the folder, or with a disk that was moved
    if same_processes and owner.is_running():
        return True
    if both_local or (same_boot and owner.device == us.device and "none" not in (owner.lock, us.lock)):
        return False  # its lock and ours would have met in one kernel, whatever containers we are in
    if (owner.host, owner.machine) == (us.host, us.machine):
        has_rebooted = bool(owner.boot and us.boot) and not same_boot
        if same_processes or has_rebooted:
            return False
    return None


class SpoolLock:
    """The user vouches that the owners on `gone_hosts` are dead, which counts only where nothing else tells."""

    def __init__(self, folder: str, gone_hosts: Collection[str] = ()) -> None:
        self._folder = folder
        self._path = os.path.join(folder, _LOCK)
        self._gone_hosts = set(map(host_name, gone_hosts))
        self._fd: int | None = None
        self._record: str | None = None

    def is_held(self) -> bool:
        """Whether the file that we locked is still the one at its path, and our record is still there."""
        try:
            is_same_file = self._fd is not None and os.path.samestat(os.fstat(self._fd), os.stat(self._path))
        except OSError as error:
            # NFS and FUSE answer with ESTALE for an open file that another host has deleted.
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            return False
        return is_same_file and (self._record is None or os.path.exists(self._record))

    def acquire(self) -> None:
        """Become the owner, unless we are. It raises `InUseError` if another is, or may be."""
        if self.is_held():
            return
        self._close()
        self._fd = fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            is_locked, mount = self._flock(fd), Mount.of(fd)
            us = Owner.this_process(self._folder, "none" if not is_locked else "local" if mount.is_local else "shared")
            self._check_version_1(fd, is_lock_proof=is_locked and (mount.is_local or mount.shares_locks))
            self._claim(us)
        except BaseException:
            self.release()
            raise
        try:
            # Version 1 shows this note in its errors. The line end tells ours from its own.
            os.pwrite(fd, f"{us.pid:<{_NOTE_SIZE - 1}}\n".encode(), 0)
        except OSError as error:
            logger.warning("cannot note our process id in %s: %s", self._path, error)

    def _flock(self, fd: int) -> bool:
        """It returns False where the filesystem has no such locks."""
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._in_use(os.pread(fd, _NOTE_SIZE, 0).decode(errors="replace").strip() or "unknown") from None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            return False
        return True

    def _in_use(self, process: str) -> InUseError:
        return InUseError(
            f"the spool {self._folder} is in use by another rolloutd (process {process}); "
            "stop that one, or set another spool.path"
        )

    def _check_version_1(self, fd: int, is_lock_proof: bool) -> None:
        """Version 1 left no record, so only its locks can tell that it has ended."""
        note = os.pread(fd, _NOTE_SIZE, 0)
        was_last_owner = note.endswith(b" ")
        with contextlib.suppress(FileNotFoundError), open(os.path.join(self._folder, _OLD_LOCK), "r+b") as old_lock:
            self._flock(old_lock.fileno())
            was_last_owner |= not note
        if was_last_owner and not is_lock_proof and UNKNOWN_HOST not in self._gone_hosts:
            raise OwnerInDoubtError(self._folder, UNKNOWN_HOST)

    def _claim(self, us: Owner) -> None:
        for _ in range(_ATTEMPTS):
            for name in self._other_records():
                self._check_dead(Owner.parse(name), us)
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(self._folder, name))
            self._make_record(us)
            if not self._other_records():
                return
            # Another host has come at the same moment. Both step back, and the first to return wins.
            self._remove_record()
            time.sleep(random.uniform(0, 0.05))
        raise self._in_use("unknown")

    def _other_records(self) -> list[str]:
        ours = os.path.basename(self._record or "")
        return [name for name in os.listdir(self._folder) if name.startswith(PREFIX) and name != ours]

    def _check_dead(self, owner: Owner | None, us: Owner) -> None:
        host, alive = (owner.host, is_alive(owner, us)) if owner else (UNKNOWN_HOST, None)
        if owner and alive:
            raise self._in_use(str(owner.pid))
        if alive is None and host not in self._gone_hosts:
            raise OwnerInDoubtError(self._folder, host)

    def _make_record(self, us: Owner) -> None:
        # The record needs no sync: a power cut that loses it has also ended its owner.
        path = os.path.join(self._folder, us.file_name)
        if self._record != path:
            self._remove_record()
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
        except OSError as error:
            if us.lock != "local" or error.errno not in NO_ROOM:
                raise
            logger.warning("cannot record the owner of %s, so only its lock guards it: %s", self._folder, error)
            self._record = None
        else:
            self._record = path

    def _remove_record(self) -> None:
        record, self._record = self._record, None
        if record is not None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(record)

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            try:
                os.close(fd)
            except OSError as error:
                # NFS reports here that the note could not be written. The descriptor is closed all the same.
                logger.warning("cannot close %s cleanly: %s", self._path, error)

    def release(self) -> None:
        try:
            self._remove_record()
        except OSError as error:
            logger.warning("cannot remove our record from %s, so other hosts take it for ours: %s", self._folder, error)
        self._close()
