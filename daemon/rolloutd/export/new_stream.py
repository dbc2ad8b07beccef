"""The place of a saved stream, which readers find whole or not at all.

A local one is made in a hidden folder and renamed. An object store has no such step, so there a mark beside the stream
keeps `Dataset` out until the last file has come.
"""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from rolloutd import names
from rolloutd.columns.layout import Layout
from rolloutd.config import Output, redact_url
from rolloutd.disk import Disk
from rolloutd.errors import StoreError, UsageError
from rolloutd.formats.registry import format_for
from rolloutd.output.file import FileSeries, StagedFile
from rolloutd.output.opening import open_store
from rolloutd.output.store import StagedFileError, Store
from rolloutd.output.stores.portable import PortableStore
from rolloutd.table.deletions import UNFINISHED_SAVE
from rolloutd.table.names import FileName, table_folder
from rolloutd.table.storage import Storage
from rolloutd.upkeep.folders import StreamFolders
from rolloutd.upkeep.lock import locked


@dataclass(frozen=True)
class NewStream:
    """The stream's files go under `root`. Ray's workers get it by pickle."""

    root: str
    stream: str
    output: Output
    # This ends the id of each of the save's logs.
    token: str = field(default_factory=lambda: secrets.token_hex(6))

    def log(self, number: int) -> str:
        """Readers order files by their logs, so these come in their own order, and before any that a daemon adds."""
        return f"{number:08x}{self.token}"

    @contextmanager
    def series(self, table: str, layout: Layout, spaces: dict[str, dict[str, Any]]) -> Iterator[FileSeries]:
        is_local, output = "://" not in self.root, self.output
        if is_local and not os.path.isdir(self.root):
            raise UsageError(f"this worker cannot see {self.root}; save to a shared filesystem or an object store")
        output = msgspec.structs.replace(output, format=format_for(output.format, table, layout).name)
        store = PortableStore() if is_local else _remote(output)

        def publish(file: StagedFile) -> None:
            store.put(file.path, f"{self.root}/{table_folder(self.stream, table)}/{file.name}", lambda done: None)

        with tempfile.TemporaryDirectory(prefix=".rolloutd-save-", dir=self.root if is_local else None) as folder:
            series = FileSeries(os.path.join(folder, "file"), layout, output, self.stream, table, spaces, publish)
            try:
                yield series
                series.finish()
            finally:
                series.discard()


def _remote(output: Output) -> Store:
    return open_store(output.path + names.DELETED, output.storage_options, output.timeout, "save", Disk())


@contextmanager
def new_stream(output: Output) -> Iterator[NewStream]:
    """`output.path` is the stream's own folder."""
    try:
        with (_in_store if "://" in output.path else _on_disk)(output) as target:
            yield target
    except (OSError, StagedFileError) as error:
        raise StoreError(
            f"cannot save to {redact_url(output.path)}: {error}; mend that, or choose another path"
        ) from error


def _refuse_if_taken(store: Storage | PortableStore, url: str) -> None:
    for folder in (url, url + names.LABELS):
        if there := sorted(name for kind in store.list(folder) for name in kind):
            raise UsageError(
                f"{redact_url(folder)} holds {names.shorten(there)}. A save replaces nothing, so choose another path"
            )


@contextmanager
def _on_disk(output: Output) -> Iterator[NewStream]:
    path = Path(output.path)
    stream = names.check_stream(path.name)
    _refuse_if_taken(PortableStore(), output.path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".rolloutd-save-", dir=path.parent) as staging:
        yield NewStream(staging, stream, output)
        _refuse_if_taken(PortableStore(), output.path)
        # The labels go first, or discarded episodes would show for a moment.
        for name in (stream + names.LABELS, stream):
            if (made := Path(staging, name)).exists():
                with suppress(FileNotFoundError):
                    path.with_name(name).rmdir()
                made.rename(path.with_name(name))
    if hasattr(os, "O_DIRECTORY"):  # Windows cannot sync a folder.
        Disk().make_folder(output.path)


@contextmanager
def _in_store(output: Output) -> Iterator[NewStream]:
    root, _, stream = output.path.rpartition("/")
    if "://" not in root:
        raise UsageError(f"give the stream a name within its bucket, as in {redact_url(output.path)}/cartpole")
    names.check_stream(stream)
    with tempfile.TemporaryDirectory(prefix="rolloutd-save-") as scratch:
        folders = StreamFolders(output.path, store := _remote(output), Disk(), scratch)
        if UNFINISHED_SAVE not in folders.record().names:
            _refuse_if_taken(store, output.path)
        with locked(folders, "a save") as lock:
            if UNFINISHED_SAVE in folders.record().names:
                _clear(folders)
            _refuse_if_taken(store, output.path)
            target = NewStream(root, stream, output)
            folders.write(UNFINISHED_SAVE, target.token.encode())
            try:
                yield target
            except BaseException:
                lock.check()
                _clear(folders)
                raise
            lock.check()
            store.remove(folders.records, [UNFINISHED_SAVE])


def _clear(folders: StreamFolders) -> None:
    """Delete what an unfinished save has made. Its mark has the token in its files' names."""
    with folders.store.open(f"{folders.records}/{UNFINISHED_SAVE}") as mark:
        token = mark.read().decode(errors="replace")
    for folder in folders.tables():
        files = folders.store.list(folder).data_files
        folders.store.remove(folder, [name for name in files if (own := FileName.parse(name)) and own.log[8:] == token])
    folders.store.remove(folders.records, [UNFINISHED_SAVE])
