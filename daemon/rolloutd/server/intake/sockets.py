"""The sockets that the daemon listens on: taking a path, or a port."""

import contextlib
import errno
import fcntl
import os
import socket
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from rolloutd import addresses
from rolloutd.config import split_host_port
from rolloutd.errors import ConfigError, InUseError

_CREDENTIALS = struct.Struct("iII")
_SO_PEERGROUPS = 59


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """The process id and the user id at the other end of a Unix socket, as the kernel tells them."""
    pid, uid, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return pid, uid


def groups_of(sock: socket.socket) -> frozenset[int]:
    """The groups of the process at the other end of a Unix socket. Of one with over 256, only the primary one."""
    groups = [_CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[2]]
    with contextlib.suppress(OSError):
        groups += memoryview(sock.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)).cast("I")
    return frozenset(groups)


@contextlib.contextmanager
def bind(path: str, mode: int) -> Iterator[socket.socket]:
    """Listen on `path`, unless something else does. A socket that a dead daemon left is cleared."""
    with contextlib.ExitStack() as stack:
        try:
            _lock(path, stack)
            _clear(path)
            sock = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
            # The socket is created with its mode, or a writer that connected before the chmod would be denied access.
            umask = os.umask(0o777 & ~mode)
            try:
                sock.bind(path)
            finally:
                os.umask(umask)
            stack.callback(Path(path).unlink, missing_ok=True)
            os.chmod(path, mode)  # a default ACL on the folder overrides the umask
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


def bind_tcp(listen: str) -> socket.socket:
    host, port = split_host_port(listen)
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        sock = socket.create_server(address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::")
    except OSError as error:
        raise InUseError(f"cannot listen on {listen}: {error.strerror}; set listen.tcp to another address") from error
    sock.setblocking(False)
    return sock
