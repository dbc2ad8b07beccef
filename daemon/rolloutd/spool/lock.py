"""Which process owns a spool."""

import fcntl
import os
from logging import getLogger

from rolloutd.errors import InUseError

logger = getLogger(__name__)


class SpoolLock:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path = os.path.join(folder, "lock")
        self._fd: int | None = None

    def is_held(self) -> bool:
        """Whether the file that we locked is still the one at its path."""
        try:
            return self._fd is not None and os.path.samestat(os.fstat(self._fd), os.stat(self._path))
        except FileNotFoundError:
            return False

    def acquire(self) -> None:
        if self.is_held():
            return
        self.release()
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.pread(fd, 16, 0).decode(errors="replace").strip()
            os.close(fd)
            raise InUseError(
                f"the spool {self._folder} is in use by another rolloutd (process {holder or 'unknown'}); "
                "stop that one, or set another spool.path"
            ) from None
        self._fd = fd
        try:
            os.pwrite(fd, f"{os.getpid():<16}".encode(), 0)
        except OSError as error:
            logger.warning("cannot note our process id in %s: %s", self._path, error)

    def release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
