"""One request and its answer, on a connection of their own, so that no backlog of batches is in their way."""

from contextlib import closing
from typing import TypeVar

from rolloutd import addresses
from rolloutd.client.clock import Deadline
from rolloutd.client.connecting import connect
from rolloutd.errors import ProtocolError, UnavailableError
from rolloutd.protocol.messages import Refused, Reply, Request

_R = TypeVar("_R", bound=Reply)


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
            channel.send(request)
            reply = channel.next_reply(deadline)
        except OSError as error:
            raise NoDaemonError(f"the daemon at {address} went away: {error}. {addresses.HOW_TO_START}") from None
    if reply is None:
        raise UnavailableError(
            f"the daemon at {address} did not finish within {timeout:.3g} s. What it has acknowledged "
            "is safe in its spool, and `rolloutd status` says what holds it up"
        )
    if isinstance(reply, Refused):
        raise reply.error()
    if not isinstance(reply, expected):
        raise ProtocolError(f"the daemon at {address} answered with {type(reply).__name__}")
    return reply
