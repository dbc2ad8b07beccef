"""`Holdings`: a replay's buffers, and how rows get into them and leave them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rolloutd.columns import selection
from rolloutd.columns.decode import select
from rolloutd.columns.layout import RUN_ID, Json, Layout, Optional
from rolloutd.dataset.episodes import warn_of_flags
from rolloutd.dataset.files import Chunk, warn
from rolloutd.dataset.following import Follower, Part
from rolloutd.dataset.modules import title
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.replay.buffer import Buffer
from rolloutd.dataset.replay.feed import ONLY, source_of
from rolloutd.dataset.replay.on_disk import DiskRows
from rolloutd.dataset.replay.schema import Schema
from rolloutd.dataset.replay.staleness import Staleness
from rolloutd.dataset.replay.state import SavedBuffer
from rolloutd.errors import UnavailableError
from rolloutd.table.rows import RowSet


class Holdings:
    """`inserted` counts the samples that have been taken in, and `too_stale` those that were stale when they came."""

    def __init__(
        self,
        capacity: int | None,
        alpha: float | None,
        columns: list[str] | None,
        bounds: Sequence[Staleness] = (),
        is_live: bool = False,
    ) -> None:
        self.capacity, self.alpha, self.bounds = capacity, alpha, bounds
        self._columns, self._is_live = columns, is_live
        self.buffers: dict[str, Buffer] = {}
        self.inserted = self.too_stale = 0
        # These tables were restored with no sample, so their ids go on from the saved ones once a row comes.
        self._awaited: dict[str, SavedBuffer] = {}

    @property
    def wanted(self) -> list[str] | None:
        return None if self._columns is None else [*self._columns, *(bound.column for bound in self.bounds)]

    def add(self, part: Part, follower: Follower) -> None:
        columns = part.decoded()
        values = [bound.values(columns, title(part.module or ONLY)) for bound in self.bounds]
        buffer, chunk = self._buffer_for(part, columns, follower), part.chunk
        if values and not (fresh := np.all(list(map(Staleness.may_enter, self.bounds, values)), axis=0)).all():
            self.too_stale += len(fresh) - int(fresh.sum())
            if not fresh.any():
                return
            columns, chunk, values = select(columns, fresh), chunk.narrowed(fresh), [own[fresh] for own in values]
        first = buffer.added
        _note_place(buffer, chunk)
        buffer.add(columns, chunk)
        for bound, own in zip(self.bounds, values, strict=True):
            bound.add(buffer, np.arange(first, buffer.added), own[first - buffer.added :])
        self.inserted += len(columns[RUN_ID])

    def _buffer_for(self, part: Part, example: Columns, follower: Follower) -> Buffer:
        name = part.module or ONLY
        if name in self.buffers and part.layout == self.buffers[name].schema.layout:
            return self.buffers[name]
        schema = Schema(title(name), example, self._columns, part.layout, source_of(follower, name), part.left)
        if name in self.buffers:
            old = self.buffers[name].schema.layout or follower.first_layout(name)
            _change(self.buffers[name], schema, example, old, part.layout)
        else:
            warn_of_flags(name, example)
            buffer = Buffer(schema, example, self.capacity, self.alpha, self._is_live)
            if saved := self._awaited.pop(name, None):
                saved.begin(buffer, example)
                saved.finish(buffer)
            self.buffers = dict(sorted((self.buffers | {name: buffer}).items()))
        return self.buffers[name]

    def follow_files(self, follower: Follower) -> bool:
        """Learn where the columns on disk are by now. Returns whether upkeep has dropped samples that were held."""
        has_lost = False
        for name, buffer in self.buffers.items():
            if buffer.disk and buffer.schema.layout:
                has_lost |= buffer.remove(
                    buffer.disk.follow(follower, name, buffer.schema.layout, buffer.origins, buffer.held)
                )
        return has_lost

    def restore(self, saved: Mapping[str, SavedBuffer], follower: Follower) -> None:
        """`follower` gives the rows that were held, and no others."""
        for part in follower.present():
            columns, name = part.decoded(), part.module or ONLY
            is_first = name not in self.buffers
            buffer = self._buffer_for(part, columns, follower)
            if is_first:
                saved[name].begin(buffer, columns)
            _note_place(buffer, part.chunk)
            slots = saved[name].put(buffer, columns, part.chunk)
            for bound in self.bounds:
                bound.add(buffer, buffer.ids[slots], bound.values(columns, title(name)))
        for name, buffer in self.buffers.items():
            saved[name].finish(buffer)
        self._awaited = {name: each for name, each in saved.items() if name not in self.buffers}
        if lacking := sum(each.lacking for each in saved.values()):
            problem = f"{lacking:,} samples of the saved replay are not in the dataset"
            if self._is_live and (trouble := follower.arrivals.feeds.trouble):
                raise UnavailableError(f"{problem}, and may be with its daemon: {trouble}; start that, and try again")
            hint = "" if self._is_live else "; those that are not published yet come only with live=True"
            warn(f"{problem}, and are left out, so draws will differ{hint}")


def _note_place(buffer: Buffer, chunk: Chunk) -> None:
    if buffer.schema.on_disk:
        buffer.disk = buffer.disk or DiskRows(buffer.capacity)
        buffer.disk.add(chunk)


def rows_of(saved: Iterable[SavedBuffer]) -> RowSet:
    rows = RowSet()
    for each in saved:
        each.add_rows_to(rows)
    return rows


def _change(buffer: Buffer, schema: Schema, example: Columns, old: Layout, new: Layout) -> None:
    """The table has evolved, so the samples that are held take its new layout."""
    nodes = selection.picked(old, buffer.schema.given).nodes()
    was_plain = [column for column in buffer.schema.given if not isinstance(nodes.get(column), Optional | Json)]
    if optional := list(filter(schema.is_optional, was_plain)):
        warn(
            f"the columns {optional} of {schema.where} have become optional, so batches now have them as arrays of "
            "objects, with None where a row lacks one; for plain arrays, make the replay of dataset.having(...)"
        )
    buffer.change(schema, example, old, new)
