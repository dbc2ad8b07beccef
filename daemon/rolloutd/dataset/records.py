"""The records of deletions of a dataset's streams, as of the last look."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from rolloutd.dataset.files import warn
from rolloutd.errors import DatasetError
from rolloutd.table.deletions import UNFINISHED_SAVE, DeletionRecord, read_record
from rolloutd.table.listing import may_be_folder
from rolloutd.table.location import Place, UnreadableError
from rolloutd.table.names import record_folder
from rolloutd.table.rows import RowSet


def record_of(folder: Place, known: DeletionRecord | None = None) -> DeletionRecord:
    """The record of the stream to which a folder belongs."""
    place = folder.at(record_folder(folder.path))
    with place.reaching():
        return read_record(place.filesystem, place.path, known)


def dropped_from(source: Place) -> int:
    """How many rows have been removed on purpose from the stream that a path names, as far as can be told."""
    try:
        return record_of(source.target()).dropped.count() if may_be_folder(source) else 0
    except UnreadableError:
        return 0  # The caller is about to report that the path has no data.


def why_empty(source: Place) -> DatasetError:
    if count := dropped_from(source):
        return DatasetError(f"{source} has no rows left, since a drop or retention has removed {count:,}; record more")
    return source.why_empty()


@dataclass(frozen=True, eq=False)
class Records:
    """`by_folder` has only the streams that have ever had upkeep."""

    by_folder: Mapping[Place, DeletionRecord] = field(default_factory=dict)
    # The user has been warned that the records of these folders cannot be read.
    unreadable: frozenset[Place] = frozenset()

    @cached_property
    def dropped(self) -> RowSet:
        rows = RowSet()
        for record in self.by_folder.values():
            rows.update(record.dropped)
        return rows

    @property
    def is_locked(self) -> bool:
        return any(record.is_locked for record in self.by_folder.values())

    def refreshed(self, folders: Iterable[Place], warns: bool = True) -> "Records":
        """The result is this object if nothing has changed."""
        found, unreadable = dict(self.by_folder), self.unreadable
        for folder in folders:
            try:
                record = record_of(folder, found.get(folder))
            except UnreadableError as error:
                # Access is often granted to one stream's folder alone, and a finished drop has left no row there.
                if warns and folder not in unreadable:
                    warn(f"{error}; so the rows of a drop that has not finished are read too")
                    unreadable |= {folder}
                continue
            if UNFINISHED_SAVE in record.names:
                raise DatasetError(
                    f"a save has not finished, as {record_folder(str(folder))}/{UNFINISHED_SAVE} shows; "
                    "wait for it, or run it again"
                )
            if record.names or folder in found:
                found[folder] = record
        return self if (found, unreadable) == (self.by_folder, self.unreadable) else Records(found, unreadable)
