import contextlib
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.daemons import ROLLOUTD, wait_for

_REPOSITORY = Path(__file__).parents[2]
# Makes standard input the controlling terminal of a new session, as a terminal emulator does.
_LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


@pytest.fixture(autouse=True)
def short_folder(tmp_path, monkeypatch):
    """Commands run in a folder of the test's, and keep sockets and temporary files in this one."""
    folder = tempfile.mkdtemp(prefix="rolloutd-test-", dir="/tmp")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
    monkeypatch.setenv("TMPDIR", folder)
    monkeypatch.setenv("PYTHONPATH", str(_REPOSITORY), prepend=os.pathsep)
    yield Path(folder)
    shutil.rmtree(folder)


@pytest.fixture
def spawn():
    """Starts `rolloutd` with pipes, in a process group that ends with the test."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, before=(), **options):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            options = pipes | {"text": True, "start_new_session": True} | options
            process = stack.enter_context(subprocess.Popen([*before, *ROLLOUTD, *map(str, arguments)], **options))
            stack.callback(_end, process)
            return process

        yield start


def _end(process):
    if process.poll() is None:
        # First in the way that lets it end a daemon of its own.
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class Terminal:
    def __init__(self, process, fd):
        self.process = process
        self._fd = fd
        self._shown = b""

    @property
    def screen(self):
        """All that has been shown so far."""
        with contextlib.suppress(OSError):  # how a terminal says that its last process has gone
            while select.select([self._fd], [], [], 0)[0] and (data := os.read(self._fd, 65536)):
                self._shown += data
        return self._shown.decode(errors="replace")

    def expect(self, text):
        wait_for(lambda: text in self.screen, repr(text))

    def press_ctrl_c(self):
        os.write(self._fd, b"\x03")

    def exit_status(self):
        wait_for(lambda: self.screen is not None and self.process.poll() is not None, "the command to end")
        return self.process.returncode


@pytest.fixture
def terminal(spawn, monkeypatch):
    """Starts `rolloutd` in the foreground of a terminal."""
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()

    def start(*arguments):
        login = [sys.executable, "-c", _LOGIN]
        return Terminal(spawn(*arguments, before=login, stdin=theirs, start_new_session=False), ours)

    yield start
    os.close(ours)
    os.close(theirs)
