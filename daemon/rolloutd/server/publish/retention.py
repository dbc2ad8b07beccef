"""A stream's task that applies `output.retention`."""

from functools import partial
from logging import DEBUG, ERROR, getLogger
from time import monotonic

import anyio

from rolloutd.config import Output, format_size
from rolloutd.errors import Error, InUseError
from rolloutd.output.destination import Destination
from rolloutd.server.context import StreamContext
from rolloutd.server.shared import in_thread
from rolloutd.upkeep.folders import StreamFolders
from rolloutd.upkeep.inventory import Inventory
from rolloutd.upkeep.maintenance import Outcome
from rolloutd.upkeep.retention import retain

logger = getLogger(__name__)

_TICK_SECONDS = 0.5
# Files age, and other daemons publish, so the folder is listed at least this often.
_MAX_PAUSE = 60.0
# A pause is this many times as long as the look before it, since a look at a large folder takes the GIL.
_PAUSE_FACTOR = 20


class RetentionTask:
    def __init__(self, context: StreamContext) -> None:
        self._context = context
        self._thread = anyio.CapacityLimiter(1)
        self._inventory: tuple[Destination, Inventory] | None = None
        self._last_error = ""

    async def run(self) -> None:
        context, metrics = self._context, self._context.metrics
        while True:
            output, published, began = context.output, metrics.published_files.value, monotonic()
            is_done = not any(output.retention) or await self._apply(output)
            await anyio.sleep(min(max(_TICK_SECONDS, _PAUSE_FACTOR * (monotonic() - began)), _MAX_PAUSE))
            due = began + min((output.retention.max_age or _MAX_PAUSE * 10) / 10, _MAX_PAUSE if is_done else 5)
            while monotonic() < due and (context.output, metrics.published_files.value) == (output, published):  # noqa: ASYNC110
                await anyio.sleep(_TICK_SECONDS)

    async def _apply(self, output: Output) -> bool:
        stream, metrics = self._context.stream, self._context.metrics
        try:
            outcome = await in_thread(self._thread, partial(self._retain, self._context.destination, output), True)
        except InUseError as error:
            logger.debug("stream %r: retention waits, since %s", stream, error)
            return False
        except Exception as error:  # Recording must go on, whatever is wrong with old files.
            text, is_bug = f"retention has failed: {error}", not isinstance(error, Error)
            logger.log(DEBUG if text == self._last_error else ERROR, "stream %r: %s", stream, text, exc_info=is_bug)
            self._last_error = text
            metrics.retention_errors.add()
            metrics.note_error(text)
            return False
        self._last_error = ""
        if outcome.removed_files:
            figures = outcome.removed_files, outcome.dropped_rows, format_size(outcome.removed_bytes)
            logger.info("stream %r: retention removed the %d oldest files (%d rows, %s)", stream, *figures)
            metrics.retention_removed_samples.add(outcome.dropped_rows)
            metrics.retention_removed_files.add(outcome.removed_files)
            metrics.retention_removed_bytes.add(outcome.removed_bytes)
        return True

    def _retain(self, destination: Destination, output: Output) -> Outcome:
        if self._inventory is None or self._inventory[0] is not destination:
            shared, store = self._context.shared, destination.store(destination.root)
            folders = StreamFolders(destination.folder(), store, shared.disk, shared.spool.staging)
            self._inventory = destination, Inventory(folders, partial(logger.warning, "%s"))
        with self._inventory[1].folders.reaching():
            return retain(self._inventory[1], self._context.stream, output)
