"""A process that only notes which signals reach it.

A signal does not say whether it was sent to one process or to many. `rolloutd run` learns that from a witness, which
stands beside its command: what reaches the witness has reached the command too.
"""

import contextlib
import logging
import signal
import subprocess
import sys
from collections.abc import Sequence

logger = logging.getLogger(__name__)

# It answers each byte of input with a line of the signals that have come since, and ends with its input.
_PROGRAM = """\
import os, signal as s
s.pthread_sigmask(s.SIG_BLOCK, s.valid_signals())
while os.read(0, 1): print(*[int(n) for n in s.sigpending() if s.sigtimedwait([n], 0)], flush=True)
"""


class Witness:
    """It inherits the caller's blocked signals, so it misses none of those while it starts."""

    def __init__(self, command: Sequence[str], in_our_group: bool) -> None:
        self._is_lost = False
        self._process = subprocess.Popen(
            # `pkill -f` must match the witness where it matches the command, and not by a path with our name in it.
            ["/proc/self/exe", "-I", "-S", "-c", _PROGRAM, *command],
            executable=sys.executable,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=None if in_our_group else 0,
        )

    def new_signals(self) -> list[int]:
        """The signals that have reached it since the last call."""
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        process.send_signal(signal.SIGCONT)  # A witness that is suspended would never answer.
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"?")
        answer = process.stdout.readline()
        if not answer and not self._is_lost:
            self._is_lost = True
            logger.warning("our helper process %d has ended, so the command may get a signal twice", process.pid)
        return list(map(int, answer.split()))

    def close(self) -> None:
        with self._process:
            self._process.kill()
