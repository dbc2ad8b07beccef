"""Reading chunks ahead of their use, in threads and in order."""

import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from rolloutd.columns.batch import Batch, concat
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import Field, Layout, Optional, Struct, image_bytes, narrow
from rolloutd.dataset.files import Chunk, DataFile
from rolloutd.dataset.relocation import Excerpt, places_of
from rolloutd.errors import DatasetError
from rolloutd.formats.metadata import stored_layout
from rolloutd.formats.registry import FileReader
from rolloutd.system import usable_cpus
from rolloutd.table.location import MissingFileError

_T = TypeVar("_T")

# A shuffled pass draws from this many files at a time, and a thread keeps them open, to read each footer once.
OPEN_FILES = 16
MAX_THREADS = 4
# Fewer chunks are read ahead if their images take more than this.
_LARGE_BYTES = 8 << 20


def scan(
    chunks: Iterable[Chunk], columns: Collection[str], finish: Callable[[Batch], _T], open_files: int = 1
) -> Iterator[_T]:
    """Each chunk's rows, passed through `finish` in the thread that read them."""
    return scan_each(((chunk, finish) for chunk in chunks), columns, open_files)


def scan_each(
    jobs: Iterable[tuple[Chunk, Callable[[Batch], _T]]], columns: Collection[str], open_files: int = 1
) -> Iterator[_T]:
    """`scan`, with a function for each chunk."""
    threads = min(MAX_THREADS, usable_cpus())
    by_thread: dict[int, _Readers] = {}

    def read(chunk: Chunk, finish: Callable[[Batch], _T]) -> _T:
        readers = by_thread.setdefault(threading.get_ident(), _Readers(open_files))
        batch = readers.read(chunk, columns)
        try:
            return finish(batch)
        except (DatasetError, UnicodeDecodeError) as error:
            raise DatasetError(f"{chunk.file.place} is damaged: {error}") from error

    jobs = iter(jobs)
    first = list(islice(jobs, 2))
    # A live reader has many single chunks, for which threads would only add their own time.
    if len(first) == 1 and first[0][0].file.live:
        yield read(*first[0])
        return
    pool, pid = ThreadPoolExecutor(threads, "rolloutd reader"), os.getpid()
    ahead: deque[Future[_T]] = deque()
    try:
        for job in chain(first, jobs):
            ahead.append(pool.submit(read, *job))
            is_large = job[0].rows * image_bytes(job[0].file.metadata.layout) > _LARGE_BYTES
            while len(ahead) > (threads if is_large else 2 * threads):
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        # A collected generator may be closed in a forked child, or in one of the pool's own threads.
        if os.getpid() == pid:
            can_wait = threading.get_ident() not in by_thread
            pool.shutdown(wait=can_wait, cancel_futures=True)
            for readers in by_thread.values() if can_wait else ():
                readers.close()


def writable_columns(batch: Batch) -> dict[str, Any]:
    buffers = [np.require(buffer, requirements="W") for buffer in batch.buffers]
    return decode(Batch(batch.layout, batch.rows, buffers))


@lru_cache(maxsize=1024)
def _names(layout: Layout) -> frozenset[str | int]:
    return frozenset(stored_layout(layout, sparse=False).nodes())


def _without_presence(batch: Batch, layout: Layout) -> Batch:
    """The batch with plain columns in place of the optional ones that `having` has made plain in `layout`."""
    wanted, columns, fields = layout.nodes(), batch.columns(), []
    for key, node in batch.layout.nodes().items():
        if isinstance(node, Optional) and not isinstance(wanted[key], Optional):
            node, columns[key] = node.item, columns[key][1:]
        fields.append(Field(key, node))
    return Batch.from_columns(Struct(tuple(fields)), batch.rows, columns)


def _masked(reader: FileReader, chunk: Chunk, columns: Collection[str]) -> Batch:
    if chunk.mask is None:
        return reader.read(chunk.group, columns)
    rows = np.flatnonzero(chunk.mask)
    span = slice(int(rows[0]), int(rows[-1]) + 1) if len(rows) else slice(0, 0)
    batch = reader.read(chunk.group, columns, span)
    # A few rows are copied even where they lie together, since a view would keep the whole group in memory.
    return batch if len(rows) == batch.rows >= len(chunk.mask) // 8 else batch.select(rows - span.start)


class _Readers:
    """One thread's open files."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: OrderedDict[DataFile, tuple[Any, FileReader]] = OrderedDict()
        # Many small files in a row are found in one row group of the file that has replaced them.
        self._replacement: tuple[Chunk, list[str], Batch] | None = None

    def read(self, chunk: Chunk, columns: Collection[str]) -> Batch:
        stored = _names(chunk.file.metadata.layout)
        # A file that has none of the columns is not opened.
        if present := [name for name in columns if name in stored]:
            try:
                batch = self._stored(chunk, present)
            except MissingFileError as error:
                batch = self._relocated(chunk, present, error)
        else:
            batch = Batch(Struct(()), chunk.rows, [])
        layout = narrow(stored_layout(chunk.file.layout, sparse=False), frozenset(columns))
        return batch if batch.layout == layout else _without_presence(batch, layout).conform(layout)

    def _stored(self, chunk: Chunk, columns: list[str]) -> Batch:
        with chunk.file.place.reaching():
            return _masked(chunk.file.live or self._reader(chunk.file), chunk, columns)

    def _relocated(self, chunk: Chunk, columns: list[str], error: MissingFileError) -> Batch:
        places = places_of(chunk, error)
        while True:
            excerpts = next(places)
            with suppress(MissingFileError):
                return concat([self._excerpt(excerpt, columns) for excerpt in excerpts])

    def _excerpt(self, excerpt: Excerpt, columns: list[str]) -> Batch:
        group, rows = excerpt
        if self._replacement is None or self._replacement[:2] != (group, columns):
            self._replacement = group, columns, self._stored(group, columns)
        return self._replacement[2].select(rows)

    def _reader(self, file: DataFile) -> FileReader:
        if file not in self._open:
            if len(self._open) >= self._limit:
                self._open.popitem(last=False)[1][0].close()
            source = file.place.open()
            try:
                reader = file.reader(source)
            except BaseException:
                source.close()
                raise
            self._open[file] = source, reader
        self._open.move_to_end(file)
        return self._open[file][1]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].close()
