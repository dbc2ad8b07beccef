"""A client's socket on the loop: exact reads, whole writes, and bodies read against the memory budget."""

import contextlib
import select
import socket
import struct
from time import monotonic

import anyio
import anyio.lowlevel
import pyarrow as pa

from rolloutd.columns.batch import Flat, flat
from rolloutd.errors import ProtocolError
from rolloutd.server.budget import Budget, Claim

# Up to this size a read needs no claim, so requests pass when memory is short, and a stall costs nothing.
SMALL = 64 << 10

# How long a client may leave us waiting in all for the rest of a frame, or for room to answer it.
STALL_SECONDS = 60.0
# How long it may do so with memory that others are waiting for.
_GRACE_SECONDS = 0.05

_CREDENTIALS = struct.Struct("iII")


class Disconnected(Exception):
    """The client has gone, between two frames."""


class Wire:
    """One task reads and one writes."""

    def __init__(self, sock: socket.socket, stalled: Budget) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._stalled = stalled

    def peer(self) -> tuple[int, int]:
        """The client's process and user, as the kernel tells them."""
        pid, uid, _ = _CREDENTIALS.unpack(
            self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )
        return pid, uid

    def _receive(self, view: memoryview, is_start: bool = False) -> int:
        """0 where nothing has come yet."""
        try:
            count = self._socket.recv_into(view)
        except BlockingIOError:
            return 0
        except ConnectionError:
            count = 0
        if not count:
            raise Disconnected if is_start else ProtocolError("the client's connection ended in mid-frame")
        return count

    async def read_start(self, size: int) -> bytes:
        """The first bytes of a frame, which the client may take for ever to begin."""
        # A client that always has more must not keep the loop to itself.
        await anyio.lowlevel.checkpoint()
        view = memoryview(bytearray(size))
        while not (count := self._receive(view, is_start=True)):
            await anyio.wait_readable(self._socket)
        return bytes(view[:count]) + (await self.read(size - count) if count < size else b"")

    async def read(self, size: int) -> bytearray:
        data = bytearray(size)
        view = memoryview(data)
        deadline = None
        while view:
            if count := self._receive(view):
                view = view[count:]
            else:
                deadline = deadline or monotonic() + STALL_SECONDS
                if not await self._readable(deadline - monotonic()):
                    raise _stall()
        return data

    async def read_claimed(self, size: int, claim: Claim) -> Flat:
        """Returns with the claim held. A client that stalls gives it up meanwhile, if others want the memory."""
        if size <= SMALL:
            small = await self.read(size)
            await claim.acquire()
            return flat(small)
        if not await self._readable(STALL_SECONDS):
            raise _stall()
        await claim.acquire()
        # Arrow's allocator hands freed pages out again, where malloc would map and fault in new ones.
        buffer = pa.allocate_buffer(size)
        view = memoryview(buffer).cast("B")
        waited = since_claim = 0.0
        while view:
            if count := self._receive(view):
                view = view[count:]
                continue
            began = monotonic()
            if since_claim >= _GRACE_SECONDS and claim.is_contended:
                waited += await self._park(claim, size - len(view), STALL_SECONDS - waited)
                since_claim = 0.0
            else:
                await self._readable(_GRACE_SECONDS)
                since_claim += monotonic() - began
                waited += monotonic() - began
            if waited >= STALL_SECONDS:
                raise _stall()
        return flat(buffer)

    async def _park(self, claim: Claim, received: int, timeout: float) -> float:
        """Hold only what has come until more does. Returns how long that took."""
        claim.release()
        if self._stalled.used + received > self._stalled.limit:
            raise Disconnected  # a sound writer reconnects and sends the batch again
        self._stalled.used += received
        try:
            began = monotonic()
            if not await self._readable(timeout):
                raise _stall()
            waited = monotonic() - began
            await claim.acquire()
            return waited
        finally:
            self._stalled.release(received)

    async def _readable(self, timeout: float) -> bool:
        with anyio.move_on_after(timeout):
            await anyio.wait_readable(self._socket)
            return True
        return False

    def has_hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLHUP)
        return bool(poll.poll(0))

    async def until_closed(self) -> None:
        """Return when the client goes. If it sends more instead, that waits for its turn."""
        await anyio.wait_readable(self._socket)
        with contextlib.suppress(ConnectionError):
            if self._socket.recv(1, socket.MSG_PEEK):
                await anyio.sleep_forever()

    async def write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[self._socket.send(view) :]
            except BlockingIOError:
                with anyio.move_on_after(STALL_SECONDS) as waiting:
                    await anyio.wait_writable(self._socket)
                if waiting.cancelled_caught:
                    raise Disconnected from None
            except ConnectionError:
                raise Disconnected from None


def _stall() -> ProtocolError:
    return ProtocolError(f"the client stalled in mid-frame for {STALL_SECONDS:.0f} s")
