"""A small HTTP server that slow clients cannot fill. A connection carries one request.

Anyone who can reach the port can open a connection, so their number is limited. A newcomer is never the one turned
away: it takes the place of the client that has kept the server waiting longest. Clients that are slow to ask and
clients that are slow to read have separate limits, so neither kind displaces the other.
"""

import asyncio
import contextlib
import http.client
import io
import re
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from email.message import Message
from http import HTTPStatus
from logging import getLogger

import anyio

from rolloutd.server.waiting import Signal

logger = getLogger(__name__)

_MAX_RECEIVING = 32
_MAX_ANSWERING = 32
# It holds all whose answers can be ready at the same moment, so that these do not displace each other.
_MAX_SENDING = _MAX_RECEIVING + _MAX_ANSWERING
_MAX_SENDING_BYTES = 64 << 20
_MAX_UNSENT_BYTES = 128 << 10
_MAX_REQUEST_BYTES = 64 << 10
# The time that a client has for its whole request, and for taking each part of the response.
_CLIENT_SECONDS = 5
_ACCEPT_PAUSE = 0.1
# Pythons that were built on old headers, such as conda's, lack the name of this Linux option.
_TCP_NOTSENT_LOWAT = 25

_END_OF_HEADERS = re.compile(rb"\n\r?\n")
_REQUEST_LINE = re.compile(rb"(\S+) (\S+) HTTP/1\.\d\r?\n")


@dataclass(frozen=True)
class HttpRequest:
    path: str
    query: str
    headers: Message


@dataclass(frozen=True, eq=False)
class HttpResponse:
    status: HTTPStatus
    headers: Sequence[tuple[str, str]]
    body: bytes

    @classmethod
    def text(cls, status: HTTPStatus, text: str) -> "HttpResponse":
        body = f"{text}\n".encode(errors="backslashreplace")
        return cls(status, [("Content-Type", "text/plain; charset=utf-8")], body)

    def head(self) -> bytes:
        fields = [f"{name}: {value}" for name, value in (*self.headers, ("Content-Length", len(self.body)))]
        return "\r\n".join([f"HTTP/1.0 {self.status.value} {self.status.phrase}", *fields, "", ""]).encode()


class _SlowClients:
    """The connections that wait for their clients, from the longest wait to the shortest."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._waits: dict[anyio.CancelScope, HttpResponse | None] = {}

    @contextlib.contextmanager
    def wait(self, holding: HttpResponse | None = None) -> Iterator[None]:
        """Raises `TimeoutError` if the client takes too long, or if its place is needed."""
        with anyio.move_on_after(_CLIENT_SECONDS) as scope:
            self._waits[scope] = holding
            while len(self._waits) > self._limit or self._holds_too_much():
                self.drop_slowest()
            try:
                yield
            finally:
                self._waits.pop(scope, None)
        if scope.cancelled_caught:
            raise TimeoutError

    def drop_slowest(self) -> None:
        if scope := next(iter(self._waits), None):
            del self._waits[scope]
            scope.cancel()

    def _holds_too_much(self) -> bool:
        """Two responses may be of any size, since Prometheus servers often come in pairs."""
        responses = {response for response in self._waits.values() if response}
        return len(responses) > 2 and sum(len(response.body) for response in responses) > _MAX_SENDING_BYTES


class HttpServer:
    def __init__(self, respond: Callable[[HttpRequest], Awaitable[HttpResponse]]) -> None:
        self._respond = respond
        self._receiving = _SlowClients(_MAX_RECEIVING)
        self._sending = _SlowClients(_MAX_SENDING)
        self._answering = 0
        self._answered = Signal()

    async def serve(self, listening: socket.socket) -> None:
        # The kernel holds a connection back until it has data, so a prompt request is there when it is accepted.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _CLIENT_SECONDS)
        # Without this, megabytes are copied into the kernel for each client that will never read them.
        listening.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
        async with anyio.create_task_group() as connections:
            while True:
                await anyio.wait_readable(listening)
                # These wait for the server, which is no reason to drop them. Newcomers wait in the kernel's queue.
                while self._answering >= _MAX_ANSWERING:
                    await self._answered.wait()
                try:
                    sock, _ = listening.accept()
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError as error:
                    # The process is out of descriptors or memory, and a slow client holds some of both.
                    logger.debug("cannot accept an HTTP connection for now: %s", error)
                    self._receiving.drop_slowest()
                    self._sending.drop_slowest()
                    await anyio.sleep(_ACCEPT_PAUSE)
                else:
                    connections.start_soon(self._serve_connection, sock)

    async def _serve_connection(self, sock: socket.socket) -> None:
        with sock:
            sock.setblocking(False)
            try:
                response = await self._answer(await self._receive(sock))
                await self._send(sock, response)
            except OSError:
                # The client is gone or too slow. A reset frees what the kernel still holds for it.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def _receive(self, sock: socket.socket) -> bytes:
        data = b""
        with self._receiving.wait():
            while len(data) < _MAX_REQUEST_BYTES and not _END_OF_HEADERS.search(data):
                part = await asyncio.get_running_loop().sock_recv(sock, _MAX_REQUEST_BYTES - len(data))
                if not part:
                    raise ConnectionResetError
                data += part
        return data

    async def _answer(self, data: bytes) -> HttpResponse:
        line = _REQUEST_LINE.match(data)
        if not line:
            return HttpResponse.text(HTTPStatus.BAD_REQUEST, "this is no HTTP/1 request")
        if line[1] != b"GET":
            return HttpResponse.text(HTTPStatus.NOT_IMPLEMENTED, "only GET is served")
        too_large = HttpResponse.text(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "the request has too many headers")
        if not _END_OF_HEADERS.search(data):
            return too_large
        try:
            headers = http.client.parse_headers(io.BytesIO(data[line.end() :]))
        except http.client.HTTPException:
            return too_large
        path, _, query = line[2].decode("latin-1").partition("?")
        self._answering += 1
        try:
            return await self._respond(HttpRequest(path, query, headers))
        except Exception:
            logger.exception("an HTTP request failed")
            return HttpResponse.text(HTTPStatus.INTERNAL_SERVER_ERROR, "the daemon's log has the cause")
        finally:
            self._answering -= 1
            self._answered.notify()

    async def _send(self, sock: socket.socket, response: HttpResponse) -> None:
        for rest in (memoryview(response.head()), memoryview(response.body)):
            while rest:
                try:
                    rest = rest[sock.send(rest) :]
                except BlockingIOError:
                    with self._sending.wait(response):
                        await anyio.wait_writable(sock)
