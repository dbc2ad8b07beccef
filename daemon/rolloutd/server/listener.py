"""The daemon's socket: taking its path, and accepting connections on it."""

import contextlib
import errno
import fcntl
import os
import socket
import stat
from collections.abc import Callable, Iterator
from logging import getLogger

import anyio

from rolloutd import addresses
from rolloutd.errors import ConfigError, InUseError, LimitError
from rolloutd.protocol import frames
from rolloutd.protocol.messages import Refused, Report
from rolloutd.server.connection import Connection
from rolloutd.server.streams import Streams
from rolloutd.server.wire import Wire

logger = getLogger(__name__)

# Shortages that pass: the waiting client stays in the backlog until they do.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_SHORTAGE_PAUSE = 0.1


@contextlib.contextmanager
def bind(path: str, mode: int) -> Iterator[socket.socket]:
    """Listen on `path`, unless something else does. A socket that a dead daemon left is cleared."""
    with contextlib.ExitStack() as stack:
        try:
            _lock(path, stack)
            _clear(path)
            sock = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
            sock.bind(path)
            stack.callback(_unlink, path)
            # Nobody can connect before `listen`, so the mode is in place in time.
            os.chmod(path, mode)
            sock.listen(socket.SOMAXCONN)
        except OSError as error:
            raise ConfigError(f"cannot listen on {path}: {error}; give access there, or set listen.socket") from error
        sock.setblocking(False)
        yield sock


def _lock(path: str, stack: contextlib.ExitStack) -> None:
    os.makedirs(os.path.dirname(path), 0o700 if path == addresses.user_socket() else 0o777, exist_ok=True)
    if addresses.is_planted(path):
        raise ConfigError(f"{os.path.dirname(path)} is not private to this user; remove it, or set listen.socket")
    fd = os.open(path + ".lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    stack.callback(os.close, fd)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InUseError(
            f"another rolloutd is listening on {path}; use that one, stop it, or set another listen.socket"
        ) from None


def _clear(path: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise ConfigError(f"{path} exists and is not a socket; move it, or set another listen.socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise InUseError(f"another process is listening on {path}; stop it, or set another listen.socket")
    os.unlink(path)


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


class Listener:
    def __init__(self, sock: socket.socket, streams: Streams, report: Callable[[], Report]) -> None:
        self._socket = sock
        self._streams = streams
        self._report = report
        self._connections: set[Connection] = set()

    async def serve(self, stop: anyio.Event) -> None:
        """Serve until `stop`, and then until each connection has had its last acknowledgement."""
        async with anyio.create_task_group() as connections:
            async with anyio.create_task_group() as accepting:
                accepting.start_soon(self._accept, connections.start_soon)
                await stop.wait()
                accepting.cancel_scope.cancel()
            # Refuse those who come now, so that they wait for the next daemon rather than for this one.
            self._socket.close()
            for connection in self._connections:
                connection.reading.cancel()

    async def _accept(self, start: Callable[..., object]) -> None:
        is_short = False
        while True:
            await anyio.wait_readable(self._socket)
            try:
                sock, _ = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                continue
            except OSError as error:
                if error.errno not in _SHORTAGES:
                    raise
                if not is_short:
                    logger.error("cannot accept connections for now: %s; raise the limit on open files", error)
                is_short = True
                await anyio.sleep(_SHORTAGE_PAUSE)
                continue
            is_short = False
            if len(self._connections) >= self._streams.shared.config.limits.max_connections:
                self._turn_away(sock)
            else:
                connection = Connection(Wire(sock, self._streams.shared.stalled), self._streams, self._report)
                self._connections.add(connection)
                start(self._run, connection, sock)

    def _turn_away(self, sock: socket.socket) -> None:
        error = LimitError(
            f"the daemon has {len(self._connections)} connections, which is limits.max_connections; "
            "close some writers, or raise the limit"
        )
        self._streams.shared.metrics.refusals.labels("limit").inc()
        with sock, contextlib.suppress(OSError):  # a client that has gone needs no answer
            sock.send(frames.head(Refused.of(error, closing=True)), socket.MSG_DONTWAIT)

    async def _run(self, connection: Connection, sock: socket.socket) -> None:
        try:
            await connection.run()
        except Exception:
            logger.exception("a connection ended on an unexpected error; the others go on")
        finally:
            self._connections.discard(connection)
            sock.close()
