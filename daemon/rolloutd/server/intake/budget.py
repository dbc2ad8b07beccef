"""The memory that frames may take between the socket and the spool."""

from collections import deque

import anyio


class Budget:
    """Grants requests in order while any memory is left. So a large one never starves, and may exceed the limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._waiting: deque[tuple[int, anyio.Event]] = deque()

    @property
    def is_contended(self) -> bool:
        return bool(self._waiting)

    async def acquire(self, size: int) -> None:
        if not self._waiting and self.used < self.limit:
            self.used += size
            return
        granted = anyio.Event()
        self._waiting.append((size, granted))
        try:
            await granted.wait()
        except BaseException:
            if granted.is_set():
                self.release(size)
            else:
                self._waiting.remove((size, granted))
            raise

    def release(self, size: int) -> None:
        self.used -= size
        while self._waiting and self.used < self.limit:
            wanted, granted = self._waiting.popleft()
            self.used += wanted
            granted.set()


class Claim:
    """One frame's part of some budgets: its stream's, and then the daemon's. Releasing twice is harmless."""

    def __init__(self, size: int, *budgets: Budget) -> None:
        self._size = size
        self._budgets = budgets
        self._held: list[Budget] = []

    @property
    def is_contended(self) -> bool:
        return any(budget.is_contended for budget in self._held)

    async def acquire(self) -> None:
        for budget in self._budgets[len(self._held) :]:
            await budget.acquire(self._size)
            self._held.append(budget)

    def release(self) -> None:
        while self._held:
            self._held.pop().release(self._size)
