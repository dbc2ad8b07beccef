"""A source's Parquet files, each with a note of what its rows leave unsaid."""

from collections.abc import Iterable
from operator import attrgetter

from rolloutd import names
from rolloutd.columns.batch import Batch
from rolloutd.columns.layout import Json, Layout
from rolloutd.export.job import ExportSource
from rolloutd.export.target import ExportTarget
from rolloutd.formats.parquet import SUFFIX, ParquetWriter
from rolloutd.rllib.formats.export_notes import ExportNote


def write_tables(target: ExportTarget, source: ExportSource, layout: Layout, batches: Iterable[Batch]) -> None:
    tagged = tuple(str(name) for name, node in layout.nodes().items() if isinstance(node, Json))
    note = ExportNote.of(source.actions.scales, source.module, tagged)
    folder = source.module and names.MODULE_PREFIX + source.module
    for path, part in target.parts(folder, SUFFIX, batches, attrgetter("nbytes")):
        writer = ParquetWriter(layout, "zstd", None)
        with path.open("wb") as file:
            for batch in part:
                writer.add(file, writer.encode(batch))
            writer.finish(file, note.to_pairs())
