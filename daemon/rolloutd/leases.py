"""The folder in which the writers of one `output=` and their private daemon meet.

Each writer holds a *lease*, which is a shared lock on the folder. The daemon waits for an exclusive one, and ends when
it has it. The kernel releases a killed writer's lease and keeps a suspended one's, so no timeout has to guess.
"""

import fcntl
import os
import shutil
import stat

from rolloutd.errors import AccessError


def try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class LeaseFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.socket = os.path.join(path, "rolloutd.sock")
        self.log = os.path.join(path, "log")
        # The daemon holds a lock on this file from its launch to its exit.
        self.daemon_lock = os.path.join(path, "daemon.lock")
        # This links to the daemon's spool, so that the next daemon goes on with it.
        self.spool_link = os.path.join(path, "spool")

    def open(self) -> int:
        """Return a descriptor to lock the folder with. Anyone can make a name in /tmp, so its owner is checked."""
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        found = os.fstat(fd)
        if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            os.close(fd)
            raise AccessError(f"{self.path} is not private to this user; remove it")
        return fd

    def is_open_as(self, fd: int) -> bool:
        """This is false once the folder has been removed, even if it has been made again."""
        try:
            return os.path.samestat(os.fstat(fd), os.lstat(self.path))
        except FileNotFoundError:
            return False

    def remove(self, fd: int) -> None:
        """The caller has the exclusive lock on `fd`."""
        if self.is_open_as(fd):
            shutil.rmtree(self.path)
