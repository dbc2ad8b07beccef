"""A table's way out of the spool: one task encodes and cuts files, and another publishes them.

Rows move through four marks, `published <= cut <= encoded <= acknowledged`. Only the first and the
last are on disk; the others are found again by encoding again.
"""

import errno
import math
import os
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from logging import getLogger
from time import monotonic
from typing import TypeVar

import anyio
import msgspec
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from rolloutd import names
from rolloutd.config import Output, format_size, redact_url
from rolloutd.errors import Error
from rolloutd.output.destination import Destination, Redirected
from rolloutd.output.staging import OpenFile, StagedFile
from rolloutd.output.store import StagedFileError
from rolloutd.server import payloads
from rolloutd.server.backlog import BATCH_OVERHEAD, Backlog, Bounds, Cursor, Group
from rolloutd.server.ledger import Change, Cut, Published, TableState
from rolloutd.server.metrics import StreamMetrics
from rolloutd.server.payloads import Arrival
from rolloutd.server.shared import Shared, in_thread
from rolloutd.server.waiting import Signal, backoff
from rolloutd.spool.log import START, Log
from rolloutd.spool.records import Position

logger = getLogger(__name__)

_T = TypeVar("_T")

_LONGEST_PAUSE = 15.0
# Each turn costs a wait for the loop, and a long one keeps other tables from a thread.
_TURN_SECONDS = 0.05
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LEAST_FILE_SIZE = 64 << 10


@dataclass(frozen=True)
class Route:
    """What the tables of one stream have in common."""

    stream: str
    log: Log
    output: Output
    destination: Destination
    metrics: StreamMetrics
    shared: Shared
    record: Callable[[Change], Awaitable[None]]


@dataclass(frozen=True)
class _Finished:
    """The rows before `stop`. There is no file if damage took them all, and a cut if one outlived a restart."""

    file: StagedFile | None
    stop: int
    cut: Cut | None


class Table:
    def __init__(self, name: str, state: TableState, route: Route) -> None:
        self.name = name
        self.layout = state.layout
        self.spaces = state.spaces
        self.published = state.published
        self.acknowledged = state.next_row
        # Why each of the two tasks is stuck, while it is.
        self.troubles: dict[str, str] = {}
        self._route = route
        self._shared = route.shared
        self._title = names.title(route.stream, name)
        self._backlog = Backlog(route.log, name, state.layout, route.shared.cache)
        self._logged_cut, self._published_file = state.cut, state.last_file
        self._rewind()
        # Finished files that are not published yet.
        self._staged: list[StagedFile] = []
        self._size_limit = route.output.max_file_size
        # Only getting further than any earlier attempt is progress, or a shutdown would wait on retries for ever.
        self._furthest_row = self._furthest_byte = 0
        self._unencoded_weight = 0
        # Files are cut as soon as they reach `_requested`, and this row, which the open file's age sets.
        self._aged = 0
        self._opened_at: float | None = None
        self._wake = Signal()
        self._hurry = Signal()

    def stored(self, arrival: Arrival) -> None:
        self.acknowledged += arrival.message.rows
        self._unencoded_weight += payloads.weight(arrival.message, self.layout) + BATCH_OVERHEAD
        if self._opened_at is None:
            self._opened_at = monotonic()
        self._wake.notify()

    def request_cut(self) -> None:
        """Have every row that is acknowledged by now published, and try again at once what has failed."""
        self._requested = self.acknowledged
        self._wake.notify()
        self._hurry.notify()

    def cut_early(self) -> None:
        if self.published >= self._requested:
            self._requested = self.acknowledged
            self._wake.notify()

    async def run(self) -> None:
        for pause in backoff(_LONGEST_PAUSE):
            # With no buffer, a table has at most two staged files: one that is leaving and one behind it.
            send, receive = anyio.create_memory_object_stream[_Finished]()
            async with send, receive, anyio.create_task_group() as tasks:
                tasks.start_soon(self._encode_files, send)
                try:
                    await self._publish_files(receive)
                except StagedFileError as error:
                    self._route.metrics.publish_errors.add()
                    logger.error("%s: %s; encoding the file again", self._title, error)
                tasks.cancel_scope.cancel()
            for file in list(self._staged):
                await self._unstage(file)
            self._rewind()
            await self._hurry.wait(pause)

    def _rewind(self) -> None:
        """Start from what is on disk."""
        self._encoded = self._cut = Cursor(self.published, START)
        self._recovered_cut, self._last_file = self._logged_cut, self._published_file
        self._requested = self.acknowledged

    async def _encode_files(self, files: MemoryObjectSendStream[_Finished]) -> None:
        while True:
            await files.send(await self._persist("encode", self._encode_file))

    async def _encode_file(self) -> _Finished:
        cut = self._recovered_cut
        output = msgspec.structs.replace(self._route.output, max_file_size=self._size_limit)
        if cut is not None:
            output = msgspec.structs.replace(output, max_num_samples_per_file=1 << 62, max_file_size=1 << 62)
        path = os.path.join(self._shared.spool.staging, f"{self._shared.spool.log_id}-{secrets.token_hex(8)}.tmp")
        file = OpenFile(path, self.layout, output)
        counted = 0
        try:
            while True:
                await self._until_work(file)
                stop = cut.stop if cut else self.acknowledged
                turn = partial(self._add_groups, file, stop, self._route.log.end, self._unencoded_weight)
                group = await in_thread(self._shared.encoders, turn)
                self._shared.room.staged_bytes += file.size - counted
                counted = file.size
                self._advance(group)
                if self._is_complete(file, group):
                    break
            finish = partial(file.finish, self._route.stream, self.name, self.spaces, self._last_file)
            staged = await in_thread(self._shared.encoders, finish) if file.rows else None
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                # A smaller file may fit, and publishing it makes room.
                self._size_limit = min(self._size_limit, max(file.size // 2, _LEAST_FILE_SIZE))
            self._encoded = self._cut
            self._requested = self.acknowledged
            with anyio.CancelScope(shield=True):
                await in_thread(self._shared.encoders, file.discard)
            raise
        finally:
            self._shared.room.staged_bytes -= counted
        return self._close(staged)

    async def _until_work(self, file: OpenFile) -> None:
        while True:
            deadline = math.inf if self._opened_at is None else self._opened_at + self._route.output.max_file_age
            if monotonic() >= deadline:
                self._aged = self._aged or self.acknowledged
            fills = self.acknowledged - self._encoded.row >= file.rows_left
            if fills or self._unencoded_weight >= file.group_bytes or self._due_row() is not None:
                return
            await self._wake.wait(deadline - monotonic())

    def _due_row(self) -> int | None:
        return min((row for row in (self._requested, self._aged) if row > self._cut.row), default=None)

    def _add_groups(self, file: OpenFile, stop: int, end: Position, available: int) -> Group:
        """One turn in a worker thread: a row group, and more while whole ones wait. Gives the sum of them."""
        deadline = monotonic() + _TURN_SECONDS
        cursor, weight = self._encoded, 0
        while True:
            group = self._backlog.read(cursor, Bounds(stop, end, file.log, file.rows_left, file.group_bytes))
            if group.pieces:
                file.add(group.pieces)
            cursor, weight = group.cursor, weight + group.weight
            is_over = file.is_full or group.ends_log or cursor.row >= stop or monotonic() > deadline
            if is_over or available - weight < file.group_bytes:
                return Group([], cursor, weight, group.ends_log)

    def _advance(self, group: Group) -> None:
        self._encoded = group.cursor
        is_level = self._encoded.row == self.acknowledged
        self._unencoded_weight = 0 if is_level else max(0, self._unencoded_weight - group.weight)
        if self._encoded.row > self._furthest_row:
            self._furthest_row = self._encoded.row
            self._shared.progress()

    def _is_complete(self, file: OpenFile, group: Group) -> bool:
        if self._recovered_cut is not None:
            return self._encoded.row >= self._recovered_cut.stop
        due = self._due_row()
        return file.is_full or group.ends_log or (due is not None and self._encoded.row >= due)

    def _close(self, staged: StagedFile | None) -> _Finished:
        finished = _Finished(staged, self._encoded.row, self._recovered_cut)
        if staged:
            self._last_file = staged.name
            self._staged.append(staged)
            self._shared.room.staged_bytes += staged.size
        self._size_limit = min(self._size_limit * 5 // 4, self._route.output.max_file_size)
        self._cut, self._recovered_cut, self._aged = self._encoded, None, 0
        self._opened_at = monotonic() if self._cut.row < self.acknowledged else None
        return finished

    async def _publish_files(self, files: MemoryObjectReceiveStream[_Finished]) -> None:
        async for finished in files:
            if file := finished.file:
                await self._publish(file, finished.stop, finished.cut)
                self._published_file = file.name
            if lost := finished.stop - self.published - (file.metadata.rows if file else 0):
                self._route.metrics.lost_samples.add(lost)
                logger.error("%s: %d acknowledged rows are lost to damage in the spool", self._title, lost)
            await self._route.record(Published(self.name, finished.stop, self._published_file))
            self.published, self._logged_cut, self._furthest_byte = finished.stop, None, 0
            self._shared.progress()
            self._shared.published.notify()

    async def _publish(self, file: StagedFile, stop: int, cut: Cut | None) -> None:
        destination, digest = self._route.destination, file.metadata.digest
        if cut is None:
            choose = partial(destination.choose, file)
            url = await self._persist("publish", partial(self._upload, destination.root, choose))
            cut = self._logged_cut = Cut(self.name, stop, destination.root, url, self._route.output.format, digest)
            await self._route.record(cut)
        while True:
            put = partial(destination.publish, file, cut.root, cut.url, {cut.digest, digest}, self._uploaded)
            try:
                is_new = await self._persist("publish", partial(self._upload, cut.root, put))
                break
            except Redirected as redirected:
                cut = self._logged_cut = msgspec.structs.replace(cut, url=redirected.url, digest=digest)
                await self._route.record(cut)
        await self._unstage(file)
        self._count(file, cut.url, is_new)

    def _uploaded(self, size: int) -> None:
        if size > self._furthest_byte:
            self._furthest_byte = size
            self._shared.progress()

    async def _unstage(self, file: StagedFile) -> None:
        unlink = partial(self._shared.disk.unlink, file.path)
        await self._persist("delete", partial(in_thread, self._shared.syncs, unlink))
        self._staged.remove(file)
        self._shared.room.staged_bytes -= file.size

    async def _upload(self, root: str, work: Callable[[], _T]) -> _T:
        return await in_thread(self._shared.uploads[self._route.destination.place(root)], work, abandon=True)

    def _count(self, file: StagedFile, url: str, is_new: bool) -> None:
        rows, verb = file.metadata.rows, "published" if is_new else "had published"
        logger.info("%s %s (%d rows, %s)", verb, redact_url(url), rows, format_size(file.size))
        if self.name != names.LABELS:
            self._route.metrics.published_samples.add(rows)
            self._route.metrics.published_bytes.add(file.size)
            self._route.metrics.published_files.add()

    async def _persist(self, verb: str, attempt: Callable[[], Awaitable[_T]]) -> _T:
        """Try until it works. The rows are safe in the spool meanwhile, and other tables go on."""
        for pause in backoff(_LONGEST_PAUSE):
            try:
                result = await attempt()
            except (Redirected, StagedFileError):
                raise
            except Exception as error:
                self._route.metrics.publish_errors.add()
                trouble = f"cannot {verb} a file: {str(error) or type(error).__name__}"
                if trouble != self.troubles.get(verb):
                    is_bug = not isinstance(error, OSError | Error)
                    logger.error("%s: %s; trying again", self._title, trouble, exc_info=is_bug)
                self.troubles[verb] = trouble
                await self._hurry.wait(pause)
            else:
                if self.troubles.pop(verb, None):
                    logger.info("%s: can %s files again", self._title, verb)
                return result
        raise AssertionError("backoff has no end")
