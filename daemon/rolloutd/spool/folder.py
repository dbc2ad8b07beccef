"""A spool's folder: its lock, its identity, and where logs, staged files and damaged bytes go."""

import contextlib
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator
from logging import getLogger
from pathlib import Path
from typing import Annotated

import msgspec

from rolloutd.disk import NO_ROOM, Disk
from rolloutd.errors import InUseError, SpoolError, VersionError
from rolloutd.spool.lock import SpoolLock
from rolloutd.spool.log import Log, next_log_id
from rolloutd.spool.records import Damage

logger = getLogger(__name__)

# A spool stays at version 1 until it holds something that the first release would misread.
FORMAT_VERSION = 2
# A private spool says in this file where its rows are meant to go.
OUTPUT_SETTINGS = "output.json"

_IDENTITY = "spool.json"
_OTHERS = 0o077
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_reserved: dict[str, SpoolLock] = {}


class _SpoolVersion(msgspec.Struct):
    version: int


class _Identity(_SpoolVersion):
    id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
    log: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{20}$")]


def is_spool(path: str) -> bool:
    return os.path.exists(os.path.join(path, _IDENTITY)) or os.path.isdir(os.path.join(path, "streams"))


def _check_version(path: str) -> None:
    """This comes before the lock, because taking that changes the folder."""
    try:
        version = msgspec.json.decode(Path(path, _IDENTITY).read_bytes(), type=_SpoolVersion).version
    except (FileNotFoundError, *_UNREADABLE):
        return  # `Spool._read_identity` deals with both
    if version > FORMAT_VERSION:
        raise VersionError(
            f"the spool {path} has format version {version}, and this rolloutd knows up to "
            f"{FORMAT_VERSION}; upgrade rolloutd, or drain the spool with the release that wrote it"
        )


@contextlib.contextmanager
def reserve(path: str, gone_hosts: Collection[str] = ()) -> Iterator[None]:
    """Own an existing folder for longer than one `Spool` lives. Each `Spool` that we open there shares this lock."""
    with contextlib.ExitStack() as stack:
        _check_version(path)
        lock = SpoolLock(path, gone_hosts)
        lock.acquire()
        stack.callback(lock.release)
        _reserved[path] = lock
        stack.callback(_reserved.pop, path)
        yield


def is_reserved(path: str) -> bool:
    return path in _reserved


def remove_remains(path: str) -> None:
    """Delete a folder that `Spool.destroy` has put out of sight. Another process may be deleting it too."""
    # NFS and FUSE keep a deleted file under a hidden name until they have learnt that it is closed.
    for pause in (0.01, 0.05, 0.2, 0.5):
        shutil.rmtree(path, ignore_errors=True)
        if not os.path.lexists(path):
            return
        time.sleep(pause)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path)


class Spool:
    """Holds the folder's lock from its creation to `close`."""

    def __init__(self, path: str, disk: Disk) -> None:
        self.path = path
        self.staging = os.path.join(path, "staging")
        self.damaged = os.path.join(path, "damaged")
        self._streams = os.path.join(path, "streams")
        self._disk = disk
        self._identity_path = os.path.join(path, _IDENTITY)
        self._output_path = os.path.join(path, OUTPUT_SETTINGS)
        self._lock = _reserved.get(path) or SpoolLock(path)
        self._restoring = threading.Lock()
        self._is_broken = False
        try:
            self._make_folder(private=not os.path.isdir(path))
            self._is_private = not os.stat(path).st_mode & _OTHERS
            _check_version(path)
            self._lock.acquire()
            self._begin()
            self._output = Path(self._output_path).read_bytes() if os.access(self._output_path, os.R_OK) else None
        except OSError as error:
            self.close()
            raise SpoolError(
                f"cannot open the spool {path}: {error}; make room or give access there, or set spool.path"
            ) from error
        except BaseException:
            self.close()
            raise

    def _make_folder(self, private: bool) -> None:
        self._disk.make_folder(self.path)
        # Staged files have the modes that they will be published with, so only the folder keeps them private.
        if private and (mode := os.stat(self.path).st_mode) & _OTHERS:
            os.chmod(self.path, mode & ~_OTHERS)

    def _begin(self) -> None:
        # A staged file is only ever trusted by the process that wrote it. On a full disk, this makes room for the rest.
        self._disk.make_folder(self.staging)
        for name in os.listdir(self.staging):
            self._disk.unlink(os.path.join(self.staging, name))
        self._stored = known = self._read_identity()
        self._version = known.version if known else 1
        self.id = known.id if known else secrets.token_hex(8)
        self.log_id = self._newest_log_id = next_log_id(known.log if known else "")
        try:
            self._write_identity()
        except OSError as error:
            if known is None or error.errno not in NO_ROOM:
                raise
            # Each log also orders its new segments after those that it finds, so the spool can drain without this note.
            logger.warning("cannot note this start in %s, and goes on without: %s", self._identity_path, error)

    def _write_identity(self) -> None:
        identity = _Identity(self._version, self.id, self.log_id)
        self._disk.replace(self._identity_path, [msgspec.json.encode(identity)])
        self._stored = identity

    def upgrade(self) -> None:
        """Give the spool the latest format version, before an entry needs it. It blocks, and any thread may call it."""
        with self._restoring:
            self._version = FORMAT_VERSION
            if self._stored is None or self._stored.version != FORMAT_VERSION:
                self._write_identity()

    def restore(self) -> bool:
        """Make the folder, its lock, its own files and `staging/` again if any was removed. Returns whether one was.

        It blocks, and any thread may call it. It raises `InUseError` if another daemon has taken the folder
        meanwhile, and `OSError` if it cannot write. After either, the next call tries again.
        """
        with self._restoring:
            if not self._is_broken and self._is_whole():
                return False
            self._is_broken = True
            self._make_folder(private=self._is_private or not os.path.isdir(self.path))
            self._lock.acquire()
            if self._read_identity() not in (None, self._stored, _Identity(self._version, self.id, self.log_id)):
                self._lock.release()
                raise InUseError(
                    f"another rolloutd has used the spool {self.path} since it was removed under this one; "
                    "restart this one"
                )
            if self._output is not None:
                self._disk.replace(self._output_path, [self._output])
            self._disk.make_folder(self.staging)
            self._write_identity()
            self._is_broken = False
            logger.error(
                "the spool %s, or a part of it, was removed while in use, and has been made again; rows that were "
                "only in removed files are lost. Keep spool.path away from cleaners such as `git clean`",
                self.path,
            )
            return True

    def _is_whole(self) -> bool:
        parts = [self.staging, self._identity_path] + [self._output_path] * (self._output is not None)
        return self._lock.is_held() and all(map(os.path.exists, parts))

    def _read_identity(self) -> _Identity | None:
        path = self._identity_path
        try:
            data = Path(path).read_bytes()
        except FileNotFoundError:
            return None
        try:
            return msgspec.json.decode(data, type=_Identity)
        except _UNREADABLE as error:
            kept = self._keep_aside(_IDENTITY, data)
            logger.error("%s is damaged (%s) and is written anew; the old one is kept as %s", path, error, kept)
            return None

    def streams(self) -> list[str]:
        names = os.listdir(self._streams) if os.path.isdir(self._streams) else []
        return sorted(name.replace("+", "/") for name in names if os.path.isdir(os.path.join(self._streams, name)))

    def renew_log_id(self) -> None:
        """Logs that are opened from now on get an id of their own."""
        self._newest_log_id = next_log_id(self._newest_log_id)

    def log(
        self, stream: str, segment_size: int, on_damage: Callable[[], None], has_room: Callable[[int], bool]
    ) -> Log:
        """`has_room` tells whether a copy of so many damaged bytes leaves the disk the room to drain."""
        folder = os.path.join(self._streams, stream.replace("/", "+"))

        def report(damage: Damage, data: bytes) -> None:
            segment, offset = damage.position
            name = os.path.join(os.path.basename(folder), f"{segment}@{offset}")
            path = os.path.join(self.damaged, name)
            is_kept = os.path.exists(path) or (has_room(len(data)) and self._keep_aside(name, data))
            logger.error(
                "the spool is damaged: %d bytes at offset %d of %s; %s, and every intact record is still published",
                *(len(data), offset, os.path.join(folder, segment)),
                f"they are kept as {path}" if is_kept else "the disk has no room for a copy of them",
            )
            on_damage()

        return Log(self._disk, folder, self._newest_log_id, segment_size, report)

    def _keep_aside(self, name: str, data: bytes) -> str:
        path = os.path.join(self.damaged, name)
        self._disk.make_folder(os.path.dirname(path))
        self._disk.replace(path, [data])
        return path

    def destroy(self) -> None:
        """Delete a spool that has nothing left to publish, unless it holds damaged bytes."""
        if not os.path.isdir(self.damaged):
            # The folder is renamed first, because a half-deleted spool would look like one with rows to publish.
            doomed = os.path.join(os.path.dirname(self.path), f".{os.path.basename(self.path)}.deleted")
            self._disk.rename(self.path, doomed)
            # The logs go while our record is there, since another host's cache may still lead it into this folder.
            remove_remains(os.path.join(doomed, os.path.basename(self._streams)))
            # NFS cannot remove a folder while a file in it is open.
            self._lock.release()
            remove_remains(doomed)

    def close(self) -> None:
        if self._lock is not _reserved.get(self.path):
            self._lock.release()
