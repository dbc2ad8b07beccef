"""A reader's subscription at one daemon, which is made anew after every break."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic

from rolloutd import addresses
from rolloutd.client.private import running_daemons
from rolloutd.client.subscription import PATIENCE_SECONDS, Subscription
from rolloutd.protocol.messages import Rows, Subscribe, Subscribed

_RETRY_SECONDS = 0.1
# A daemon that restarts is back sooner than this, and gets no warning.
_NOTICE_SECONDS = 2.0


class FeedLink:
    """With no `address`, it looks for the daemon that a writer would find. No call waits.

    `progress` gives the stream's name if it is known, and the rows that need not be sent.
    """

    def __init__(
        self,
        address: str | None,
        folder: str,
        table: str | None,
        progress: Callable[[], tuple[str, dict[str, list[int]]]],
        warn: Callable[[str], None],
    ) -> None:
        self._candidates = addresses.candidates(address)
        self._is_named = address is not None
        self._folder, self._table, self._progress, self._warn = folder, table, progress, warn
        self.subscription: Subscription | None = None
        self._attempt: Future[Subscription] | None = None
        self._retry_at = -math.inf
        self._heard_at = self._asked_at = monotonic()
        self._must_catch_up = False
        # Why the daemon gives no rows, while it gives none.
        self.trouble: str | None = None
        self._has_warned = False

    @property
    def is_connecting(self) -> bool:
        return self._attempt is not None

    def reconnect(self) -> tuple[Subscribed, list[Rows]] | None:
        """Go on connecting. Once that is done this gives the daemon's answer, and the reader must list the files."""
        if self.subscription is None and self._attempt is None and monotonic() >= self._retry_at:
            self._attempt = self._begin_attempt()
        if self._attempt is None or not self._attempt.done():
            return None
        attempt, self._attempt = self._attempt, None
        try:
            self.subscription = subscription = attempt.result()
        except ConnectionError as error:
            self._retry_at, self.trouble = monotonic() + _RETRY_SECONDS, str(error)
            if self._must_catch_up or monotonic() - self._heard_at > _NOTICE_SECONDS:
                self._give_notice()
            self._must_catch_up = False
            return None
        self._note_heard()
        if self._must_catch_up:
            self.catch_up()
        rows, subscription.first_rows = subscription.first_rows, []
        return subscription.answer, rows

    def _begin_attempt(self) -> Future[Subscription]:
        """It has a thread, because a host that is down must not hold up the rows of the others."""
        stream, have = self._progress()
        request, attempt = Subscribe(self._folder, stream, self._table, have), Future[Subscription]()

        def run() -> None:
            try:
                private = [] if self._is_named else running_daemons(self._folder)
                attempt.set_result(Subscription.open(private + self._candidates, request))
            except Exception as error:  # noqa: BLE001
                attempt.set_exception(error)

        threading.Thread(target=run, name="rolloutd subscriber", daemon=True).start()
        return attempt

    def receive(self) -> list[Rows]:
        """Call this when the subscription's socket can be read."""
        assert self.subscription is not None
        try:
            rows = self.subscription.receive()
        except OSError:
            self.close()
            self._heard_at = monotonic()
            return []
        except BaseException:
            # Ctrl-C may have taken bytes from the middle of a frame.
            self.close()
            raise
        self._note_heard()
        self._must_catch_up &= not self.subscription.is_caught_up
        return rows

    def catch_up(self) -> None:
        """Have `is_caught_up` tell when the rows that are synced by now have come, or the daemon is found away."""
        self._must_catch_up, self._asked_at, self._retry_at = True, monotonic(), -math.inf
        if self.subscription:
            self.subscription.catch_up()

    def is_caught_up(self) -> bool:
        if self._must_catch_up and monotonic() - max(self._heard_at, self._asked_at) > PATIENCE_SECONDS:
            self.trouble, self._must_catch_up = f"the daemon of {self._folder} does not answer", False
            self._give_notice()
        return not self._must_catch_up

    def _note_heard(self) -> None:
        self._heard_at, self.trouble, self._has_warned = monotonic(), None, False

    def _give_notice(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"{self.trouble}; until that changes, rows come only as their files are published")

    def close(self) -> None:
        """This sends nothing, so a forked child can use it on its parent's socket. The next `reconnect` starts over."""
        if self.subscription:
            self.subscription.close()
        if self._attempt:
            self._attempt.add_done_callback(_close_if_made)
        self.subscription = self._attempt = None


def _close_if_made(attempt: Future[Subscription]) -> None:
    if attempt.exception() is None:
        attempt.result().close()
