"""Where a stream's files go, and the rules that keep that place one sound dataset. Every method blocks."""

import errno
import math
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from logging import getLogger

from rolloutd import names
from rolloutd.columns.layout import Layout, difference
from rolloutd.config import Output, redact_url
from rolloutd.disk import Disk
from rolloutd.errors import DatasetError, RefusedError, StoreError, VersionError
from rolloutd.formats import json_lines, parquet
from rolloutd.formats.metadata import FileMetadata, ForeignFileError
from rolloutd.formats.readers import open_reader
from rolloutd.output.file import StagedFile
from rolloutd.output.opening import open_store, options_for
from rolloutd.output.store import StagedFileError, Store
from rolloutd.output.stores.local import LocalStore

logger = getLogger(__name__)

# How many unreadable files to look past for one that tells a folder's layout.
_MAX_PROBES = 8


class Redirected(Exception):
    """The file is not published and cannot go to the URL of its cut. It needs a new cut, for `url`."""

    def __init__(self, url: str) -> None:
        self.url = url


class Destination:
    def __init__(self, stream: str, output: Output, spool_id: str, log_id: str, disk: Disk) -> None:
        self.root = output.path
        self._stream = stream
        self._output = output
        self._spool_id = spool_id
        self._log_id = log_id
        self._disk = disk
        self._stores: dict[str, Store] = {}
        # Folders that hold a file of this daemon's, and so its layout.
        self._ours: set[str] = set()

    def _store(self, root: str) -> Store:
        """A cut from before a restart names its own root, which may no longer be the configured one."""
        if root not in self._stores:
            store = open_store(root, options_for(root, self._output), self._output.timeout, self._spool_id, self._disk)
            if isinstance(store, LocalStore):
                store.sweep(self._log_id)
            self._stores[root] = store
        return self._stores[root]

    def place(self, root: str | None = None) -> int:
        """Equal for streams that hang together. Does not block."""
        root = root or self.root
        return hash((root, repr(options_for(root, self._output))))

    def patience(self, root: str | None = None) -> float:
        """The seconds without progress after which a call counts as hung. An object store keeps that clock itself."""
        return math.inf if "://" in (root or self.root) else self._output.timeout

    def folder(self, table: str = names.MAIN) -> str:
        return f"{self.root.removesuffix('/')}/{names.table_folder(self._stream, table)}"

    def survey(self, table: str) -> FileMetadata | None:
        """What the files already in a new table's folder are like. Refuses a table that cannot go there."""
        store = self._store(self.root)
        parts = self._stream.split("/")
        for depth in range(1, len(parts)):
            outer = "/".join(parts[:depth])
            listing = store.list(f"{self.root}/{outer}")
            if _data_files(listing.files) or _modules(listing.folders):
                raise RefusedError(nesting_message(self._stream, outer))
        listing = store.list(self.folder())
        for name in listing.folders:
            inner = store.list(f"{self.folder()}/{name}")
            if not name.startswith((names.MODULE_PREFIX, ".")) and (_data_files(inner.files) or inner.folders):
                raise RefusedError(nesting_message(self._stream, f"{self._stream}/{name}"))
        if _modules(listing.folders) if table == names.MAIN else names.is_module(table) and _data_files(listing.files):
            raise RefusedError(mixing_message(self._stream, table))
        try:
            return self._sample(store, self.folder(table))
        except ForeignFileError as error:
            raise RefusedError(f"{error}, or record to another stream") from error

    def _sample(self, store: Store, folder: str) -> FileMetadata | None:
        for name in sorted(_data_files(store.list(folder).files), reverse=True)[:_MAX_PROBES]:
            try:
                return _metadata(store, f"{folder}/{name}")
            except ForeignFileError:
                raise
            except (DatasetError, FileNotFoundError) as error:
                logger.warning("looking past a file that cannot be read: %s", error)
        return None

    def look(self) -> None:
        """Raise unless the store answers for the stream's folder. It costs the same however many files are there."""
        with suppress(FileNotFoundError), self._store(self.root).open(f"{self.folder()}/.look"):
            return

    def find(self, root: str, url: str, digests: Collection[str]) -> FileMetadata | None:
        """The file at `url`, made durable, if it has one of `digests`."""
        with self._reaching(root) as store:
            try:
                metadata = _metadata(store, url)
            except (FileNotFoundError, DatasetError, VersionError):
                return None  # `publish` tells of a file that cannot be read
            if metadata.digest not in digests:
                return None
            store.settle(url)
            return metadata

    def leftovers(self, tables: Collection[str]) -> list[str]:
        """The stream's folders that still hold files."""
        store = self._store(self.root)
        folders = [self.folder(table) for table in dict.fromkeys((names.MAIN, names.LABELS, *tables))]
        return [folder for folder in folders if _data_files(store.list(folder).files)]

    def choose(self, file: StagedFile) -> str:
        """The URL for a cut. It reaches the store first, so that no cut binds us to a place that never worked."""
        folder = self.folder(file.metadata.table)
        return f"{self._folder_for(self._store(self.root), folder, file)}/{file.name}"

    def _folder_for(self, store: Store, folder: str, file: StagedFile) -> str:
        """One folder never mixes layouts. Rows that are acknowledged must go somewhere, so they go beside it."""
        mark = f"@{file.metadata.layout_hash}"
        if folder in self._ours or mark in folder:
            return folder
        reason = self._conflict(store, folder, file.metadata.layout)
        if reason is None:
            return folder
        below = names.table_folder(self._stream, file.metadata.table)
        beside = folder.removesuffix(below) + self._stream + mark + below.removeprefix(self._stream)
        logger.error(
            "%s holds other data (%s), so %s is published in %s",
            *(redact_url(folder), reason, file.name, redact_url(beside)),
        )
        return beside

    def _conflict(self, store: Store, folder: str, layout: Layout) -> str | None:
        try:
            there = self._sample(store, folder)
        except ForeignFileError:
            return None  # the folder is past helping, and the rows are best kept where they are looked for
        except VersionError as error:
            return str(error)
        return None if there is None or there.layout == layout else difference(layout, there.layout)

    def publish(
        self, file: StagedFile, root: str, url: str, digests: Collection[str], progress: Callable[[int], None]
    ) -> bool:
        """Put the file at `url`. False if it is there already, as one of `digests` shows. Can be repeated."""
        with self._reaching(root) as store:
            return self._publish(store, file, url, digests, progress)

    @contextmanager
    def _reaching(self, root: str) -> Iterator[Store]:
        try:
            yield self._store(root)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise StoreError(f"the output's disk is full ({error.strerror}: {root})") from error
        except StoreError as error:
            if root == self.root:
                raise
            raise StoreError(
                f"{error}; the file was cut for this earlier output.path, "
                "which still needs its storage_options, or its endpoint and credentials in the environment"
            ) from error

    def _publish(
        self, store: Store, file: StagedFile, url: str, digests: Collection[str], progress: Callable[[int], None]
    ) -> bool:
        folder = url.rpartition("/")[0]
        with store.guard(folder):
            is_new = not self._holds(store, url, digests)
            if not is_new:
                store.settle(url)
            elif (other := self._folder_for(store, folder, file)) != folder:
                raise Redirected(f"{other}/{file.name}")
            elif not os.path.exists(file.path):
                raise StagedFileError(f"{file.path} has been deleted")
            else:
                # If someone gets there first this raises, and the next attempt looks at whose the file is.
                store.put(file.path, url, progress)
        self._ours.add(folder)
        return is_new

    def _holds(self, store: Store, url: str, digests: Collection[str]) -> bool:
        try:
            if _metadata(store, url).digest in digests:
                return True
        except FileNotFoundError:
            return False
        except (DatasetError, VersionError) as error:
            logger.warning("%s", error)
        head, _, row = url.rpartition("-")
        other = f"{head}.{min(digests)[:8]}-{row}"
        logger.error("%s exists and is not ours; it stays, and ours is named %s", redact_url(url), redact_url(other))
        raise Redirected(other)


def _metadata(store: Store, url: str) -> FileMetadata:
    with store.open(url) as source:
        return open_reader(source, redact_url(url)).metadata


def _data_files(files: list[str]) -> list[str]:
    return [name for name in files if name.endswith(parquet.SUFFIX) or json_lines.OWN_NAME.fullmatch(name)]


def _modules(folders: list[str]) -> list[str]:
    return [name for name in folders if name.startswith(names.MODULE_PREFIX)]


def nesting_message(stream: str, other: str) -> str:
    return f"the folders of the streams {stream!r} and {other!r} would lie one in the other; choose another name"


def mixing_message(stream: str, table: str) -> str:
    if table == names.MAIN:
        return f"stream {stream!r} holds multi-agent data; give a module_id, or record to another stream"
    return f"stream {stream!r} holds single-agent data; leave module_id out, or record to another stream"
