"""A client's socket on the loop: exact reads, whole writes, and bodies read against the memory budget."""

import contextlib
import select
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from time import monotonic
from typing import Any

import anyio
import anyio.lowlevel

from rolloutd import addresses
from rolloutd.columns.arrow import allocate
from rolloutd.columns.batch import Flat, flat
from rolloutd.errors import AccessError, ProtocolError
from rolloutd.server.intake.budget import Budget, Claim
from rolloutd.server.intake.sockets import groups_of, peer_of

# Up to this size a read needs no claim, so requests pass when memory is short, and a stall costs nothing.
SMALL = 64 << 10

# How long in all a client may keep us waiting for the rest of a frame, or leave a reply unread.
STALL_SECONDS = 60.0
# How long it may stall while it holds memory that others are waiting for.
_GRACE_SECONDS = 0.05
# How long it may leave a large reply unread before that counts as stalled memory.
_REPLY_GRACE_SECONDS = 1.0

_TLS_HANDSHAKE = b"\x16"
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Disconnected(Exception):
    """The client has gone, between two frames."""


class ClientSocket:
    """One task may read from this socket while another writes to it."""

    def __init__(self, sock: socket.socket, address: Any, stalled: Budget) -> None:
        sock.setblocking(False)
        self._socket = sock
        # `uid` comes from the kernel, and is None over TCP. `client` is the client's name in the log.
        self.uid: int | None = None
        if sock.family == socket.AF_UNIX:
            pid, self.uid = peer_of(sock)
            self.client = f"process {pid}"
        else:
            addresses.tune_tcp(sock)
            self.client = f"host {address[0]}"
        self._stalled = stalled
        self._stall_seconds_left = STALL_SECONDS
        self._is_torn = False

    def close(self) -> None:
        self._socket.close()

    def groups(self) -> frozenset[int]:
        return frozenset() if self.uid is None else groups_of(self._socket)

    async def start_tls(self, context: ssl.SSLContext) -> None:
        """Call this before anything is read. A client that begins in the clear is answered in the clear."""
        await anyio.wait_readable(self._socket)
        if not (first := self._peek()):
            raise Disconnected
        if first != _TLS_HANDSHAKE:
            raise AccessError(f"this daemon's TCP port needs TLS; name its certificate in ${addresses.CA_VARIABLE}")
        try:
            self._socket = sock = context.wrap_socket(self._socket, server_side=True, do_handshake_on_connect=False)
            while wait := _shake_hands(sock):
                await wait(sock)
        except OSError as error:
            self._is_torn = True
            raise AccessError(f"the TLS handshake failed: {error.strerror}") from None

    def _peek(self) -> bytes:
        """The next byte as it came, encrypted or not. Empty if the client has gone."""
        try:
            return socket.socket.recv(self._socket, 1, socket.MSG_PEEK)
        except OSError:
            return b""

    def _receive(self, view: memoryview, is_start: bool = False) -> int:
        """Returns the number of bytes read, which is 0 if nothing has come yet."""
        try:
            count = self._socket.recv_into(view)
        except _NOT_YET:
            return 0
        except OSError:
            count = 0
        if not count:
            raise Disconnected if is_start else ProtocolError("the client's connection ended in mid-frame")
        return count

    async def read_start(self, size: int) -> bytes:
        """Read the first bytes of a frame. The client may be silent before them for as long as it likes."""
        # A client that always has more must not keep the loop to itself.
        await anyio.lowlevel.checkpoint()
        view = memoryview(bytearray(size))
        while not (count := self._receive(view, is_start=True)):
            await anyio.wait_readable(self._socket)
        self._stall_seconds_left = STALL_SECONDS
        return bytes(view[:count]) + (await self.read(size - count) if count < size else b"")

    async def read(self, size: int) -> bytearray:
        data = bytearray(size)
        view = memoryview(data)
        while view:
            if count := self._receive(view):
                view = view[count:]
            else:
                await self._wait(STALL_SECONDS)
        return data

    async def read_claimed(self, size: int, claim: Claim) -> Flat:
        """Read `size` bytes, and return with the claim held. A client that stalls yields its claim to those who wait.

        The client must send `SMALL` bytes before each claim, so one that trickles seldom holds the others up.
        """
        received = await self.read(min(size, SMALL))
        await claim.acquire()
        while len(received) < size:
            view = allocate(size).data
            view[: len(received)] = received
            count = await self._fill(view, len(received), claim)
            if count == size:
                return flat(view)
            with self._counted_as_stalled(count):
                received = bytearray(view[:count])
                del view
                claim.release()
                received += await self.read(min(size - count, SMALL))
                await claim.acquire()
        return flat(received)

    async def _fill(self, view: memoryview, count: int, claim: Claim) -> int:
        """Read on from `count` to the end, or until the client has kept others waiting. Returns how far it got."""
        grace_ends = self._stall_seconds_left - _GRACE_SECONDS
        while count < len(view):
            if more := self._receive(view[count:]):
                count += more
            elif self._stall_seconds_left <= grace_ends and claim.is_contended:
                break
            else:
                await self._wait(_GRACE_SECONDS)
        return count

    @contextlib.contextmanager
    def _counted_as_stalled(self, size: int) -> Iterator[None]:
        """Count bytes that a stalled client makes us hold, or drop the client if there is no room for them."""
        if self._stalled.used + size > self._stalled.limit:
            raise Disconnected  # a sound writer reconnects and sends the batch again
        self._stalled.used += size
        try:
            yield
        finally:
            self._stalled.release(size)

    async def _wait(self, timeout: float) -> None:
        if self._stall_seconds_left <= 0:
            raise ProtocolError(f"the client stalled in mid-frame for {STALL_SECONDS:.0f} s")
        began = monotonic()
        with anyio.move_on_after(min(timeout, self._stall_seconds_left)):
            await anyio.wait_readable(self._socket)
        self._stall_seconds_left -= monotonic() - began

    def has_hung_up(self) -> bool:
        if self._socket.fileno() < 0:
            return True  # `ssl` closes a socket that was reset before its handshake
        poll = select.poll()
        # TCP cannot tell a client that has gone from one that has only stopped sending.
        poll.register(self._socket, select.POLLRDHUP if self.uid is None else select.POLLHUP)
        return bool(poll.poll(0))

    async def until_closed(self) -> None:
        """Return when the client goes. If it sends more instead, leave that unread and wait for ever."""
        await anyio.wait_readable(self._socket)
        if self._peek():
            await anyio.sleep_forever()

    async def write(self, data: bytes) -> None:
        if self._is_torn:
            raise Disconnected  # after half a frame, the client could make nothing of another
        if not (rest := self._send(memoryview(data))):
            return
        with self._tearing():
            if rest := await self._send_within(rest, _REPLY_GRACE_SECONDS):
                with self._counted_as_stalled(len(data)) if len(data) > SMALL else contextlib.nullcontext():
                    if await self._send_within(rest, STALL_SECONDS):
                        raise Disconnected

    async def write_claimed(self, parts: AsyncIterator[bytes], claim: Claim) -> None:
        """Write parts that together are whole frames. A client that stalls while others want its claim is dropped."""
        if self._is_torn:
            raise Disconnected
        with self._tearing():
            async for part in parts:
                rest, began = memoryview(part), monotonic()
                while rest := await self._send_within(rest, _REPLY_GRACE_SECONDS):
                    if claim.is_contended or monotonic() - began > STALL_SECONDS:
                        raise Disconnected

    @contextlib.contextmanager
    def _tearing(self) -> Iterator[None]:
        """Unless the block ends normally, it may have left half a frame."""
        self._is_torn = True
        try:
            yield
        except Disconnected:
            self.hang_up()
            raise
        self._is_torn = False

    def hang_up(self) -> None:
        """This ends the reading task too. A TLS socket's own `shutdown` would give it the rest undecrypted."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    async def _send_within(self, view: memoryview, timeout: float) -> memoryview:
        with anyio.move_on_after(timeout):
            while view := self._send(view):
                await anyio.wait_writable(self._socket)
        return view

    def _send(self, view: memoryview) -> memoryview:
        """Returns what the socket had no room for."""
        try:
            return view[self._socket.send(view) :]
        except _NOT_YET:
            return view
        except OSError:
            raise Disconnected from None


def _shake_hands(sock: ssl.SSLSocket) -> Callable[[ssl.SSLSocket], Awaitable[None]] | None:
    """What to wait for before the next try, or None once it is done."""
    try:
        sock.do_handshake()
    except ssl.SSLWantReadError:
        return anyio.wait_readable
    except ssl.SSLWantWriteError:
        return anyio.wait_writable
    return None
