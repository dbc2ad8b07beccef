"""Episodes, read a few at a time, so that memory depends on no order in which their rows are stored."""

from collections.abc import Collection, Iterator
from contextlib import closing
from typing import Any

from rolloutd.dataset import passes
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.episodes import Episodes

WINDOW_BYTES = 64 << 20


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
