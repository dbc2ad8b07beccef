"""A table's publisher: it logs a file's cut, makes the file visible, and logs that it is."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from logging import getLogger
from time import monotonic
from typing import TypeVar

import anyio
from msgspec.structs import replace

from rolloutd import names
from rolloutd.config import format_size, redact_url
from rolloutd.errors import StoreError
from rolloutd.output.destination import Destination, Redirected
from rolloutd.output.file import StagedFile
from rolloutd.output.store import StagedFileError
from rolloutd.server.commit.committer import Committer
from rolloutd.server.commit.entries import Cut, Published, TableState
from rolloutd.server.context import StreamContext
from rolloutd.server.publish.encoder import Finished
from rolloutd.server.publish.retries import Retries
from rolloutd.server.shared import HungError, in_thread
from rolloutd.server.waiting import background_tasks
from rolloutd.table.names import FileName

logger = getLogger(__name__)

_T = TypeVar("_T")

# While an entry waits for the log, the publisher looks this often whether the log needs the room of its files.
_ENTRY_SECONDS = 0.1


class Evicted(StagedFileError):
    """The table cannot publish, and the spool needs the room of its staged files."""


class Publisher:
    """It takes files in order. After `resume`, `published`, `cut` and `last_file` are as the log has them.

    A file's `Published` entry is not waited for, so that it can share a sync with the next file's cut.
    """

    def __init__(
        self, name: str, state: TableState, context: StreamContext, committer: Committer, retries: Retries
    ) -> None:
        self.published, self.cut, self.last_file = state.published, state.cut, state.last_file
        self._name = name
        self._state = state
        self._context = context
        self._shared = context.shared
        self._committer = committer
        self._retries = retries
        self._staged: list[StagedFile] = []
        # This is set once the publisher's latest entry is on disk.
        self._logged: anyio.Event | None = None
        self._furthest_byte = 0
        self._moved_at = 0.0
        # A folder may only be slow, so each call that hangs doubles the time that the file's next calls get.
        self._hung_calls = 0
        self._has_failed = False
        # The table has one call under way at each `Destination.store_key`, also where that call has hung.
        self._calls: defaultdict[int, anyio.CapacityLimiter] = defaultdict(lambda: anyio.CapacityLimiter(1))

    @property
    def should_evict(self) -> bool:
        return self._has_failed and bool(self._staged) and self._context.quota.is_short

    def hold(self, file: StagedFile) -> None:
        """Take ownership of a staged file, which may have to wait for the one before it."""
        self._staged.append(file)
        self._context.quota.leaving_files += 1

    async def discard_all(self) -> None:
        for file in list(self._staged):
            await self._unstage(file)

    async def resume(self) -> None:
        """Wait until the store answers, so that nothing is encoded in vain. A cut whose file is there is finished."""
        await self._until_logged()
        if (cut := self.cut) is None:
            await self._at_store(None, Destination.look)
        elif found := await self._at_store(
            cut.root, lambda destination: destination.find(cut.root, cut.url, cut.stops)
        ):
            logger.info("had published %s (%d rows)", redact_url(cut.url), found.rows)
            if self._name != names.LABELS:
                self._context.metrics.published_samples.add(found.rows)
                self._context.metrics.published_files.add()
            self.last_file = str(FileName.of(found, cut.format))
            await self._finish(cut.stops[found.digest], found.rows)
            await self._until_logged()

    async def publish(self, finished: Finished) -> None:
        """Raises `StagedFileError` if the file must be encoded again. Every other failure is waited out."""
        if file := finished.file:
            url, is_new = await self._place(file, finished.stop, finished.cut)
            await self._unstage(file)
            self._count(file, url, is_new)
            self.last_file = file.name
        await self._finish(finished.stop, file.metadata.rows if file else 0)

    async def _finish(self, stop: int, rows: int) -> None:
        """Log that the rows before `stop` are done with. Of those that waited, `rows` were published."""
        self._retries.clear("publish")
        await self._until_logged()
        if lost := stop - self.published - rows:
            self._context.metrics.lost_samples.add(lost)
            self._context.metrics.note_error(f"{lost} acknowledged rows are lost to damage in the spool")
            logger.error("%s: %d acknowledged rows are lost to damage in the spool", self._retries.title, lost)
        self.cut, self._furthest_byte, self._hung_calls = None, 0, 0
        logged = self._logged = anyio.Event()

        def on_logged() -> None:
            self.published = stop
            logged.set()
            self._shared.progress()
            self._shared.published.notify()

        self._committer.submit_change(Published(self._name, stop, self.last_file), on_logged)

    async def _place(self, file: StagedFile, stop: int, cut: Cut | None) -> tuple[str, bool]:
        if file not in self._staged:
            raise Evicted
        digest = file.metadata.digest
        if cut is None:
            layout = self._state.pack(file.metadata.layout)
            root, url = self._context.destination.root, self._context.destination.known_url(file)
            if url is None:
                root, url = await self._at_store(None, lambda destination: (destination.root, destination.choose(file)))
            cut = await self._log(Cut(self._name, stop, root, url, file.format, digest, layout=layout))
        elif stop < cut.stop:
            cut = await self._log(
                replace(cut, stop=stop, digest=digest, replaced=[*cut.replaced, (cut.stop, cut.digest)])
            )
        while True:
            if file not in self._staged:
                raise Evicted
            try:
                return cut.url, await self._at_store(cut.root, partial(self._put, file, cut))
            except Redirected as redirected:
                cut = await self._log(replace(cut, url=redirected.url, digest=digest))

    async def _log(self, cut: Cut) -> Cut:
        self.cut, self._logged = cut, anyio.Event()
        self._committer.submit_change(cut, self._logged.set)
        await self._until_logged()
        return cut

    async def _until_logged(self) -> None:
        """Wait for our entries. If staged files have taken the disk's last room, they are deleted to make room."""
        if self._logged is None or self._logged.is_set():
            return

        async def give_way() -> None:
            while True:
                await anyio.sleep(_ENTRY_SECONDS)
                if self._context.quota.log_has_no_room and self._staged:
                    with anyio.CancelScope(shield=True):
                        await self.discard_all()
                    self._shared.published.notify()  # The committer tries again at this signal.

        async with background_tasks() as tasks:
            tasks.start_soon(give_way)
            await self._logged.wait()

    def _put(self, file: StagedFile, cut: Cut, destination: Destination) -> bool:
        is_new = destination.publish(file, cut.root, cut.url, {*cut.stops, file.metadata.digest}, self._uploaded)
        if not is_new and cut.replaced and destination.find(cut.root, cut.url, dict(cut.replaced).values()):
            raise StagedFileError(f"an earlier upload with more rows has arrived at {redact_url(cut.url)}")
        return is_new

    async def _at_store(self, root: str | None, work: Callable[[Destination], _T]) -> _T:
        try:
            return await self._retries.until_done("publish", partial(self._attempt, root, work), clears=False)
        finally:
            self._has_failed = False

    async def _attempt(self, root: str | None, work: Callable[[Destination], _T]) -> _T:
        if self.should_evict:
            raise Evicted
        destination = self._context.destination  # a reload may have mended it since the last attempt
        place, patience = destination.store_key(root), destination.stall_timeout(root)
        is_free = self._calls[place].available_tokens > 0
        try:
            if not is_free:
                raise HungError
            async with self._context.uploads, self._shared.uploads[place]:
                self._moved_at = monotonic()
                call, seconds = partial(work, destination), patience * 2**self._hung_calls
                return await in_thread(self._calls[place], call, True, lambda: self._moved_at + seconds)
        except Exception as error:
            self._has_failed = True
            if isinstance(error, HungError):
                self._hung_calls += is_free
                where = root or destination.root
                raise StoreError(f"{where} has not answered for {patience:g} s (output.timeout)") from None
            raise

    def _uploaded(self, size: int) -> None:
        """Note an upload's progress. Bytes that an earlier attempt had sent do not put off a shutdown's timeout."""
        self._moved_at = monotonic()
        if size > self._furthest_byte:
            self._furthest_byte = size
            self._shared.progress()

    async def _unstage(self, file: StagedFile) -> None:
        quota = self._context.quota

        def unlink() -> None:
            self._shared.disk.unlink(file.path)
            self._shared.health.watched(quota.total.measure)

        await self._retries.until_done("delete", partial(in_thread, self._shared.syncs, unlink))
        self._staged.remove(file)
        quota.leaving_files -= 1
        quota.stage(-file.size)
        quota.total.released.notify()

    def _count(self, file: StagedFile, url: str, is_new: bool) -> None:
        rows, verb = file.metadata.rows, "published" if is_new else "had published"
        logger.info("%s %s (%d rows, %s)", verb, redact_url(url), rows, format_size(file.size))
        if self._name != names.LABELS:
            self._context.metrics.published_samples.add(rows)
            self._context.metrics.published_bytes.add(file.size)
            self._context.metrics.published_raw_bytes.add(file.raw_size)
            self._context.metrics.published_files.add()
