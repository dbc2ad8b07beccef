"""Waiting on the loop: for a change, before another try, and beside a task."""

import math
import random
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio

from rolloutd.errors import Error

_T = TypeVar("_T")


class Signal:
    """Wakes the tasks that wait on it now. They check their condition, and wait again with no await between."""

    def __init__(self) -> None:
        self._waiting: set[anyio.Event] = set()

    def notify(self) -> None:
        for event in self._waiting:
            event.set()

    async def wait(self, timeout: float = math.inf, also: "Signal | None" = None) -> None:
        event = anyio.Event()
        signals = (self, also) if also else (self,)
        for signal in signals:
            signal._waiting.add(event)
        try:
            if timeout == math.inf:
                await event.wait()
            else:
                with anyio.move_on_after(timeout):
                    await event.wait()
        finally:
            for signal in signals:
                signal._waiting.remove(event)


@asynccontextmanager
async def beside(task: Callable[[_T], Coroutine[Any, Any, None]], argument: _T) -> AsyncIterator[anyio.CancelScope]:
    """Run a task until the block ends or its scope is cancelled. An error of ours comes out of it unwrapped."""
    scope, failure = anyio.CancelScope(), None

    async def run() -> None:
        with scope:
            await task(argument)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        try:
            yield scope
        except Error as error:
            failure = error
        scope.cancel()
    if failure:
        raise failure


def backoff(longest: float) -> Iterator[float]:
    """Give pauses that double, each a little shorter at random, so that daemons do not retry in step."""
    pause = 0.05
    while True:
        yield pause * random.uniform(0.7, 1.0)
        pause = min(2 * pause, longest)
