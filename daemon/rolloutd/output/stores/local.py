"""Publishing to a folder, on the spool's filesystem or another: sync, link, sync."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from rolloutd.disk import Disk
from rolloutd.output.store import StagedFileError
from rolloutd.table.storage import Listing, list_local

# This folder holds unfinished copies. It lies beside the streams' folders, whose names cannot start with a dot.
INCOMING = ".incoming"

_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_NO_LOCKS = (errno.EBADF, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS)
_COPY_STEP = 1 << 20


class LocalStore:
    """`root` is the output path, and `owner` tells this daemon's copies there from those of others."""

    def __init__(self, root: str, owner: str, disk: Disk) -> None:
        self._incoming = os.path.join(root, INCOMING)
        self._owner = owner
        self._disk = disk

    def list(self, folder: str) -> Listing:
        return list_local(folder)

    def open(self, url: str) -> AbstractContextManager[Any]:
        return open(url, "rb")

    def put(self, staged: str, url: str, progress: Callable[[int], None]) -> None:
        folder = os.path.dirname(url)
        self._disk.make_folder(folder)
        if not self._link(staged, url):
            copy = self._copy(staged, progress)
            try:
                if not self._link(copy, url):
                    # Without hard links, only this check and the folder's lock keep a file from being replaced.
                    if os.path.lexists(url):
                        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url)
                    self._disk.rename(copy, url)
            finally:
                self._disk.unlink(copy)
        self.make_durable(url)

    def remove(self, folder: str, files: Sequence[str]) -> None:
        for name in files:
            self._disk.unlink(os.path.join(folder, name))
        if files and os.path.isdir(folder):
            self._disk.sync_folder(folder)

    def make_durable(self, url: str) -> None:
        self._disk.make_folder(os.path.dirname(url))
        self._disk.sync_folder(os.path.dirname(url))

    def _link(self, source: str, url: str) -> bool:
        """A link, unlike a rename, never replaces what is there. False where none can be made."""
        if os.stat(source).st_dev != os.stat(os.path.dirname(url)).st_dev:
            if os.path.dirname(source) != self._incoming:
                return False
        else:
            self._inherit_group(source, url)
        fd = self._disk.open(source)
        try:
            self._disk.sync(fd)
        except OSError as error:
            raise StagedFileError(f"cannot sync {source}: {error}") from error
        finally:
            os.close(fd)
        try:
            self._disk.link(source, url)
        except OSError as error:
            if error.errno not in (errno.EXDEV, *_NO_HARD_LINKS):
                raise
            return False
        return True

    @staticmethod
    def _inherit_group(source: str, url: str) -> None:
        """A file made in a set-group-id folder gets its group; one linked into it has to be given it."""
        folder = os.stat(os.path.dirname(url))
        if folder.st_mode & 0o2000 and folder.st_gid in (os.getegid(), *os.getgroups()):
            os.chown(source, -1, folder.st_gid)

    def _copy(self, staged: str, progress: Callable[[int], None]) -> str:
        self._disk.make_folder(self._incoming)
        path = os.path.join(self._incoming, f"{self._owner}-{os.path.basename(staged)}")
        fd = self._disk.create(path)
        try:
            for start in range(0, os.path.getsize(staged), _COPY_STEP):
                # A write may hang for days, and an open staged file would keep its room on the spool's disk meanwhile.
                with open(staged, "rb") as source:
                    source.seek(start)
                    chunk = source.read(_COPY_STEP)
                self._disk.write(fd, start, [chunk])
                progress(start + len(chunk))
        except BaseException:
            self._disk.unlink(path)
            raise
        finally:
            os.close(fd)
        return path

    def sweep(self, log_id: str) -> None:
        """Delete the copies that earlier starts of this daemon left unfinished."""
        for name in self.list(self._incoming).files:
            if name.startswith(f"{self._owner}-") and log_id not in name:
                self._disk.unlink(os.path.join(self._incoming, name))

    def lock(self, folder: str) -> AbstractContextManager[None]:
        self._disk.make_folder(folder)
        return lock_folder(folder)


@contextmanager
def lock_folder(folder: str, wait: bool = True) -> Iterator[None]:
    """Hold a folder's lock, if its filesystem has locks. Raises `BlockingIOError` where it may not `wait`."""
    # Windows lacks this module, and an export to a URL imports this file.
    import fcntl

    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        yield
    finally:
        os.close(fd)
