"""The daemon's socket: taking its path, and accepting connections on it."""

import contextlib
import errno
import fcntl
import os
import resource
import socket
import stat
from collections.abc import Callable, Iterator
from logging import getLogger
from time import monotonic

import anyio

from rolloutd import addresses
from rolloutd.columns.layout import Array, Field, Optional, Ragged, Struct
from rolloutd.errors import ConfigError, InUseError, LimitError
from rolloutd.formats.parquet import check_round_trip
from rolloutd.protocol import frames
from rolloutd.protocol.messages import Report
from rolloutd.server.connection import Connection
from rolloutd.server.refusals import Refusals
from rolloutd.server.streams import Streams
from rolloutd.server.wire import Wire

logger = getLogger(__name__)

# Shortages that pass: the waiting client stays in the backlog until they do.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_SHORTAGE_PAUSE = 0.1
_SHORTAGE_REPEAT_SECONDS = 30.0
# Connections leave the other descriptors to the spool, or they could all wait for a segment that cannot be opened.
_SHARE_OF_DESCRIPTORS = 0.5
_SWEEP_SECONDS = 0.5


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


def _load_lazy_modules() -> None:
    """pyarrow imports these at their first use, when there may be no descriptor to read them with."""
    check_round_trip(Struct((Field("example", Optional(Ragged(Array("float32", (2, 2))))),)))


class Listener:
    def __init__(self, sock: socket.socket, streams: Streams, report: Callable[[], Report]) -> None:
        self._socket = sock
        self._streams = streams
        self._report = report
        self._connections: set[Connection] = set()
        self._refusals = Refusals(streams.shared.metrics)
        # One at a time, since a short description can stand for a very large space.
        self._screeners = anyio.CapacityLimiter(1)

    async def serve(self, stop: anyio.Event) -> None:
        """Serve until `stop`, and then until each connection has had its last acknowledgement."""
        _load_lazy_modules()
        async with anyio.create_task_group() as connections:
            async with anyio.create_task_group() as accepting:
                accepting.start_soon(self._accept, connections.start_soon)
                accepting.start_soon(self._sweep)
                await stop.wait()
                accepting.cancel_scope.cancel()
            # Refuse those who come now, so that they wait for the next daemon rather than for this one.
            self._socket.close()
            for connection in self._connections:
                connection.reading.cancel()

    async def _sweep(self) -> None:
        """End connections whose clients have gone while they wait for something else, such as room in the spool.

        A socket with unread data is always readable, so this can only be polled for. Each gets one more round,
        to take in what its client sent before it went.
        """
        gone: set[Connection] = set()
        while True:
            await anyio.sleep(_SWEEP_SECONDS)
            for connection in gone:
                connection.reading.cancel()
            gone = set(filter(Connection.has_hung_up, self._connections))

    async def _accept(self, start: Callable[..., object]) -> None:
        warned_at = -_SHORTAGE_REPEAT_SECONDS
        while True:
            await anyio.wait_readable(self._socket)
            try:
                sock, _ = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                continue
            except OSError as error:
                if error.errno not in _SHORTAGES:
                    raise
                if monotonic() - warned_at >= _SHORTAGE_REPEAT_SECONDS:
                    warned_at = monotonic()
                    logger.error("cannot accept connections for now: %s; raise the limit on open files", error)
                await anyio.sleep(_SHORTAGE_PAUSE)
                continue
            wire = Wire(sock, self._streams.shared.stalled)
            if excess := self._past_limit():
                refusal = self._refusals.refuse(wire.peer()[0], excess, closing=True)
                with sock, contextlib.suppress(OSError):  # a client that has gone needs no answer
                    sock.send(frames.head(refusal))
            else:
                connection = Connection(wire, self._streams, self._report, self._refusals, self._screeners)
                self._connections.add(connection)
                start(self._run, connection, sock)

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

    async def _run(self, connection: Connection, sock: socket.socket) -> None:
        try:
            await connection.run()
        except Exception:
            logger.exception("a connection ended on an unexpected error; the others go on")
        finally:
            self._connections.discard(connection)
            sock.close()
