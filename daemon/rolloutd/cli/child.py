"""A real daemon in a process of its own, for `demo` and `bench`."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rolloutd.client import control
from rolloutd.errors import Error
from rolloutd.protocol.messages import Done, Publish, Report, Status

_START_SECONDS = 60.0
_PATIENCE = 600.0


@dataclass(frozen=True)
class ChildDaemon:
    pid: int
    address: str

    def status(self) -> Report:
        return control.ask([self.address], Status(), Report, _PATIENCE)

    def publish(self) -> None:
        control.ask([self.address], Publish(), Done, _PATIENCE)


def unwind_on_signals() -> None:
    """Have `kill` and a closed terminal run our cleanups, as Ctrl-C does. Otherwise the daemon would outlive us."""
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, lambda received, frame: sys.exit(128 + received))


@contextlib.contextmanager
def child_daemon(folder: str | None, *flags: str) -> Iterator[ChildDaemon]:
    """Start a daemon whose spool is a temporary folder inside `folder`, or in the system's default place."""
    with contextlib.ExitStack() as stack:
        spool = stack.enter_context(tempfile.TemporaryDirectory(prefix=".rolloutd-", dir=folder))
        address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")), "rolloutd.sock")
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        argv = [sys.executable, "-m", "rolloutd", "serve", "--socket", address, "--spool", spool, *flags]
        # The daemon has its own session, so that Ctrl-C reaches it only through us, and once.
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stderr=log, start_new_session=True)
        stack.callback(process.wait)
        stack.callback(process.terminate)
        daemon = ChildDaemon(process.pid, address)
        deadline = time.monotonic() + _START_SECONDS
        while not _answers(daemon):
            if process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                raise Error(f"the daemon did not start: {log.read().removeprefix('Error: ').strip()}")
            time.sleep(0.02)
        yield daemon


def _answers(daemon: ChildDaemon) -> bool:
    try:
        daemon.status()
    except control.NoDaemonError:
        return False
    return True
