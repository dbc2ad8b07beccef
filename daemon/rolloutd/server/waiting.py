"""Waiting on the loop: for a change, and before another try."""

import math
import random
from collections.abc import Iterator

import anyio


class Signal:
    """Wakes the tasks that wait on it now. They check their condition, and wait again with no await between."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self, timeout: float = math.inf) -> None:
        if self._event is None:
            self._event = anyio.Event()
        if timeout == math.inf:
            await self._event.wait()
        else:
            with anyio.move_on_after(timeout):
                await self._event.wait()


def backoff(longest: float) -> Iterator[float]:
    """Pauses that double, each a little shorter at random, so that daemons do not return to a store in step."""
    pause = 0.05
    while True:
        yield pause * random.uniform(0.7, 1.0)
        pause = min(2 * pause, longest)
