"""Whether the daemon can do its job, for the watchdog and for probes.

A full spool or a store that is down is no ill health: writers wait, and a restart would mend nothing.
"""

import math
import threading
from collections.abc import Callable
from time import monotonic
from typing import Literal


class Health:
    def __init__(self) -> None:
        self.phase: Literal["recovering", "serving", "stopping"] = "recovering"
        # Each stream whose log cannot be written has the reason here.
        self.failures: dict[str, str] = {}
        # Since the first of those failures, this is when any stream last wrote.
        self._written_at = -math.inf
        self._writing_since: dict[int, float] = {}

    def failed(self, stream: str, reason: str) -> None:
        if not self.failures:
            self._written_at = -math.inf
        self.failures[stream] = reason

    def wrote(self, stream: str) -> None:
        self.failures.pop(stream, None)
        self._written_at = monotonic()

    def watched(self, write: Callable[[], None]) -> None:
        """Make a call to the spool's disk, in a worker thread."""
        thread = threading.get_ident()
        self._writing_since[thread] = monotonic()
        try:
            write()
        finally:
            del self._writing_since[thread]

    def problem(self, patience: float) -> str | None:
        """`patience` is how many seconds a write may take."""
        waited = monotonic() - min(self._writing_since.copy().values(), default=monotonic())
        if waited > patience:
            return f"a write to the spool has not returned for {waited:.0f} s"
        # While other streams write, the disk works, and a restart would only interrupt them.
        return None if monotonic() - self._written_at < patience else next(iter(self.failures.values()), None)
