"""Sends a stream's synced batches to one subscriber, as the log has them.

A subscriber is only a position in the log, so it keeps no segment from being deleted and no writer waiting. If
segments go before it has had their rows, its connection is closed. It then reads the files, and subscribes again.
"""

import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, closing
from functools import partial
from logging import getLogger
from time import monotonic
from typing import NamedTuple, TypeVar

import anyio
from msgspec import Raw

from rolloutd import names
from rolloutd.config import redact_url
from rolloutd.formats.metadata import RowRange
from rolloutd.protocol import frames, messages
from rolloutd.server.commit.entries import Stored, layout_json
from rolloutd.server.feed import rights
from rolloutd.server.intake.access import Caller
from rolloutd.server.intake.budget import Claim
from rolloutd.server.intake.wire import ClientSocket, Disconnected
from rolloutd.server.shared import in_thread
from rolloutd.server.stream import Stream
from rolloutd.server.streams import Streams
from rolloutd.server.waiting import Signal
from rolloutd.spool.log import START, log_id_of
from rolloutd.spool.records import Position, Record
from rolloutd.table.rows import RowSet

logger = getLogger(__name__)

_T = TypeVar("_T")

# The log is read this many bytes at a time, and a batch that is passed over counts as a small one.
_READ_BYTES = 1 << 20
_SKIPPED_BYTES = 1 << 10
# A subscriber that is being sent rows has its right to them checked again this often.
_CHECK_SECONDS = 5.0
_LOOK_SECONDS = 10.0


class _Unsent(NamedTuple):
    """The last `size` bytes of a record's payload."""

    record: Record
    size: int


class Subscriber:
    """`writing` is the lock of the connection's socket."""

    def __init__(self, wire: ClientSocket, writing: anyio.Lock, streams: Streams, caller: Caller) -> None:
        self._wire = wire
        self._writing = writing
        self._streams = streams
        self._shared = streams.shared
        self._caller = caller
        self._name = ""
        self._table: str | None = None
        self._have = RowSet()
        self._stream: Stream | None = None
        # For each table, the row before which the subscriber needs nothing more.
        self._next: dict[str, int] = {}
        self._position = START
        self._unsent: _Unsent | None = None
        self._checked_at, self._checked_tables = -math.inf, 0
        self._reached = START
        self._moved = Signal()

    async def subscribe(self, request: messages.Subscribe) -> messages.Subscribed:
        """The labels that are not in files yet go first, as a reader of files has them before any row."""
        rights.check_token(self._caller)
        config = self._shared.config
        find = partial(rights.find_stream, config, request, [*self._streams.by_name, *self._streams.unrecovered])
        self._name, is_same = await self._look(find)
        self._table = request.table if request.table in (None, names.MAIN) else names.check_module(request.table)
        self._have = RowSet({key: sorted(set(edges)) for key, edges in request.have.items()})
        await self._check_rights()
        last_files = {}
        if stream := self._streams.by_name.get(self._name):
            self._attach(stream)
            tables = {name: stream.log.state.tables[name] for name in stream.tables if self._wants(name)}
            self._next = {name: stream.tables[name].published for name in tables}
            last_files = {name: table.last_file for name, table in tables.items() if table.last_file}
            if self._waiting(stream).get(names.LABELS):
                await self._send(stream, only=names.LABELS)
                self._position = START
        return messages.Subscribed(self._name, redact_url(rights.folder_of(config, self._name)), is_same, last_files)

    def _attach(self, stream: Stream) -> None:
        self._stream = stream
        stream.subscribers[self] = lambda: sum(n for table, n in self._waiting(stream).items() if table != names.LABELS)

    def detach(self) -> None:
        if self._stream:
            self._stream.subscribers.pop(self, None)

    def _wants(self, table: str) -> bool:
        return self._table in (None, table) or table == names.LABELS

    def _waiting(self, stream: Stream) -> dict[str, int]:
        """By table, the rows that are still to be sent. The metrics' thread calls this too."""
        tables = [table for table in list(stream.tables.values()) if self._wants(table.name)]
        return {table.name: max(table.acknowledged - self._next.get(table.name, 0), 0) for table in tables}

    async def run(self) -> None:
        """Send batches as they are synced. It ends only by raising."""
        while self._name not in self._streams.by_name:
            await self._streams.changed.wait()
        if self._stream is None:
            self._attach(self._streams.by_name[self._name])
        while (stream := self._stream) and self._streams.by_name.get(self._name) is stream:
            if any(self._waiting(stream).values()) and self._reached < stream.log.wal.end:
                self._reached = await self._send(stream)
                self._moved.notify()
            else:
                await stream.synced.wait(also=self._streams.changed)
        raise Disconnected  # the stream has been forgotten

    async def catch_up(self) -> None:
        """Return once all that is synced by now has been sent."""
        while self._name in self._streams.unrecovered:
            await self._streams.changed.wait()
        if stream := self._streams.by_name.get(self._name):
            end = stream.log.wal.end
            while self._reached < end and any(self._waiting(stream).values()):
                await self._moved.wait()

    async def _send(self, stream: Stream, only: str | None = None) -> Position:
        """Send what is synced by now, and return the position after that."""
        # The log's end moves before the loop hears of a commit, so it is past all of these rows.
        stops = {name: table.acknowledged for name, table in stream.tables.items() if only in (None, name)}
        end = stream.log.wal.end
        if len(stream.tables) != self._checked_tables or monotonic() - self._checked_at > _CHECK_SECONDS:
            await self._check_rights()
        claim = Claim(2 * _READ_BYTES, self._shared.feeds)
        try:
            async with self._writing, aclosing(self._parts(stream, end, only, claim)) as parts:
                await self._wire.write_claimed(parts, claim)
        finally:
            claim.release()
        for table, stop in stops.items():
            if self._wants(table):
                self._pass_to(stream, table, stop)
        return end

    async def _parts(
        self, stream: Stream, end: Position, only: str | None, claim: Claim
    ) -> AsyncGenerator[bytes, None]:
        while self._unsent or self._position < end:
            await claim.acquire()
            yield await in_thread(self._shared.feeding, partial(self._read, stream, end, only))
            claim.release()

    def _read(self, stream: Stream, end: Position, only: str | None) -> bytes:
        """The next bytes of frames. This blocks, and leaves no segment open."""
        if self._unsent:
            record, left = self._unsent
            data = stream.log.wal.read_bytes(record.position.segment, record.end - left, min(left, _READ_BYTES))
            if not data:
                raise self._fell_behind(stream)
            self._unsent = _Unsent(record, left - len(data)) if len(data) < left else None
            return data
        parts, size = [], 0
        with closing(stream.tail.since(self._position, end)) as batches:
            for reader, record, entry in batches:
                self._position, size = Position(record.position.segment, record.end), size + _SKIPPED_BYTES
                if only in (None, entry.table) and self._takes(stream, record, entry):
                    parts.append(frames.head(self._message(stream, record, entry), record.payload_size))
                    parts.append(reader.read(record.end - record.payload_size, min(record.payload_size, _READ_BYTES)))
                    size += len(parts[-2]) + len(parts[-1])
                    if left := record.payload_size - len(parts[-1]):
                        self._unsent = _Unsent(record, left)
                if size >= _READ_BYTES or self._unsent:
                    return b"".join(parts)
        self._position = end
        return b"".join(parts)

    def _takes(self, stream: Stream, record: Record, entry: Stored) -> bool:
        """Move past a batch, and tell whether the subscriber needs it."""
        rows = RowRange(log_id_of(record.position.segment), entry.first_row, entry.first_row + entry.rows)
        if not self._wants(entry.table) or rows.stop <= self._next.get(entry.table, 0):
            return False
        self._pass_to(stream, entry.table, rows.start)
        self._next[entry.table] = rows.stop
        return bool(self._have.missing(f"{self._name}:{entry.table}", rows))

    def _pass_to(self, stream: Stream, table: str, row: int) -> None:
        """The log has no more of the table's rows before `row`. Any that were not sent are published, or damaged."""
        if (sent := self._next.get(table, 0)) < row:
            if stream.log.state.tables[table].published > sent:
                raise self._fell_behind(stream)
            self._next[table] = row

    def _fell_behind(self, stream: Stream) -> Disconnected:
        stream.metrics.subscriber_overruns.inc()
        return Disconnected()

    def _message(self, stream: Stream, record: Record, entry: Stored) -> messages.Rows:
        table = stream.log.state.tables[entry.table]
        return messages.Rows(
            stream=self._name,
            table=entry.table,
            log=log_id_of(record.position.segment),
            first_row=entry.first_row,
            rows=entry.rows,
            written_at=entry.written_at,
            run=Raw(entry.run),
            layout=Raw(entry.layout or layout_json(table.layout)),
            table_layout=Raw(layout_json(table.evolved)),
            buffers=entry.buffers,
            checksum=record.payload_checksum,
            sparse=entry.sparse,
            codec=entry.codec,  # type: ignore[arg-type]
            delays=entry.delays,
            pages=entry.pages,
            frames=entry.frames,
        )

    async def _check_rights(self) -> None:
        stream = self._streams.by_name.get(self._name)
        tables = {name: stream.log.state.tables[name].last_file for name in stream.tables} if stream else {}
        wanted = {name: file for name, file in tables.items() if self._wants(name)} or {self._table or names.MAIN: None}
        check = partial(rights.check_reader, self._shared.config, self._caller, self._wire.groups(), self._name, wanted)
        await self._look(check)
        self._checked_at, self._checked_tables = monotonic(), len(tables)

    async def _look(self, work: Callable[[], _T]) -> _T:
        try:
            with anyio.fail_after(_LOOK_SECONDS):
                return await in_thread(self._shared.feed_checks, work, abandon=True)
        except TimeoutError:
            logger.warning("%s cannot subscribe, since an output path or the lookup of users hangs", self._wire.client)
            raise Disconnected from None
