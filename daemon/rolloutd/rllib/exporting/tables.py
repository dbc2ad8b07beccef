"""A source's Parquet files, each with a note of what its rows leave unsaid."""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from pathlib import Path

from rolloutd import names
from rolloutd.columns.batch import Batch
from rolloutd.columns.layout import Json, Layout
from rolloutd.export.job import ExportSource
from rolloutd.export.parts import write_parts
from rolloutd.export.target import ExportTarget
from rolloutd.formats.parquet import SUFFIX, ParquetWriter
from rolloutd.rllib.formats.action_scales import are_normalized
from rolloutd.rllib.formats.export_notes import ExportNote


class _NotingWriter:
    def __init__(self, layout: Layout, note: ExportNote, path: Path) -> None:
        self._writer = ParquetWriter(layout, "zstd", None)
        self._note = note
        self._file = path.open("wb")

    def write(self, batch: Batch) -> None:
        self._writer.add(self._file, self._writer.encode(batch))

    def close(self) -> None:
        with self._file:
            self._writer.finish(self._file, self._note.to_pairs())


def write_tables(target: ExportTarget, source: ExportSource, layout: Layout, batches: Iterable[Batch]) -> None:
    note = ExportNote(
        source.module,
        are_normalized(run.metadata for file in source.table.files for run in file.metadata.runs),
        tuple(str(name) for name, node in layout.nodes().items() if isinstance(node, Json)),
    )
    folder = source.module and names.MODULE_PREFIX + source.module
    write_parts(target, folder, SUFFIX, batches, attrgetter("nbytes"), partial(_NotingWriter, layout, note))
