"""Where daemons listen, and where writers look for them."""

import os
import socket
import stat

from rolloutd.errors import UsageError

ENVIRONMENT_VARIABLE = "ROLLOUTD_ADDRESS"
SYSTEM_SOCKET = "/run/rolloutd/rolloutd.sock"

# `sun_path` holds 108 bytes, the last of which is the terminator.
MAX_SOCKET_PATH = 107


def user_socket() -> str:
    """The socket of this user's own daemon."""
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        return os.path.join(runtime, "rolloutd", "rolloutd.sock")
    # Not $TMPDIR: batch schedulers give each job its own, and the daemon's would differ from the writer's.
    return f"/tmp/rolloutd-{os.getuid()}/rolloutd.sock"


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
    """The sockets to try, in order."""
    chosen = os.fspath(address) if address is not None else os.environ.get(ENVIRONMENT_VARIABLE)
    if not chosen:
        return [user_socket(), SYSTEM_SOCKET]
    if "://" in chosen:
        raise UsageError(f"the address {chosen!r} is a URL; give the path of the daemon's Unix socket")
    path = os.path.abspath(os.path.expanduser(chosen))
    if len(os.fsencode(path)) > MAX_SOCKET_PATH:
        raise UsageError(
            f"the socket path {path!r} is longer than the {MAX_SOCKET_PATH} bytes that a Unix socket allows; "
            "use a shorter one"
        )
    return [path]


def connect(addresses: list[str], timeout: float) -> tuple[socket.socket, str]:
    """Connect to the first of `addresses` that answers. The `ConnectionError` says why each one did not."""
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
            reasons.append(f"{address} ({error.strerror or error})")
        else:
            return sock, address
    raise ConnectionError(f"no daemon answers at {' or '.join(reasons)}")


HOW_TO_START = "Start one with `rolloutd serve`, or run your program as `rolloutd run -- COMMAND`"
