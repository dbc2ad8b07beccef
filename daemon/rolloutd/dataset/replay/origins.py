"""Which row of the dataset each slot holds."""

import numpy as np
from numpy.typing import NDArray

from rolloutd.dataset.files import Chunk
from rolloutd.dataset.replay.slots import NONE, Slots, grown
from rolloutd.table.rows import RowSet


class Origins:
    """A row is known by its table, its log and its number. `logs` numbers the pairs of the first two."""

    def __init__(self) -> None:
        self.logs: dict[tuple[str, str], int] = {}
        self.log: NDArray[np.int32] = np.empty(0, np.int32)
        self.row: NDArray[np.int64] = np.empty(0, np.int64)

    def grow(self, size: int) -> None:
        self.log, self.row = grown(self.log, size, NONE), grown(self.row, size, NONE)

    def put(self, slots: Slots, chunk: Chunk) -> None:
        """The slots get the last rows of the chunk."""
        logs, rows = self.number(chunk)
        self.log[slots], self.row[slots] = logs[-len(slots) :], rows[-len(slots) :]

    def number(self, chunk: Chunk) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The log's number and the row's number for each of the chunk's rows."""
        logs, rows = zip(*chunk.identities(), strict=True)
        numbers = [self.logs.setdefault((chunk.file.table_id, log), len(self.logs)) for log in logs]
        return np.repeat(np.array(numbers, np.int32), list(map(len, rows))), np.concatenate(rows)

    def among(self, slots: Slots, rows: RowSet) -> Slots:
        """Those of the slots whose row is in the set."""
        found = np.zeros(len(slots), bool)
        for (table, log), number in self.logs.items() if rows.edges else ():
            own = self.log[slots] == number
            found[own] = rows.matches(table, log, self.row[slots[own]])
        return slots.compress(found)
