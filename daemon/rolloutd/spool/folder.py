"""A spool's folder: its lock, its identity, and where logs, staged files and damaged bytes go."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Callable
from logging import getLogger
from typing import Annotated

import msgspec

from rolloutd.disk import Disk
from rolloutd.errors import InUseError, SpoolError, VersionError
from rolloutd.spool.log import Log, next_log_id
from rolloutd.spool.records import Damage

logger = getLogger(__name__)

FORMAT_VERSION = 1

_IDENTITY = "spool.json"
_MAX_SEGMENT_SIZE = 64 << 20


class _Version(msgspec.Struct):
    version: int


class _Identity(_Version):
    id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
    log: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{20}$")]


def is_spool(path: str) -> bool:
    return os.path.exists(os.path.join(path, _IDENTITY)) or os.path.isdir(os.path.join(path, "streams"))


class Spool:
    """Holds the folder's lock from its creation to `close`."""

    def __init__(self, path: str, max_size: int, disk: Disk) -> None:
        self.path = path
        self.staging = os.path.join(path, "staging")
        self.damaged = os.path.join(path, "damaged")
        self._streams = os.path.join(path, "streams")
        self._disk = disk
        # Space comes back a segment at a time, so a small spool needs small ones.
        self._segment_size = min(_MAX_SEGMENT_SIZE, max_size // 16)
        self._lock: int | None = None
        try:
            is_new = not os.path.isdir(path)
            disk.make_folder(path)
            if is_new:
                # Files in it have the modes that they will be published with, wherever they are going.
                os.chmod(path, os.stat(path).st_mode & ~0o077)
            self._take_lock()
            self.id, self.log_id = self._begin()
            self._newest_log_id = self.log_id
        except OSError as error:
            self.close()
            raise SpoolError(
                f"cannot open the spool {path}: {error}; make room or give access there, or set spool.path"
            ) from error
        except BaseException:
            self.close()
            raise

    def _take_lock(self) -> None:
        self._lock = os.open(os.path.join(self.path, "lock"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.pread(self._lock, 16, 0).decode(errors="replace").strip()
            raise InUseError(
                f"the spool {self.path} is in use by another rolloutd (process {holder or 'unknown'}); "
                "stop that one, or set another spool.path"
            ) from None
        os.pwrite(self._lock, f"{os.getpid():<16}".encode(), 0)

    def _begin(self) -> tuple[str, str]:
        known = self._read_identity()
        log_id = next_log_id(known.log if known else "")
        identity = _Identity(FORMAT_VERSION, known.id if known else secrets.token_hex(8), log_id)
        # A staged file is only ever trusted by the process that wrote it.
        self._disk.make_folder(self.staging)
        for name in os.listdir(self.staging):
            self._disk.unlink(os.path.join(self.staging, name))
        self._disk.replace(os.path.join(self.path, _IDENTITY), [msgspec.json.encode(identity)])
        return identity.id, log_id

    def _read_identity(self) -> _Identity | None:
        path = os.path.join(self.path, _IDENTITY)
        try:
            with open(path, "rb") as file:
                data = file.read()
        except FileNotFoundError:
            return None
        try:
            version = msgspec.json.decode(data, type=_Version).version
            if version > FORMAT_VERSION:
                raise VersionError(
                    f"the spool {self.path} has format version {version}, and this rolloutd knows up to "
                    f"{FORMAT_VERSION}; upgrade rolloutd, or drain the spool with the release that wrote it"
                )
            return msgspec.json.decode(data, type=_Identity)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            kept = self._keep_aside(_IDENTITY, data)
            logger.error("%s is damaged (%s) and is written anew; the old one is kept as %s", path, error, kept)
            return None

    def streams(self) -> list[str]:
        names = os.listdir(self._streams) if os.path.isdir(self._streams) else []
        return sorted(name.replace("+", "/") for name in names if os.path.isdir(os.path.join(self._streams, name)))

    def _folder(self, stream: str) -> str:
        return os.path.join(self._streams, stream.replace("/", "+"))

    def renew_log_id(self) -> None:
        """Logs that are opened from now on get an id of their own."""
        self._newest_log_id = next_log_id(self._newest_log_id)

    def log(self, stream: str, on_damage: Callable[[], None]) -> Log:
        folder = self._folder(stream)

        def report(damage: Damage, data: bytes) -> None:
            segment, offset = damage.position
            kept = self._keep_aside(os.path.join(os.path.basename(folder), f"{segment}@{offset}"), data)
            logger.error(
                "the spool is damaged: %d bytes at offset %d of %s; they are kept as %s, and every intact "
                "record is still published",
                *(len(data), offset, os.path.join(folder, segment), kept),
            )
            on_damage()

        return Log(self._disk, folder, self._newest_log_id, self._segment_size, report)

    def _keep_aside(self, name: str, data: bytes) -> str:
        path = os.path.join(self.damaged, name)
        self._disk.make_folder(os.path.dirname(path))
        self._disk.replace(path, [data])
        return path

    def destroy(self) -> None:
        """Delete a spool that has nothing left to publish, unless it holds damaged bytes."""
        if not os.path.isdir(self.damaged):
            # Out of sight first, in one step: a half-deleted spool would read as one with rows to publish.
            doomed = os.path.join(os.path.dirname(self.path), f".{os.path.basename(self.path)}.deleted")
            self._disk.rename(self.path, doomed)
            shutil.rmtree(doomed)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
