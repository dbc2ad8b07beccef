"""A table's publisher: it logs a file's cut, makes the file visible, and logs that it is."""

from collections.abc import Callable
from functools import partial
from logging import getLogger
from typing import TypeVar

import msgspec

from rolloutd import names
from rolloutd.config import format_size, redact_url
from rolloutd.output.destination import Destination, Redirected
from rolloutd.output.staging import StagedFile
from rolloutd.server.encoder import Finished
from rolloutd.server.ledger import Cut, Published, TableState
from rolloutd.server.route import Retries, Route
from rolloutd.server.shared import in_thread

logger = getLogger(__name__)

_T = TypeVar("_T")


class Publisher:
    """`published`, `cut` and `last_file` are as the log has them. It takes files one at a time, in order."""

    def __init__(self, name: str, state: TableState, route: Route, retries: Retries) -> None:
        self.published, self.cut, self.last_file = state.published, state.cut, state.last_file
        self._name = name
        self._route = route
        self._shared = route.shared
        self._retries = retries
        self._staged: list[StagedFile] = []
        self._furthest_byte = 0

    def hold(self, file: StagedFile) -> None:
        """Take charge of a staged file, whose turn may be yet to come."""
        self._staged.append(file)
        self._shared.room.staged_bytes += file.size

    async def discard_all(self) -> None:
        for file in list(self._staged):
            await self._unstage(file)

    async def publish(self, finished: Finished) -> None:
        """Raises `StagedFileError` if the file must be encoded again. Every other failure is waited out."""
        if file := finished.file:
            url, is_new = await self._place(file, finished.stop, finished.cut)
            await self._unstage(file)
            self._count(file, url, is_new)
            self.last_file = file.name
        if lost := finished.stop - self.published - (file.metadata.rows if file else 0):
            self._route.metrics.lost_samples.add(lost)
            self._route.metrics.note_error(f"{lost} acknowledged rows are lost to damage in the spool")
            logger.error("%s: %d acknowledged rows are lost to damage in the spool", self._retries.title, lost)
        await self._route.record(Published(self._name, finished.stop, self.last_file))
        self.published, self.cut, self._furthest_byte = finished.stop, None, 0
        self._shared.progress()
        self._shared.published.notify()

    async def _place(self, file: StagedFile, stop: int, cut: Cut | None) -> tuple[str, bool]:
        digest = file.metadata.digest
        if cut is None:
            root, url = await self._at_store(None, lambda destination: (destination.root, destination.choose(file)))
            cut = await self._log(Cut(self._name, stop, root, url, file.format, digest))
        while True:
            try:
                return cut.url, await self._at_store(cut.root, partial(self._put, file, cut))
            except Redirected as redirected:
                cut = await self._log(msgspec.structs.replace(cut, url=redirected.url, digest=digest))

    async def _log(self, cut: Cut) -> Cut:
        self.cut = cut
        await self._route.record(cut)
        return cut

    def _put(self, file: StagedFile, cut: Cut, destination: Destination) -> bool:
        return destination.publish(file, cut.root, cut.url, {cut.digest, file.metadata.digest}, self._uploaded)

    async def _at_store(self, root: str | None, work: Callable[[Destination], _T]) -> _T:
        async def attempt() -> _T:
            destination = self._route.destination  # a reload may have mended it since the last attempt
            threads = self._shared.uploads[destination.place(root)]
            return await in_thread(threads, partial(work, destination), abandon=True)

        return await self._retries.until_done("publish", attempt)

    def _uploaded(self, size: int) -> None:
        """As in the encoder, going over old ground again is no progress."""
        if size > self._furthest_byte:
            self._furthest_byte = size
            self._shared.progress()

    async def _unstage(self, file: StagedFile) -> None:
        unlink = partial(self._shared.disk.unlink, file.path)
        await self._retries.until_done("delete", partial(in_thread, self._shared.syncs, unlink))
        self._staged.remove(file)
        self._shared.room.staged_bytes -= file.size

    def _count(self, file: StagedFile, url: str, is_new: bool) -> None:
        rows, verb = file.metadata.rows, "published" if is_new else "had published"
        logger.info("%s %s (%d rows, %s)", verb, redact_url(url), rows, format_size(file.size))
        if self._name != names.LABELS:
            self._route.metrics.published_samples.add(rows)
            self._route.metrics.published_bytes.add(file.size)
            self._route.metrics.published_raw_bytes.add(file.raw_size)
            self._route.metrics.published_files.add()
