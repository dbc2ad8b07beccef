"""A channel over TLS. It encrypts in memory, so the socket is used just as it is without."""

import contextlib
import select
import socket
import ssl
from collections.abc import Callable

from rolloutd.client.channel import Channel, wait_until_ready
from rolloutd.client.clock import Deadline

# A chunk of this size stays in the processor's cache between encrypting and sending.
_STEP = 256 << 10


class TlsChannel(Channel):
    def __init__(self, sock: socket.socket, context: ssl.SSLContext, host: str, deadline: Deadline) -> None:
        """Do the TLS handshake, which must end before the deadline."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        while not self._shake_hands():
            sock.sendall(self._outgoing.read(), socket.MSG_NOSIGNAL)
            wait_until_ready(sock, select.POLLIN, deadline)
            if not (data := sock.recv(_STEP)):
                raise ConnectionResetError("the daemon closed the connection")
            self._incoming.write(data)
        super().__init__(sock)

    def _shake_hands(self) -> bool:
        """Returns whether the handshake is done. Its last bytes go out with the first frame."""
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def _transmit(self, views: list[memoryview], meanwhile: Callable[[], None] | None) -> None:
        for view in views:
            for start in range(0, len(view), _STEP):
                self._tls.write(view[start : start + _STEP])
                if self._outgoing.pending >= _STEP:
                    super()._transmit([memoryview(self._outgoing.read())], meanwhile)
        super()._transmit([memoryview(self._outgoing.read())], meanwhile)

    def _plain(self, data: bytes) -> bytes:
        self._incoming.write(data)
        parts = []
        with contextlib.suppress(ssl.SSLWantReadError):
            while part := self._tls.read(_STEP):
                parts.append(part)
        return b"".join(parts)
