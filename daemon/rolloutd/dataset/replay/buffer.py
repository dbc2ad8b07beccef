"""One table's newest samples.

Samples are numbered as they come, and that id modulo the capacity is their slot. The arrays grow until they
have `capacity` rows, and from then on each new sample replaces the oldest.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.columns import selection, steps
from rolloutd.columns.decode import select
from rolloutd.columns.layout import RUN_ID, Json, Layout
from rolloutd.columns.sparse import obs_twin
from rolloutd.columns.steps import EPISODE, NEW_OBS_MISSING, IdSet, as_ids
from rolloutd.dataset.files import Chunk
from rolloutd.dataset.filters import can_find_discards
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.replay.column import HeldColumn
from rolloutd.dataset.replay.links import Links
from rolloutd.dataset.replay.on_disk import DiskRows
from rolloutd.dataset.replay.origins import Origins
from rolloutd.dataset.replay.priorities import Priorities
from rolloutd.dataset.replay.reach import Reach
from rolloutd.dataset.replay.schema import Schema
from rolloutd.dataset.replay.slots import NONE, Slots, grown

_UNLIMITED = 1 << 62


class Buffer:
    """The arrays are meaningful in the first `used` slots. A sample that is removed keeps its slot, with no id."""

    # This is set once the schema leaves a column on disk.
    disk: DiskRows | None = None

    def __init__(
        self, schema: Schema, example: Columns, capacity: int | None, alpha: float | None, is_live: bool = False
    ) -> None:
        self.schema = schema
        self.capacity = capacity or _UNLIMITED
        self.added = 0
        self.columns = {name: HeldColumn(example[name]) for name in schema.stored}
        self.links = Links()
        self.priorities = None if alpha is None else Priorities(alpha)
        self.ids: NDArray[np.int64] = np.empty(0, np.int64)
        self.times_drawn: NDArray[np.int64] = np.empty(0, np.int64)
        self.ended: NDArray[np.bool_] = np.empty(0, bool)
        self.terminated: NDArray[np.bool_] = np.empty(0, bool)
        self._missing: NDArray[np.bool_] = np.empty(0, bool)
        self.origins = Origins()
        self._reach = Reach(self.capacity, is_live)
        # These slots have changed since `_reach` was brought up to date.
        self._touched: list[Slots] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_reach" not in state:  # Version 1 worked it out when it was needed, and kept no origins.
            self.origins, self._reach, self._touched = Origins(), Reach(self.capacity, False), [np.arange(self.used)]
            self.origins.grow(len(self.ids))
            self._reach.grow(len(self.ids))

    @property
    def used(self) -> int:
        return min(self.added, self.capacity)

    @property
    def missing(self) -> NDArray[np.bool_]:
        """The slots that were recorded with `new_obs_missing` set."""
        return self._missing

    def held(self) -> Slots:
        """The slots that hold a sample, oldest first."""
        slots: Slots = np.arange(self.added - self.used, self.added) % self.capacity
        return slots.compress(self.ids[slots] != NONE)

    @property
    def reach(self) -> Reach:
        """Bringing it up to date takes a time that depends only on what has changed."""
        if self._touched:
            links = self.links if self.schema.has_links else None
            slots = np.concatenate(self._touched)
            if links is not None:
                slots = np.concatenate([slots, links.before(slots)])
            slots = np.arange(self.used) if len(slots) > self.used // 4 else _distinct(slots)
            drawable = is_held = self.ids[slots] != NONE
            if self.schema.gives_new_obs:
                lacks = self.links.next[slots] == NONE if self.schema.derives_new_obs else self._missing[slots]
                drawable = is_held & (self.terminated[slots] | ~lacks)
            self._reach.update(slots, is_held, drawable, links, self.added)
            if self.priorities is not None:
                self.priorities.follow(self._reach, slots)
            self._touched = []
        return self._reach

    def change(self, schema: Schema, example: Columns, old: Layout, new: Layout) -> None:
        """Convert the samples from the layout `old` to `new`. They keep their ids, priorities and links."""
        before, after = (selection.picked(layout, schema.stored).nodes() for layout in (old, new))
        columns = {}
        for name in schema.stored:
            if name in self.columns and before[name] == after[name]:
                columns[name] = self.columns[name]
                continue
            columns[name] = HeldColumn(example[name])
            columns[name].grow(len(self.ids))
            # A JSON column changes only where it has stood in for a column that no file had yet.
            if name in self.columns and not isinstance(before[name], Json):
                columns[name].fill_from(self.columns[name], self.used, before[name], after[name])
            else:
                columns[name].put(np.arange(self.used), np.full(self.used, None))
        if not self.schema.has_steps and not (self.schema.is_in_order and schema.is_in_order):
            self.links = Links()
            self.links.grow(len(self.ids))
            self.links.add_alone(np.arange(self.used))
        self.schema, self.columns = schema, columns
        self.touch_all()

    def touch_all(self) -> None:
        self._touched = [np.arange(self.used)]

    def add(self, columns: Columns, chunk: Chunk) -> None:
        """Take the rows of `chunk`. Of more than the capacity, only the last are given ids."""
        if len(columns[RUN_ID]) > self.capacity:
            columns = select(columns, slice(-self.capacity, None))
        rows = len(columns[RUN_ID])
        ids = np.arange(self.added, self.added + rows)
        slots = ids % self.capacity
        self.make_room(min(self.added + rows, self.capacity))
        self._touched.append(slots)
        self.ids[slots], self.times_drawn[slots] = ids, 0
        self.origins.put(slots, chunk)
        if self.priorities is not None:
            self.priorities.add(slots)
        self.put_flags(slots, columns)
        self.put_columns(slots, columns, self._link(ids, slots, columns))
        self.added += rows

    def put_flags(self, slots: Slots, columns: Columns) -> None:
        ends = steps.ends(columns, len(slots))
        self.ended[slots], self.terminated[slots] = ends.ended, ends.terminated
        self._missing[slots] = steps.any_set(columns, [NEW_OBS_MISSING], len(slots))

    def _link(self, ids: NDArray[np.int64], slots: Slots, columns: Columns) -> tuple[Slots, Slots]:
        if not self.schema.has_links:
            # Each row probably follows the one before. Images are compared before they are shared.
            later = slots[ids > 0]
            return (later - 1) % self.capacity, later
        self._cut_out(slots[ids >= self.capacity])
        is_placed, episodes, agents, t = self.schema.places(columns)
        self.links.add_alone(slots[~is_placed])
        return self.links.add(slots[is_placed], episodes, agents, t, self.ended[slots[is_placed]])

    def unlink(self, slots: Slots) -> None:
        """End spans and windows at these rows."""
        self.links.cut_after(slots)
        self._touched.append(slots)

    def _cut_out(self, slots: Slots) -> None:
        self._touched.append(self.links.before(slots))
        self.links.cut_out(slots)

    def put_columns(self, slots: Slots, columns: Columns, pairs: tuple[Slots, Slots]) -> None:
        twins = {name: twin for name in self.columns if (twin := obs_twin(name)) in self.columns}
        for name, column in self.columns.items():
            if name not in twins:
                column.put(slots, columns[name])
        for name, twin in twins.items():
            self.columns[name].put_sharing(slots, columns[name], self.columns[twin], columns[twin], pairs)

    def take(self, names: Sequence[str], slots: Slots) -> Columns:
        held = {name: self.columns[name].take(slots) for name in names if name in self.columns}
        if len(held) == len(names):
            return held
        assert self.disk is not None
        return held | self.disk.take(self.origins, slots, [name for name in names if name not in held])

    def make_room(self, needed: int) -> None:
        if needed <= len(self.ids):
            return
        size = min(max(needed, len(self.ids) * 3 // 2), self.capacity)
        for part in (*self.columns.values(), self.links, self.priorities, self.origins, self._reach):
            if part is not None:
                part.grow(size)
        self.ended, self.terminated = grown(self.ended, size), grown(self.terminated, size)
        self._missing, self.times_drawn = grown(self._missing, size), grown(self.times_drawn, size)
        self.ids = grown(self.ids, size)

    def keys(self, name: str, slots: Slots) -> NDArray[Any]:
        """The values of one of the schema's `keys`."""
        return as_ids(self.columns[name].take(slots))

    def discard(self, episodes: IdSet) -> bool:
        """Returns whether any of them was here."""
        if not can_find_discards(episodes, self.schema.id_kinds, self.schema.where):
            return False
        slots = self.held()
        return self.remove(slots[episodes.matches(self.keys(EPISODE, slots))])

    def remove(self, slots: Slots) -> bool:
        """Returns whether there were any."""
        if len(slots):
            self._touched.append(slots)
            self.ids[slots] = NONE
            if self.schema.has_links:
                self._cut_out(slots)
        return len(slots) > 0

    def find(self, ids: NDArray[np.int64]) -> tuple[Slots, NDArray[np.bool_]]:
        """The slots of the samples that are still held, and which of `ids` those are."""
        slots = ids % self.capacity
        is_held = self.ids[slots] == ids
        return slots[is_held], is_held


def _distinct(slots: Slots) -> Slots:
    """Slots mostly come in runs, which sort several times faster than `np.unique` hashes them."""
    slots = np.sort(slots, kind="stable")
    return slots.compress(np.diff(slots, prepend=NONE) != 0)
