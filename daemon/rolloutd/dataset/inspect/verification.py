"""Reading every page of some files, and comparing the files with each other."""

import json
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import mode
from typing import Literal, TypeAlias

from rolloutd import names
from rolloutd.columns.codecs import MissingLibraryError
from rolloutd.columns.decode import decode
from rolloutd.columns.labels import LABELS_LAYOUT
from rolloutd.columns.layout import Layout
from rolloutd.dataset.files import grouped
from rolloutd.dataset.inspect.coverage import Coverage
from rolloutd.dataset.labels import dropped_episodes
from rolloutd.dataset.readers import with_pixels
from rolloutd.dataset.records import record_of
from rolloutd.dataset.scanning import MAX_THREADS
from rolloutd.errors import DatasetError, VersionError
from rolloutd.formats.metadata import ForeignFileError, RowRange, stored_layout
from rolloutd.formats.registry import FileReader
from rolloutd.rllib.formats.survey import refuse_hdf5
from rolloutd.system import usable_cpus
from rolloutd.table import listing
from rolloutd.table.agreement import MergedLayout, column_conflict, space_conflict
from rolloutd.table.deletions import DeletionRecord
from rolloutd.table.location import Place, UnreadableError
from rolloutd.table.names import is_module_folder, record_folder
from rolloutd.table.rows import FileRows, Gap, gaps, overlaps

Kind: TypeAlias = Literal[
    "damaged", "unreadable", "foreign", "version", "stray", "columns", "spaces", "gap", "overlap", "unfinished"
]


@dataclass(frozen=True)
class Finding:
    """`rows` are those of a gap or an overlap, with the end excluded."""

    kind: Kind
    path: str
    message: str
    rows: tuple[int, int] | None = None


@dataclass
class Folder:
    """A table's folder. `rows` counts those of files whose footers could be read.

    In a folder of labels, `dropped_episodes` counts the episodes of which a writer has dropped steps. That is no
    finding, since those steps were never acknowledged and nothing can be mended. `removed_rows` counts the rows
    that `rolloutd drop` and retention have removed from the folder's tables.
    """

    path: str
    files: int = 0
    rows: int = 0
    dropped_episodes: int = 0
    removed_rows: int = 0
    findings: list[Finding] = field(default_factory=list)


@dataclass(slots=True)
class _File:
    """The little that is kept of a file. It has no `rows` if its footer cannot be read."""

    place: Place
    finding: Finding | None = None
    rows: FileRows | None = None
    table: tuple[str, str] = ("", "")
    layout: Layout = LABELS_LAYOUT
    evolves: bool = False
    # The spaces' descriptions are kept as JSON, so that equal ones share one string.
    spaces: str = "{}"
    dropped: frozenset[int] = frozenset()


def verify(coverage: Coverage, advance: Callable[[float], None]) -> list[Folder]:
    """`advance` is told, from any thread, of each part of a file that has been read."""
    files = _read_all(list(coverage.files), advance)
    folders: dict[Place, Folder] = {}

    def folder_at(place: Place) -> Folder:
        return folders.setdefault(place, Folder(str(place)))

    by_folder = grouped(files, lambda file: file.place.parent)
    homes = {place.target(): place for place in by_folder}
    for place, own in by_folder.items():
        folder = folder_at(place)
        folder.files = len(own)
        folder.rows = sum(span.stop - span.start for file in own if file.rows for span in file.rows.ranges)
        folder.dropped_episodes = len({episode for file in own for episode in file.dropped})
        folder.findings += [file.finding for file in own if file.finding]
        home = place if listing.is_labels(place) else homes.get(listing.home(place.target()), place)
        folder.findings += _disagreements(own, by_folder[home])
        if is_module_folder(place.name) and (outer := place.parent) in by_folder:
            message = f"{place} is a module's folder, and {outer} holds data files too; move one or the other away"
            folder.findings.append(Finding("columns", str(place), message))
    for place, extras in coverage.extras.items():
        # An output path into which someone has dropped a Parquet file is still no table's folder.
        if place not in by_folder or any(file.rows for file in by_folder[place]):
            for extra in extras:
                message = f"{extra} is no data file, and may trip readers that take the whole folder; move it away"
                folder_at(place).findings.append(Finding("stray", str(extra), message))
    for place, count in coverage.emptied.items():
        folder_at(place).removed_rows = count
    for place, error in coverage.unreadable.items():
        folder_at(place).findings.append(Finding("unreadable", str(place), str(error)))
    for own in grouped(files, lambda file: coverage.files[file.place]).values():
        record = DeletionRecord()
        for stream in dict.fromkeys(listing.labels_folder(file.place.parent.target()) for file in own):
            try:
                found = record_of(stream)
            except (DatasetError, VersionError) as error:
                place = stream.at(record_folder(stream.path))
                kind: Kind = "unreadable" if isinstance(error, UnreadableError) else "damaged"
                folder_at(place).findings.append(Finding(kind, str(place), str(error)))
            else:
                record = record.extended(found.removals.values(), found.replaced, ())
        for table, of_table in grouped(own, lambda file: file.table).items():
            folder_at(of_table[0].place.parent).removed_rows += sum(s.stop - s.start for s in _dropped(record, table))
        for place, finding in _breaks(own, coverage, record):
            folder_at(place.parent).findings.append(finding)
    return sorted(folders.values(), key=lambda folder: folder.path)


def _read_all(places: Sequence[Place], advance: Callable[[float], None]) -> list[_File]:
    is_over = threading.Event()
    pool = ThreadPoolExecutor(min(MAX_THREADS, usable_cpus()), "rolloutd verify")

    def read_pages(reader: FileReader, file: _File) -> None:
        has_labels = reader.metadata.table == names.LABELS and not column_conflict(file.layout, LABELS_LAYOUT)
        columns = [str(field.key) for field in stored_layout(reader.metadata.layout, sparse=False).fields]
        for group in range(len(reader.group_rows)):
            if not is_over.is_set():
                batch = with_pixels(reader.read(group, columns), file.place)
                if has_labels:
                    file.dropped |= dropped_episodes(decode(batch))
                advance(1 / len(reader.group_rows))

    try:
        return list(pool.map(lambda place: _read(place, read_pages), places))
    finally:
        is_over.set()  # Ctrl-C must not wait for the end of a large file
        pool.shutdown(cancel_futures=True)


def _read(place: Place, then: Callable[[FileReader, _File], None] = lambda reader, file: None) -> _File:
    file, name = _File(place), str(place)
    try:
        with place.reader() as reader:
            metadata = reader.metadata
            file.rows = FileRows(place, metadata.ranges, metadata.previous)
            file.table, file.layout = (metadata.stream, metadata.table), metadata.layout
            file.evolves = metadata.evolves
            file.spaces = sys.intern(json.dumps(metadata.spaces))
            then(reader, file)
    except (UnreadableError, MissingLibraryError) as error:
        file.finding = Finding("unreadable", name, str(error))
    except ForeignFileError as error:
        file.finding = Finding("foreign", name, _what_it_is(place) or str(error))
    except VersionError as error:
        file.finding = Finding("version", name, str(error))
    except DatasetError as error:
        file.finding = Finding("damaged", name, f"{str(error).strip()}; restore it from a copy, or move it away")
    return file


def _what_it_is(place: Place) -> str | None:
    """What to say of another program's file, if its format is known."""
    try:
        with place.open() as file, place.reaching():
            refuse_hdf5(file, str(place))
    except DatasetError as error:
        return str(error)
    return None


def _disagreements(files: list[_File], home: list[_File]) -> Iterator[Finding]:
    """The files that disagree with most of those in the table's own folder, which is `home`."""
    folder, is_aside = files[0].place.parent, files is not home
    home = [file for file in home if file.rows]
    layout = LABELS_LAYOUT if listing.is_labels(folder) else mode([file.layout for file in home] or [None])
    if layout is None:
        return
    models = [file for file in home if file.layout == layout]
    spaces = mode([file.spaces for file in models if file.spaces != "{}"] or ["{}"])
    model = next((str(file.place) for file in models if file.spaces == spaces), "labels")
    advice = "a daemon set it aside, and Dataset leaves it out; move it away" if is_aside else "move it away"
    evolving = set() if listing.is_labels(folder) else {file.table for file in (*home, *files) if file.evolves}
    conflicts = _evolving_conflicts([file for file in home if file.table in evolving], files, evolving)
    for file in (file for file in files if file.rows):
        kind: Kind = "columns"
        other: object = model
        if file.table in evolving:
            other, detail = conflicts.get(file.place, (model, None))
        else:
            detail = column_conflict(file.layout, layout)
        if not detail and file.spaces != spaces:
            kind, detail = "spaces", space_conflict(json.loads(file.spaces), json.loads(spaces))
        if detail:
            message = f"the {kind} of {file.place} disagree with those of {other}: {detail}; {advice}"
            yield Finding(kind, str(file.place), message)


def _evolving_conflicts(
    home: list[_File], files: list[_File], evolving: set[tuple[str, str]]
) -> dict[Place, tuple[Place, str]]:
    """The files that no evolving reconciles with the others. The most common layouts in `home` count as right."""
    merged, counts = MergedLayout(union=True), Counter(file.layout for file in home)
    ordered = [*sorted(home, key=lambda file: -counts[file.layout]), *(f for f in files if f.table in evolving)]
    return {file.place: found for file in ordered if (found := merged.add("", file.layout, file.place))}


def _dropped(record: DeletionRecord, table: tuple[str, str]) -> list[RowRange]:
    return [span for table_id, span in record.dropped.spans() if table_id == ":".join(table)]


def _breaks(files: list[_File], coverage: Coverage, record: DeletionRecord) -> Iterator[tuple[Place, Finding]]:
    for table, of_table in grouped((file for file in files if file.rows), lambda file: file.table).items():
        own, table_id, dropped = [file.rows for file in of_table if file.rows], ":".join(table), _dropped(record, table)
        for file in own:
            if any(record.dropped.missing(table_id, span) != [span] for span in file.ranges):
                message = f"{file.place} still has rows that were dropped; run that drop again, or `rolloutd compact`"
                yield file.place, Finding("unfinished", str(file.place), message)
        for overlap in overlaps(own):
            place, rows = overlap.file.place, (overlap.start, overlap.stop)
            is_upkeep = record.replaced.has(table_id, overlap.file.ranges)
            remedy = "`rolloutd compact` has finished" if is_upkeep else "one of the two is moved away"
            message = (
                f"{place} repeats {_rows(*rows)} of {overlap.other.place}; "
                f"Dataset reads them once, and other readers twice until {remedy}"
            )
            yield place, Finding("overlap", str(place), message, rows)
        folders = {file.place.parent for file in own}
        excused = [file.place.name for file in files if not file.rows and file.place.parent in folders]
        own = [file for file in own if file.place != coverage.lone_file]
        if any(gaps(own, (), excused, dropped)):
            others = [file.rows for file in _left_out(folders, coverage) if file.rows and file.table == table]
            for gap in gaps(own, others, excused, dropped):
                yield gap.file.place, Finding("gap", str(gap.file.place), _explain(gap), (gap.start, gap.stop))


def _left_out(folders: set[Place], coverage: Coverage) -> Iterator[_File]:
    """The footers of the streams' files that the paths did not take in. Rows that are there are not missing."""
    for stream in listing.sample_folders(folders):
        with suppress(DatasetError):
            yield from (_read(place) for place in listing.find(stream) if place not in coverage.files)


def _explain(gap: Gap) -> str:
    missing = f"{'' if gap.is_exact else 'at least '}{_rows(gap.start, gap.stop)}"
    if gap.missing_file is None:
        return (
            f"no file has {missing}, which {gap.file.place} skips; "
            "the daemon's log says if they were lost to damage in its spool"
        )
    return (
        f"no readable file has {missing}, which come before {gap.file.place}; "
        f"put back {names.shorten(gap.missing_file)} and any that are missing before it"
    )


def _rows(start: int, stop: int) -> str:
    return f"row {start:,}" if stop == start + 1 else f"rows {start:,} to {stop - 1:,}"
