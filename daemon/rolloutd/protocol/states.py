"""The states of a connection and the rules of sequence numbers, for both ends. There is no I/O here.

These invariants hold:

1. The client sends only the requests that `RULES` lists for the connection's state. Any other ends the connection.
2. Requests are answered in order, with their rule's reply or with a refusal. Only that reply changes the state.
3. A batch has no reply of its own. An `Ack` may come between any two replies, and covers all batches up to its number.
4. A producer numbers its batches 1, 2, 3 and so on, across tables and connections. The daemon stores only the next
   number, and acknowledges an earlier one without storing it. So the client can always send a batch again.
5. A refused batch ends the connection. No later batch is stored past it, so no later `Welcome` passes it off as stored.
6. The client keeps each batch until it is *resolved*: stored, refused or in doubt. It resolves batches in order.
7. A batch is in doubt if it was sent, was never acknowledged, and the daemon does not know its producer. Another spool
   may have stored it, so it is never sent again.
8. `Rows` may come at any time after a `Subscribe`. Each table's come in order, and none is missing but those that the
   subscriber has or that were published before `Subscribed`. The daemon closes the connection rather than leave a gap.
"""

from enum import Enum, auto
from typing import NamedTuple

import msgspec

from rolloutd.columns.layout import Layout
from rolloutd.errors import AccessError, Error, InDoubtError, ProtocolError
from rolloutd.names import shorten
from rolloutd.protocol import messages
from rolloutd.protocol.messages import Reply, Request


class State(Enum):
    # A TCP connection starts here, and one on the Unix socket starts as `IDLE`.
    UNAUTHENTICATED = auto()
    IDLE = auto()
    PRODUCING = auto()
    SUBSCRIBED = auto()
    CLOSED = auto()


class RequestRule(NamedTuple):
    """A request's reply, the state after that reply if it changes, and whether a refusal ends the connection."""

    reply: type[Reply] | None
    next_state: State | None = None
    refusal_closes: bool = False


_CONTROL: dict[type[Request], RequestRule] = {
    messages.Publish: RequestRule(messages.Done),
    messages.Forget: RequestRule(messages.Done),
    messages.Status: RequestRule(messages.Report),
}
RULES: dict[State, dict[type[Request], RequestRule]] = {
    State.UNAUTHENTICATED: {messages.Authenticate: RequestRule(messages.Done, State.IDLE, refusal_closes=True)},
    State.IDLE: {
        messages.Hello: RequestRule(messages.Welcome, State.PRODUCING, refusal_closes=True),
        messages.Subscribe: RequestRule(messages.Subscribed, State.SUBSCRIBED, refusal_closes=True),
        **_CONTROL,
    },
    State.SUBSCRIBED: {messages.CatchUp: RequestRule(messages.Done, refusal_closes=True)},
    State.PRODUCING: {
        messages.Declare: RequestRule(messages.Agreed),
        messages.Data: RequestRule(None, refusal_closes=True),
        messages.Dropped: RequestRule(None),
        messages.Goodbye: RequestRule(messages.Done, State.CLOSED),
        **_CONTROL,
    },
    State.CLOSED: {},
}


class ConnectionState:
    """Each end of a connection keeps one, and shows it the requests and replies in the order of the conversation."""

    def __init__(self, needs_token: bool) -> None:
        self.state = State.UNAUTHENTICATED if needs_token else State.IDLE
        # The layout of each table that has been declared. A declaration lasts for one connection.
        self.layouts: dict[str, Layout] = {}
        # The daemon keeps no whole request here, because a parsed message can be large.
        self._awaited: RequestRule | None = None
        self._table = ""

    @property
    def takes_rows(self) -> bool:
        return State.SUBSCRIBED in (self.state, self._awaited and self._awaited.next_state)

    def on_request(self, request: Request) -> RequestRule:
        """Return the request's rule, or raise if the request is not legal now."""
        if (rule := RULES[self.state].get(type(request))) is None:
            raise self.out_of_turn(request)
        if isinstance(request, messages.Data | messages.Declare):
            if isinstance(request, messages.Data) and request.table not in self.layouts:
                raise ProtocolError(f"the client sent a batch for {shorten(request.table)} and did not declare it")
            self._table = request.table
        self._awaited = rule
        return rule

    def on_reply(self, reply: Reply) -> None:
        """Move to the next state, or raise if the reply is not legal now."""
        if isinstance(reply, messages.Ack) and self.state in (State.PRODUCING, State.CLOSED):
            return
        if isinstance(reply, messages.Rows) and self.takes_rows:
            return
        rule, self._awaited = self._awaited, None
        if isinstance(reply, messages.Refused) and reply.closing:
            self.state = State.CLOSED
        elif not (rule and rule.reply and isinstance(reply, (rule.reply, messages.Refused))):
            due = rule.reply.__name__ if rule and rule.reply else "no reply"
            raise ProtocolError(f"the daemon answered with {type(reply).__name__} where {due} was due")
        elif not isinstance(reply, messages.Refused):
            self.state = rule.next_state or self.state
            if isinstance(reply, messages.Agreed) and reply.layout is not None:
                self.layouts[self._table] = reply.layout

    def out_of_turn(self, request: Request | None = None) -> Error:
        """The error for a request that the table does not list for this state."""
        if self.state is State.UNAUTHENTICATED:
            return AccessError("over TCP, the first message must be `authenticate`, with a token")
        if self.state is State.CLOSED:
            return ProtocolError("the client sent a message after the connection's end")
        if isinstance(request, messages.Authenticate):
            return ProtocolError("the client sent a token, which is only the first message over TCP")
        if self.state is State.SUBSCRIBED or isinstance(request, messages.Subscribe | messages.CatchUp):
            return ProtocolError("a subscriber has a connection of its own, and sends `subscribe` and then `catchup`")
        if isinstance(request, messages.Hello):
            return ProtocolError("the client said hello twice")
        return ProtocolError("the client must say hello before it writes")


class SendWindow:
    """The client's sequence numbers, which outlast its connections."""

    def __init__(self) -> None:
        # The last batch that has a number, the last of which any byte was sent, and the last that is resolved.
        self.numbered = self.sent = self.resolved = 0

    def next_sequence(self) -> int:
        self.numbered += 1
        return self.numbered

    def hello(self, identity: messages.Hello) -> messages.Hello:
        return msgspec.structs.replace(identity, acknowledged=self.resolved, sent=max(self.sent, self.resolved))

    def on_welcome(self, stored: int) -> None:
        """All batches after `resolved` must then be sent, under the numbers that they have."""
        if stored > self.numbered:
            raise ProtocolError(f"the daemon has stored batch {stored}, and this writer has made {self.numbered}")
        self.resolved = max(self.resolved, stored)

    def on_send(self, sequence: int) -> None:
        self.sent = max(self.sent, sequence)

    def on_ack(self, sequence: int) -> None:
        self.resolved = max(self.resolved, min(sequence, self.sent))

    def give_up(self, error: Error, sequence: int | None) -> bool:
        """Resolve the batches that `error` refuses or puts in doubt. False if it is not yet the batch's turn."""
        if isinstance(error, InDoubtError):
            self.on_ack(self.sent)
        elif sequence == self.resolved + 1:
            self.resolved += 1
        else:
            return False
        return True


def is_in_doubt(acknowledged: int, sent: int, is_known: bool) -> bool:
    """Whether the daemon must refuse a hello with these numbers, given whether its spool knows the producer."""
    return not is_known and sent > acknowledged


def check_next(sequence: int, stored: int) -> ProtocolError | None:
    """The daemon's refusal of a batch that would leave a gap after the producer's last stored one."""
    has_gap = sequence > stored + 1
    return ProtocolError(f"the client sent batch {sequence} where {stored + 1} is next") if has_gap else None
