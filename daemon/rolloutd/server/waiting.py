"""Waiting on the loop: for a change, before another try, and with tasks in the background."""

import math
import random
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup

from rolloutd.errors import Error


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
async def background_tasks() -> AsyncIterator[TaskGroup]:
    """A task group whose tasks are cancelled when the block ends. An error of ours comes out of the block unwrapped."""
    failure = None
    async with anyio.create_task_group() as tasks:
        try:
            yield tasks
        except Error as error:
            failure = error
        tasks.cancel_scope.cancel()
    if failure:
        raise failure


def backoff(longest: float) -> Iterator[float]:
    """Give pauses that double, each a little shorter at random, so that daemons do not retry in step."""
    pause = 0.05
    while True:
        yield pause * random.uniform(0.7, 1.0)
        pause = min(2 * pause, longest)
