"""A lock, a condition and a thread start that Ctrl-C cannot upset."""

import _thread
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from rolloutd.client.clock import Deadline


class InterruptSafeLock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that a `with` block releases wherever a signal handler raises.

    Python 3.14 runs signal handlers after an `__enter__` that is written in C, before the block is protected. It
    does not do so after one that is written in Python. `__exit__` has to stay in C, because a Python function can be
    interrupted before its first line.
    """

    def __enter__(self) -> None:  # type: ignore[override]
        try:
            self.acquire()
        except BaseException:
            # `contextlib.suppress` would give a second interrupt a place to strike before the release.
            try:  # noqa: SIM105
                self.release()
            except RuntimeError:
                pass  # The interrupt came while another thread had the lock.
            raise


class InterruptSafeCondition:
    """A condition variable whose waiters do not hold its lock.

    `threading.Condition` releases and retakes the lock in Python code, and an interrupt in between leaves
    the caller's `with` to release a lock that it does not hold.
    """

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._waiters: list[threading.Lock] = []
        self._nested = threading.Condition(lock)

    def notify_all(self) -> None:
        """The caller holds the lock."""
        while self._waiters:
            self._waiters.pop().release()
        self._nested.notify_all()

    def wait_for(self, is_done: Callable[[], bool], timeout: float) -> bool:
        # A signal handler may have interrupted a call that holds the lock, and only a condition can release it.
        is_nested = self._lock._is_owned()
        waiter = threading.Lock()
        waiter.acquire()
        for step in Deadline(timeout).steps():
            with self._lock:
                if is_done():
                    return True
                if not step:
                    break
                if is_nested:
                    self._nested.wait(step)
                    continue
                if waiter not in self._waiters:
                    # A notification may have come just after the last step ran out, and left it released.
                    waiter.acquire(blocking=False)
                    self._waiters.append(waiter)
            waiter.acquire(timeout=step)
        return False


def start_thread(thread: threading.Thread) -> None:
    """`Thread.start` takes a lock that all threads need, so it is called from a thread that no signal interrupts."""
    outcome: SimpleQueue[RuntimeError | None] = SimpleQueue()

    def start() -> None:
        try:
            thread.start()
        except RuntimeError as error:
            outcome.put(error)
        finally:
            outcome.put(None)

    _thread.start_new_thread(start, ())
    if error := outcome.get():
        raise error
