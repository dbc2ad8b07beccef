"""Threads for calls that may never return. Python joins its usual worker threads at exit, and not these."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


def detach(work: Callable[[], _T]) -> Future[_T]:
    """Start `work` in a daemon thread of its own."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 (the future's reader gets it)
            future.set_exception(error)

    threading.Thread(target=run, name="rolloutd-detached", daemon=True).start()
    return future


class DetachedExecutor(ThreadPoolExecutor):
    """For an asyncio loop, which takes no other class, and resolves host names in its executor."""

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        return detach(lambda: fn(*args, **kwargs))
