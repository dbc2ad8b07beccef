"""The private daemon behind `output=`, as one writer sees it: joining it, starting it again, and leaving it."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from io import FileIO
from typing import Any, TypeVar

import rolloutd
from rolloutd import addresses, names
from rolloutd.client import clock, control
from rolloutd.client.locking import InterruptSafeLock
from rolloutd.errors import ConfigError, UnavailableError, UsageError
from rolloutd.leases import LeaseFolder, try_lock
from rolloutd.protocol.messages import Done, Publish, Reply, Report, Request, Status

_R = TypeVar("_R", bound=Reply)

# As in the daemon's settings, `s3:/x` is a mistyped URL, and `C:/x` a relative folder.
_URL = re.compile(r"[a-z][a-z0-9+]+:/|.*://", re.IGNORECASE)
_FILE_URL = re.compile(r"\Afile://(localhost(?=/))?", re.IGNORECASE)
# These variables decide which store a URL means, and who we are there.
_STORE_VARIABLES = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_", "STORAGE_EMULATOR_")
# A daemon starts in about a second, but far later from a cold network filesystem.
_START_SECONDS = 120.0
# After a daemon has failed to start, a writer waits this long before it launches another.
_RELAUNCH_SECONDS = 2.0
_POLL_SECONDS = 0.01

# A forked child shares its parent's locks on files, so no fork may come while we hold one that it would not close.
_no_fork = InterruptSafeLock()
os.register_at_fork(before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_no_fork.release)


@dataclass(frozen=True)
class PrivateOutput:
    """A writer's `output` and `storage_options`, in a form that means the same in any working folder."""

    path: str = field(repr=False)
    storage_options: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, output: object, storage_options: object) -> "PrivateOutput":
        path = os.fspath(output) if isinstance(output, os.PathLike) else output
        if not isinstance(path, str) or not path or "\0" in path:
            raise UsageError(f'output is a folder or a URL, such as "rollouts"; got {names.shorten(output)}')
        path = _FILE_URL.sub("", path)
        path = path.rstrip("/") if _URL.match(path) else os.path.realpath(os.path.expanduser(path))
        # The errors show no value, since any may be a secret.
        if not isinstance(storage_options, Mapping | None):
            raise UsageError(f"storage_options is a dict; got a {type(storage_options).__name__}")
        try:
            return cls(path, json.loads(json.dumps(dict(storage_options or {}))))
        except (TypeError, ValueError) as error:
            raise UsageError(f"storage_options go to another process, so they must fit JSON: {error}") from None


class PrivateDaemon:
    """All writers of one user and host that have the same output share a daemon. Any thread may call any method."""

    def __init__(self, output: PrivateOutput) -> None:
        self._output = output
        self._environment = dict(os.environ)
        self._folder = LeaseFolder(_folder_for(output, self._environment))
        self.address, self.log_path = self._folder.socket, self._folder.log
        # This holds the lease's descriptor, if there is one. Taking it out is one step, and so needs no lock.
        self._lease: list[int] = []
        self._log: FileIO | None = None
        self._messages: list[str] = []
        self._failure: tuple[str, float] | None = None
        self._is_published = False

    @property
    def has_lease(self) -> bool:
        return bool(self._lease)

    def start(self) -> None:
        """Return once the daemon listens, or raise the reason why it cannot."""
        try:
            for _ in clock.Deadline(_START_SECONDS).steps():
                with contextlib.suppress(ConnectionError):
                    self.ensure_running()
                    addresses.connect([self.address], 1.0)[0].close()
                    return
                time.sleep(_POLL_SECONDS)
            raise UnavailableError(f"the private daemon did not start in {_START_SECONDS:g} s; see {self.log_path}")
        except BaseException:
            self.leave(_RELAUNCH_SECONDS if self._failure else 0.0)
            self.close_descriptors()
            raise

    def ensure_running(self) -> None:
        """Take a lease, and launch the daemon unless there is one. A `ConnectionError` says to try again."""
        with _no_fork:
            try:
                if not self._take_lease():
                    raise ConnectionError(f"the last private daemon at {self.address} is still ending")
                self._read_log()
                if self._failure and clock.now() - self._failure[1] < _RELAUNCH_SECONDS:
                    raise ConfigError(f"the private daemon cannot start: {self._failure[0]}")
                with _open(self._folder.daemon_lock) as lock:
                    if try_lock(lock.fileno(), fcntl.LOCK_EX):
                        self._launch(lock.fileno())
            except ConnectionError:
                raise
            except OSError as error:
                raise ConfigError(f"the private daemon cannot start: {error}") from error

    def _take_lease(self) -> bool:
        if any(map(self._folder.is_open_as, list(self._lease))):
            return True
        self._read_log()
        self.close_descriptors()
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._folder.path, 0o700)
        try:
            self._lease.append(fd := self._folder.open())
        except FileNotFoundError:
            return False  # a daemon has just removed it
        if not (try_lock(fd, fcntl.LOCK_SH) and self._folder.is_open_as(fd)):
            self.close_descriptors()
            return False
        self._log = _open(self._folder.log)
        return True

    def _launch(self, lock: int) -> None:
        """The process that this runs forks the daemon and ends, so the daemon is nobody's to wait for or to kill."""
        # A module beside the user's script must not hide one that the daemon needs, unless it is this package.
        home = os.path.dirname(os.path.dirname(rolloutd.__file__))
        paths = sorted(map(str, sys.path), key=lambda path: path in ("", sys.path[0]) and path != home)
        request = {"folder": self._folder.path, **vars(self._output)}
        launcher = subprocess.run(
            [sys.executable, "-P", "-m", "rolloutd.cli.private"],
            input=json.dumps(request).encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=self._environment | {"PYTHONPATH": os.pathsep.join(path or "." for path in paths)},
            pass_fds=[lock],
            start_new_session=True,
        )
        if launcher.returncode > 0:
            last_line = launcher.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            self._failure = f"{sys.executable} has exited with {launcher.returncode}: {last_line}", clock.now()

    def _read_log(self) -> None:
        for line in self._log.read().decode(errors="replace").splitlines() if self._log else ():
            try:
                event = json.loads(line)
                level, message = event["level"], event["message"]
            except (ValueError, TypeError, KeyError):
                level, message = "warning", line  # a library has written this itself
            if level == "critical":
                self._failure = message, clock.now()
            else:
                self._messages.append(message)

    def take_messages(self) -> list[str]:
        """The warnings and errors that the daemon has logged since this writer joined, or since the last call."""
        with _no_fork:
            self._read_log()
            messages, self._messages = self._messages, []
            if not self._lease:
                self.close_descriptors()
        return messages

    def ask(self, request: Request, expected: type[_R], deadline: clock.Deadline) -> _R:
        try:
            return control.ask_until(self.address, request, expected, deadline, self.ensure_running)
        except control.NoDaemonError:
            raise UnavailableError(
                f"the private daemon is not back in time; see {self.log_path}. What it has acknowledged is safe in its "
                "spool"
            ) from None

    def publish_and_leave(self, stream: str, has_written: bool, deadline: clock.Deadline) -> None:
        """A writer that has written nothing publishes too, since its copies may have written and not closed."""
        if self._is_published or not (self._lease or has_written):
            return
        try:
            # The daemon lacks the stream if nobody has written to it, or if an earlier daemon has published it all.
            streams = self.ask(Status(), Report, deadline).streams
            if any(entry.name == stream and (has_written or entry.unpublished) for entry in streams):
                self.ask(Publish(stream), Done, deadline)
            self._is_published = True
        except UnavailableError as error:
            raise UnavailableError(
                f"stream {stream!r} is not published: {error}. Call close again, or open a new writer with this output"
            ) from None
        finally:
            self.leave(deadline.left() if self._is_published else 0.0)

    def leave(self, timeout: float = 0.0) -> None:
        """Give up the lease. The last writer waits up to `timeout` for the daemon to end."""
        try:
            fd = self._lease.pop()
        except IndexError:
            return
        try:
            with contextlib.suppress(FileNotFoundError), open(self._folder.daemon_lock, "rb") as lock:
                fcntl.flock(fd, fcntl.LOCK_UN)
                self._wait_for_end(fd, lock.fileno(), timeout)
        finally:
            os.close(fd)

    def _wait_for_end(self, folder: int, lock: int, timeout: float) -> None:
        for step in clock.Deadline(timeout).steps():
            is_unused = try_lock(folder, fcntl.LOCK_EX)
            has_ended = try_lock(lock, fcntl.LOCK_SH)
            if is_unused and has_ended and not os.path.lexists(self._folder.spool_link):
                self._folder.remove(folder)
            # Only the daemon's own lock on the folder refuses a shared one.
            has_writers = not is_unused and try_lock(folder, fcntl.LOCK_SH)
            for fd in (lock, folder):
                fcntl.flock(fd, fcntl.LOCK_UN)
            if has_ended or has_writers:
                return
            time.sleep(min(step, _POLL_SECONDS))

    def close_descriptors(self) -> None:
        """This unlocks nothing that another process shares, so a forked child can use it on its parent's lease."""
        with contextlib.suppress(IndexError):
            os.close(self._lease.pop())
        log, self._log = self._log, None
        if log:
            log.close()


def running_daemons(folder: str) -> list[str]:
    """The sockets of this user's private daemons whose output holds `folder`, and that have no `storage_options`."""
    outputs = (folder[:end] for end in reversed(range(1, len(folder))) if folder[end] == "/")
    leases = [LeaseFolder(_folder_for(PrivateOutput(output, {}), dict(os.environ))) for output in outputs]
    sockets = []
    for lease in leases:
        with contextlib.suppress(FileNotFoundError):
            os.close(lease.open())
            sockets.append(lease.socket)
    return sockets


def _open(path: str) -> FileIO:
    """Open or make a file, at its end."""
    return FileIO(path, "a+")


def _folder_for(output: PrivateOutput, environment: dict[str, str]) -> str:
    variables = {name: value for name, value in environment.items() if name.startswith(_STORE_VARIABLES)}
    identity = [output.path, output.storage_options, variables if _URL.match(output.path) else {}]
    key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
    # $XDG_RUNTIME_DIR goes when its user logs out, and a scheduler's $TMPDIR is often too long for a socket.
    parent = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return os.path.join(parent, f"rolloutd-{os.geteuid()}-{key}")
