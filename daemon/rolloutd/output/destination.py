"""Where a stream's files go, and the rules that keep that place one sound dataset. Every method blocks."""

import math
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from logging import getLogger

from rolloutd import names
from rolloutd.columns.layout import Layout, merge
from rolloutd.config import Output, redact_url
from rolloutd.disk import NO_ROOM, Disk
from rolloutd.errors import ColumnError, DatasetError, RefusedError, StoreError, VersionError
from rolloutd.formats.metadata import FileMetadata, ForeignFileError
from rolloutd.output.file import StagedFile
from rolloutd.output.opening import open_store, options_for
from rolloutd.output.store import StagedFileError, Store
from rolloutd.output.stores.local import LocalStore
from rolloutd.table.agreement import column_conflict, space_conflict
from rolloutd.table.deletions import DeletionRecord, read_record
from rolloutd.table.names import FileName, in_row_order, own_folder, record_folder, table_folder
from rolloutd.table.storage import open_reader

logger = getLogger(__name__)

# The search for a file that tells a folder's layout gives up after this many unreadable ones.
_MAX_PROBES = 8


class KeyOrderError(StagedFileError):
    """The file's folder has the same columns in another order. Encode the file again, with `Destination.orders`."""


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
        # These folders hold a file of this daemon's, which has this layout.
        self._ours: dict[str, Layout] = {}
        # Another daemon began these tables with this order of keys. Their files must follow it, because version 1 and
        # SQL engines cannot read a folder with two orders.
        self.orders: dict[str, Layout] = {}
        # The record of deletions for each folder. An attempt to publish takes it out, and puts it back on success.
        self._records: dict[str, DeletionRecord] = {}

    def store(self, root: str) -> Store:
        """A cut from before a restart names its own root, which may no longer be the configured one."""
        if root not in self._stores:
            store = open_store(root, options_for(root, self._output), self._output.timeout, self._spool_id, self._disk)
            if isinstance(store, LocalStore):
                store.sweep(self._log_id)
            self._stores[root] = store
        return self._stores[root]

    def store_key(self, root: str | None = None) -> int:
        """A key that is equal for streams whose calls would hang together. It does not block."""
        root = root or self.root
        return hash((root, repr(options_for(root, self._output))))

    def stall_timeout(self, root: str | None = None) -> float:
        """The seconds without progress after which a call counts as hung. An object store keeps that clock itself."""
        return math.inf if "://" in (root or self.root) else self._output.timeout

    def folder(self, table: str = names.MAIN) -> str:
        return f"{self.root.removesuffix('/')}/{table_folder(self._stream, table)}"

    def survey(self, table: str) -> FileMetadata | None:
        """What the files already in a new table's folder are like. Refuses a table that cannot go there."""
        store = self.store(self.root)
        parts = self._stream.split("/")
        for depth in range(1, len(parts)):
            outer = "/".join(parts[:depth])
            if store.list(f"{self.root}/{outer}").is_stream:
                raise RefusedError(nesting_message(self._stream, outer))
        listing = store.list(self.folder())
        for name in listing.folders:
            inner = store.list(f"{self.folder()}/{name}")
            if not name.startswith((names.MODULE_PREFIX, ".")) and (inner.data_files or inner.folders):
                raise RefusedError(nesting_message(self._stream, f"{self._stream}/{name}"))
        if listing.module_folders if table == names.MAIN else names.is_module(table) and listing.data_files:
            raise RefusedError(mixing_message(self._stream, table))
        try:
            return _last_footer(store, self.folder(table))
        except ForeignFileError as error:
            raise RefusedError(f"{error}, or record to another stream") from error

    def union(self, table: str, layout: Layout) -> Layout:
        """The layout that holds this one and those of the table's files. Raises `ColumnError` if there is none."""
        return _union(self.store(self.root), self.folder(table), layout)

    def look(self) -> None:
        """Raise unless the store answers for the stream's folder. It costs the same however many files are there."""
        with suppress(FileNotFoundError), self.store(self.root).open(f"{self.folder()}/.look"):
            return

    def find(self, root: str, url: str, digests: Collection[str]) -> FileMetadata | None:
        """The file at `url`, made durable, if it has one of `digests`."""
        with self._reaching(root) as store:
            try:
                metadata = read_metadata(store, url)
            except (FileNotFoundError, DatasetError, VersionError):
                return None  # `publish` tells of a file that cannot be read
            if metadata.digest not in digests:
                return None
            store.make_durable(url)
            return metadata

    def leftovers(self, tables: Collection[str]) -> list[str]:
        """The stream's folders that still hold files."""
        store = self.store(self.root)
        folders = [self.folder(table) for table in dict.fromkeys((names.MAIN, names.LABELS, *tables))]
        return [folder for folder in folders if store.list(folder).data_files]

    def known_url(self, file: StagedFile) -> str | None:
        """What `choose` would give, if a file like this one has gone there before. It does not block."""
        folder = self.folder(file.metadata.table)
        return f"{folder}/{file.name}" if self._ours.get(folder) == file.metadata.layout else None

    def choose(self, file: StagedFile) -> str:
        """The URL for a cut. It reaches the store first, so that no cut binds us to a place that never worked."""
        folder = self.folder(file.metadata.table)
        return f"{self._folder_for(self.store(self.root), folder, file)}/{file.name}"

    def _folder_for(self, store: Store, folder: str, file: StagedFile) -> str:
        """`folder`, unless the file conflicts with those there. Its rows are acknowledged, so it is then set aside."""
        metadata = file.metadata
        own, aside = (table_folder(self._stream, metadata.table, mark) for mark in ("", metadata.layout_hash))
        if self._ours.get(folder) == metadata.layout or folder.endswith(aside):
            return folder
        if not (reason := self._conflict(store, folder, metadata)):
            return folder
        beside = own_folder(folder).removesuffix(own) + aside
        logger.error(
            "%s is published in %s, since its folder holds other data (%s)", file.name, redact_url(beside), reason
        )
        return beside

    def _conflict(self, store: Store, folder: str, metadata: FileMetadata) -> str | None:
        try:
            there = _last_footer(store, folder)
        except ForeignFileError:
            return None  # no reader can open this folder now, and the rows are best kept where they are looked for
        except VersionError as error:
            return str(error)
        if there is None:
            return None
        if reason := column_conflict(metadata.layout, there.layout):
            if not (metadata.evolves or there.evolves):
                return reason
            try:
                _union(store, folder, metadata.layout)
            except ColumnError as error:
                return str(error)
        elif there.layout != metadata.layout:
            self.orders[metadata.table] = there.layout
            raise KeyOrderError(f"{redact_url(folder)} has the same columns in another order")
        # Every reader can read a folder with two spaces, and version 1 made such folders, so the file stays here.
        if difference := space_conflict(metadata.spaces, there.spaces):
            logger.error("%s holds files with other spaces than this daemon's (%s)", redact_url(folder), difference)
        return None

    def publish(
        self, file: StagedFile, root: str, url: str, digests: Collection[str], progress: Callable[[int], None]
    ) -> bool:
        """Put the file at `url`. False if it is there already, as one of `digests` shows. Can be repeated.

        It is also false if the file was there, and upkeep has removed it since. That can only follow a restart or a
        failed attempt, so only then is the record of deletions read.
        """
        folder = url.rpartition("/")[0]
        record = self._records.pop(folder, None)
        with self._reaching(root) as store, store.lock(folder):
            is_new = not self._holds(store, url, digests)
            record = record or read_record(store, record_folder(folder))
            if not is_new:
                store.make_durable(url)
            elif record.replaced.has(file.metadata.table_id, file.metadata.ranges):
                is_new = False
            elif (other := self._folder_for(store, folder, file)) != folder:
                raise Redirected(f"{other}/{file.name}")
            elif not os.path.exists(file.path):
                raise StagedFileError(f"{file.path} has been deleted")
            else:
                # If someone gets there first this raises, and the next attempt looks at whose the file is.
                store.put(file.path, url, progress)
        self._ours[folder], self._records[folder] = file.metadata.layout, record
        return is_new

    @contextmanager
    def _reaching(self, root: str) -> Iterator[Store]:
        try:
            yield self.store(root)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            raise StoreError(f"the output's disk is full ({error.strerror}: {root})") from error
        except StoreError as error:
            if root == self.root:
                raise
            raise StoreError(
                f"{error}; the file was cut for this earlier output.path, "
                "which still needs its storage_options, or its endpoint and credentials in the environment"
            ) from error

    def _holds(self, store: Store, url: str, digests: Collection[str]) -> bool:
        try:
            if read_metadata(store, url).digest in digests:
                return True
        except FileNotFoundError:
            return False
        except (DatasetError, VersionError) as error:
            logger.warning("%s", error)
        folder, _, name = url.rpartition("/")
        taken = FileName.parse(name)
        assert taken is not None, "every cut has a name of ours"
        other = f"{folder}/{taken.with_variant(min(digests)[:8])}"
        logger.error("%s exists and is not ours; it stays, and ours is named %s", redact_url(url), redact_url(other))
        raise Redirected(other)


def _last_footer(store: Store, folder: str, among: list[str] | None = None) -> FileMetadata | None:
    for name in in_row_order(among or store.list(folder).data_files)[::-1][:_MAX_PROBES]:
        try:
            return read_metadata(store, f"{folder}/{name}")
        except ForeignFileError:
            raise
        except (DatasetError, FileNotFoundError) as error:
            logger.warning("looking past a file that cannot be read: %s", error)
    return None


def _union(store: Store, folder: str, layout: Layout) -> Layout:
    """Daemons that share a folder evolve its table apart. Each log's last file holds all of that log's rows."""
    for _, files in groupby(in_row_order(store.list(folder).data_files), _log_of):
        with suppress(ForeignFileError, VersionError):  # these tell nothing of the table's columns
            if there := _last_footer(store, folder, list(files)):
                layout = merge(layout, there.layout, evolve=True)
    return layout


def _log_of(name: str) -> str | None:
    """None for a file that someone has renamed."""
    parsed = FileName.parse(name)
    return parsed.log if parsed else None


def read_metadata(store: Store, url: str) -> FileMetadata:
    with store.open(url) as source:
        return open_reader(source, redact_url(url)).metadata


def nesting_message(stream: str, other: str) -> str:
    return f"the folders of the streams {stream!r} and {other!r} would lie one in the other; choose another name"


def mixing_message(stream: str, table: str) -> str:
    if table == names.MAIN:
        return f"stream {stream!r} holds multi-agent data; give a module_id, or record to another stream"
    return f"stream {stream!r} holds single-agent data; leave module_id out, or record to another stream"
