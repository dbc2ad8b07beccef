"""A stream's folders in a store, and how upkeep puts files there. Every method blocks."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rolloutd import names
from rolloutd.disk import Disk
from rolloutd.errors import StoreError
from rolloutd.output.store import StagedFileError, Store
from rolloutd.output.stores.local import INCOMING
from rolloutd.redaction import redact_url
from rolloutd.table.deletions import DeletionRecord, read_record
from rolloutd.table.names import own_folder, record_folder

_STAGED = re.compile(r"upkeep-[0-9a-f]{16}")


class StreamFolders:
    """`url` is the stream's own folder. New files for an object store are staged in the local folder `scratch`."""

    def __init__(self, url: str, store: Store, disk: Disk, scratch: str) -> None:
        self.url, self.shown = url, redact_url(url)
        self.store = store
        self.records = record_folder(url)
        self.is_local = "://" not in url
        self._disk = disk
        self._scratch = os.path.join(self.records, INCOMING) if self.is_local else scratch

    def tables(self) -> list[str]:
        """Each folder that may hold the stream's files: its own, its modules', those set aside, and the labels'."""
        outer, _, name = self.url.rpartition("/")
        beside = (f"{outer}/{other}" for other in self.store.list(outer or "/").folders if other.startswith(f"{name}@"))
        streams = [self.url, *(other for other in sorted(beside) if own_folder(other) == self.url)]
        samples = [stream for stream in streams if not stream.endswith(names.LABELS)]
        return streams + [f"{own}/{module}" for own in samples for module in self.store.list(own).module_folders]

    def record(self, known: DeletionRecord | None = None) -> DeletionRecord:
        return read_record(self.store, self.records, known)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """All that goes wrong with the disk or the store within becomes our error."""
        try:
            yield
        except (OSError, StagedFileError) as error:
            raise StoreError(f"cannot work on {self.shown}: {error}; mend that and run it again") from error

    @contextmanager
    def staged(self) -> Iterator[str]:
        """A path at which to make a file, which is deleted afterwards."""
        for folder in (self.records, self._scratch) if self.is_local else ():
            is_new = not os.path.isdir(folder)
            self._disk.make_folder(folder)
            if is_new:
                _copy_access(self.url, folder, 0o7777, 0o700)
        path = os.path.join(self._scratch, f"upkeep-{secrets.token_hex(8)}")
        try:
            yield path
        finally:
            self._disk.unlink(path)

    def sweep(self) -> None:
        """Delete what a killed maintainer had staged. The caller has the lock."""
        if self.is_local:
            self.store.remove(self._scratch, list(filter(_STAGED.fullmatch, self.store.list(self._scratch).files)))

    def put(self, staged: str, url: str, like: str) -> None:
        """Whoever may read the file or folder `like` may read the new file, whichever user does the upkeep."""
        if self.is_local:
            _copy_access(like, staged, 0o666, 0o600)
        self.store.put(staged, url, lambda done: None)

    def write(self, name: str, data: bytes) -> None:
        """Make a file beside the record of deletions. Raises `FileExistsError` if there is one."""
        with self.staged() as path:
            Path(path).write_bytes(data)
            self.put(path, f"{self.records}/{name}", self.url)


def _copy_access(source: str, target: str, most: int, least: int) -> None:
    found = os.stat(source)
    # Only a member may give a file to a group, and some filesystems have neither owners nor modes.
    with suppress(PermissionError):
        os.chown(target, found.st_uid if os.geteuid() == 0 else -1, found.st_gid)
    with suppress(PermissionError):
        os.chmod(target, found.st_mode & most | least)
