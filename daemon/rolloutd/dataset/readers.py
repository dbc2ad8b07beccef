"""`Readers`: a chunk's rows in its table's layout, from files that stay open between reads."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from rolloutd.columns import arrow, selection
from rolloutd.columns.batch import Batch, concat
from rolloutd.columns.layout import Field, Layout, Optional, Struct
from rolloutd.dataset.files import Chunk, DataFile
from rolloutd.dataset.relocation import Excerpt, places_of
from rolloutd.errors import ColumnError, DatasetError
from rolloutd.formats.metadata import stored_layout
from rolloutd.formats.registry import FileReader
from rolloutd.table.location import MissingFileError


class _OpenReader(NamedTuple):
    file: DataFile
    source: Any
    reader: FileReader


class Readers:
    """Threads share it, and each has a file's reader to itself while it reads. Up to `limit` idle ones stay open.

    A pickled or forked copy opens its files anew.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pid = os.getpid()
        self._lock = threading.Lock()
        # The one that was used last comes last.
        self._idle: list[_OpenReader] = []
        # Many small files in a row are found in one row group of the file that has replaced them.
        self._replacement: tuple[Chunk, list[str], Batch] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Readers, (self._limit,)

    def read(self, chunk: Chunk, columns: Collection[str]) -> Batch:
        """A column for each name. Frames are still encoded."""
        layout = stored_layout(chunk.file.layout, sparse=False)
        stored = stored_layout(chunk.file.metadata.layout, sparse=False)
        known, own = selection.named(layout), selection.named(stored)
        # A file that has none of the columns is not opened.
        if present := [name for name in columns if name in own and own[name].path == known[name].path]:
            try:
                batch = self._stored(chunk, present)
            except MissingFileError as error:
                batch = self._relocated(chunk, present, error)
        else:
            batch = Batch(Struct(()), chunk.rows, [])
        wanted = selection.pruned(layout, selection.paths(layout, columns))
        batch = batch if batch.layout == wanted else _without_presence(batch, wanted).conform(wanted)
        return selection.pick(batch, columns)

    def _stored(self, chunk: Chunk, columns: list[str]) -> Batch:
        with chunk.file.place.reaching(), self._reader(chunk.file) as reader:
            batch = reader.read(chunk.group, columns, _rows(chunk))
        return selection.prune(batch, selection.paths(batch.layout, columns))

    def _relocated(self, chunk: Chunk, columns: list[str], error: MissingFileError) -> Batch:
        places = places_of(chunk, error)
        while True:
            excerpts = next(places)
            with suppress(MissingFileError):
                return concat([self._excerpt(excerpt, columns) for excerpt in excerpts])

    def _excerpt(self, excerpt: Excerpt, columns: list[str]) -> Batch:
        (group, rows), last = excerpt, self._replacement
        if last is None or last[:2] != (group, columns):
            last = self._replacement = group, columns, self._stored(group, columns)
        return last[2].select(rows)

    @contextmanager
    def _reader(self, file: DataFile) -> Iterator[FileReader]:
        if file.live:
            yield file.live
            return
        opened = self._take_idle(file) or _open(file)
        try:
            yield opened.reader
        except BaseException:
            opened.source.close()
            raise
        with self._lock:
            self._idle.append(opened)
            if len(self._idle) > self._limit:
                self._idle.pop(0).source.close()

    def _take_idle(self, file: DataFile) -> _OpenReader | None:
        if self._pid != os.getpid():
            # The parent's files share their positions with it, and its lock may be held.
            self._lock, self._idle, self._pid = threading.Lock(), [], os.getpid()
        with self._lock:
            number = next((n for n in reversed(range(len(self._idle))) if self._idle[n].file is file), None)
            return None if number is None else self._idle.pop(number)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().source.close()


def _open(file: DataFile) -> _OpenReader:
    source = file.place.open()
    try:
        return _OpenReader(file, source, file.reader(source))
    except BaseException:
        source.close()
        raise


def _rows(chunk: Chunk) -> Any:
    if chunk.mask is None:
        return None
    rows = np.flatnonzero(chunk.mask)
    # A few rows are copied even where they lie together, since a view would keep the whole group in memory.
    is_span = len(rows) >= max(len(chunk.mask) // 8, 1) and rows[-1] - rows[0] < len(rows)
    return slice(int(rows[0]), int(rows[-1]) + 1) if is_span else rows


def _without_presence(batch: Batch, layout: Layout) -> Batch:
    """The batch with plain columns in place of the optional ones that `having` has made plain in `layout`."""
    wanted, columns, fields = layout.nodes(), batch.columns(), []
    for key, node in batch.layout.nodes().items():
        if isinstance(node, Optional) and not isinstance(wanted[key], Optional):
            node, columns[key] = node.item, columns[key][1:]
        fields.append(Field(key, node))
    return Batch.from_columns(Struct(tuple(fields)), batch.rows, columns)


def with_pixels(batch: Batch, name: object) -> Batch:
    """Decode the frames of a batch from the file of this name."""
    try:
        return batch.plain(arrow.allocate)
    except ColumnError as error:
        raise DatasetError(f"{name} is damaged: {error}") from error
