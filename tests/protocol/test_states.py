"""The table of states and the rules of sequence numbers, with no socket."""

import typing

import pytest

from rolloutd.columns.labels import LABELS_LAYOUT
from rolloutd.errors import AccessError, ColumnError, InDoubtError, ProtocolError
from rolloutd.protocol import messages as m
from rolloutd.protocol.states import RULES, ConnectionState, SendWindow, State, check_next, is_in_doubt

REQUESTS = {
    "authenticate": m.Authenticate("token"),
    "hello": m.Hello("s", 7),
    "declare": m.Declare("", LABELS_LAYOUT),
    "data": m.Data("", 1, 1, 1, []),
    "dropped": m.Dropped(1),
    "goodbye": m.Goodbye(),
    "publish": m.Publish(),
    "forget": m.Forget("s"),
    "status": m.Status(),
    "subscribe": m.Subscribe("/s"),
    "catchup": m.CatchUp(),
}
REPLIES = {
    "done": m.Done(),
    "welcome": m.Welcome("spool", 0, 1, 1),
    "agreed": m.Agreed(LABELS_LAYOUT),
    "subscribed": m.Subscribed("s", "/s", True),
    "report": m.Report("1", 1, 0.0, "", None, "", 0, 0, []),
}
CONTROL = {"publish": "done", "forget": "done", "status": "report"}
# The legal requests of each state, with their replies, as docs/protocol.md gives them.
LEGAL = {
    State.UNAUTHENTICATED: {"authenticate": "done"},
    State.IDLE: {"hello": "welcome", "subscribe": "subscribed", **CONTROL},
    State.SUBSCRIBED: {"catchup": "done"},
    State.PRODUCING: {"declare": "agreed", "data": None, "dropped": None, "goodbye": "done", **CONTROL},
    State.CLOSED: {},
}
NEXT = {"authenticate": State.IDLE, "hello": State.PRODUCING, "subscribe": State.SUBSCRIBED, "goodbye": State.CLOSED}
PATHS = {
    State.UNAUTHENTICATED: [],
    State.IDLE: ["authenticate"],
    State.PRODUCING: ["authenticate", "hello", "declare"],
    State.SUBSCRIBED: ["authenticate", "subscribe"],
    State.CLOSED: ["authenticate", "hello", "goodbye"],
}
LEGAL_PAIRS = [(state, name) for state in State for name in LEGAL[state]]


def reach(state):
    connection = ConnectionState(needs_token=True)
    for name in PATHS[state]:
        connection.on_request(REQUESTS[name])
        connection.on_reply(REPLIES[LEGAL[connection.state][name]])
    assert connection.state is state
    return connection


def test_every_request_is_in_the_table_and_in_these_tests():
    kinds = set(typing.get_args(m.Request))
    assert {kind for rules in RULES.values() for kind in rules} == set(map(type, REQUESTS.values())) == kinds


def test_a_unix_socket_needs_no_token():
    assert ConnectionState(needs_token=False).state is State.IDLE


@pytest.mark.parametrize("state", State)
def test_a_request_out_of_turn_is_refused_with_its_reason(state):
    for name in REQUESTS.keys() - LEGAL[state].keys():
        words = {"authenticate": "only the first message", "hello": "hello twice"}.get(name, "must say hello")
        if name in ("subscribe", "catchup") or (state is State.SUBSCRIBED and name != "authenticate"):
            words = "a connection of its own"
        kind, words = {
            State.UNAUTHENTICATED: (AccessError, "must be `authenticate`"),
            State.CLOSED: (ProtocolError, "after the connection's end"),
        }.get(state, (ProtocolError, words))
        with pytest.raises(kind, match=words):
            reach(state).on_request(REQUESTS[name])


@pytest.mark.parametrize(("state", "name"), LEGAL_PAIRS)
def test_a_request_takes_only_its_own_reply_and_only_once(state, name):
    for answer, reply in REPLIES.items():
        connection = reach(state)
        rule = connection.on_request(REQUESTS[name])
        assert rule.refusal_closes == (name in ("authenticate", "hello", "data", "subscribe", "catchup"))
        assert connection.state is state
        if answer == LEGAL[state][name]:
            connection.on_reply(reply)
            assert connection.state is NEXT.get(name, state)
        with pytest.raises(ProtocolError, match="the daemon answered with"):
            connection.on_reply(reply)


@pytest.mark.parametrize(("state", "name"), [pair for pair in LEGAL_PAIRS if LEGAL[pair[0]][pair[1]]])
def test_a_refusal_keeps_the_state_unless_it_closes(state, name):
    connection = reach(state)
    connection.on_request(REQUESTS[name])
    connection.on_reply(m.Refused("usage", "no"))
    assert connection.state is state
    connection.on_reply(m.Refused("limit", "no", closing=True))
    assert connection.state is State.CLOSED


def test_an_ack_may_come_before_a_reply_but_not_before_the_welcome():
    connection = reach(State.PRODUCING)
    connection.on_request(m.Goodbye())
    connection.on_reply(m.Ack(1))
    connection.on_reply(m.Done())
    assert connection.state is State.CLOSED
    with pytest.raises(ProtocolError, match="Ack where no reply was due"):
        reach(State.IDLE).on_reply(m.Ack(1))


def test_a_batch_needs_an_agreed_layout():
    connection, batch = reach(State.PRODUCING), m.Data("other", 1, 1, 1, [])
    for reply in (m.Refused("usage", "no"), m.Agreed(None), m.Agreed(LABELS_LAYOUT)):
        with pytest.raises(ProtocolError, match="did not declare it"):
            connection.on_request(batch)
        connection.on_request(m.Declare("other"))
        connection.on_reply(reply)
    assert connection.on_request(batch).reply is None
    assert connection.layouts["other"] == LABELS_LAYOUT


def window(numbered, sent, acknowledged):
    made = SendWindow()
    assert [made.next_sequence() for _ in range(numbered)] == list(range(1, numbered + 1))
    made.on_send(sent)
    made.on_ack(acknowledged)
    return made


def next_hello(made):
    hello = made.hello(m.Hello("s", 7))
    return hello.acknowledged, hello.sent


def test_neither_a_resend_nor_an_old_answer_moves_the_numbers_back():
    made = window(5, 4, 2)
    made.on_send(3)
    made.on_ack(1)
    made.on_welcome(1)
    assert next_hello(made) == (2, 4)
    made.on_welcome(3)
    assert next_hello(made) == (3, 4)


def test_a_daemon_cannot_resolve_batches_that_it_never_got():
    assert window(5, 2, 9).resolved == 2
    with pytest.raises(ProtocolError, match="has stored batch 6"):
        window(5, 2, 0).on_welcome(6)


def test_batches_are_given_up_in_order_and_leave_none_in_doubt():
    made = window(5, 2, 2)
    assert not made.give_up(ColumnError(), 4)
    assert not made.give_up(ColumnError(), None)
    assert next_hello(made) == (2, 2)
    assert made.give_up(ColumnError(), 3)
    assert next_hello(made) == (3, 3)


def test_doubt_covers_what_was_sent_and_ends_with_the_next_hello():
    made = window(5, 4, 2)
    assert is_in_doubt(*next_hello(made), is_known=False)
    assert not is_in_doubt(*next_hello(made), is_known=True)
    assert made.give_up(InDoubtError("unknown"), None)
    assert next_hello(made) == (4, 4)
    assert not is_in_doubt(*next_hello(made), is_known=False)


def test_only_a_gap_in_the_numbers_is_refused():
    assert [check_next(sequence, stored=2) for sequence in (1, 2, 3)] == [None] * 3
    assert str(check_next(4, stored=2)) == "the client sent batch 4 where 3 is next"
