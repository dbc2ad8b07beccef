"""The clock for all of a client's timeouts. It counts only the time in which the process ran.

A process that was suspended, by Ctrl-Z, a scheduler or a debugger, had no chance to hear from the daemon, so that time
says nothing about the daemon. The system does not tell a process that it was suspended. Instead, whoever waits reads
this clock every `STEP`, and a far longer gap between two readings is taken for a suspension.
"""

from collections.abc import Iterator
from time import monotonic

# The longest that anyone may block while a timeout is running.
STEP = 0.05
# This much of a gap still counts, so that timeouts stay on time on a busy machine, where threads wake late.
_LONGEST_GAP = 0.25

# The system's clock and ours at the last reading. The pair is replaced in one step, so threads, signal handlers
# and forked children need no lock.
_last_reading = (monotonic(), 0.0)


def now() -> float:
    """Seconds from an arbitrary start."""
    global _last_reading
    system_before, before = _last_reading
    system = monotonic()
    reading = before + min(system - system_before, _LONGEST_GAP)
    _last_reading = system, reading
    return reading


class Deadline:
    def __init__(self, timeout: float) -> None:
        self._at = now() + timeout

    def left(self) -> float:
        return max(0.0, self._at - now())

    def steps(self) -> Iterator[float]:
        """How long each attempt at something may block. The last attempt gets 0, and comes after the deadline."""
        while left := self.left():
            yield min(left, STEP)
        yield 0.0
