"""Accepting connections, and ending those that are over."""

import contextlib
import errno
import resource
import socket
from collections.abc import Callable
from logging import getLogger
from time import monotonic

import anyio

from rolloutd.columns.layout import Array, Field, Optional, Ragged, Struct
from rolloutd.errors import LimitError
from rolloutd.formats.parquet import check_round_trip
from rolloutd.protocol import frames
from rolloutd.protocol.messages import Report
from rolloutd.server.intake.connection import Connection
from rolloutd.server.intake.wire import ClientSocket
from rolloutd.server.streams import Streams
from rolloutd.server.waiting import Signal, background_tasks

logger = getLogger(__name__)

# These shortages are temporary, and the waiting client stays in the socket's backlog meanwhile.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_SHORTAGE_PAUSE = 0.1
_SHORTAGE_REPEAT_SECONDS = 30.0
# The other descriptors are kept for the spool. Without them, every connection could wait for a segment to open.
_SHARE_OF_DESCRIPTORS = 0.5
_SWEEP_SECONDS = 0.5
# Past this many TCP clients without a token, the oldest is disconnected, so that they cannot crowd out the others.
_MAX_UNAUTHENTICATED = 128
# `accept` raises these for a connection that broke while it waited in the backlog.
_BROKEN = (errno.ECONNABORTED, errno.EPROTO, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)


def _load_lazy_modules() -> None:
    """pyarrow imports these at their first use, when there may be no descriptor to read them with."""
    check_round_trip(Struct((Field("example", Optional(Ragged(Array("float32", (2, 2))))),)))


class Listener:
    def __init__(self, sockets: list[socket.socket], streams: Streams, report: Callable[[], Report]) -> None:
        _load_lazy_modules()
        self._sockets = sockets
        self._streams = streams
        self._report = report
        self._connections: set[Connection] = set()
        self._unauthenticated: list[Connection] = []
        self._arrived = Signal()
        streams.shared.metrics.connections.set_function(lambda: len(self._connections))

    async def serve(self, stop: anyio.Event) -> None:
        """Serve until `stop`, and then until each connection has had its last acknowledgement."""
        async with anyio.create_task_group() as connections:
            async with background_tasks() as accepting:
                for sock in self._sockets:
                    accepting.start_soon(self._accept, sock, connections.start_soon)
                accepting.start_soon(self._end_abandoned)
                await stop.wait()
            # Refuse those who come now, so that they wait for the next daemon rather than for this one.
            for sock in self._sockets:
                sock.close()
            for connection in self._connections:
                connection.reading.cancel()

    async def _end_abandoned(self) -> None:
        """End connections whose clients have gone while they wait for something else, such as room in the spool.

        A socket with unread data is always readable, so this can only be polled for. Each gets one more round,
        to take in what its client sent before it went.
        """
        gone: set[Connection] = set()
        while True:
            if not self._connections:
                await self._arrived.wait()
            await anyio.sleep(_SWEEP_SECONDS)
            for connection in gone:
                connection.reading.cancel()
            gone = set(filter(Connection.is_abandoned, self._connections))

    async def _accept(self, listening: socket.socket, start: Callable[..., object]) -> None:
        warned_at = -_SHORTAGE_REPEAT_SECONDS
        while True:
            await anyio.wait_readable(listening)
            try:
                sock, address = listening.accept()
            except OSError as error:
                if error.errno in (errno.EAGAIN, *_BROKEN):
                    continue
                if error.errno not in _SHORTAGES:
                    raise
                if monotonic() - warned_at >= _SHORTAGE_REPEAT_SECONDS:
                    warned_at = monotonic()
                    logger.error("cannot accept connections for now: %s; raise the limit on open files", error)
                await anyio.sleep(_SHORTAGE_PAUSE)
                continue
            wire = ClientSocket(sock, address, self._streams.shared.stalled)
            if excess := self._past_limit():
                refusal = self._streams.shared.refusals.refuse(wire.client, excess, closing=True)
                with sock, contextlib.suppress(OSError):  # a client that has gone needs no answer
                    sock.send(frames.head(refusal))
            else:
                connection = Connection(wire, self._streams, self._report)
                self._connections.add(connection)
                self._arrived.notify()
                if connection.is_unauthenticated:
                    self._limit_unauthenticated(connection)
                start(self._run, connection, wire)

    def _limit_unauthenticated(self, connection: Connection) -> None:
        waiting = [other for other in self._unauthenticated if other.is_unauthenticated and other in self._connections]
        if len(waiting) >= min(_MAX_UNAUTHENTICATED, self._streams.shared.config.limits.max_connections / 4):
            waiting.pop(0).reading.cancel()
        self._unauthenticated = [*waiting, connection]

    def _past_limit(self) -> LimitError | None:
        count, (descriptors, _) = len(self._connections), resource.getrlimit(resource.RLIMIT_NOFILE)
        if count >= self._streams.shared.config.limits.max_connections:
            limit = "limits.max_connections"
        elif count >= descriptors * _SHARE_OF_DESCRIPTORS:
            limit = f"all that its limit of {descriptors} open files (RLIMIT_NOFILE) allows"
        else:
            return None
        return LimitError(
            f"the daemon has {count} connections, which is {limit}; close some writers, or raise the limit"
        )

    async def _run(self, connection: Connection, wire: ClientSocket) -> None:
        try:
            await connection.run()
        except Exception:
            logger.exception("a connection ended on an unexpected error; the others go on")
        finally:
            self._connections.discard(connection)
            wire.close()
