"""Reading chunks ahead of their use, in threads and in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from rolloutd.columns.batch import Batch
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import image_bytes
from rolloutd.dataset.files import Chunk
from rolloutd.dataset.readers import Readers, with_pixels
from rolloutd.errors import DatasetError
from rolloutd.system import usable_cpus

_T = TypeVar("_T")

# A shuffled pass draws from this many files at a time, and keeps them open, to read each footer once.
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
    return _read_ahead(
        ((chunk, partial(finished, chunk, finish=finish)) for chunk, finish in jobs), columns, open_files
    )


def scan_encoded(chunks: Iterable[Chunk], columns: Collection[str]) -> Iterator[tuple[Chunk, Batch]]:
    """Each chunk with its rows, whose frames are as its file has them."""
    return _read_ahead(((chunk, partial(_paired, chunk)) for chunk in chunks), columns, 1)


def _paired(chunk: Chunk, batch: Batch) -> tuple[Chunk, Batch]:
    return chunk, batch


def finished(chunk: Chunk, batch: Batch, finish: Callable[[Batch], _T]) -> _T:
    """Decode a chunk's frames, and pass its rows through `finish`. An error names the file."""
    batch = with_pixels(batch, chunk.file.place)
    try:
        return finish(batch)
    except (DatasetError, UnicodeDecodeError) as error:
        raise DatasetError(f"{chunk.file.place} is damaged: {error}") from error


def _read_ahead(
    jobs: Iterable[tuple[Chunk, Callable[[Batch], _T]]], columns: Collection[str], open_files: int
) -> Iterator[_T]:
    threads = min(MAX_THREADS, usable_cpus())
    readers, own_threads = Readers(open_files * threads), set[int]()

    def read(chunk: Chunk, finish: Callable[[Batch], _T]) -> _T:
        own_threads.add(threading.get_ident())
        return finish(readers.read(chunk, columns))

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
            can_wait = threading.get_ident() not in own_threads
            pool.shutdown(wait=can_wait, cancel_futures=True)
            if can_wait:
                readers.close()


def writable_columns(batch: Batch) -> dict[str, Any]:
    buffers = [np.require(buffer, requirements="W") for buffer in batch.buffers]
    return decode(Batch(batch.layout, batch.rows, buffers))
