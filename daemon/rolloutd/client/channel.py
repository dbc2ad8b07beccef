"""A blocking connection to the daemon: frames out, replies in."""

import contextlib
import select
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any

from rolloutd.client.clock import Deadline
from rolloutd.protocol import frames
from rolloutd.protocol.messages import Refused, Reply, Request
from rolloutd.protocol.states import ConnectionState

# A send blocks, so that a whole frame leaves while the GIL is released once. It returns this often to read replies.
_SEND_SLICE = struct.pack("ll", 0, 100_000)
# The kernel may grant less. A large buffer lets the daemon read in fewer calls.
_SEND_BUFFER = 4 << 20
_MAX_PARTS = 1024
_PADDING = bytes(frames.ALIGNMENT)


def wait_until_ready(sock: socket.socket, event: int, deadline: Deadline) -> None:
    """Wait by our clock, because a socket's own timeout goes on running while the process is suspended."""
    poll = select.poll()
    poll.register(sock, event)
    if not any(poll.poll(step * 1000) for step in deadline.steps()):
        raise TimeoutError("timed out")


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_SLICE)
        if sock.family == socket.AF_UNIX:  # TCP sizes its own
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._socket = sock
        self._parser = frames.ReplyParser()
        self._protocol = ConnectionState(needs_token=sock.family != socket.AF_UNIX)
        self._opening = frames.PREAMBLE

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Request, buffers: Sequence[Any] = (), meanwhile: Callable[[], None] | None = None) -> None:
        """Send a frame, uncopied. While the daemon takes none of it, `meanwhile` is called, and may raise.

        If the daemon has hung up this returns, so that `receive` can read its last replies before it raises.
        """
        self._protocol.on_request(message)
        sizes = [len(buffer) for buffer in buffers]
        parts = [self._opening + frames.head(message, frames.body_size(sizes))]
        self._opening = b""
        for buffer, size in zip(buffers, sizes, strict=True):
            parts += (buffer, _PADDING[: frames.padding(size)])
        with contextlib.suppress(ConnectionError):
            self._transmit([memoryview(part) for part in parts if len(part)], meanwhile)

    def _transmit(self, views: list[memoryview], meanwhile: Callable[[], None] | None) -> None:
        while True:
            try:
                sent = self._socket.sendmsg(views[:_MAX_PARTS], (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                sent = 0
            done = 0
            while done < len(views) and sent >= len(views[done]):
                sent -= len(views[done])
                done += 1
            if done == len(views):
                return
            views = [views[done][sent:], *views[done + 1 :]]
            if meanwhile:
                meanwhile()

    def receive(self, timeout: float | None, also: int | None = None) -> list[Reply]:
        """The replies that come within `timeout`, or before the descriptor `also` can be read."""
        poll = select.poll()
        for fd in (self._socket.fileno(), also):
            if fd is not None:
                poll.register(fd, select.POLLIN)
        ready = dict(poll.poll(None if timeout is None else max(0.0, timeout) * 1000))
        if self._socket.fileno() not in ready:
            return []
        takes_rows = self._protocol.takes_rows
        data = self._socket.recv(1 << 20 if takes_rows else 1 << 16)
        if not data:
            raise ConnectionResetError("the daemon closed the connection")
        replies = self._parser.feed(self._plain(data), takes_rows)
        for reply in replies:
            self._protocol.on_reply(reply)
        return replies

    def ask(self, request: Request, deadline: Deadline) -> Reply | None:
        """Send a request and return its reply, or None if that does not come in time. A refusal is raised."""
        self.send(request)
        reply = next((reply for step in deadline.steps() for reply in self.receive(step)), None)
        if isinstance(reply, Refused):
            raise reply.error()
        return reply

    def _plain(self, data: bytes) -> bytes:
        return data
