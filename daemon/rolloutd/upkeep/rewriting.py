"""Writing the rows that some files keep into a new one, which is checked before it is published."""

import os
import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import msgspec
from zlib_ng import zlib_ng

from rolloutd.columns.batch import Batch
from rolloutd.columns.frames import Frames
from rolloutd.columns.layout import buffer_count
from rolloutd.config import Output
from rolloutd.errors import DatasetError
from rolloutd.formats.metadata import FileMetadata, RowRange, stored_layout
from rolloutd.formats.registry import FORMATS, FileReader
from rolloutd.output.file import FileSeries, StagedFile, encoded_runs
from rolloutd.table.names import FileName
from rolloutd.upkeep.inventory import Inventory, Kind, StoredFile
from rolloutd.upkeep.planning import Part

# The plan has settled what goes into a file, so no limit is to cut it.
_NO_LIMIT = 1 << 60


def rewrite(inventory: Inventory, parts: list[Part], output: Output, advance: Callable[[float], None]) -> list[int]:
    """Publish the new file, and return its size. Only a footer that grows too large makes more than one."""
    folders, kind, first = inventory.folders, parts[0].file.kind, parts[0].file
    limits = {"max_num_samples_per_file": _NO_LIMIT, "max_file_size": _NO_LIMIT}
    output = msgspec.structs.replace(output, format=kind.format, new_obs="sparse" if kind.sparse else "full", **limits)
    with inventory.reader(first.url) as reader:
        model = reader.metadata
    staged: list[StagedFile] = []
    with ExitStack() as stack:

        def keep(file: StagedFile) -> None:
            staged.append(replace(file, path=stack.enter_context(folders.staged())))
            os.rename(file.path, staged[-1].path)

        # Retention goes by the time of the cut, which so stays that of the newest rows.
        inherited = model.previous, kind.evolves, max(part.file.cut_at for part in parts)
        path = stack.enter_context(folders.staged())
        series = FileSeries(path, kind.layout, output, kind.stream, kind.table, model.spaces, keep, *inherited)
        stack.callback(series.discard)
        expected = _Checksums(kind)
        for span, batch, runs in _kept_rows(inventory, parts):
            series.add_stored(batch, span.log, span.start, runs)
            expected.add([batch])
            advance(batch.rows)
        series.finish()
        _check(staged, kind, expected, first)
        for file in staged:
            name = FileName.of(file.metadata, file.format).with_variant(secrets.token_hex(4))
            folders.put(file.path, f"{kind.folder}/{name}", first.url)
    return [file.size for file in staged]


def row_groups(reader: FileReader) -> Iterator[Batch]:
    """Reading checks each page against its checksum."""
    return (reader.read(group, _columns(reader.metadata)) for group in range(len(reader.group_rows)))


def _columns(metadata: FileMetadata) -> list[str]:
    return [str(key) for key in stored_layout(metadata.layout, sparse=False).nodes()]


def _kept_rows(inventory: Inventory, parts: list[Part]) -> Iterator[tuple[RowRange, Batch, dict[int, bytes]]]:
    """The rows by log and number, each stretch with its file's runs. Each `new_obs` is filled in."""
    spans = sorted((span for part in parts for span in _positions(part)), key=lambda one: (one[1].log, one[1].start))
    for file, own in groupby(spans, lambda one: one[0]):
        with inventory.reader(file.url) as reader:
            bounds, runs = [0, *accumulate(reader.group_rows)], encoded_runs([reader.metadata])
            held: dict[int, Batch] = {}
            for _, span, position in own:
                row = span.start
                while row < span.stop:
                    group = bisect_right(bounds, position) - 1
                    if group not in held:
                        held = {group: reader.read(group, _columns(reader.metadata))}
                    start, count = position - bounds[group], min(span.stop - row, bounds[group + 1] - position)
                    yield RowRange(span.log, row, row + count), held[group].select(slice(start, start + count)), runs
                    row, position = row + count, position + count


def _positions(part: Part) -> Iterator[tuple[StoredFile, RowRange, int]]:
    """Each range that is kept, with the position of its first row in the file."""
    ranges, position = iter(part.file.ranges), 0
    whole = next(ranges)
    for span in part.kept:
        while not (whole.log == span.log and whole.start <= span.start < whole.stop):
            position, whole = position + whole.stop - whole.start, next(ranges)
        yield part.file, span, position + span.start - whole.start


class _Checksums:
    """One for each buffer. Joining batches joins each buffer, so they do not depend on where row groups end."""

    def __init__(self, kind: Kind) -> None:
        self.values = [0] * buffer_count(stored_layout(kind.layout, sparse=False))

    def add(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            self.values = list(map(_checksum, batch.buffers, self.values))


def _checksum(buffer: Any, value: int) -> int:
    for part in buffer.items if isinstance(buffer, Frames) else [buffer]:
        value = zlib_ng.crc32(part, value)
    return value


def _check(staged: list[StagedFile], kind: Kind, expected: _Checksums, first: StoredFile) -> None:
    found = _Checksums(kind)
    for file in staged:
        with open(file.path, "rb") as source:
            found.add(row_groups(FORMATS[kind.format].reader(source, file.path)))
    if found.values != expected.values:
        raise DatasetError(
            f"the file that was to replace {first.name} does not read back as it was written, so the old ones stay; "
            "check this machine's disk and memory, and run it again"
        )
