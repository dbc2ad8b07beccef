"""`Dataset.save`: chosen rows as a new stream of ours."""

import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, starmap
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rolloutd import config, names
from rolloutd.columns import steps
from rolloutd.columns.decode import decode
from rolloutd.columns.images import Codec, without_codecs
from rolloutd.columns.labels import DROPPED, LABELS_LAYOUT, to_stored
from rolloutd.columns.layout import RUN_ID, Layout, Struct, narrow
from rolloutd.columns.steps import EPISODE
from rolloutd.config import Output
from rolloutd.dataset import passes
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.episodes import has_episodes, rows_by_id
from rolloutd.dataset.files import Chunk, warn
from rolloutd.dataset.labels import Labels
from rolloutd.dataset.scanning import scan, scan_encoded
from rolloutd.dataset.table import Table
from rolloutd.dataset.transforms import find_transform
from rolloutd.errors import ColumnError, DatasetError, UsageError
from rolloutd.export.new_stream import NewStream, new_stream
from rolloutd.export.recoding import Recoder, parse_codecs
from rolloutd.export.transforming import Transform, encode
from rolloutd.formats.metadata import Run
from rolloutd.formats.registry import FORMATS
from rolloutd.output.file import Piece, encoded_runs
from rolloutd.table.agreement import column_conflict
from rolloutd.table.listing import home, stream_folder
from rolloutd.table.location import Place

_SETTINGS = (
    "format",
    "max_num_samples_per_file",
    "max_file_size",
    "compression",
    "compress_columns",
    "new_obs",
    "timeout",
)
_SPACE_COLUMNS = {"observation": "obs", "action": "actions"}
_LABELS_AT_ONCE = 10_000


def save(
    dataset: Dataset,
    path: str | os.PathLike[str],
    transform: Any,
    storage_options: Mapping[str, Any] | None,
    ray: bool | Mapping[str, Any],
    codecs: Any,
    settings: Mapping[str, Any],
) -> str:
    """Returns the new stream's path or URL."""
    find_transform(transform)
    tables = {name: table for name, table in dataset.tables.items() if table.chunks}
    if not tables:
        raise DatasetError("the dataset has no rows to save; see whether its filters match any")
    output = _output(list(tables.values()), os.fspath(path), storage_options, settings)
    if (wanted := parse_codecs(codecs)) and not FORMATS[output.format].holds_codecs:
        raise UsageError(f"format={output.format!r} holds no codec; leave one of the two out")
    labelled = frozenset({*dataset.labels, *dataset.dropped})
    with new_stream(output) as target:
        jobs: list[Job] = []
        for name, table in tables.items():
            spaces = {role: space for chunk in table.chunks[::-1] for role, space in chunk.file.metadata.spaces.items()}
            for chunks in _shares(table.chunks, output.max_num_samples_per_file) if ray else [table.chunks]:
                jobs.append(Job(name, target.log(len(jobs)), chunks, spaces, name in dataset.modules))
        if ray:
            from rolloutd.dataset.on_ray.tasks import run_each

            results = run_each(write, jobs, (target, transform, wanted, labelled), {} if ray is True else ray)
        else:
            results = [write(job, target, transform, wanted, labelled) for job in jobs]
        _check(jobs, results, has_labels=bool(labelled))
        _write_labels(dataset, {episode for result in results for episode in result.episodes}, target)
    return output.path


def refuse_shared_ids(whole: Mapping[str, Table], chosen: Mapping[str, Table], labels: Labels) -> None:
    """An id need only be unique in its stream. In one stream, two such episodes would merge and share their labels."""
    files = [file for table in whole.values() for file in table.files if file.share is None]
    streams = {file.place: home(stream_folder(file.place.parent)) for file in files}
    if len(set(streams.values())) < 2:
        return
    owners: dict[Any, tuple[Place | None, int]] = {}
    shared = set()
    for chunk, episode, run in _episodes(whole):
        first_stream, first_run = owners.setdefault(episode, (stream := streams.get(chunk.file.place), run))
        if first_stream != stream and first_run != run and episode is not None:
            shared.add(episode)
    if shared and (found := shared & {*labels, *(episode for _, episode, _ in _episodes(chosen))}):
        raise UsageError(
            f"several of the streams have the episodes {names.shorten(list(found))}; first save each by itself, "
            f"with a transform that makes its {EPISODE!r} unique, and then join those"
        )


def _episodes(tables: Mapping[str, Table]) -> Iterator[tuple[Chunk, Any, int]]:
    """Each episode of each row group, with its run."""
    for table in filter(has_episodes, tables.values()):
        for chunk, columns in zip(table.chunks, scan(table.chunks, [EPISODE, RUN_ID], decode), strict=True):
            for episode, rows in rows_by_id(columns[EPISODE]):
                yield chunk, episode, int(columns[RUN_ID][rows[0]])


def _output(tables: list[Table], path: str, options: Mapping[str, Any] | None, settings: Mapping[str, Any]) -> Output:
    if unknown := settings.keys() - set(_SETTINGS):
        raise UsageError(f"save has no option {min(unknown)!r}; of the settings of output it takes {list(_SETTINGS)}")
    is_sparse = all(chunk.file.metadata.sparse for table in tables for chunk in table.chunks)
    given = {"new_obs": "sparse" if is_sparse else "full", **settings, "path": path}
    output = config.load(None, {f"output.{key}": value for key, value in given.items()}).output
    return msgspec.structs.replace(output, storage_options=dict(options or {}))


def _shares(chunks: Sequence[Chunk], rows: int) -> Iterator[list[Chunk]]:
    """The chunks of this many rows at a time."""
    share, room = list[Chunk](), rows
    for chunk in chunks:
        done = 0
        while done < chunk.rows:
            count = min(room, chunk.rows - done)
            share += passes.between([chunk], done, done + count)
            done, room = done + count, room - count
            if not room:
                yield share
                share, room = [], rows
    if share:
        yield share


@dataclass(frozen=True)
class Job:
    """Rows of one table, which become a log of their own."""

    table: str
    log: str
    chunks: Sequence[Chunk]
    spaces: dict[str, dict[str, Any]]
    by_module: bool


class Written(NamedTuple):
    """`layout` is None if no row was. `episodes` are the labelled ones among the rows."""

    layout: Layout | None
    episodes: set[Any]
    lost_spaces: list[str]
    changes_ids: bool
    notes: set[str]
    unmatched: list[str]


def write(
    job: Job, target: NewStream, transform: Any, codecs: Mapping[str, Codec], labelled: frozenset[Any]
) -> Written:
    source = Table([job.chunks[0].file], job.chunks)
    mapping = None if transform is None else Transform(transform, job.table if job.by_module else None)
    recoder = Recoder(codecs, FORMATS[target.output.format].holds_codecs, mapping, job.by_module)
    batches = chain.from_iterable(starmap(recoder, scan_encoded(job.chunks, source.names())))
    if (batch := next(batches, None)) is None:
        return Written(None, set(), [], False, set(), list(codecs))
    layout, runs = (
        Struct(batch.layout.fields[:-2]),
        encoded_runs({c.file: c.file.metadata for c in job.chunks}.values()),
    )
    lost = [role for role in job.spaces if _has_changed(_SPACE_COLUMNS.get(role, role), source.layout, layout)]
    has_ids, episodes, row = bool(labelled) and steps.holds_ids(layout.nodes().get(EPISODE)), set[Any](), 0
    with target.series(
        job.table, layout, {role: job.spaces[role] for role in job.spaces if role not in lost}
    ) as series:
        while batch is not None:
            series.add_stored(batch, job.log, row, runs)
            if has_ids:
                ids = batch.only(frozenset([EPISODE]))
                episodes |= labelled.intersection(steps.as_ids(decode(ids)[EPISODE]).tolist())
            row, batch = row + batch.rows, next(batches, None)
    return Written(layout, episodes, lost, bool(mapping and mapping.changes_ids), recoder.notes, recoder.unmatched)


def _has_changed(column: str, before: Layout, after: Layout) -> bool:
    one, other = (narrow(without_codecs(layout), frozenset([column])) for layout in (before, after))
    return bool(column_conflict(one, other))


def _check(jobs: list[Job], results: list[Written], has_labels: bool) -> None:
    layouts: dict[str, Layout] = {}
    for job, (layout, *_) in zip(jobs, results, strict=True):
        if layout is not None and (first := layouts.setdefault(job.table, layout)) != layout:
            detail = column_conflict(layout, first) or "their order differs"
            raise ColumnError(f"the transform must give the same columns for every batch, and does not: {detail}")
    if not layouts:
        raise DatasetError("the transform has left no rows to save")
    if unmatched := set.intersection(*(set(result.unmatched) for result in results)):
        raise ColumnError(f"a codec is for one array, and no module has one named {min(unmatched)!r}")
    if lost := sorted({role for result in results for role in result.lost_spaces}):
        warn(f"the saved stream has no {' or '.join(lost)} space, since the transform changes that column's type")
    for note in sorted({note for result in results for note in result.notes}):
        warn(note)
    if has_labels and any(result.changes_ids for result in results):
        warn(f"the transform changes {EPISODE!r} or leaves it out, so labels do not follow their episodes")


def _write_labels(dataset: Dataset, episodes: set[Any], target: NewStream) -> None:
    """Only the latest value of each label is saved."""
    rows = [(one, *label) for one, own in dataset.labels.items() if one in episodes for label in own.items()]
    rows += [(one, DROPPED, True) for one in dataset.dropped & episodes]
    run, log = Run(secrets.randbits(62), time.time_ns(), "", "", os.getpid(), {}), target.log(0)
    with target.series(names.LABELS, LABELS_LAYOUT, {}) as series:
        for start in range(0, len(rows), _LABELS_AT_ONCE):
            ids, label_names, values = map(list, zip(*rows[start : start + _LABELS_AT_ONCE], strict=True))
            stored = to_stored(ids, label_names)
            batch = encode(LABELS_LAYOUT, stored | {EPISODE: np.array(stored[EPISODE], np.int64), "value": values})
            series.add(Piece(batch, log, start, run.id, msgspec.json.encode(run), run.started_at, b""))
