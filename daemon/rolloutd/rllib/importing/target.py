"""The stream that an import adds to: its files so far, a place to stage new ones, and their publishing."""

import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from rolloutd import names
from rolloutd.columns.layout import Layout
from rolloutd.config import Output, redact_url
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.files import DataFile
from rolloutd.disk import Disk
from rolloutd.errors import InUseError, StoreError
from rolloutd.formats.metadata import FileMetadata
from rolloutd.formats.parquet import check_round_trip
from rolloutd.output.destination import Destination, read_metadata
from rolloutd.output.file import FileSeries, StagedFile
from rolloutd.output.opening import check_output
from rolloutd.output.store import StagedFileError
from rolloutd.output.stores.local import INCOMING, lock_folder
from rolloutd.table.deletions import DeletionRecord, read_record
from rolloutd.table.names import record_folder
from rolloutd.table.storage import FOOTER_THREADS, data_files


class ImportTarget:
    def __init__(self, stream: str, output: Output) -> None:
        check_output(output)
        self._stream = names.check_stream(stream)
        self._output = output
        owner = secrets.token_hex(8)
        self._destination = Destination(stream, output, owner, owner, Disk())
        self._store = self._destination.store(output.path)
        self.folder = self._destination.folder()

    @contextmanager
    def staging(self) -> Iterator[str]:
        """A folder for files in the making. All that goes wrong with the disk or store within becomes our error."""
        try:
            with (
                tempfile.TemporaryDirectory(prefix="rolloutd-import-")
                if "://" in self.folder
                else self._local_staging() as folder
            ):
                yield folder
        except (OSError, StagedFileError) as error:
            raise StoreError(
                f"cannot import into {redact_url(self.folder)}: {error}; mend that and run it again"
            ) from error

    @contextmanager
    def _local_staging(self) -> Iterator[str]:
        """A folder on the output's disk, so that publishing copies nothing. Its lock keeps a second import out."""
        folder = os.path.join(
            self._output.path, INCOMING, f"import-{hashlib.sha256(self._stream.encode()).hexdigest()[:16]}"
        )
        os.makedirs(folder, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_folder(folder, wait=False))
            except BlockingIOError:
                raise InUseError(f"another import is writing to {self.folder}; run this one after it") from None
            # What a killed import left may be a link to a published file, so it is never written to again.
            for name in os.listdir(folder):
                os.unlink(os.path.join(folder, name))
            yield folder

    def footers(self) -> Iterator[FileMetadata]:
        with ThreadPoolExecutor(FOOTER_THREADS) as pool:
            yield from pool.map(partial(read_metadata, self._store), data_files(self._store, self.folder))

    def record(self) -> DeletionRecord:
        return read_record(self._store, record_folder(self.folder))

    def files(self) -> list[DataFile]:
        """The stream's files, to read rows from. It must have some."""
        dataset = Dataset(
            self.folder, self._output.storage_options if "://" in self.folder else None, include_discarded=True
        )
        return [file for table in dataset.tables.values() for file in table.files]

    def series(self, path: str, table: str, layout: Layout, spaces: dict[str, dict[str, Any]]) -> FileSeries:
        """A table's new files, staged at `path`. Refuses a table whose folder lies in or around another stream's."""
        self._destination.survey(table)
        check_round_trip(layout)
        return FileSeries(path, layout, self._output, self._stream, table, spaces, self._publish)

    def _publish(self, file: StagedFile) -> None:
        folder = self._destination.folder(file.metadata.table)
        try:
            with self._store.lock(folder):
                self._store.put(file.path, f"{folder}/{file.name}", lambda size: None)
        except FileExistsError:
            raise InUseError(
                f"{redact_url(folder)}/{file.name} has appeared during this import, so another may be writing there; "
                "run this one again after it"
            ) from None
