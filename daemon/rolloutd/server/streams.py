"""All streams of one spool: opening and recovering them, forgetting one, and draining them at the end."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from logging import getLogger
from time import monotonic

import anyio
from anyio.abc import TaskGroup

from rolloutd import names
from rolloutd.config import Config, redact_url
from rolloutd.disk import Disk
from rolloutd.errors import AccessError, Error, LimitError, RefusedError, SpoolError, StoreError, UsageError
from rolloutd.output.destination import nesting_message
from rolloutd.protocol.messages import StreamReport
from rolloutd.server.publish.retries import LONGEST_PAUSE
from rolloutd.server.shared import DaemonContext, in_thread
from rolloutd.server.stream import Stream
from rolloutd.server.waiting import Signal, background_tasks, backoff
from rolloutd.spool.folder import Spool, is_spool

logger = getLogger(__name__)


class Streams:
    def __init__(self, shared: DaemonContext, tasks: TaskGroup) -> None:
        self.shared = shared
        self.by_name: dict[str, Stream] = {}
        self._tasks = tasks
        # These streams have logs that cannot be recovered yet.
        self.unrecovered: dict[str, Stream] = {}
        # A writer waits for its stream's event while the log is unrecovered or is being deleted.
        self._closed: dict[str, anyio.Event] = {}
        # This is notified when `by_name` changes.
        self.changed = Signal()

    async def recover(self) -> None:
        for name in self.shared.spool.streams():
            try:
                stream = Stream(names.check_stream(name), self.shared)
            except UsageError:
                logger.warning("the spool has a folder %r that is no stream's; it is left alone", name)
                continue
            if await stream.recover():
                self._start_recovered(stream)
            else:
                self.unrecovered[name], self._closed[name] = stream, anyio.Event()
                self._tasks.start_soon(self._recover_later, stream)

    async def _recover_later(self, stream: Stream) -> None:
        for pause in backoff(LONGEST_PAUSE):
            await anyio.sleep(pause)
            if await stream.recover():
                break
        del self.unrecovered[stream.name]
        self._start_recovered(stream)
        stream.reconfigure()
        self._closed.pop(stream.name).set()

    def _start_recovered(self, stream: Stream) -> None:
        self._start(stream)
        if rows := stream.unpublished():
            logger.info("stream %r: recovered %d rows, which are published now", stream.name, rows)

    def _start(self, stream: Stream) -> Stream:
        self.by_name[stream.name] = stream
        stream.start(self._tasks)
        self.changed.notify()
        return stream

    def name_for(self, asked: str, user: str, producer: int | None = None) -> str:
        """The full name of a writer's stream. A writer that reconnects keeps its stream, even after a reload."""
        names.check_stream(asked)
        for name, stream in self.by_name.items() if producer is not None else ():
            if producer in stream.log.state.producers and asked in (name, name.partition("/")[2]):
                return name
        return names.check_stream(names.personal(user, asked)) if self.shared.config.output.per_user else asked

    def find(self, asked: str, user: str) -> str:
        """The full name of the stream that a command names. Users may leave their own name out of it."""
        personal = names.personal(user, asked)
        return personal if asked not in self.by_name and personal in self.by_name else asked

    async def open(self, name: str) -> Stream:
        while name in self._closed:
            await self._closed[name].wait()
        if name in self.by_name:
            return self.by_name[name]
        if len(self.by_name) >= (limit := self.shared.config.limits.max_streams):
            raise LimitError(
                f"the daemon has {limit} streams, which is limits.max_streams; "
                "free some with `rolloutd forget STREAM`, or raise the limit"
            )
        return self._start(Stream(name, self.shared))

    def claim_folder(self, stream: Stream) -> None:
        if not stream.has_folder:
            for other in self.by_name.values():
                if other.has_folder and names.nested(stream.name, other.name):
                    raise RefusedError(nesting_message(stream.name, other.name))
            stream.has_folder = True

    async def publish(self, name: str | None) -> None:
        """Return once all that one stream, or every stream, has acknowledged by now is visible."""
        late = [other for other in self.unrecovered if name in (None, other)]
        streams = self.by_name.values() if name is None else [] if late else [self._known(name)]
        for is_done in [stream.request_cut() for stream in streams]:
            while not is_done():
                await self.shared.published.wait()
        for other in late:
            await self.publish((await self.open(other)).name)

    def _known(self, name: str) -> Stream:
        if name in self.unrecovered:
            raise RefusedError(f"stream {name!r}: {self.unrecovered[name].trouble}; mend that first")
        if name not in self.by_name:
            known = names.shorten(sorted(self.by_name), 300)
            raise RefusedError(f"the daemon has no stream {names.shorten(name)}; its streams are {known}")
        return self.by_name[name]

    async def forget(self, name: str, only_of: str | None = None) -> None:
        """With `only_of`, the stream must be that user's."""
        stream = self._known(name)
        if only_of is not None and (owner := stream.log.state.owner) not in ("", only_of):
            raise AccessError(f"stream {name!r} belongs to {owner}; only that user or an administrator may forget it")
        self._check_unused(stream)
        try:
            look = partial(stream.context.destination.leftovers, list(stream.tables))
            folders = await in_thread(self.shared.surveys[stream.context.destination.store_key()], look, abandon=True)
        except (OSError, StoreError) as error:
            raise RefusedError(f"cannot tell whether the folder of stream {name!r} is empty: {error}") from error
        if folders:
            listed = " and ".join(map(redact_url, folders))
            raise RefusedError(f"stream {name!r} still has files in {listed}; move or delete them first")
        # Its rows count from 0 again, and must not take the names of the files that were moved away.
        self.shared.spool.renew_log_id()
        await self._remove(stream)
        logger.info("forgot stream %r", name)

    async def drop_if_unused(self, stream: Stream) -> None:
        """Remove a stream that was opened and never written to."""
        if not (stream.has_folder or stream.producers or stream.log.state.producers):
            try:
                await self._remove(stream)
            except RefusedError as error:
                logger.debug("stream %r stays: %s", stream.name, error)

    def _check_unused(self, stream: Stream) -> None:
        if count := len(stream.producers):
            raise RefusedError(f"stream {stream.name!r} still has writers ({count}); close them first")
        if rows := stream.unpublished():
            raise RefusedError(
                f"stream {stream.name!r} has {rows} rows that are not published yet; "
                "run `rolloutd publish`, and then move its folder away"
            )

    async def _remove(self, stream: Stream) -> None:
        while not stream.committer.is_idle and not stream.producers:
            await stream.committer.changed.wait()
        self._check_unused(stream)
        if self.by_name.get(stream.name) is not stream:
            return
        del self.by_name[stream.name]
        stream.stop()
        self.changed.notify()
        self.shared.metrics.remove(stream.name)
        self.shared.health.failures.pop(stream.name, None)
        stream.quota.update(0, 0, 0)
        self._closed[stream.name] = anyio.Event()
        try:
            with anyio.CancelScope(shield=True):
                await in_thread(self.shared.syncs, stream.log.wal.remove)
        except OSError as error:
            raise SpoolError(f"cannot delete {stream.log.wal.folder}: {error}") from error
        finally:
            self._closed.pop(stream.name).set()

    async def drain(self) -> None:
        """Publish everything, or stop once nothing has moved for `shutdown_timeout`. Intake has ended."""
        self.shared.progress()
        async with background_tasks() as tasks:
            tasks.start_soon(self._cancel_when_stuck, tasks.cancel_scope)
            while self.unpublished() or not all(stream.committer.is_idle for stream in self.by_name.values()):
                await self.publish(None)
                for stream in list(self.by_name.values()):
                    if not stream.committer.is_idle:
                        await stream.committer.changed.wait(0.1)

    async def _cancel_when_stuck(self, scope: anyio.CancelScope) -> None:
        while True:
            seen = self.shared.progressed_at
            await anyio.sleep(max(0.0, seen + self.shared.config.shutdown_timeout - monotonic()))
            if self.shared.progressed_at == seen:
                scope.cancel()

    def unpublished(self) -> int:
        """A log that cannot be recovered counts as one row, since it may hold any number."""
        return sum(stream.unpublished() for stream in self.by_name.values()) + len(self.unrecovered)

    def reports(self) -> list[StreamReport]:
        return [stream.report() for _, stream in sorted((self.by_name | self.unrecovered).items())]


@asynccontextmanager
async def open_streams(shared: DaemonContext) -> AsyncIterator[Streams]:
    """Recover the spool's streams and run their tasks. What is not drained by the end stays in the spool."""
    failure = None
    async with anyio.create_task_group() as tasks:
        streams = Streams(shared, tasks)
        try:
            await streams.recover()
            yield streams
        except Error as error:
            failure = error  # raised below, where no exception group wraps it
        finally:
            tasks.cancel_scope.cancel()
    for stream in streams.by_name.values():
        if rows := stream.unpublished():
            logger.warning(
                "stream %r: %d rows stay in the spool %s (%s); the next start, or `rolloutd drain`, publishes them",
                *(stream.name, rows, shared.spool.path, stream.trouble or "stopped before they were published"),
            )
    for stream in streams.unrecovered.values():
        logger.warning("stream %r stays in the spool %s, since %s", stream.name, shared.spool.path, stream.trouble)
    if failure:
        raise failure


async def drain_spool(config: Config, disk: Disk | None = None) -> tuple[int, int]:
    """Publish what a spool holds, with no listener. Returns the samples published and the rows left."""
    if not is_spool(config.spool.path):
        return 0, 0
    disk = disk or Disk()
    with closing(Spool(config.spool.path, disk)) as spool:
        async with open_streams(DaemonContext(config, spool, disk)) as streams:
            await streams.drain()
    return sum(stream.metrics.published_samples.value for stream in streams.by_name.values()), streams.unpublished()
