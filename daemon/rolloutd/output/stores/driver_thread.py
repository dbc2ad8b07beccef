"""A store's thread, its event loop, and the driver that runs there."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from logging import getLogger
from time import monotonic
from typing import Any, TypeVar

from rolloutd.output.store import StagedFileError
from rolloutd.output.stores import drivers
from rolloutd.output.stores.base import Driver, DriverSettings, ObjectExistsError
from rolloutd.output.threads import DetachedExecutor

logger = getLogger(__name__)

_T = TypeVar("_T")

# Making a driver takes processor time and a request for credentials, and in an outage every table's calls fail.
_MIN_DRIVER_SECONDS = 5.0


@dataclass
class _DriverInUse:
    driver: Driver
    made_at: float = field(default_factory=monotonic)
    calls: set[asyncio.Task[Any]] = field(default_factory=set)
    has_failed: bool = False

    @property
    def needs_replacing(self) -> bool:
        return self.has_failed and monotonic() - self.made_at >= _MIN_DRIVER_SECONDS


class DriverThread:
    """Runs calls on a driver, and replaces a driver that has failed. Any thread may use it.

    A driver looks for credentials once, and keeps what it found even if that was nothing. Its errors do not say
    reliably whether that is the cause, so any failure leads to a new driver.
    """

    def __init__(self, settings: DriverSettings) -> None:
        self._settings = settings
        self._current: _DriverInUse | None = None
        self._connecting = asyncio.Lock()
        self._closing = asyncio.Event()
        # The loop holds its tasks only weakly.
        self._retiring: set[asyncio.Task[None]] = set()
        # This is not fsspec's common loop, so a driver that blocks it holds up no other store.
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(DetachedExecutor())
        threading.Thread(target=self._run, name="rolloutd-store", daemon=True).start()

    def submit(self, work: Callable[[Driver], Awaitable[_T]], alive: Callable[[], None]) -> Future[_T]:
        """Start `work`. `alive` is called once it has a driver. Cancelling the future cancels the work."""
        return asyncio.run_coroutine_threadsafe(self._call(work, alive), self._loop)

    def close(self) -> None:
        """Have the connections closed and the thread ended. It does not block, so the garbage collector may call it."""
        self._loop.call_soon_threadsafe(self._closing.set)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        finally:
            self._loop.close()

    async def _serve(self) -> None:
        await self._closing.wait()
        async with self._connecting:
            self._retire()
        await asyncio.gather(*self._retiring)
        leftovers = asyncio.all_tasks() - {asyncio.current_task()}
        for task in leftovers:
            task.cancel()
        await asyncio.gather(*leftovers, return_exceptions=True)

    async def _call(self, work: Callable[[Driver], Awaitable[_T]], alive: Callable[[], None]) -> _T:
        async with self._connecting:
            if self._current is None or self._current.needs_replacing:
                self._retire()
                self._current = _DriverInUse(await drivers.connect(self._settings))
                alive()
            used = self._current
        task = asyncio.current_task()
        assert task is not None
        used.calls.add(task)
        try:
            return await work(used.driver)
        except (ObjectExistsError, StagedFileError):
            raise
        except BaseException:
            # A call that was cancelled has hung, which is a failure too.
            used.has_failed = True
            raise
        finally:
            used.calls.remove(task)

    def _retire(self) -> None:
        if self._current is not None:
            task = asyncio.create_task(self._close_when_unused(self._current))
            self._retiring.add(task)
            task.add_done_callback(self._retiring.remove)
            self._current = None

    async def _close_when_unused(self, used: _DriverInUse) -> None:
        """One stream's failure must not break off another's upload, nor a cancelled upload's cleaning up."""
        if used.calls:
            await asyncio.wait(used.calls)
        try:
            async with asyncio.timeout(self._settings.timeout):
                await used.driver.close()
        except Exception as error:  # noqa: BLE001 (each driver has its own family of errors)
            logger.warning("a store's connections could not be closed (%s)", type(error).__name__)
