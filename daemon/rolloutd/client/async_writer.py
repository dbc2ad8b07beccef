"""`AsyncWriter`: the writer for asyncio and Trio."""

import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Self, TypeVar

import anyio
import anyio.to_thread

from rolloutd import names
from rolloutd.client.episode import BaseEpisode
from rolloutd.client.producer import Producer
from rolloutd.client.writer import BaseWriter, MustWait, Writer, as_batch, table_of

_T = TypeVar("_T")


class AsyncWriter(BaseWriter):
    """`Writer`, with the same arguments, whose calls are awaited and never block the event loop.

    Tasks may share one. Their calls are queued in the order in which they were made. A call that is cancelled
    while it waits for the daemon has queued nothing.
    """

    def __init__(self, stream: str, *arguments: Any, **options: Any) -> None:
        self.__setstate__(Writer(stream, *arguments, **options))

    def __setstate__(self, writer: Writer) -> None:
        self._writer = writer
        self.stream = writer.stream
        self.set_spaces = writer.set_spaces
        self._call_order = anyio.Lock()
        # With a limiter of its own, a stalled daemon takes no thread from the rest of the program.
        self._threads = anyio.CapacityLimiter(math.inf)

    def __getstate__(self) -> Writer:
        return self._writer

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        # What a cancelled task has written is still flushed, within the timeout.
        with anyio.CancelScope(shield=True):
            await self.close()

    @property
    def _producer(self) -> Producer:  # type: ignore[override]
        return self._writer._producer

    async def _wait(self, wait: Callable[[], object]) -> None:
        await anyio.to_thread.run_sync(wait, limiter=self._threads, abandon_on_cancel=True)

    async def _copy(self, work: Callable[[], _T]) -> _T:
        """Run `work` in a thread. Cancelling does not abandon it, since the caller may then reuse its arrays."""
        return await anyio.to_thread.run_sync(work, limiter=self._threads)

    async def write(self, columns: Any, module_id: str | None = None, *, lanes: Any = None) -> None:
        async with self._call_order:
            await self._write(columns, module_id, lanes)

    async def _write(self, batch: Any, module_id: str | None, lanes: Any) -> None:
        by_table = partial(self._writer._by_table, batch, module_id)
        # One of RLlib's batches may have to be decompressed.
        tables = by_table() if type(batch) is dict else await self._copy(by_table)
        for table, columns in tables.items():
            if not self._writer._is_ready(table):
                await self._wait(partial(self._writer._get_ready, table, columns))
        write = partial(self._writer._write, tables, lanes)
        await self._evolving(self._copy(partial(write, may_wait=False)), write)

    async def _evolving(self, attempt: Awaitable[None], again: Callable[[], None]) -> None:
        """If a call needs its table to evolve, wait for that apart from the copy, which cannot be cancelled."""
        try:
            await attempt
        except MustWait as first:
            work = first.work
        else:
            return
        await self._wait(work)
        await self._copy(again)

    async def write_rollout(
        self, columns: Mapping[str, Any], module_id: str | None = None, *, keep: Any = None
    ) -> None:
        async with self._call_order:
            rows, done = await self._copy(partial(self._writer._flatten, columns, module_id, keep))
            await self._write(rows, module_id, None)
            done()

    async def append(self, sample: Mapping[str, Any], module_id: str | None = None, *, lane: int | None = None) -> None:
        async with self._call_order:
            table = table_of(module_id)
            await self._evolving(self._append(sample, table, lane), partial(self._writer._append, sample, table, lane))

    async def _append(self, sample: Mapping[str, Any], table: str, lane: int | None) -> None:
        if self._writer._is_ready(table):
            self._writer._append(sample, table, lane, may_wait=False)
            return
        await self._wait(partial(self._writer._get_ready, table, as_batch(sample)))
        await self._copy(partial(self._writer._append, sample, table, lane, may_wait=False))

    async def label(self, episode_id: Any, /, **labels: Any) -> None:
        async with self._call_order:
            await self._wait(partial(self._writer._get_ready, names.LABELS, None))
            await self._copy(partial(self._writer.label, episode_id, **labels))

    def episode(self, episode_id: int | str | None = None) -> "AsyncEpisode":
        return AsyncEpisode(self, episode_id)

    async def flush(self, timeout: float | None = None) -> None:
        await self._after_earlier_calls(partial(self._writer.flush, timeout))

    async def publish(self, timeout: float | None = None) -> None:
        await self._after_earlier_calls(partial(self._writer.publish, timeout))

    async def close(self, timeout: float | None = None, *, publish: bool = False) -> None:
        await self._after_earlier_calls(partial(self._writer.close, timeout, publish=publish))

    async def _after_earlier_calls(self, wait: Callable[[], None]) -> None:
        await self._call_order.acquire()
        self._call_order.release()
        await self._wait(wait)


class AsyncEpisode(BaseEpisode[AsyncWriter]):
    """`Episode` for an `AsyncWriter`. It works in `with` and in `async with`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        return None

    async def append(self, sample: Mapping[str, Any], module_id: str | None = None) -> None:
        with self._numbers.sample(sample, module_id) as numbered:
            await self._writer.append(numbered, module_id)

    async def write(self, columns: Mapping[str, Any], module_id: str | None = None) -> None:
        with self._numbers.batch(columns, module_id) as numbered:
            await self._writer.write(numbered, module_id)

    async def label(self, **labels: Any) -> None:
        await self._writer.label(self.id, **labels)

    async def discard(self) -> None:
        await self.label(discard=True)
