"""Plain Parquet, a step a row, in which every array has its type and shape."""

from collections.abc import Callable, Iterator
from typing import cast

from rolloutd.columns.batch import Batch
from rolloutd.columns.layout import ARROW_DTYPES, Array, Node, Struct, rewrite
from rolloutd.columns.sparse import OBS
from rolloutd.export.job import ExportSource, Job
from rolloutd.export.target import ExportTarget
from rolloutd.rllib.exporting.advice import note_optional, note_untrainable
from rolloutd.rllib.exporting.tables import write_tables


def write(job: Job, target: ExportTarget) -> None:
    job.drop_incomplete()
    sources, advance = job.sources(), job.stages("Exporting", len(job.dataset))
    for source in sources:
        layout = cast(Struct, rewrite(_without_cell, source.layout))
        write_tables(target, source, layout, _batches(job, source, layout, advance))
        note_untrainable(job, source, source.columns)
        note_optional(job, source, source.columns, " An array in such a column is a flat list.")
        if isinstance(source.nodes.get(OBS), Struct):
            job.notes.append(f"The observations of {source.title} are nested. RLlib's default models need --flatten.")


def _batches(job: Job, source: ExportSource, layout: Struct, advance: Callable[[float], None]) -> Iterator[Batch]:
    for batch in source.batches():
        # A cell's buffer is that of a tensor already.
        yield Batch(layout, batch.rows, batch.buffers)
        job.rows += batch.rows
        advance(batch.rows)


def _without_cell(node: Node) -> Node:
    return Array(node.dtype, node.shape) if isinstance(node, Array) and node.dtype in ARROW_DTYPES else node
