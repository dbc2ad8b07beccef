"""Every change to a disk that durability rests on.

The spool and the local publisher write through a `Disk` and nothing else, so that a test can put a
simulated one in its place and cut the power between any two calls.
"""

import contextlib
import errno
import os
from collections.abc import Sequence
from typing import Any

# A write fails with one of these when the disk is full, or when the user's quota on it is spent.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

# One `pwritev` takes at most this many buffers (IOV_MAX).
_MAX_PARTS = 1024


class Disk:
    def __init__(self) -> None:
        self._durable_folders: set[str] = set()

    def create(self, path: str) -> int:
        """Open `path` for writing, empty."""
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)

    def open(self, path: str) -> int:
        return os.open(path, os.O_RDWR)

    def write(self, fd: int, offset: int, parts: Sequence[Any]) -> None:
        """Write all of `parts`, however many calls that takes."""
        views = [memoryview(part).cast("B") for part in parts if len(part)]
        first = 0
        while first < len(views):
            written = os.pwritev(fd, views[first : first + _MAX_PARTS], offset)
            offset += written
            while first < len(views) and written >= len(views[first]):
                written -= len(views[first])
                first += 1
            if written:
                views[first] = views[first][written:]

    def truncate(self, fd: int, size: int) -> None:
        os.ftruncate(fd, size)

    def sync(self, fd: int) -> None:
        os.fdatasync(fd)

    def sync_folder(self, path: str) -> None:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        except OSError as error:
            # Some network and FUSE filesystems have no such operation: there the entry is the server's.
            if error.errno != errno.EINVAL:
                raise
        finally:
            os.close(fd)

    def mkdir(self, path: str) -> None:
        os.mkdir(path)

    def rmdir(self, path: str) -> None:
        os.rmdir(path)

    def rename(self, source: str, target: str) -> None:
        os.rename(source, target)

    def link(self, source: str, target: str) -> None:
        os.link(source, target)

    def unlink(self, path: str) -> None:
        """A file that is gone already is no error, so that every deletion can be repeated."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def free_and_total(self, path: str) -> tuple[int, int]:
        stats = os.statvfs(path)
        return stats.f_bavail * stats.f_frsize, stats.f_blocks * stats.f_frsize

    def make_folder(self, path: str) -> None:
        """Make an absolute path and its ancestors exist, durably.

        A folder that is there already may have been made by a process that was killed before its sync,
        so each one is synced once in this process's life.
        """
        parent = os.path.dirname(path)
        exists = os.path.isdir(path)
        if parent == path or (exists and path in self._durable_folders):
            return
        self.make_folder(parent)
        if not exists:
            try:
                self.mkdir(path)
            except FileExistsError:
                if not os.path.isdir(path):
                    raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None
        # No process of ours can have made an entry in a folder that we may not write to.
        if os.access(parent, os.R_OK | os.W_OK):
            self.sync_folder(parent)
        self._durable_folders.add(path)

    def replace(self, path: str, parts: Sequence[Any]) -> None:
        """Give `path` new contents: after a crash it has the old ones or the new."""
        temporary = path + ".tmp"
        fd = self.create(temporary)
        try:
            self.write(fd, 0, parts)
            self.sync(fd)
        except OSError:
            self.unlink(temporary)  # A partial copy would keep a full disk full.
            raise
        finally:
            os.close(fd)
        self.rename(temporary, path)
        self.sync_folder(os.path.dirname(path))
