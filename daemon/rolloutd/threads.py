"""Threads that all readers of a process share, for short work that releases the GIL or waits for a store."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from rolloutd.system import usable_cpus

_T = TypeVar("_T")
_R = TypeVar("_R")

_MAX_THREADS = 16


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, and so gets a pool of its own."""
    return ThreadPoolExecutor(_MAX_THREADS, "rolloutd worker")


def in_threads(
    work: Callable[[_T], _R], items: Sequence[_T], most: int = _MAX_THREADS, waits: bool = False
) -> list[_R]:
    """Map the items in up to `most` threads, and in no more than there are CPUs unless the work mostly `waits`.

    The caller's thread is one of them and can do all the work, so `work` may call this too.
    """
    results: list[Any] = [None] * len(items)
    left = iter(range(len(items)))

    def run() -> None:
        try:
            for number in left:
                results[number] = work(items[number])
        finally:
            for _ in left:  # After an error, the other threads take no more.
                continue

    count = min(most, len(items), _MAX_THREADS if waits else usable_cpus())
    helpers = [_pool(os.getpid()).submit(run) for _ in range(count - 1)]
    try:
        run()
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    if error := next(filter(None, errors), None):
        raise error
    return results
