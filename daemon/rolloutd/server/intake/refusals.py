"""Counting refusals, and logging them at a rate that no client can raise."""

from logging import getLogger
from time import monotonic

from rolloutd.errors import Error
from rolloutd.protocol.messages import Refused
from rolloutd.server.observe.metrics import Metrics

logger = getLogger(__name__)

# The burst lets a job whose workers all make one mistake be logged in full. After it, one refusal a second is logged.
LOG_BURST = 100
_LINES_A_SECOND = 1.0
_MAX_LOGGED_LENGTH = 1000


class Refusals:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._allowance = float(LOG_BURST)
        self._updated_at = monotonic()
        self._unlogged = 0

    def refuse(self, client: str, error: Error, sequence: int | None = None, closing: bool = False) -> Refused:
        refusal = Refused.of(error, sequence, closing)
        self._metrics.refusals.labels(refusal.reason).inc()
        now = monotonic()
        self._allowance = min(LOG_BURST, self._allowance + (now - self._updated_at) * _LINES_A_SECOND)
        self._updated_at = now
        if self._allowance < 1:
            self._unlogged += 1
            return refusal
        self._allowance -= 1
        skipped = f" ({self._unlogged} refusals before this one were not logged)" if self._unlogged else ""
        self._unlogged = 0
        logger.warning("refused %s: %s%s", client, refusal.message[:_MAX_LOGGED_LENGTH], skipped)
        return refusal
