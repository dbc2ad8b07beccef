"""One request and its answer, on a connection of their own, so that no backlog of batches is in their way."""

import shlex
import time
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from rolloutd import addresses
from rolloutd.client.clock import STEP, Deadline
from rolloutd.client.connecting import connect
from rolloutd.errors import Error, UnavailableError
from rolloutd.protocol.messages import Publish, Reply, Report, Request, Status

_R = TypeVar("_R", bound=Reply)

# A call that has timed out takes at most this much longer, to learn why.
_CAUSE_SECONDS = 0.5


class NoDaemonError(UnavailableError):
    """Nothing listens at the address, or the daemon went away before it answered."""


def ask(candidates: list[str], request: Request, expected: type[_R], timeout: float) -> _R:
    deadline = Deadline(timeout)
    try:
        channel, address = connect(candidates, timeout)
    except ConnectionError as error:
        raise NoDaemonError(f"{error}. {addresses.HOW_TO_START}") from None
    with closing(channel):
        try:
            reply = channel.ask(request, deadline)
        except OSError as error:
            raise NoDaemonError(f"the daemon at {address} went away: {error}. {addresses.HOW_TO_START}") from None
    if reply is None:
        cause = why_held_up(address, request.stream, timeout) if isinstance(request, Publish) else None
        raise UnavailableError(
            f"the daemon at {address} did not finish within {timeout:.3g} s. What it has acknowledged is safe in its "
            f"spool. {cause or how_to_ask(address)}"
        )
    assert isinstance(reply, expected), "the channel has checked the reply against the request"
    return reply


def ask_until(
    address: str, request: Request, expected: type[_R], deadline: Deadline, prepare: Callable[[], None] = lambda: None
) -> _R:
    """Ask a daemon that may be restarting. `prepare` comes before each attempt, and may raise `ConnectionError`."""
    while True:
        try:
            prepare()
            return ask([address], request, expected, max(deadline.left(), 0.1))
        except (NoDaemonError, ConnectionError) as error:
            if not deadline.left():
                raise NoDaemonError(str(error)) from None
            time.sleep(STEP)


def how_to_ask(address: str) -> str:
    """The command names the address, because it would not find a private daemon by itself."""
    return f"`rolloutd status --address {shlex.quote(address)}` says what holds it up"


def why_held_up(address: str, stream: str | None, waited: float) -> str | None:
    """Ask the daemon what holds up a stream, or any stream. Returns None if it names nothing or does not answer."""
    try:
        report = ask([address], Status(), Report, min(waited, _CAUSE_SECONDS))
    except Error:
        return None  # the caller has a timeout to report, with or without this
    # Under `output.per_user`, a stream's full name starts with the user's.
    named = [entry for entry in report.streams if stream in (None, entry.name)]
    entries = named or [entry for entry in report.streams if entry.name.partition("/")[2] == stream]
    return next((f"The daemon says of stream {entry.name!r}: {entry.error}" for entry in entries if entry.error), None)
