"""One pass over a table: which rows in which order, and those rows as batches."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from rolloutd.columns import trees
from rolloutd.columns.batch import Batch
from rolloutd.columns.decode import select
from rolloutd.columns.layout import image_bytes
from rolloutd.dataset.files import Chunk, grouped
from rolloutd.dataset.scanning import OPEN_FILES, scan, writable_columns

Columns: TypeAlias = dict[str, Any]
# The row count goes with the columns, because they may hold no array to count by.
Rows: TypeAlias = tuple[int, Columns]

# In a shuffle, each row and each Python object takes this many bytes beside its values.
_ROW_OVERHEAD = 8
_OBJECT_OVERHEAD = 120
_STRETCH_BYTES = 9 << 19


def shuffled_order(chunks: Sequence[Chunk], rng: np.random.Generator) -> list[Chunk]:
    """Files in random order, and the chunks of several at a time mixed."""
    files = list(grouped(chunks, lambda chunk: chunk.file).values())
    order = []
    for bundle in np.array_split(rng.permutation(len(files)), max(1, -(-len(files) // OPEN_FILES))):
        mixed = [chunk for file in bundle for whole in files[file] for chunk in _stretches(whole)]
        order += [mixed[index] for index in rng.permutation(len(mixed))]
    return order


def _stretches(chunk: Chunk) -> list[Chunk]:
    """A row group of images is large, and is cut up so that a window holds rows from as many places as ever."""
    width = image_bytes(chunk.file.metadata.layout)
    if chunk.rows * width <= _STRETCH_BYTES:
        return [chunk]
    # A page is a writer's batch, whose rows are mostly a power of two, and a stretch that ends with it decodes no more.
    parts = np.arange(chunk.rows) >> max(_STRETCH_BYTES // width, 1).bit_length() - 1
    return [chunk.narrowed(parts == part) for part in range(parts[-1] + 1)]


def between(chunks: Sequence[Chunk], start: int, stop: int) -> list[Chunk]:
    """The chunks of rows `start` to `stop`, counted through all of `chunks`."""
    result, offset = [], 0
    for chunk in chunks:
        first, last = max(start - offset, 0), min(stop - offset, chunk.rows)
        if last - first == chunk.rows:
            result.append(chunk)
        elif first < last:
            keep = np.zeros(chunk.rows, bool)
            keep[first:last] = True
            result.append(chunk.narrowed(keep))
        offset += chunk.rows
    return result


def read(chunks: Iterable[Chunk], columns: list[str], open_files: int = 1) -> Iterator[tuple[Rows, int]]:
    """Each chunk's rows, and about the bytes that they take."""

    def finish(batch: Batch) -> tuple[Rows, int]:
        values = writable_columns(batch)
        objects = sum(leaf.dtype == object for leaf in trees.leaves(values))
        size = batch.nbytes + batch.rows * (_ROW_OVERHEAD + objects * _OBJECT_OVERHEAD)
        return (batch.rows, {name: values[name] for name in columns}), size

    return scan(chunks, columns, finish, open_files)


def shuffled(parts: Iterable[tuple[Rows, int]], window: int, step: int, rng: np.random.Generator) -> Iterator[Rows]:
    """The rows of `window` bytes of parts at a time, in random order, as copies of up to `step` rows."""
    held: list[Rows] = []
    size = 0
    for part, part_size in parts:
        held.append(part)
        size += part_size
        if size >= window:
            yield from _dealt(held, step, rng)
            size = 0
    yield from _dealt(held, step, rng)


def _dealt(held: list[Rows], step: int, rng: np.random.Generator) -> Iterator[Rows]:
    if held:
        rows, columns = joined(held)
        held.clear()
        yield from taken(columns, rng.permutation(rows), step)


def taken(columns: Columns, order: Any, step: int) -> Iterator[Rows]:
    for start in range(0, len(order), step):
        part = order[start : start + step]
        yield len(part), trees.take(columns, part)


def unshared(leaf: Any) -> Any:
    """An array with copies of the values that are mutable objects, such as `infos`, to which `taken` only points."""
    is_mutable = leaf.dtype == object and not all(isinstance(value, str | bytes) for value in leaf)
    return copy.deepcopy(leaf) if is_mutable else leaf


def joined(parts: Sequence[Rows]) -> Rows:
    return sum(rows for rows, _ in parts), trees.concat([columns for _, columns in parts])


def rebatched(parts: Iterable[Rows], size: int, drop_last: bool, skip: int) -> Iterator[Columns]:
    """Batches of `size` rows, after the first `skip` rows. One that lies within a part is a view of it."""
    held: list[Rows] = []
    wanted = size
    for rows, columns in parts:
        start, skip = skip, max(skip - rows, 0)
        while start < rows:
            if wanted == size <= rows - start:
                yield select(columns, slice(start, start + size))
                start += size
                continue
            count = min(wanted, rows - start)
            held.append((count, columns if count == rows else select(columns, slice(start, start + count))))
            start, wanted = start + count, wanted - count
            if not wanted:
                batch, held, wanted = joined(held)[1], [], size
                yield batch
    if held and not drop_last:
        yield joined(held)[1]
