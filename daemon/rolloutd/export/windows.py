"""Episodes, read a few at a time, so that memory depends on no order in which their rows are stored."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import trees
from rolloutd.columns.decode import select
from rolloutd.dataset import passes
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.episodes import Episodes
from rolloutd.export.target import up_to

_T = TypeVar("_T")

WINDOW_BYTES = 64 << 20
STREAMED_BYTES = 16 << 20


def readable(dataset: Dataset, columns: Collection[str]) -> list[str] | None:
    """What to ask a dataset for, to get those of these columns that each of its modules has."""
    there = [name for name in dict.fromkeys(columns) if any(table.has(name) for table in dataset.tables.values())]
    return there if all(table.has(name) for table in dataset.tables.values() for name in there) else None


def rows_within(size: int, dataset: Dataset, columns: list[str] | None) -> int:
    """About how many rows take `size` bytes once they are read."""
    widest = 1
    for table in dataset.tables.values():
        parts: Any = passes.read([*table.chunks[:1], *table.chunks[1:][-1:]], table.names(columns))
        with closing(parts):
            widest = max([widest, *(taken // rows for (rows, _), taken in parts)])
    return max(1, size // widest)


def steps_a_window(dataset: Dataset, episodes: Episodes, columns: list[str] | None) -> int:
    """An episode's length is in steps, of which each has a row an agent."""
    rows_a_step = max(1.0, len(dataset) / max(1, int(episodes.lengths.sum())))
    return max(1, int(rows_within(WINDOW_BYTES, dataset, columns) / rows_a_step))


def windows(episodes: Episodes, steps: int) -> Iterator[Episodes]:
    """Consecutive episodes of up to `steps` between them. A longer one comes alone."""
    start = held = 0
    for position, length in enumerate(episodes.lengths.tolist()):
        if held and held + length > steps:
            yield episodes[start:position]
            start, held = position, 0
        held += length
    if held:
        yield episodes[start:]


def streamed(
    dataset: Dataset, episodes: Iterable[tuple[_T, NDArray[np.int64]]], columns: list[str]
) -> Iterator[tuple[_T, range, passes.Columns]]:
    """A few steps at a time of episodes that may not fit in memory, and of which only the row numbers are given.

    Short episodes are read together. Each part comes with its episode, and with its positions in that episode.
    """
    columns = list(dict.fromkeys(columns))
    # Text counts only as a pointer here, so no row is taken to be smaller than a sentence.
    most = max(1, STREAMED_BYTES // max(256, sum(leaf.nbytes for leaf in trees.leaves(dataset.take([0], columns)))))
    parts = (
        (episode, start, rows[start : start + most])
        for episode, rows in episodes
        for start in range(0, len(rows), most)
    )
    for first in parts:
        group = list(up_to(most, chain([first], parts), lambda part: len(part[2])))
        values, offset = dataset.take(np.concatenate([rows for _, _, rows in group]), columns), 0
        for episode, start, rows in group:
            yield episode, range(start, start + len(rows)), select(values, slice(offset, offset + len(rows)))
            offset += len(rows)
