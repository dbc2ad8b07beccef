"""One round of an encoder's work on the worker threads: a row group, and more of them while whole ones wait.

Threads read groups one after the other, encode them side by side, and add them in the order of reading.
"""

import dataclasses
import threading
from collections.abc import Callable
from time import monotonic

from rolloutd.output.file import EncodedGroup, OpenFile
from rolloutd.server.commit.tail import Cursor
from rolloutd.server.publish.row_groups import GroupBounds, PendingGroup, RowGroupReader

# A round takes up no more groups after this time. Short rounds wait often for the loop, and long ones keep the
# threads from other tables.
_SECONDS = 0.1


class ParallelEncode:
    """Any number of threads call `work`. `available` is the size of the rows before `stop`.

    `allowance` tells how many more bytes the spool has for the file, and `on_growth` is told those that it takes.
    """

    def __init__(
        self,
        reader: RowGroupReader,
        file: OpenFile,
        cursor: Cursor,
        stop: int,
        available: int,
        allowance: Callable[[], int],
        on_growth: Callable[[int], None],
    ) -> None:
        self._allowance = allowance
        self._on_growth = on_growth
        self._reader = reader
        self._file = file
        self._bounds = GroupBounds(
            file.layout, stop, file.log, file.rows_left, file.group_bytes, file.is_sparse, file.keeps_pages
        )
        self._available = available
        self._deadline = 0.0
        self._reading = threading.Lock()
        self._sum = PendingGroup([], cursor)
        self._is_over = False
        # These are the sizes of the groups that were read, and the number that were added. `_adding` guards the file.
        self._sizes: list[int] = []
        self._added = 0
        self._adding = threading.Condition()
        self._error: BaseException | None = None

    def work(self) -> None:
        """An error ends the round for all its threads, and `result` raises it."""
        try:
            while taken := self._take():
                number, group = taken
                self._add(number, self._file.encode(group.pieces) if group.pieces else None)
        except BaseException as error:  # noqa: BLE001
            with self._adding:
                self._error = self._error or error
                self._adding.notify_all()

    def result(self) -> PendingGroup:
        """The sum of the groups, without their pieces, once all threads are done."""
        try:
            if self._error:
                raise self._error
        finally:
            # Its traceback leads back here, and would keep the groups until the next collection of cycles.
            self._error = None
        return self._sum

    def _take(self) -> tuple[int, PendingGroup] | None:
        with self._reading:
            allowance = self._allowance()
            if not allowance or (self._sizes and not self._may_take_more(allowance)):
                return None
            self._deadline = self._deadline or monotonic() + _SECONDS
            bounds = dataclasses.replace(self._bounds, size=min(self._file.group_bytes, allowance))
            group = self._reader.read(self._sum.cursor, bounds)
            rows = bounds.rows - sum(piece.batch.rows for piece in group.pieces)
            self._bounds = dataclasses.replace(
                bounds, rows=rows, log=group.pieces[0].log if group.pieces else bounds.log
            )
            self._sum = PendingGroup([], group.cursor, self._sum.size + group.size, group.ends_file)
            self._is_over = rows <= 0 or group.ends_file or group.cursor.row >= bounds.stop
            self._sizes.append(group.size)
            return len(self._sizes) - 1, group

    def _may_take_more(self, allowance: int) -> bool:
        file = self._file
        with self._adding:
            unadded = self._sizes[self._added :]
            # Close to the size limit, a group's bounds depend on the encoded size of the one before it.
            has_room = not file.is_full and (not unadded or file.has_room_beyond(sum(unadded)))
            has_room &= allowance > sum(unadded)
            is_whole = self._available - self._sum.size >= file.group_bytes
        return has_room and is_whole and not (self._is_over or self._error) and monotonic() < self._deadline

    def _add(self, number: int, encoded: EncodedGroup | None) -> None:
        with self._adding:
            self._adding.wait_for(lambda: self._added == number or self._error)
            if encoded and not self._error:
                size = self._file.size
                self._file.add(encoded)
                self._on_growth(self._file.size - size)
            self._added += 1
            self._adding.notify_all()
