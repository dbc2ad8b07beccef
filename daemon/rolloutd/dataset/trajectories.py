"""A table's rows as unbroken runs of one agent's steps, in which a step's neighbours are found by their distance."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import layout as layouts
from rolloutd.columns import selection, steps
from rolloutd.columns.batch import offsets
from rolloutd.columns.decode import decode, objects
from rolloutd.columns.layout import RUN_ID, Array
from rolloutd.columns.sparse import obs_twin
from rolloutd.columns.steps import EPISODE, NEW_OBS_MISSING, STEP, IdSet, Mask
from rolloutd.dataset.breaks import observations_differ, warn_of_breaks
from rolloutd.dataset.episodes import tally
from rolloutd.dataset.files import warn
from rolloutd.dataset.joining import Joiner
from rolloutd.dataset.modules import title
from rolloutd.dataset.replay.schema import RowSource, Schema, to_read
from rolloutd.dataset.scanning import scan
from rolloutd.dataset.table import Table
from rolloutd.dataset.taking import RowReader
from rolloutd.table.rows import RowSet

Rows = NDArray[np.int64]


class Trajectories:
    """All runs lie end to end, and each row has a *position* there.

    Only *segments* are kept: rows that are stored one after the other and are consecutive steps. So an episode that
    is stored in one piece takes the room of one row.
    """

    def __init__(self, reader: RowReader, dropped: Collection[Any], cutting_columns: list[str]) -> None:
        parts = [np.empty(0, np.int64)] * 3, *_segments(reader, dropped, cutting_columns)
        self._starts, earlier, later = map(np.concatenate, zip(*parts, strict=True))
        lengths = np.diff(self._starts, append=len(reader))
        # Each segment points to the one before it. Doubling those jumps finds each run's first segment in few passes.
        first, before = np.arange(len(lengths)), np.zeros(len(lengths), np.int64)
        first[self._segment(later)], before[self._segment(later)] = (
            self._segment(earlier),
            lengths[self._segment(earlier)],
        )
        while (first[first] != first).any():
            first, before = first[first], before + before[first]
        bounds = offsets(np.bincount(first, lengths, len(lengths)).astype(np.int64))
        self._low, self._high, self._positions = bounds[first], bounds[first + 1], bounds[first] + before
        order = np.argsort(self._positions)
        self._sorted_positions, self._shifts = self._positions[order], (self._starts - self._positions)[order]

    def _segment(self, rows: Rows) -> Rows:
        return self._starts.searchsorted(rows, "right") - 1

    def around(self, rows: Rows, distances: Rows) -> tuple[Rows, Mask]:
        """By row and distance, the row that many steps on, or else its run's edge; and where it is the latter."""
        own = self._segment(rows)[:, None]
        wanted = self._positions[own] + rows[:, None] - self._starts[own] + distances
        found = wanted.clip(self._low[own], self._high[own] - 1)
        return found + self._shifts[self._sorted_positions.searchsorted(found, "right") - 1], found != wanted


def _segments(reader: RowReader, dropped: Collection[Any], cutting_columns: list[str]) -> Iterator[tuple[Rows, ...]]:
    """For each chunk, the rows that begin a segment, and the earlier and later row of each link between segments."""
    table, schema, joiner = reader.table, None, Joiner()
    name, reused, broken = table.files[0].metadata.table, IdSet(()), 0
    parts = scan(table.chunks, to_read([], table.names()), decode)
    for (start, chunk), columns in zip(table.numbered(), parts, strict=True):
        if schema is None:
            schema = Schema(
                title(name), columns, [], table.layout, RowSource(table.has_evolved, cutting_columns=cutting_columns)
            )
            schema.require_links("a window")
            reused = IdSet(steps.reused_ids(tally(name, table, lambda *_: None)).tolist())
        rows = np.arange(start, start + chunk.rows)
        placed, episodes, agents, t = schema.places(columns)
        if reused:
            # Writers may share an id, so each one's steps then count as another agent's.
            runs = np.where(reused.matches(episodes), columns[RUN_ID][placed], 0)
            agents = runs if agents is None else objects(zip(agents.tolist(), runs.tolist(), strict=True), len(runs))
        earlier, later = joiner.join(rows[placed], episodes, agents, t, steps.ends(columns, chunk.rows).ended[placed])
        if schema.is_in_order:
            differs = _differs(reader, earlier, later)
            # Nothing shows where an episode has lost the steps that its writer dropped.
            is_cut = differs | IdSet(dropped).matches(columns[EPISODE][later - start])
            earlier, later, broken = earlier[~is_cut], later[~is_cut], broken + int(differs.sum())
        is_next = later == earlier + 1
        yield np.setdiff1d(rows, later[is_next], assume_unique=True), earlier[~is_next], later[~is_next]
    if broken:
        warn_of_breaks(title(name), broken)
    elif schema and schema.is_in_order and _lacks_rows(table):
        warn(f"{title(name)} has no {STEP!r} to go by, and its files lack some rows, so a window may pass over a hole")


def _lacks_rows(table: Table) -> bool:
    """Whether rows between others have been dropped or lost."""
    present = RowSet()
    for file in table.files:
        for span in file.metadata.ranges:
            present.add(file.table_id, span)
    return any(len(edges) > 2 for edges in present.edges.values())


def _differs(reader: RowReader, earlier: Rows, later: Rows) -> Mask:
    """With no `t`, a missing step shows only in the observations. Images are not read for that."""
    named, result = selection.named(reader.table.layout), np.zeros(len(earlier), bool)
    twins = {
        at.name: twin.name
        for at in layouts.tree_leaves(reader.table.layout)
        if isinstance(at.node, Array) and not at.node.cell
        if (twin := named.get(obs_twin(at.name) or "")) and twin.node == at.node
    }
    if twins and len(earlier):
        reached = reader.take(earlier, [*twins, *filter(reader.table.has, [NEW_OBS_MISSING])])
        seen = reader.take(later, list(twins.values()))
        result = observations_differ(tuple(reached[name] for name in twins), tuple(seen.values()), len(earlier))
        result &= ~steps.any_set(reached, [NEW_OBS_MISSING], len(earlier))
    return result
