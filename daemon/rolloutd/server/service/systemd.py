"""What systemd and the daemon tell each other: an inherited socket, the daemon's state, and the watchdog."""

import os
import socket
import time
from logging import getLogger

import anyio

from rolloutd.errors import ConfigError
from rolloutd.server.shared import DaemonContext

logger = getLogger(__name__)

_FIRST_DESCRIPTOR = 3
# While a start or a stop makes progress, the daemon keeps asking systemd for more time.
_EXTEND_EVERY = 1.0
_EXTEND_BY = 60.0
# The watchdog is fed several times a period, so that one late feeding is not fatal.
_FEEDINGS_A_PERIOD = 4


def inherited_socket() -> socket.socket | None:
    """The Unix socket of a socket unit. It is systemd's, so its path is never touched."""
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "0")
    os.environ.pop("LISTEN_FDNAMES", None)
    if pid != str(os.getpid()) or count == "0":
        return None
    advice = "give the socket unit one ListenStream= with a path, and Accept=no; TCP is listen.tcp"
    if count != "1":
        raise ConfigError(f"the daemon has inherited {count} sockets; {advice}")
    try:
        sock = socket.socket(fileno=_FIRST_DESCRIPTOR)
    except OSError as error:
        raise ConfigError(f"the daemon has inherited no socket ({error.strerror}); {advice}") from error
    listens = sock.type == socket.SOCK_STREAM and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    # An abstract socket has no file mode, so anyone could write to it.
    if not (listens and sock.family == socket.AF_UNIX and isinstance(sock.getsockname(), str)):
        sock.close()
        raise ConfigError(f"the daemon has inherited another kind of socket than it can serve; {advice}")
    sock.set_inheritable(False)
    sock.setblocking(False)
    return sock


class Notifier:
    """With no `address` it tells nobody. `watchdog` is the seconds that systemd allows between two feedings."""

    def __init__(self, address: str | None = None, watchdog: float | None = None) -> None:
        self._address = address and ("\0" + address[1:] if address.startswith("@") else address)
        self._watchdog = watchdog
        # The socket is made now, since there may be no descriptor to be had later.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) if address else None
        self._has_failed = False

    @classmethod
    def from_environment(cls) -> "Notifier":
        """Read systemd's variables and remove them, so that no child process speaks for the service."""
        microseconds, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", str(os.getpid()))
        is_ours = microseconds.isdecimal() and pid == str(os.getpid())
        return cls(os.environ.pop("NOTIFY_SOCKET", None), int(microseconds) / 1e6 if is_ours else None)

    def _send(self, *lines: str) -> None:
        if self._socket is None or not self._address:
            return
        text = "\n".join(" ".join(line.splitlines()) for line in lines)
        try:
            self._socket.sendto(text.encode(errors="backslashreplace"), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            if not self._has_failed:
                logger.warning("cannot notify the service manager: %s", error)
            self._has_failed = True
        else:
            self._has_failed = False

    def ready(self, status: str = "serving") -> None:
        self._send("READY=1", f"STATUS={status}")

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1", "STATUS=publishing the open files")

    async def extend(self, shared: DaemonContext, phase: str) -> None:
        """Put off systemd's timeout for as long as `phase`, a recovery or a drain, lasts and makes progress."""
        seen = None
        while self._socket and shared.health.phase == phase:
            if seen != shared.progressed_at:
                seen = shared.progressed_at
                seconds = _EXTEND_BY + shared.config.shutdown_timeout
                self._send(f"EXTEND_TIMEOUT_USEC={seconds * 1e6:.0f}")
            await anyio.sleep(_EXTEND_EVERY)

    async def feed_watchdog(self, shared: DaemonContext) -> None:
        """Feed the watchdog from the event loop, so that a stuck loop starves it."""
        last = None
        while self._watchdog:
            problem = shared.health.problem(patience=self._watchdog / 2)
            if problem is None:
                self._send("WATCHDOG=1", *([f"STATUS={shared.health.phase}"] if last else []))
            else:
                if last is None:
                    logger.error("%s; the watchdog is not fed until that ends", problem)
                self._send(f"STATUS={problem}")
            last = problem
            await anyio.sleep(self._watchdog / _FEEDINGS_A_PERIOD)
