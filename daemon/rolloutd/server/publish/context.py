"""What a table's encoder and its publisher both need: the stream's parts, and a way to keep trying."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from logging import getLogger
from typing import TypeVar

import anyio

from rolloutd.config import Output
from rolloutd.errors import Error
from rolloutd.output.destination import Destination, Redirected
from rolloutd.output.store import StagedFileError
from rolloutd.server.commit.entries import Change
from rolloutd.server.commit.quota import StreamQuota
from rolloutd.server.commit.tail import LogTail
from rolloutd.server.observe.metrics import StreamMetrics
from rolloutd.server.shared import DaemonContext
from rolloutd.server.waiting import Signal, backoff

logger = getLogger(__name__)

_T = TypeVar("_T")

LONGEST_PAUSE = 15.0
# A stream may take half of its output path's threads, so that one with many hung tables leaves some to the others.
_UPLOADS_A_STREAM = 8


@dataclass
class StreamContext:
    """What the tables of one stream have in common. A reload replaces `output` and `destination`."""

    stream: str
    tail: LogTail
    output: Output
    destination: Destination
    metrics: StreamMetrics
    shared: DaemonContext
    record: Callable[[Change], Awaitable[None]]
    quota: StreamQuota
    uploads: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(_UPLOADS_A_STREAM))


class Retries:
    """One table's failing steps. Its rows are safe in the spool meanwhile, and other tables go on."""

    def __init__(self, title: str, metrics: StreamMetrics) -> None:
        self.title = title
        # Each step that is failing has its reason here.
        self.troubles: dict[str, str] = {}
        # Notifying this ends the pause before the next attempt.
        self.hurry = Signal()
        self._metrics = metrics

    async def until_done(self, verb: str, attempt: Callable[[], Awaitable[_T]], clears: bool = True) -> _T:
        """Without `clears`, the step is only a part of `verb`, and the caller calls `clear` after the last part."""
        pauses = backoff(LONGEST_PAUSE)
        while True:
            try:
                result = await attempt()
            except (Redirected, StagedFileError):
                raise  # these ask for another step, not for the same one again
            except Exception as error:
                self._metrics.publish_errors.add()
                trouble = f"cannot {verb} a file: {str(error) or type(error).__name__}"
                if trouble != self.troubles.get(verb):
                    is_bug = not isinstance(error, OSError | Error)
                    logger.error("%s: %s; trying again", self.title, trouble, exc_info=is_bug)
                self.troubles[verb] = trouble
                self._metrics.note_error(trouble)
                await self.hurry.wait(next(pauses))
            else:
                if clears:
                    self.clear(verb)
                return result

    def clear(self, verb: str) -> None:
        if self.troubles.pop(verb, None):
            logger.info("%s: can %s files again", self.title, verb)
