"""The record of what upkeep has removed from a stream, which lies in `<stream>@deleted`.

A row is gone from the moment that the record names it, whether or not a file still has it. The folder also has the
maintainer's lock, whose name changes with each maintainer. So a reader that finds the same names before and after it
has listed the stream's files knows that none were swapped meanwhile.
"""

import hashlib
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec

from rolloutd.errors import DatasetError, VersionError
from rolloutd.formats.metadata import Run
from rolloutd.redaction import redact_url
from rolloutd.table.rows import RowSet
from rolloutd.table.storage import Storage

RECORD_SUFFIX, LOCK_SUFFIX = ".record", ".lock"
# This file is there while `Dataset.save` uploads the stream.
UNFINISHED_SAVE = "unfinished-save"

_VERSION = 1


class Removal(msgspec.Struct, frozen=True):
    """The rows that were dropped for one reason, last `at` these nanoseconds since 1970 and `by` this user."""

    reason: str
    at: int
    by: str
    rows: dict[str, list[int]]


class _Version(msgspec.Struct):
    version: int


class _Contents(_Version):
    removals: list[Removal]
    replaced: dict[str, list[int]]
    imports: list[Run]


@dataclass(frozen=True, eq=False)
class DeletionRecord:
    """`names` are the files in its folder. Normally one of them is a record, which has all that earlier ones had."""

    names: frozenset[str] = frozenset()
    removals: dict[str, Removal] = field(default_factory=dict)
    # These rows were in files that upkeep has removed, or is about to. They may live on in other files.
    replaced: RowSet = field(default_factory=RowSet)
    # The runs of imports, by which an import knows its sources once their files have gone.
    imports: dict[int, Run] = field(default_factory=dict)

    @cached_property
    def dropped(self) -> RowSet:
        rows = RowSet()
        for removal in self.removals.values():
            rows.update(RowSet(removal.rows))
        return rows

    @property
    def files(self) -> list[str]:
        return _records_among(self.names)

    @property
    def is_locked(self) -> bool:
        return any(name.endswith(LOCK_SUFFIX) for name in self.names)

    def extended(self, removals: Iterable[Removal], replaced: RowSet, imports: Iterable[Run]) -> "DeletionRecord":
        merged, all_replaced = dict(self.removals), self.replaced.copy()
        for removal in removals:
            earlier = merged.get(removal.reason, removal)
            (rows := RowSet(earlier.rows).copy()).update(RowSet(removal.rows))
            merged[removal.reason] = msgspec.structs.replace(max(removal, earlier, key=lambda r: r.at), rows=rows.edges)
        all_replaced.update(replaced)
        return DeletionRecord(self.names, merged, all_replaced, self.imports | {run.id: run for run in imports})

    def encode(self) -> tuple[str, bytes]:
        """The name and the bytes of a file that has it all."""
        contents = _Contents(_VERSION, list(self.removals.values()), self.replaced.edges, list(self.imports.values()))
        data = msgspec.json.encode(contents) + b"\n"
        return _name_of(data), data


def read_record(storage: Storage, folder: str, known: DeletionRecord | None = None) -> DeletionRecord:
    """If the folder has not changed, the result is `known` itself."""
    names = frozenset(storage.list(folder).files)
    if known is not None and known.files == _records_among(names):
        return known if known.names == names else replace(known, names=names)
    record = DeletionRecord(names)
    for name in record.files:
        try:
            with storage.open(url := posixpath.join(folder, name)) as source:
                contents = _decode(source.read(), url)
        except FileNotFoundError:
            if name in storage.list(folder).files:
                raise
            return read_record(storage, folder)  # A maintainer has written the next one.
        record = record.extended(contents.removals, RowSet(contents.replaced), contents.imports)
    return record


def _records_among(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(RECORD_SUFFIX) and not name.startswith("."))


def _name_of(data: bytes) -> str:
    """The name is the checksum, since a damaged record would have the wrong rows deleted."""
    return hashlib.sha256(data).hexdigest()[:20] + RECORD_SUFFIX


def _decode(data: bytes, url: str) -> _Contents:
    damaged = DatasetError(
        f"{redact_url(url)} is damaged; restore it from a copy, or move it away and take its rows for lost"
    )
    if posixpath.basename(url) != _name_of(data):
        raise damaged
    try:
        if (version := msgspec.json.decode(data, type=_Version).version) > _VERSION:
            raise VersionError(f"{redact_url(url)} has version {version}, which is too new; upgrade rolloutd")
        return msgspec.json.decode(data, type=_Contents)
    except msgspec.DecodeError as error:
        raise damaged from error
