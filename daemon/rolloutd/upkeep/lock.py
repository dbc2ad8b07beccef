"""The lock that lets one maintainer work on a stream at a time, in a folder or an object store alike.

It is a file with a number, which only one process can create. Its holder takes the next number now and then to show
that it is alive, and at the end leaves that number as `<number>.done`. The lock saves double work: each step of upkeep
is safe without it, so a wrong clock costs no row.
"""

import getpass
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import getLogger
from pathlib import Path

import msgspec

from rolloutd.errors import InUseError, StoreError
from rolloutd.output.store import StagedFileError
from rolloutd.table.deletions import LOCK_SUFFIX
from rolloutd.upkeep.folders import StreamFolders

logger = getLogger(__name__)

_DONE_SUFFIX = ".done"
_NAME = re.compile(r"([0-9]{12})\.(?:lock|done)")
_RENEW_SECONDS = 15.0
# A holder on another machine counts as dead once it has not renewed for this long.
_LAPSE_SECONDS = 60.0
_MAX_ATTEMPTS = 8


class Holder(msgspec.Struct, frozen=True):
    """`machine` names a boot and a namespace of process ids, and `started` is the process's start within that boot."""

    task: str
    by: str
    pid: int
    machine: str
    started: str
    renewed_at: float

    @classmethod
    def this_process(cls, task: str) -> "Holder":
        machine = _machine()
        return cls(task, who(), os.getpid(), machine, (machine and _start_of(os.getpid())) or "", time.time())

    def is_alive(self) -> bool:
        is_here = self.machine and self.machine == _machine()
        if is_here and _start_of(self.pid) not in (self.started, ""):
            return False
        return time.time() - self.renewed_at < _LAPSE_SECONDS


def who() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"


def _machine() -> str:
    """Empty on a system without /proc, where only time tells that a holder has died."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _start_of(pid: int) -> str | None:
    """None if the process has ended, and empty if it cannot be looked at."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        try:
            os.getpgid(pid)
        except ProcessLookupError:
            return None
        return ""
    return None if state == "Z" else fields[18]


def _marks(folders: StreamFolders) -> list[str]:
    """The locks and the marks of their ends, oldest first."""
    names = filter(_NAME.fullmatch, folders.store.list(folders.records).files)
    return sorted(names, key=lambda name: (name[:12], name.endswith(_DONE_SUFFIX)))


def refuse_if_held(folders: StreamFolders) -> list[str]:
    """Returns the marks that are there, which no living maintainer holds."""
    marks = _marks(folders)
    if marks and marks[-1].endswith(LOCK_SUFFIX):
        try:
            with folders.store.open(f"{folders.records}/{marks[-1]}") as source:
                holder = msgspec.json.decode(source.read(), type=Holder)
        except FileNotFoundError:
            if _marks(folders) == marks:
                raise
            return refuse_if_held(folders)
        except msgspec.DecodeError:
            logger.warning("the lock %s of %s is damaged, and counts as lapsed", marks[-1], folders.shown)
            return marks
        if holder.is_alive():
            raise InUseError(
                f"{holder.task} by {holder.by} (process {holder.pid}) is working on {folders.shown}; run this after "
                f"it. If that process has been killed, its lock lapses within {_LAPSE_SECONDS:.0f} s"
            )
    return marks


class Lock:
    def __init__(self, folders: StreamFolders, task: str) -> None:
        self._folders = folders
        self._task = task
        self._number = 0
        self._is_lost = False

    def check(self) -> None:
        if self._is_lost:
            raise InUseError(f"another maintainer has taken {self._folders.shown} over; run this again after it")

    def acquire(self) -> None:
        for _ in range(_MAX_ATTEMPTS):
            marks = refuse_if_held(self._folders)
            # The winner of a race may sweep away the file that a loser has staged.
            with suppress(FileNotFoundError, StagedFileError):
                if self._take(int(marks[-1][:12]) + 1 if marks else 1, LOCK_SUFFIX):
                    return
        raise InUseError(f"other maintainers keep taking the lock of {self._folders.shown}; run this after them")

    def renew_until(self, over: threading.Event) -> None:
        while not over.wait(_RENEW_SECONDS) and not self._is_lost:
            try:
                self._is_lost = not self._take(self._number + 1, LOCK_SUFFIX)
            except (OSError, StoreError, StagedFileError) as error:
                logger.warning("cannot renew the lock of %s: %s", self._folders.shown, error)

    def release(self) -> None:
        try:
            self._take(self._number, _DONE_SUFFIX)
        except (OSError, StoreError, StagedFileError) as error:
            logger.warning("the lock of %s stays until it lapses: %s", self._folders.shown, error)

    def _take(self, number: int, suffix: str) -> bool:
        folders, name = self._folders, f"{number:012d}{suffix}"
        try:
            folders.write(name, msgspec.json.encode(Holder.this_process(self._task)))
        except FileExistsError:
            return False
        # A process that has slept may create a number that others have long since passed and deleted.
        *earlier, last = _marks(folders)
        folders.store.remove(folders.records, earlier)
        if last == name:
            self._number = number
        return last == name


@contextmanager
def locked(folders: StreamFolders, task: str) -> Iterator[Lock]:
    """`task` is what a second maintainer is told that this one does."""
    lock, over = Lock(folders, task), threading.Event()
    lock.acquire()
    renewing = threading.Thread(target=lock.renew_until, args=[over], name="rolloutd-lock", daemon=True)
    try:
        folders.sweep()
        renewing.start()
        yield lock
    finally:
        over.set()
        if renewing.is_alive():
            renewing.join()
        lock.release()
