"""A table's encoder: it turns acknowledged rows into staged files, and decides where each one is cut."""

import contextlib
import errno
import math
import os
import secrets
from dataclasses import dataclass
from functools import partial
from time import monotonic

import anyio
from msgspec.structs import replace

from rolloutd.columns.layout import Layout, merge
from rolloutd.config import Output
from rolloutd.disk import NO_ROOM
from rolloutd.errors import SpoolError
from rolloutd.formats.json_lines import TooLargeForJson
from rolloutd.formats.registry import PARQUET, format_for
from rolloutd.output.file import ROW_GROUP_BYTES, OpenFile, StagedFile, is_sparse, keeps_pages
from rolloutd.server.commit import payloads
from rolloutd.server.commit.entries import Cut, TableState
from rolloutd.server.commit.payloads import IncomingBatch
from rolloutd.server.commit.tail import Cursor, LogTail
from rolloutd.server.context import StreamContext
from rolloutd.server.publish.parallel import ParallelEncode
from rolloutd.server.publish.row_groups import BATCH_OVERHEAD, PendingGroup, RowGroupReader
from rolloutd.server.shared import in_thread
from rolloutd.server.waiting import Signal
from rolloutd.spool.log import START

_LEAST_FILE_SIZE = 64 << 10
_UNLIMITED = 1 << 62
# Other programs free room without telling us, so an encoder that waits for some looks this often.
_ROOM_SECONDS = 1.0


@dataclass(frozen=True)
class Finished:
    """The rows before `stop` are encoded. `file` is None if damage took them all. `cut` is set if it is logged."""

    file: StagedFile | None
    stop: int
    cut: Cut | None


class FileEncoder:
    """It keeps three row numbers, `cut <= encoded <= acknowledged`, of which only the last is durable."""

    def __init__(self, name: str, state: TableState, context: StreamContext, tail: LogTail) -> None:
        self.name = name
        self._state = state
        self.acknowledged = state.next_row
        self._context = context
        self._tail = tail
        self._shared = context.shared
        self._quota = context.quota
        self._reader = RowGroupReader(tail, name, state, context.shared.cache)
        self._size_limit = context.output.max_file_size
        # Only getting further than any earlier attempt is progress, or a shutdown would wait on retries for ever.
        self._furthest_row = 0
        self._needs_parquet = False
        # Whether the file of a recovered cut has found no room, and so may end before the cut does.
        self._may_split = False
        self._unencoded_size = 0
        self._opened_at: float | None = None
        # A file is cut as soon as it reaches either of these rows. Its age sets the first, and a request the second.
        self._aged, self.requested = 0, state.next_row
        self._wake = Signal()
        self._encoded = self._cut = Cursor(state.published, START)
        self._recovered_cut, self._last_file = state.cut, state.last_file
        tail.follow(name, self._cut, has_rows=state.next_row > state.published)

    def rewind(self, row: int, cut: Cut | None, last_file: str | None) -> None:
        """Start from what is on disk, and make the files anew. The first is `cut`'s, if there is one."""
        self.requested = max(self.requested, self._encoded.row)
        self._encoded = self._cut = Cursor(row, START)
        self._recovered_cut, self._last_file, self._may_split = cut, last_file, False

    def request_cut(self) -> None:
        self.requested = self.acknowledged
        self._wake.notify()

    def reconfigure(self) -> None:
        """A file that has rows keeps its settings, except for `max_file_age`."""
        self._size_limit = self._context.output.max_file_size
        self._wake.notify()

    def stored(self, batch: IncomingBatch) -> None:
        assert batch.position is not None
        self._tail.add(self.name, batch.position)
        self.acknowledged += batch.message.rows
        output = self._context.output
        size = payloads.encoded_size(batch.entry(0), batch.layout, is_sparse(batch.layout, output), keeps_pages(output))
        self._unencoded_size += size + BATCH_OVERHEAD
        if self._opened_at is None:
            self._opened_at = monotonic()
        self._wake.notify()

    async def next_file(self) -> Finished:
        """If this raises, nothing is left of the file, and the next call begins it anew."""
        async with self._quota.total.whole_file if self._must_be_whole else contextlib.nullcontext():
            try:
                return self._close(await self._encode_file())
            except FileNotFoundError:
                await in_thread(self._shared.syncs, self._shared.spool.restore)
                raise
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
                self._quota.total.found_no_room()
                raise SpoolError(f"the spool's disk is full ({error.strerror}: {self._shared.spool.path})") from error

    @property
    def _must_be_whole(self) -> bool:
        return self._recovered_cut is not None and not self._may_split

    async def _encode_file(self) -> StagedFile | None:
        cut = self._recovered_cut
        path = os.path.join(self._shared.spool.staging, f"{self._shared.spool.log_id}-{secrets.token_hex(8)}.tmp")
        file, output = self._open(path, cut), self._context.output
        try:
            while True:
                if not await self._until_work(file, output):
                    file, output = self._open(path, cut), self._context.output
                    continue
                stop = cut.stop if cut else self.acknowledged
                if self._encoded.row < stop and not await self._until_room(file):
                    break
                group = await self._add_groups(file, stop)
                self._advance(group)
                if self._is_complete(file, group):
                    break
            if not file.rows:
                return None
            spaces, evolves = self._state.spaces, self._state.evolved is not None
            finish = partial(file.finish, self._context.stream, self.name, spaces, self._last_file, evolves)
            staged = await self._shared.encoders.run(finish)
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in (*NO_ROOM, errno.EFBIG):
                # A smaller file may fit, and publishing it makes room.
                self._size_limit = min(self._size_limit, max(file.size // 2, _LEAST_FILE_SIZE))
                self._may_split = True
            if isinstance(error, TooLargeForJson):
                # These rows are acknowledged and cannot be refused, so this one file is written as Parquet.
                self._needs_parquet = True
            self._encoded = self._cut
            self.requested = self.acknowledged
            await self._discard(file)
            raise
        self._quota.stage(staged.size - file.size)
        return staged

    def _open(self, path: str, cut: Cut | None) -> OpenFile:
        return OpenFile(path, self._layout(cut), self._output(cut), self.name)

    def _layout(self, cut: Cut | None) -> Layout:
        """The next file's layout, in its folder's order. The file ends before the first batch that it does not hold."""
        layout = self._state.unpack(cut.layout) if cut else self._state.current
        order = self._context.destination.orders.get(self.name)
        return merge(order, layout, evolve=True) if order else layout

    async def _discard(self, file: OpenFile) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await self._shared.encoders.run(file.discard)
                await self._shared.measure_disk()
        finally:
            self._quota.stage(-file.size)
            self._quota.total.released.notify()

    def _output(self, cut: Cut | None) -> Output:
        """The next file's settings. A logged cut fixes its rows and its format, whatever the settings say by now."""
        output = self._context.output
        if cut is not None:
            size = _UNLIMITED if self._must_be_whole else self._size_limit
            return replace(output, format=cut.format, max_num_samples_per_file=_UNLIMITED, max_file_size=size)
        file_format = PARQUET if self._needs_parquet else format_for(output.format, self.name, self._state.current)
        return replace(output, format=file_format.name, max_file_size=self._size_limit)

    def _allowance(self, file: OpenFile) -> int:
        return _UNLIMITED if self._must_be_whole and file.rows else self._quota.staging_allowance()

    async def _until_room(self, file: OpenFile) -> bool:
        """Wait for room to stage more. Returns False if only cutting this file can make room."""
        quota = self._quota
        while True:
            if quota.total.is_stale:
                await self._shared.measure_disk()
            if self._allowance(file):
                return True
            quota.total.cut_larger("staged_bytes")
            if not quota.leaving_files:
                if file.rows:
                    return False
                quota.cut_early()
            await quota.total.released.wait(_ROOM_SECONDS)

    async def _until_work(self, file: OpenFile, output: Output) -> bool:
        """Wait for rows to encode. Returns False if the file is still empty when `output` or its layout is outdated."""
        while file.rows or (output is self._context.output and file.layout == self._layout(self._recovered_cut)):
            deadline = math.inf if self._opened_at is None else self._opened_at + self._context.output.max_file_age
            if monotonic() >= deadline:
                self._aged = self._aged or self.acknowledged
            fills = self.acknowledged - self._encoded.row >= file.rows_left
            if fills or self._unencoded_size >= file.group_bytes or self._due_row() is not None:
                return True
            await self._wake.wait(deadline - monotonic())
        return False

    def _due_row(self) -> int | None:
        return min((row for row in (self.requested, self._aged) if row > self._cut.row), default=None)

    async def _add_groups(self, file: OpenFile, stop: int) -> PendingGroup:
        """Encode the next row groups, with one thread for each whole group as far as threads are idle."""
        pool, size = self._shared.encoders, self._unencoded_size
        encode = ParallelEncode(
            self._reader, file, self._encoded, stop, size, partial(self._allowance, file), self._quota.stage
        )
        async with anyio.create_task_group() as tasks:
            for _ in range(max(1, min(pool.idle, size // ROW_GROUP_BYTES))):
                tasks.start_soon(pool.run, encode.work)
        return encode.result()

    def _advance(self, group: PendingGroup) -> None:
        self._encoded = group.cursor
        is_caught_up = self._encoded.row == self.acknowledged
        self._unencoded_size = 0 if is_caught_up else max(0, self._unencoded_size - group.size)
        if self._encoded.row > self._furthest_row:
            self._furthest_row = self._encoded.row
            self._shared.progress()

    def _is_complete(self, file: OpenFile, group: PendingGroup) -> bool:
        if self._recovered_cut is not None:
            return self._encoded.row >= self._recovered_cut.stop or (self._may_split and file.is_full)
        due = self._due_row()
        return file.is_full or group.ends_file or (due is not None and self._encoded.row >= due)

    def _close(self, staged: StagedFile | None) -> Finished:
        finished = Finished(staged, self._encoded.row, self._recovered_cut)
        if staged:
            self._last_file = staged.name
        self._size_limit = min(self._size_limit * 5 // 4, self._context.output.max_file_size)
        self._cut, self._recovered_cut, self._aged = self._encoded, None, 0
        self._needs_parquet = self._may_split = False
        self._opened_at = monotonic() if self._cut.row < self.acknowledged else None
        return finished
