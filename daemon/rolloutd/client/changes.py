"""Waiting for the sending thread in a way that Ctrl-C cannot upset."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

# Locks take no longer timeout than `threading.TIMEOUT_MAX`, and ours may be infinite.
_LONGEST_WAIT = 3600.0


class Changes:
    """A condition variable whose waiters do not hold its lock.

    `threading.Condition` releases and retakes the lock in Python code, and an interrupt in between leaves
    the caller's `with` to release a lock that it does not hold.
    """

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._waiters: list[threading.Lock] = []
        self._nested = threading.Condition(lock)

    def notify_all(self) -> None:
        """With the lock held."""
        while self._waiters:
            self._waiters.pop().release()
        self._nested.notify_all()

    def wait_for(self, is_done: Callable[[], bool], timeout: float) -> bool:
        deadline = monotonic() + timeout
        # A signal handler may have interrupted a call that holds the lock, and only a condition can lend it out.
        is_nested = self._lock._is_owned()
        while True:
            left = min(deadline - monotonic(), _LONGEST_WAIT)
            waiter = threading.Lock()
            waiter.acquire()
            with self._lock:
                if (done := is_done()) or left <= 0:
                    return done
                if is_nested:
                    self._nested.wait(left)
                    continue
                self._waiters.append(waiter)
            waiter.acquire(timeout=left)
