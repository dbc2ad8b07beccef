"""The stream that an import adds to: its files so far, a place to stage new ones, and their publishing."""

import errno
import fcntl
import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from rolloutd import names
from rolloutd.config import Output, redact_url
from rolloutd.disk import Disk
from rolloutd.errors import InUseError, StoreError
from rolloutd.formats import json_lines, parquet
from rolloutd.formats.metadata import FileMetadata
from rolloutd.formats.readers import open_reader
from rolloutd.output.destination import Destination
from rolloutd.output.file import StagedFile
from rolloutd.output.opening import check_output, open_store, options_for
from rolloutd.output.store import StagedFileError
from rolloutd.output.stores.local import INCOMING

# On an object store each footer is a round trip.
_FOOTER_THREADS = 16
_NO_LOCKS = (errno.EBADF, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS)


class Target:
    def __init__(self, stream: str, output: Output) -> None:
        check_output(output)
        self.stream = names.check_stream(stream)
        self.output = output
        owner, disk = secrets.token_hex(8), Disk()
        self._destination = Destination(stream, output, owner, owner, disk)
        self._store = open_store(output.path, options_for(output.path, output), output.timeout, owner, disk)
        self.folder = self._destination.folder()

    @contextmanager
    def staging(self) -> Iterator[str]:
        """A folder for files in the making. All that goes wrong with the disk or store within becomes our error."""
        try:
            with (
                tempfile.TemporaryDirectory(prefix="rolloutd-import-")
                if "://" in self.folder
                else self._beside() as folder
            ):
                yield folder
        except (OSError, StagedFileError) as error:
            raise StoreError(
                f"cannot import into {redact_url(self.folder)}: {error}; mend that and run it again"
            ) from error

    @contextmanager
    def _beside(self) -> Iterator[str]:
        """On the output's disk, so that publishing copies nothing. Its lock keeps a second import out."""
        folder = os.path.join(
            self.output.path, INCOMING, f"import-{hashlib.sha256(self.stream.encode()).hexdigest()[:16]}"
        )
        os.makedirs(folder, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InUseError(f"another import is writing to {self.folder}; run this one after it") from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            # What a killed import left may be a link to a published file, so it is never written to again.
            for name in os.listdir(folder):
                os.unlink(os.path.join(folder, name))
            yield folder
        finally:
            os.close(fd)

    def footers(self) -> Iterator[FileMetadata]:
        listing = self._store.list(self.folder)
        modules = [f"{self.folder}/{name}" for name in listing.folders if name.startswith(names.MODULE_PREFIX)]
        files = {self.folder: listing.files} | {folder: self._store.list(folder).files for folder in modules}
        urls = [f"{folder}/{name}" for folder in files for name in sorted(files[folder]) if _is_data(name)]
        with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
            yield from pool.map(self._footer, urls)

    def _footer(self, url: str) -> FileMetadata:
        with self._store.open(url) as source:
            return open_reader(source, redact_url(url)).metadata

    def check(self, table: str) -> None:
        """Refuses a table whose folder would lie in or around another stream's."""
        self._destination.survey(table)

    def publish(self, file: StagedFile) -> None:
        folder = self._destination.folder(file.metadata.table)
        try:
            with self._store.guard(folder):
                self._store.put(file.path, f"{folder}/{file.name}", lambda size: None)
        except FileExistsError:
            raise InUseError(
                f"{redact_url(folder)}/{file.name} has appeared during this import, so another may be writing there; "
                "run this one again after it"
            ) from None


def _is_data(name: str) -> bool:
    return (name.endswith(parquet.SUFFIX) and not name.startswith(".")) or bool(json_lines.OWN_NAME.fullmatch(name))
