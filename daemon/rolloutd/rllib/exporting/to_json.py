"""RLlib's JSON lines. A record is an episode, which is what RLlib's new stack takes each one for."""

from collections.abc import Iterator, Mapping

import numpy as np

from rolloutd import names
from rolloutd.columns.layout import Json
from rolloutd.columns.steps import ENV_STEP, EPISODE, STEP, IdSet, as_ids, concat_ids, present
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.episodes import has_episodes
from rolloutd.dataset.modules import ModuleBatch
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.table import Table
from rolloutd.export import windows
from rolloutd.export.job import ExportSource, Job
from rolloutd.export.target import ExportTarget
from rolloutd.rllib.exporting.advice import note_optional, note_untrainable
from rolloutd.rllib.formats.action_scales import ActionScale
from rolloutd.rllib.formats.export_notes import FILE_NAME, ExportNote
from rolloutd.rllib.formats.writing import DEFAULT_PACKED, multi_agent_batch, sample_batch

# Rows with no episodes are cut into records of this size. As text or lists they take many times as much.
_RECORD_BYTES = 4 << 20


def write(job: Job, target: ExportTarget) -> None:
    job.drop_incomplete()
    sources = {source.module: source for source in job.sources()}
    for path, lines in target.parts("", ".json", _lines(job, sources), len):
        with path.open("wb") as file:
            file.writelines(lines)
    scales = {scale for source in sources.values() if source.actions.matters for scale in source.actions.scales}
    # A record has no place for a note, since RLlib takes each of its keys for a column.
    if job.rows and scales - {ActionScale.UNSTATED}:
        target.stage(FILE_NAME).write_bytes(ExportNote.of(scales).encode())
        target.finish(FILE_NAME)


def _lines(job: Job, sources: Mapping[str, ExportSource]) -> Iterator[bytes]:
    packed = DEFAULT_PACKED if job.packed is None else job.packed
    if not packed and not job.dataset.modules:
        note_untrainable(job, sources[names.MAIN], sources[names.MAIN].columns, also=(Json,))
    for source in sources.values():
        note_optional(job, source, source.columns)
    records, advance = _records(job, sources), job.stages("Exporting", len(job.dataset))
    for record in records:
        if job.dataset.modules:
            batches = {module: sources[module].encode(columns) for module, columns in record.items()}
            line = multi_agent_batch(batches, ModuleBatch(record).env_steps, packed)
        else:
            batches = {names.MAIN: sources[names.MAIN].encode(record)}
            line = sample_batch(batches[names.MAIN], packed)
        yield line + b"\n"
        rows = sum(batch.rows for batch in batches.values())
        job.rows += rows
        advance(rows)


def _records(job: Job, sources: Mapping[str, ExportSource]) -> Iterator[Columns]:
    """Columns, or for multi-agent data columns by module. No environment step is in two of them."""
    dataset = job.dataset
    chosen = [name for source in sources.values() for name in source.stored]
    columns = windows.readable(dataset, [*chosen, EPISODE, ENV_STEP, STEP])
    if not all(map(has_episodes, dataset.tables.values())):
        return iter(dataset.batches(windows.rows_within(_RECORD_BYTES, dataset, columns), columns=columns))
    job.stages("Finding episodes", 1)
    episodes = dataset.episodes(columns)
    steps = windows.steps_a_window(dataset, episodes, columns)

    def records() -> Iterator[Columns]:
        for window in windows.windows(episodes, steps):
            if window.lengths[0] <= steps:
                yield from window
            else:
                part = dataset.filter({EPISODE: IdSet(window.ids).matches})
                yield from _stretches(part, columns, max(1, steps * _RECORD_BYTES // windows.WINDOW_BYTES))

    return records()


def _is_always_there(table: Table, column: str) -> bool:
    return table.has(column) and (not table.is_optional(column) or bool(present(table.read(column)[column]).all()))


def _stretches(episode: Dataset, columns: list[str] | None, length: int) -> Iterator[Columns]:
    """An episode that is too long to hold, `length` steps at a time."""
    clocks = [
        name for name in (ENV_STEP, STEP) if all(_is_always_there(table, name) for table in episode.tables.values())
    ]
    if not episode.modules or not clocks:
        yield from episode.batches(length, columns=columns)
        return
    steps = np.unique(concat_ids([as_ids(part[clocks[0]]) for part in episode.read(clocks[0]).values()]))
    for start in range(0, len(steps), length):
        stretch = episode.filter({clocks[0]: steps[start : start + length].tolist()})
        yield {module: stretch[module].read(columns) for module in stretch.modules if len(stretch[module])}
