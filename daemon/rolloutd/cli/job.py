"""The command of `rolloutd run`: starting it, giving it each signal once, and learning its status.

The command stays in our process group, so the terminal, job control and pipelines treat it as they would without us.
"""

import contextlib
import logging
import math
import os
import queue
import signal
import threading
from collections import deque
from time import monotonic

import anyio
import anyio.to_thread

from rolloutd import addresses
from rolloutd.cli.witness import Witness

logger = logging.getLogger(__name__)

CANNOT_EXECUTE, NOT_FOUND = 126, 127

_STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
# Schedulers send the last two to ask for a checkpoint.
_FORWARDED = {*_STOPPING, signal.SIGUSR1, signal.SIGUSR2}
# A sender that signals a job's processes one by one is taken to reach them all within this many seconds.
_SPREAD = 0.5


def block_signals() -> None:
    """Make every signal of ours wait for a `WatchedCommand`. Call it before any thread starts."""
    # Where our parent ignores it, the kernel would discard the command's status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})


class WatchedCommand:
    """The command, watched by threads that take all our signals."""

    def __init__(self, argv: tuple[str, ...]) -> None:
        self.status = CANNOT_EXECUTE
        self._argv = argv
        self._events: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()

    async def next_event(self) -> None:
        """Wait for an event. The first is the command's end, and each later one is a request to stop."""
        try:
            await anyio.to_thread.run_sync(self._events.get, abandon_on_cancel=True)
        except anyio.get_cancelled_exc_class():
            self._events.put(None)  # frees the abandoned thread, which Python would wait for at exit
            raise

    def start(self, address: str) -> None:
        # A Ctrl-C while the daemon was starting had no command to reach.
        if early := [s for s in signal.sigpending() & _STOPPING if signal.getsignal(s) != signal.SIG_IGN]:
            self.status = 128 + min(early)
            self._events.put(None)
            return
        with contextlib.ExitStack() as stack:
            try:
                # A command may leave our process group, and is then reached by what reaches the second witness.
                inside = stack.enter_context(contextlib.closing(Witness(self._argv, in_our_group=True)))
                outside = stack.enter_context(contextlib.closing(Witness(self._argv, in_our_group=False)))
                pid = os.posix_spawnp(
                    self._argv[0],
                    self._argv,
                    os.environ | {addresses.ENVIRONMENT_VARIABLE: address},
                    setsigmask=(),
                    setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
                )
            except OSError as error:
                logger.error("cannot run %r: %s", self._argv[0], error.strerror)
                self._events.put(None)
                return
            # These may have reached the witnesses before there was a command.
            for signum in signal.sigpending() & _FORWARDED:
                _send(pid, signal.sigwait([signum]))
            threading.Thread(target=self._receive, daemon=True).start()
            threading.Thread(target=self._watch, args=[pid, inside, outside, stack.pop_all()], daemon=True).start()

    def _receive(self) -> None:
        # The timed wait is the queue's, because `sigtimedwait` can return a made-up signal after a suspension.
        while True:
            self._signals.put(signal.sigwait({*_FORWARDED, signal.SIGCHLD}))

    def _watch(self, pid: int, inside: Witness, outside: Witness, witnesses: contextlib.ExitStack) -> None:
        with witnesses:
            code = self._forward_until_end(pid, inside, outside)
        self.status = code if code >= 0 else 128 - code
        ended_at = monotonic()
        self._events.put(None)
        while True:
            # A signal that ended the command must not also cut the publishing short.
            if self._signals.get() in (signal.SIGINT, signal.SIGQUIT) and monotonic() > ended_at + _SPREAD:
                self._events.put(None)

    def _forward_until_end(self, pid: int, inside: Witness, outside: Witness) -> int:
        """Hold each signal for a moment, and pass it on unless the command has got it from its sender."""
        held: deque[tuple[float, int]] = deque()
        witnessed_at: dict[int, float] = {}
        while (ended := os.waitpid(pid, os.WNOHANG))[0] != pid:
            # The witnesses are also asked while nothing is held, so that an old signal cannot pass for a new one.
            timeout = max(0.0, held[0][0] + _SPREAD - monotonic()) if held else _SPREAD
            with contextlib.suppress(queue.Empty):
                if (signum := self._signals.get(timeout=timeout)) != signal.SIGCHLD:
                    held.append((monotonic(), signum))
            now = monotonic()
            in_group, out_of_group = inside.new_signals(), outside.new_signals()
            for signum in in_group if os.getpgid(pid) == os.getpgrp() else out_of_group:
                witnessed_at[signum] = monotonic()
            while held and held[0][0] + _SPREAD <= now:
                received_at, signum = held.popleft()
                if witnessed_at.get(signum, -math.inf) < received_at - _SPREAD:
                    _send(pid, signum)
        return os.waitstatus_to_exitcode(ended[1])


def _send(pid: int, signum: int) -> None:
    try:
        os.kill(pid, signum)
    except PermissionError as error:  # the command has become another user, as `sudo` does
        logger.warning("cannot pass %s on to the command: %s", signal.Signals(signum).name, error.strerror)
