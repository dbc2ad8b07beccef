"""The few frames and times that a plot or a video reads from a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import trees
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import WRITTEN_AT
from rolloutd.columns.steps import AGENT, EPISODE, IdSet, Outcomes, holds_ids
from rolloutd.dataset.dataset import Dataset
from rolloutd.dataset.inspect import images
from rolloutd.dataset.scanning import scan
from rolloutd.dataset.table import Table

_SAMPLES = 16


@dataclass(frozen=True)
class Strip:
    """Frames of one column. `steps` count within the one episode in `episode`, or else within the table."""

    name: str
    pictures: NDArray[np.float64]
    steps: list[int]
    episode: Outcomes | None


def strips(table: Table, episodes: Outcomes | None, frames: int, limit: int) -> list[Strip]:
    """For up to `limit` images, frames from the start to the end of the best episode, or else of the table."""
    found = images.to_show(table.layout)[:limit]
    if not found or not len(table if episodes is None else episodes):
        return []
    best = None if episodes is None else best_of(episodes)
    if best is None:
        rows = steps = _spread(len(table), frames)
    else:
        rows = _rows_of(table, best)
        steps = _spread(len(rows), frames)
        rows = rows[steps]
    chunks = [
        chunk.narrowed(np.isin(np.arange(start, start + chunk.rows), rows))
        for start, chunk in table.numbered()
        if ((rows >= start) & (rows < start + chunk.rows)).any()
    ]
    columns = table.only(chunks).read(list({str(leaf.path[0]) for leaf in found}))
    return [Strip(leaf.name, images.pictures(trees.at(columns, leaf.path)), steps.tolist(), best) for leaf in found]


def samples(dataset: Dataset, rows: Sequence[int] | NDArray[np.int64], image: str) -> Any:
    """An image's values in a few of these rows, from the first to the last, by which to judge how it is shown."""
    return dataset.take([rows[position] for position in _spread(len(rows), _SAMPLES).tolist()], [image])[image]


def arrivals(table: Table, points: int) -> NDArray[np.int64]:
    """The times at which about `points` evenly spaced samples were written, in order."""
    stride, done, times = max(len(table) // points, 1), 0, [np.empty(0, np.int64)]
    for columns in scan(table.chunks, [WRITTEN_AT], decode):
        times.append(columns[WRITTEN_AT][-done % stride :: stride].copy())
        done += len(columns[WRITTEN_AT])
    return np.sort(np.concatenate(times))


def best_of(episodes: Outcomes) -> Outcomes:
    """The comparable episode with the highest return, and of several such the longest."""
    episodes = episodes.comparable()
    returns = np.where(np.isnan(episodes.returns), -np.inf, episodes.returns)
    return episodes.only(np.lexsort((episodes.lengths, returns))[-1:])


def _spread(count: int, most: int) -> NDArray[np.int64]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def _rows_of(table: Table, episode: Outcomes) -> NDArray[np.int64]:
    """The row numbers of the episode's first agent."""
    first, last = episode.first_row[0], episode.last_row[0]
    near = {chunk: start for start, chunk in table.numbered() if first - chunk.rows < start <= last}
    keys = [name for name in (EPISODE, AGENT) if holds_ids(table.layout.nodes().get(name))]
    wanted: dict[str, IdSet] = {}
    rows = [np.array([first])]
    for start, columns in zip(near.values(), scan(near, keys, decode), strict=True):
        wanted = wanted or {name: IdSet([columns[name][first - start]]) for name in keys}
        rows.append(start + np.flatnonzero(np.all([wanted[name].matches(columns[name]) for name in keys], axis=0)))
    return np.unique(np.concatenate(rows))
