"""Waiting on the loop: for a change, and before another try."""

import math
import random
from collections.abc import Iterator

import anyio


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


def backoff(longest: float) -> Iterator[float]:
    """Pauses that double, each a little shorter at random, so that daemons do not return to a store in step."""
    pause = 0.05
    while True:
        yield pause * random.uniform(0.7, 1.0)
        pause = min(2 * pause, longest)
