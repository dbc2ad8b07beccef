"""What a stream's files say of earlier imports, which is all that an import needs in order to add no row twice.

Each source is a log of its own, whose rows are numbered from 0 in each table, so the files' row ranges tell what is
there. Each version of a source is a run, whose metadata ties the source's fingerprint to its log.
"""

import posixpath
from collections.abc import Iterable
from typing import Any

import msgspec

from rolloutd.columns.layout import Layout
from rolloutd.errors import DatasetError
from rolloutd.formats.metadata import IMPORTED, FileMetadata
from rolloutd.rllib.formats.survey import Index
from rolloutd.table.deletions import DeletionRecord
from rolloutd.table.rows import RowSet

# A log's id is the source's place among the stream's, since readers order files by it, and some of its fingerprint.
_ORDER_DIGITS, _FINGERPRINT_DIGITS = 8, 12
_SUFFIXES = (".zip", ".gz", ".jsonl", ".json")


class Version(msgspec.Struct, frozen=True):
    """A source as an import found it."""

    source: str
    log: str
    fingerprint: str
    lines: int

    def metadata(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        return {"source": fields.pop("source"), IMPORTED: fields}


class History:
    def __init__(self, files: Iterable[FileMetadata]) -> None:
        self.layouts: dict[str, Layout] = {}
        self.versions: dict[str, Version] = {}
        # The name of each log's source.
        self.sources: dict[str, str] = {}
        self._paths: set[str] = set()
        self._lines: dict[str, int] = {}
        self.rows = RowSet()
        self._next = 0
        for file in files:
            self.layouts.setdefault(file.table, file.layout)
            for span in file.ranges:
                self.rows.add(file.table, span)
            for run in file.runs:
                if (version := _version(run.metadata)) is not None:
                    self._note(version)

    def add_removed(self, record: DeletionRecord) -> None:
        """Rows that were dropped count as present, so that they do not come back."""
        for table_id, span in record.dropped.spans():
            self.rows.add(table_id.rpartition(":")[2], span)
        for run in record.imports.values():
            if (version := _version(run.metadata)) is not None:
                self._note(version)

    def _note(self, version: Version) -> None:
        self.versions.setdefault(version.fingerprint, version)
        self.sources.setdefault(version.log, version.source)
        self._paths.add(version.source)
        self._lines[version.log] = max(self._lines.get(version.log, 0), version.lines)
        self._next = max(self._next, int(version.log[:_ORDER_DIGITS], 16) + 1)

    def admit(self, source: str, index: Index) -> Version:
        """A source keeps its log when it has been copied, moved or compressed, or has had lines added."""
        if index.fingerprint in self.versions:
            return self.versions[index.fingerprint]
        shorter = (self.versions[fingerprint] for fingerprint in reversed(index.earlier))
        logs = (v.log for v in shorter if _stem(v.source) == _stem(source) and v.lines == self._lines[v.log])
        if (log := next(logs, None)) is None:
            if source in self._paths:
                raise DatasetError(
                    f"{source} was imported into this stream when it held other records; import it into a new "
                    "stream or, if none of the earlier records are in it, under another file name"
                )
            log = f"{self._next:0{_ORDER_DIGITS}x}{index.fingerprint[:_FINGERPRINT_DIGITS]}"
        version = Version(source, log, index.fingerprint, index.lines)
        self._note(version)
        return version


def _version(metadata: dict[str, Any]) -> Version | None:
    """None for a writer's run, whose metadata may have any keys."""
    try:
        version = msgspec.convert({"source": metadata["source"], **metadata[IMPORTED]}, Version)
        int(version.log, 16)
    except (KeyError, TypeError, ValueError, msgspec.ValidationError):
        return None
    return version


def _stem(source: str) -> str:
    name = posixpath.basename(source)
    for suffix in _SUFFIXES:
        name = name.removesuffix(suffix)
    return name
