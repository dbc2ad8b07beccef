"""A table's way out of the spool: one task encodes and cuts files, and another publishes them."""

from logging import getLogger

import anyio
from anyio.streams.memory import MemoryObjectSendStream

from rolloutd import names
from rolloutd.output.destination import KeyOrderError
from rolloutd.output.store import StagedFileError
from rolloutd.server.commit.committer import Committer
from rolloutd.server.commit.entries import TableState
from rolloutd.server.commit.payloads import IncomingBatch
from rolloutd.server.commit.tail import LogTail
from rolloutd.server.context import StreamContext
from rolloutd.server.observe.recent import Ages
from rolloutd.server.publish.encoder import FileEncoder, Finished
from rolloutd.server.publish.publisher import Evicted, Publisher
from rolloutd.server.publish.retries import LONGEST_PAUSE, Retries
from rolloutd.server.waiting import background_tasks, backoff

logger = getLogger(__name__)


class TablePipeline:
    def __init__(
        self, name: str, state: TableState, context: StreamContext, tail: LogTail, committer: Committer
    ) -> None:
        self.name = name
        self.retries = Retries(names.title(context.stream, name), context.metrics)
        self.encoder = FileEncoder(name, state, context, tail)
        self._publisher = Publisher(name, state, context, committer, self.retries)
        self._metrics = context.metrics
        self._ages = Ages()

    @property
    def acknowledged(self) -> int:
        return self.encoder.acknowledged

    @property
    def published(self) -> int:
        return self._publisher.published

    @property
    def unpublished_age(self) -> float:
        return self._ages.of(self.published) if self.published < self.acknowledged else 0.0

    def stored(self, arrival: IncomingBatch) -> None:
        self._ages.note(self.acknowledged, self.published)
        self.encoder.stored(arrival)

    def reconfigure(self) -> None:
        """Take the stream's new settings, and retry at once, since they may mend a failure."""
        self.encoder.reconfigure()
        self.retries.hurry.notify()

    def request_cut(self) -> None:
        """Have every row that is acknowledged by now published, and try again at once what has failed."""
        self.encoder.request_cut()
        self.retries.hurry.notify()

    def cut_early(self) -> None:
        """Cut to free room, unless a cut is under way. A spool that stays full would otherwise get a file a batch."""
        if self.published >= self.encoder.requested:
            self.encoder.request_cut()
        if self._publisher.should_evict:
            self.retries.hurry.notify()

    async def run(self) -> None:
        publisher, pauses = self._publisher, backoff(LONGEST_PAUSE)
        if publisher.cut:
            await self._resume()
        while True:
            published = publisher.published
            await self._publish_files()
            await publisher.discard_all()
            if publisher.published > published:
                pauses = backoff(LONGEST_PAUSE)
            await self.retries.hurry.wait(next(pauses))
            await self._resume()

    async def _resume(self) -> None:
        publisher = self._publisher
        await publisher.resume()
        self.encoder.rewind(publisher.published, publisher.cut, publisher.last_file)

    async def _publish_files(self) -> None:
        """Returns only when the staged files must be made anew."""
        # With no buffer, a table has at most two staged files: one that is leaving and one behind it.
        send, receive = anyio.create_memory_object_stream[Finished]()
        async with send, receive, background_tasks() as tasks:
            tasks.start_soon(self._encode, send)
            try:
                async for finished in receive:
                    await self._publisher.publish(finished)
            except Evicted:
                logger.debug("%s: its staged files give way, and are encoded again later", self.retries.title)
            except KeyOrderError as error:
                logger.info("%s: %s; encoding the file again in that order", self.retries.title, error)
            except StagedFileError as error:
                self._metrics.publish_errors.add()
                self._metrics.note_error(str(error))
                logger.error("%s: %s; encoding the file again", self.retries.title, error)

    async def _encode(self, files: MemoryObjectSendStream[Finished]) -> None:
        while True:
            finished = await self.retries.until_done("encode", self.encoder.next_file)
            if finished.file:
                self._publisher.hold(finished.file)
            await files.send(finished)
