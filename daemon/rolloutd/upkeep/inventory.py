"""What upkeep knows of a stream's files. It keeps little of each, since a stream may have a great many."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from rolloutd import names
from rolloutd.columns.layout import Layout
from rolloutd.errors import DatasetError, VersionError
from rolloutd.formats.metadata import IMPORTED, RowRange, Run
from rolloutd.formats.registry import PARQUET, FileReader, format_of
from rolloutd.progress import Stages, no_progress
from rolloutd.redaction import redact_url
from rolloutd.table.names import FileName
from rolloutd.table.rows import RowSet
from rolloutd.table.storage import FOOTER_THREADS, open_reader
from rolloutd.upkeep.folders import StreamFolders


class Kind(NamedTuple):
    """What files must have in common to be joined."""

    folder: str
    format: str
    stream: str
    table: str
    table_id: str
    layout: Layout
    sparse: bool
    spaces: bytes
    evolves: bool


@dataclass(frozen=True, slots=True, eq=False)
class StoredFile:
    """`follows` is the log of the file that was cut before it."""

    kind: Kind
    name: str
    size: int
    ranges: tuple[RowRange, ...]
    follows: str | None
    cut_at: int
    runs: tuple[int, ...]

    @property
    def url(self) -> str:
        return f"{self.kind.folder}/{self.name}"

    @property
    def is_labels(self) -> bool:
        return self.kind.table == names.LABELS


def rows_of(files: list[StoredFile]) -> RowSet:
    rows = RowSet()
    for file in files:
        for span in file.ranges:
            rows.add(file.kind.table_id, span)
    return rows


class Inventory:
    """`tell` gets, once each, what there is to say of the files that are left alone."""

    def __init__(self, folders: StreamFolders, tell: Callable[[str], None]) -> None:
        self.folders = folders
        self.files: list[StoredFile] = []
        self.imports: dict[int, Run] = {}
        # These files may be ours, and cannot tell what they hold.
        self.unreadable: set[str] = set()
        self._tell = tell
        self._kinds: dict[Kind, Kind] = {}

    def refresh(self, stages: Stages = no_progress) -> None:
        """Only the footers of new files are read."""
        known = {(file.kind.folder, file.name): file for file in self.files}
        listed = [(own, name) for own in self.folders.tables() for name in self.folders.store.list(own).data_files]
        self.files = [known[key] for key in listed if key in known]
        new = [key for key in listed if key not in known and "/".join(key) not in self.unreadable]
        advance = stages("Reading footers", len(new))
        with ThreadPoolExecutor(FOOTER_THREADS) as pool:
            # On a disk, threads would only contend for the GIL.
            for file in (map if self.folders.is_local else pool.map)(self._describe, new):
                self.files += [file] if file else []
                advance(1)

    @contextmanager
    def reader(self, url: str) -> Iterator[FileReader]:
        with self.folders.store.open(url) as source:
            yield open_reader(source, redact_url(url))

    def _describe(self, key: tuple[str, str]) -> StoredFile | None:
        (folder, name), url = key, "/".join(key)
        try:
            with self.folders.store.open(url) as source:
                found, size = open_reader(source, redact_url(url)).metadata, source.seek(0, os.SEEK_END)
        except FileNotFoundError:
            return None
        except (DatasetError, VersionError) as error:
            self.unreadable.add(url)
            self._tell(f"{str(error).strip()}; upkeep leaves it alone")
            return None
        self.imports.update((run.id, run) for run in found.runs if IMPORTED in run.metadata)
        identity = folder, (format_of(name) or PARQUET).name, found.stream, found.table, found.table_id
        kind = Kind(*identity, found.layout, found.sparse, msgspec.json.encode(found.spaces), found.evolves)
        ranges = tuple(RowRange(sys.intern(span.log), span.start, span.stop) for span in found.ranges)
        previous, runs = FileName.parse(found.previous or ""), tuple(run.id for run in found.runs)
        follows = sys.intern(previous.log) if previous else None
        return StoredFile(self._kinds.setdefault(kind, kind), name, size, ranges, follows, found.cut_at, runs)
