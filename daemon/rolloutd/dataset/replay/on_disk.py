"""The columns that a replay leaves in their files, and reads at each draw."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from rolloutd.columns import selection, steps
from rolloutd.columns.layout import Array, Layout, Struct, leaves
from rolloutd.dataset import taking
from rolloutd.dataset.files import Chunk, DataFile, warn
from rolloutd.dataset.following import Follower
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.readers import Readers
from rolloutd.dataset.relocation import RowIndex
from rolloutd.dataset.replay.leaves import is_large
from rolloutd.dataset.replay.origins import Origins
from rolloutd.dataset.replay.schema import is_bookkeeping
from rolloutd.dataset.replay.slots import Slots
from rolloutd.dataset.table import listed
from rolloutd.errors import UsageError
from rolloutd.names import shorten
from rolloutd.table.location import DroppedRowsError


def parse(on_disk: Any) -> bool | list[str]:
    if isinstance(on_disk, bool):
        return on_disk
    if not (isinstance(on_disk, Sequence) and all(isinstance(name, str) for name in on_disk)):
        raise UsageError(f"on_disk is True, False or the names of columns; got {shorten(on_disk)}")
    if needed := list(filter(is_bookkeeping, listed(on_disk))):
        raise UsageError(f"a replay needs {needed} in memory; leave those out of on_disk")
    return listed(on_disk)


def chosen(on_disk: bool | list[str], layout: Layout, columns: list[str]) -> list[str]:
    """Those of a table's `columns` that stay on disk. True stands for all that have an image or a long vector."""
    named = selection.named(layout)
    if isinstance(on_disk, list):
        # A part that a replay does not give by itself stays on disk with all of its column.
        related = {
            one: [n for n in columns if f"{n}.".startswith(f"{one}.") or one.startswith(f"{n}.")] for one in on_disk
        }
        if unknown := [one for one in on_disk if one not in named or not related[one]]:
            raise UsageError(f"on_disk has {shorten(unknown)}, and the replay's columns are {shorten(columns, 400)}")
        return [name for name in columns if any(name in own for own in related.values())]
    arrays = {name: [at.node for at in leaves(named[name].node) if isinstance(at.node, Array)] for name in columns}
    return [n for n in columns if not is_bookkeeping(n) and any(is_large(a.shape, a.nbytes) for a in arrays[n])]


class DiskRows:
    """Where one table's rows are. Live rows stay in memory until a file has them, or they are evicted."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._readers = Readers(taking.OPEN_FILES)
        self._index = RowIndex()
        self._files: set[DataFile] = set()
        # Each of these has the count of live rows that had been taken in with it.
        self._live: deque[tuple[DataFile, int]] = deque()
        self._live_rows = 0
        self._live_index: RowIndex | None = None
        # The index was made from these.
        self._layout: Layout | None = None
        self._seen: tuple[object, object] = None, None

    def add(self, chunk: Chunk) -> None:
        if chunk.file.live:
            self._live_rows += chunk.rows
            self._live.append((chunk.file, self._live_rows))
            while self._live[0][1] <= self._live_rows - self._capacity:
                self._live.popleft()
            self._live_index = None

    def follow(self, follower: Follower, module: str, layout: Layout, origins: Origins, held: Any) -> Slots:
        """Take note of new files. Returns the slots whose rows upkeep has dropped, among those that `held` gives."""
        catalog, (files, records), lost = follower.arrivals.catalog, self._seen, np.empty(0, np.int64)
        if catalog.files is files and catalog.records is records and layout == self._layout:
            return lost
        if catalog.records is not records or layout != self._layout:
            self._readers.close()
            self._index, self._files = RowIndex(), set()
            if len(lost := origins.among(held(), catalog.records.dropped)):
                warn(f"{len(lost):,} samples have been dropped from {catalog.sources[0]}, and leave the replay")
        self._seen, self._layout = (catalog.files, catalog.records), layout
        new = [file for file in follower.found(module).files if file not in self._files]
        self._files.update(new)
        self._index.add(chunk for file in new for chunk in self._viewed(file).chunks())
        is_published = self._index.rows.has
        self._live = deque(pair for pair in self._live if not is_published(pair[0].table_id, pair[0].metadata.ranges))
        self._live_index = None
        return lost

    def _viewed(self, file: DataFile) -> DataFile:
        assert self._layout is not None
        return file.read_as(Struct(self._layout.fields[:-2]))

    def take(self, origins: Origins, slots: Slots, columns: list[str]) -> Columns:
        if self._live_index is None:
            self._live_index = RowIndex()
            self._live_index.add(chunk for file, _ in self._live for chunk in self._viewed(file).chunks())
        logs, chunks = list(origins.logs), list[Chunk]()
        numbers, rows = np.empty((2, len(slots)), np.int64)
        order, starts = steps.group(origins.log[slots])
        for own in np.split(order, starts[1:]):
            table, log = logs[origins.log[slots[own[0]]]]
            for index in (self._index, self._live_index):
                found, positions = index.locate(table, log, origins.row[slots[own]])
                distinct, repeats = np.unique(found[found >= 0], return_inverse=True)
                numbers[own[found >= 0]], rows[own[found >= 0]] = len(chunks) + repeats, positions[found >= 0]
                chunks += [index.chunks[number] for number in distinct]
                own = own[found < 0]
            if len(own):
                raise DroppedRowsError(f"{len(own)} samples of the replay are in no file any more; make it anew")
        return taking.take(self._readers, chunks, numbers, rows, columns)
