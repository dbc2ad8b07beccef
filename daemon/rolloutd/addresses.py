"""Where daemons listen, and where writers look for them."""

import contextlib
import os
import shlex
import socket
import stat
from dataclasses import dataclass
from pathlib import PurePath
from urllib.parse import parse_qsl, urlencode, urlsplit

from rolloutd.errors import AccessError, UsageError

# Windows has neither module, and its readers import this one.
with contextlib.suppress(ImportError):
    import grp
    import pwd

ENVIRONMENT_VARIABLE = "ROLLOUTD_ADDRESS"
TOKEN_VARIABLE = "ROLLOUTD_TOKEN_FILE"
CA_VARIABLE = "ROLLOUTD_CA_FILE"
TCP = "tcp://"
SYSTEM_SOCKET = "/run/rolloutd/rolloutd.sock"

# `sun_path` holds 108 bytes, the last of which is the terminator.
MAX_SOCKET_PATH = 107


@dataclass(frozen=True)
class TcpAddress:
    host: str
    port: int
    token_file: str | None = None
    ca_file: str | None = None

    @classmethod
    def parse(cls, address: str) -> "TcpAddress":
        """The error does not show the address, into which someone may have put a token."""
        try:
            url = urlsplit(address)
            files = {key: os.path.abspath(os.path.expanduser(path)) for key, path in parse_qsl(url.query, False, True)}
            has_more = url.username is not None or url.path.strip("/") or url.fragment
            if url.hostname and url.port and not has_more and files.keys() <= {"token_file", "ca_file"}:
                url.hostname.encode("idna")
                return cls(url.hostname, url.port, **files)
        except ValueError:
            pass
        raise UsageError("a TCP address is tcp://HOST:PORT, and may end in ?token_file=PATH&ca_file=PATH")

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        files = {key: path for key, path in (("token_file", self.token_file), ("ca_file", self.ca_file)) if path}
        return f"{TCP}{host}:{self.port}?{urlencode(files, safe='/')}".removesuffix("?")


def tune_tcp(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # A peer that has vanished is noticed after a minute.
    keepalive = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}
    for option, value in {socket.TCP_NODELAY: 1, **keepalive}.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def user_socket() -> str:
    """The socket of this user's own daemon."""
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        return os.path.join(runtime, "rolloutd", "rolloutd.sock")
    # Windows has no user ids. It needs this default only to load a daemon's settings for `--config`.
    user = os.getuid() if hasattr(os, "getuid") else "user"
    # This ignores $TMPDIR, because batch schedulers give each job its own, and the daemon's would not be the writer's.
    return f"/tmp/rolloutd-{user}/rolloutd.sock"


def is_planted(path: str) -> bool:
    """Whether `path` is the user's socket, in a folder that someone else could have made or can write to."""
    if path != user_socket():
        return False
    try:
        folder = os.lstat(os.path.dirname(path))
    except OSError:
        return False
    return folder.st_uid != os.getuid() or bool(folder.st_mode & stat.S_IWOTH)


def candidates(address: str | os.PathLike[str] | None) -> list[str]:
    """The addresses to try, in order."""
    chosen = os.fspath(address) if address is not None else os.environ.get(ENVIRONMENT_VARIABLE)
    if not chosen:
        return [user_socket(), SYSTEM_SOCKET]
    if chosen.lower().startswith(TCP):
        return [str(TcpAddress.parse(chosen))]
    if "://" in chosen:
        raise UsageError(f"an address is the path of the daemon's Unix socket or {TCP}HOST:PORT, and no other URL")
    path = os.path.abspath(os.path.expanduser(chosen))
    if len(os.fsencode(path)) > MAX_SOCKET_PATH:
        raise UsageError(
            f"the socket path {path!r} is longer than the {MAX_SOCKET_PATH} bytes that a Unix socket allows; "
            "use a shorter one"
        )
    return [path]


def connect(addresses: list[str], timeout: float) -> tuple[socket.socket, str]:
    """Connect to the first of `addresses` that answers. The `ConnectionError` says why each one did not.

    Where there is one address and it is closed to this user, waiting will not help, and the error is `AccessError`.
    """
    reasons = []
    for address in addresses:
        if is_planted(address):
            reasons.append(f"{address} (its folder is not private to this user)")
            continue
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            sock.settimeout(timeout)
            sock.connect(address)
        except OSError as error:
            sock.close()
            if not isinstance(error, PermissionError):
                reasons.append(f"{address} ({error.strerror or error})")
            elif len(addresses) > 1:
                reasons.append(f"{address} (this user is denied access; {_how_to_get_in(address)})")
            else:
                raise AccessError(f"this user is denied access to {address}; {_how_to_get_in(address)}") from None
        else:
            return sock, address
    raise ConnectionError(f"no daemon answers at {' or '.join(reasons)}")


def _how_to_get_in(path: str) -> str:
    folders = [str(folder) for folder in reversed(PurePath(path).parents)]
    closed = next((folder for folder in folders if not os.access(folder, os.X_OK, effective_ids=True)), path)
    try:
        found = os.stat(closed)
    except OSError as error:
        return f"cannot look at {closed}: {error.strerror}"
    if not found.st_mode & (stat.S_IWGRP if closed == path else stat.S_IXGRP):
        return f"{closed} is open to its owner alone, who can change that or listen.socket_mode"
    try:
        group, user = grp.getgrgid(found.st_gid).gr_name, pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return f"run with the group {found.st_gid}, as with Docker's --group-add or Kubernetes' supplementalGroups"
    return f"join the group {group} with `{shlex.join(['sudo', 'usermod', '-aG', group, user])}`, and log in again"


HOW_TO_START = "Start one with `rolloutd serve`, or run your program as `rolloutd run -- COMMAND`"
