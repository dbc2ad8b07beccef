"""Trying a table's encoding and publishing again until they work."""

from collections.abc import Awaitable, Callable
from logging import getLogger
from typing import TypeVar

from rolloutd.errors import Error
from rolloutd.output.destination import Redirected
from rolloutd.output.store import StagedFileError
from rolloutd.server.observe.metrics import StreamMetrics
from rolloutd.server.waiting import Signal, backoff

logger = getLogger(__name__)

_T = TypeVar("_T")

LONGEST_PAUSE = 15.0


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
