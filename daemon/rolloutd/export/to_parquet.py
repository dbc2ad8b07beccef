"""Plain Parquet, a step a row, in which every array has its type and shape."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from rolloutd.columns.batch import Batch
from rolloutd.columns.layout import ARROW_DTYPES, Array, Field, Node, Optional, Ragged, Struct
from rolloutd.columns.sparse import OBS
from rolloutd.export.advice import note_untrainable
from rolloutd.export.incomplete import drop_incomplete
from rolloutd.export.job import Job, Source
from rolloutd.export.tables import write_tables
from rolloutd.export.target import Target


def write(job: Job, target: Target) -> None:
    drop_incomplete(job)
    sources, advance = job.sources(), job.start()
    for source in sources:
        layout = _struct_without_cells(source.layout)
        write_tables(target, source, layout, _batches(job, source, layout, advance))
        note_untrainable(job, source, source.columns)
        if isinstance(source.nodes.get(OBS), Struct):
            job.notes.append(f"The observations of {source.title} are nested. RLlib's default models need --flatten.")


def _batches(job: Job, source: Source, layout: Struct, advance: Callable[[float], None]) -> Iterator[Batch]:
    for batch in source.batches():
        # A cell's buffer is that of a tensor already.
        yield Batch(layout, batch.rows, batch.buffers)
        job.rows += batch.rows
        advance(batch.rows)


def _struct_without_cells(node: Struct) -> Struct:
    return replace(node, fields=tuple(Field(field.key, _without_cells(field.node)) for field in node.fields))


def _without_cells(node: Node) -> Node:
    if isinstance(node, Struct):
        return _struct_without_cells(node)
    if isinstance(node, Ragged | Optional):
        return replace(node, item=_without_cells(node.item))
    return replace(node, cell=False) if isinstance(node, Array) and node.dtype in ARROW_DTYPES else node
