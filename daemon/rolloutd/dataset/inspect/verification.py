"""Reading every page of some files, and holding the files against each other."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, TypeAlias

from rolloutd import names
from rolloutd.columns.labels import LABELS_LAYOUT
from rolloutd.columns.layout import Layout, difference
from rolloutd.dataset.inspect.coverage import Coverage
from rolloutd.errors import DatasetError, VersionError
from rolloutd.formats.metadata import ForeignFileError, stored_layout
from rolloutd.formats.readers import Reader, open_reader
from rolloutd.system import usable_cpus
from rolloutd.table import listing as streams
from rolloutd.table import rows as continuity
from rolloutd.table.location import Place
from rolloutd.table.rows import Gap, Link

Kind: TypeAlias = Literal["damaged", "unreadable", "foreign", "version", "stray", "columns", "gap", "overlap"]

_MAX_THREADS = 4


@dataclass(frozen=True)
class Finding:
    """`rows` are those of a gap or an overlap, with the end excluded."""

    kind: Kind
    path: str
    message: str
    rows: tuple[int, int] | None = None


@dataclass
class Folder:
    """A table's folder. `rows` counts those of files whose footers could be read."""

    path: str
    files: int = 0
    rows: int = 0
    findings: list[Finding] = field(default_factory=list)


@dataclass(slots=True)
class _File:
    """The little that is kept of a file. It has no link if its footer cannot be read."""

    place: Place
    finding: Finding | None = None
    link: Link | None = None
    table: tuple[str, str] = ("", "")
    layout: Layout = LABELS_LAYOUT


def verify(coverage: Coverage, advance: Callable[[float], None]) -> list[Folder]:
    """`advance` is told, from any thread, of each part of a file that has been read."""
    files = _read_all(list(coverage.files), advance)
    folders: dict[Place, Folder] = {}

    def folder_at(place: Place) -> Folder:
        return folders.setdefault(place, Folder(str(place)))

    by_folder: dict[Place, list[_File]] = {}
    by_dataset: dict[str, list[_File]] = {}
    for file in files:
        by_folder.setdefault(streams.parent(file.place), []).append(file)
        by_dataset.setdefault(coverage.files[file.place], []).append(file)
    for place, own in by_folder.items():
        folder = folder_at(place)
        folder.files = len(own)
        folder.rows = sum(span.stop - span.start for file in own if file.link for span in file.link.ranges)
        folder.findings += [file.finding for file in own if file.finding]
        folder.findings += _disagreements(place, [file for file in own if file.link])
        if streams.is_module_folder(place) and (outer := streams.parent(place)) in by_folder:
            message = f"{place} is a module's folder, and {outer} holds data files too; move one or the other away"
            folder.findings.append(Finding("columns", str(place), message))
    for place, extras in coverage.extras.items():
        # An output path into which someone has dropped a Parquet file is still no table's folder.
        if place not in by_folder or any(file.link for file in by_folder[place]):
            for extra in extras:
                message = f"{extra} is no data file, and may trip readers that take the whole folder; move it away"
                folder_at(place).findings.append(Finding("stray", str(extra), message))
    for place, error in coverage.unreadable.items():
        folder_at(place).findings.append(Finding("unreadable", str(place), str(error)))
    for own in by_dataset.values():
        for place, finding in _breaks(own, coverage):
            folder_at(streams.parent(place)).findings.append(finding)
    return sorted(folders.values(), key=lambda folder: folder.path)


def _read_all(places: Sequence[Place], advance: Callable[[float], None]) -> list[_File]:
    is_over = threading.Event()
    pool = ThreadPoolExecutor(min(_MAX_THREADS, usable_cpus()), "rolloutd verify")

    def read_pages(reader: Reader) -> None:
        columns = [str(field.key) for field in stored_layout(reader.metadata.layout, sparse=False).fields]
        for group in range(len(reader.group_rows)):
            if not is_over.is_set():
                reader.read(group, columns)
                advance(1 / len(reader.group_rows))

    try:
        return list(pool.map(lambda place: _read(place, read_pages), places))
    finally:
        is_over.set()  # so that Ctrl-C does not wait for the end of a large file
        pool.shutdown(cancel_futures=True)


def _read(place: Place, then: Callable[[Reader], None] = lambda reader: None) -> _File:
    file, name = _File(place), str(place)
    try:
        with place.reaching(), place.open() as source:
            try:
                reader = open_reader(source, name)
                metadata = reader.metadata
                file.link = Link(place, metadata.ranges, metadata.previous)
                file.table, file.layout = (metadata.stream, metadata.table), _shared(metadata.layout)
                then(reader)
            except ForeignFileError as error:
                file.finding = Finding("foreign", name, str(error))
            except VersionError as error:
                file.finding = Finding("version", name, str(error))
            except DatasetError as error:
                file.finding = Finding(
                    "damaged", name, f"{str(error).strip()}; restore it from a copy, or move it away"
                )
    except DatasetError as error:
        file.finding = Finding("unreadable", name, str(error))
    return file


@lru_cache(maxsize=256)
def _shared(layout: Layout) -> Layout:
    """One object for equal layouts, since every file brings its own."""
    return layout


def _disagreements(folder: Place, files: list[_File]) -> Iterator[Finding]:
    """The files that are unlike most, whichever comes first by name."""
    if not files:
        return
    usual = LABELS_LAYOUT if streams.is_labels(folder) else Counter(f.layout for f in files).most_common(1)[0][0]
    model = next((file.place.name for file in files if file.layout == usual), "labels")
    for file in files:
        if file.layout != usual:
            detail = difference(file.layout, usual)
            message = f"the columns of {file.place} disagree with those of {model}: {detail}; move it away"
            yield Finding("columns", str(file.place), message)


def _breaks(files: list[_File], coverage: Coverage) -> Iterator[tuple[Place, Finding]]:
    tables: dict[tuple[str, str], list[Link]] = {}
    unreadable: dict[Place, list[str]] = {}
    for file in files:
        if file.link:
            tables.setdefault(file.table, []).append(file.link)
        else:
            unreadable.setdefault(streams.parent(file.place), []).append(file.place.name)
    for table, links in tables.items():
        for overlap in continuity.overlaps(links):
            place, rows = overlap.link.place, (overlap.start, overlap.stop)
            message = (
                f"{place} repeats {_rows(*rows)} of {overlap.other.place}; "
                "Dataset reads them once, and other readers twice until one of the two is moved away"
            )
            yield place, Finding("overlap", str(place), message, rows)
        folders = {streams.parent(link.place) for link in links}
        excused = [name for folder in folders for name in unreadable.get(folder, ())]
        links = [link for link in links if link.place != coverage.lone_file]
        if any(continuity.gaps(links, (), excused)):
            others = [file.link for file in _left_out(folders, coverage) if file.link and file.table == table]
            for gap in continuity.gaps(links, others, excused):
                yield gap.link.place, Finding("gap", str(gap.link.place), _explain(gap), (gap.start, gap.stop))


def _left_out(folders: set[Place], coverage: Coverage) -> Iterator[_File]:
    """The footers of the streams' files that the paths did not take in. Rows that are there are not missing."""
    own = {streams.stream_folder(folder) for folder in folders}
    for stream in own.union(*map(streams.relatives, own)):
        with suppress(DatasetError):
            yield from (_read(place) for place in stream.find() if place not in coverage.files)


def _explain(gap: Gap) -> str:
    missing = f"{'' if gap.is_exact else 'at least '}{_rows(gap.start, gap.stop)}"
    if gap.file is None:
        return (
            f"no file has {missing}, which {gap.link.place} skips; "
            "the daemon's log says if they were lost to damage in its spool"
        )
    return (
        f"no readable file has {missing}, which come before {gap.link.place}; "
        f"put back {names.shorten(gap.file)} and any that are missing before it"
    )


def _rows(start: int, stop: int) -> str:
    return f"row {start:,}" if stop == start + 1 else f"rows {start:,} to {stop - 1:,}"
