"""A reload that reports its outcome, which SIGHUP cannot do. `systemctl reload` succeeds or fails by it.

The daemon listens on an abstract Unix socket that is named after its process id, so it can be found while its
configuration is unreadable. To connect is to ask. The answer is a JSON value: null, or the cause of the failure.
Such a socket has no file mode, so each side checks who the other is.
"""

import contextlib
import json
import os
import socket
from collections.abc import Awaitable, Callable
from logging import getLogger

import anyio

from rolloutd.errors import ConfigError, UnavailableError
from rolloutd.server.intake.sockets import peer_of

logger = getLogger(__name__)

_ACCEPT_PAUSE = 0.1
_MAX_CAUSE_LENGTH = 4000


def _address(pid: int) -> str:
    # Containers that share a network can have equal process ids.
    return f"\0rolloutd/reload/{os.stat('/proc/self/ns/pid').st_ino}/{pid}"


class ReloadSocket:
    """The daemon's side. It serves those who could also send the signal: root and the daemon's own user."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._socket.setblocking(False)
        try:
            self._socket.bind(_address(os.getpid()))
            self._socket.listen()
        except OSError as error:
            logger.warning("cannot listen for reloads (%s), so only the log and the metrics show their outcome", error)
            self.close()

    def close(self) -> None:
        self._socket.close()

    async def serve(self, reload: Callable[[], Awaitable[str | None]]) -> None:
        """`reload` returns the cause of its failure."""
        while self._socket.fileno() >= 0:
            await anyio.wait_readable(self._socket)
            try:
                sock, _ = self._socket.accept()
            except OSError as error:
                logger.debug("cannot accept a request to reload for now: %s", error)
                await anyio.sleep(_ACCEPT_PAUSE)
                continue
            with sock:
                is_allowed = peer_of(sock)[1] in (0, os.geteuid())
                cause = await reload() if is_allowed else "only root and the daemon's own user may ask for that"
                with contextlib.suppress(OSError):  # a client that has gone needs no answer
                    sock.send(json.dumps(cause and cause[:_MAX_CAUSE_LENGTH]).encode(), socket.MSG_DONTWAIT)


def request_reload(pid: int) -> bool:
    """Wait for the daemon with this process id to reload, and raise if it fails. False if it takes no requests."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as sock:
        try:
            sock.connect(_address(pid))
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        if peer_of(sock)[0] != pid:
            return False
        try:
            with sock.makefile("rb") as answer:
                cause = json.load(answer)
        except (ConnectionError, ValueError):
            raise UnavailableError("the daemon ended before it had reloaded; see its log") from None
    if cause is not None:
        raise ConfigError(f"the daemon did not reload, and keeps its settings: {cause}")
    return True
