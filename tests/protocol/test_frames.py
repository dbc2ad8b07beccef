import numpy as np
import pytest

from rolloutd.columns.labels import LABELS_LAYOUT
from rolloutd.errors import LimitError, ProtocolError
from rolloutd.protocol import frames, messages

REPLIES = [messages.Ack(7), messages.Agreed(LABELS_LAYOUT), messages.Refused("limit", "é\n", 3, True), messages.Done()]


@pytest.mark.parametrize("step", [1, 5, 10_000])
def test_replies_parse_however_their_bytes_are_divided(step):
    data = b"".join(map(frames.head, REPLIES)) + frames.head(messages.Ack(8))[:-1]
    parser = frames.ReplyParser()
    assert [reply for at in range(0, len(data), step) for reply in parser.feed(data[at : at + step])] == REPLIES


def test_the_bytes_of_a_frame():
    assert frames.PREAMBLE == b"rolloutd\1\0\0\0"
    assert frames.head(messages.Ack(7)) == b'\x1b\0\0\0\0\0\0\0{"type":"ack","sequence":7}'


def test_a_field_from_a_later_release_is_ignored():
    assert frames.parse_request(b'{"type":"forget","stream":"s","later":[1]}') == messages.Forget("s")


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b'{"type":"ack"}', b'{"type":"forget"}', b"\xff", b"[" * 100_000])
def test_a_malformed_request_is_the_clients_fault(text):
    with pytest.raises(ProtocolError, match="the client sent"):
        frames.parse_request(text)


def test_buffers_start_at_multiples_of_eight():
    body = np.arange(24, dtype=np.uint8)
    assert [part.tolist() for part in frames.split_body(body, [3, 0, 8, 1])] == [[0, 1, 2], [], [*range(8, 16)], [16]]
    for sizes in ([3], [25], [32, -8]):
        with pytest.raises(ProtocolError, match="do not add up"):
            frames.split_body(body, sizes)


def test_sizes_are_checked_before_anything_is_read():
    with pytest.raises(LimitError, match=r"limits\.max_frame_size is 100"):
        frames.check_sizes(10, 101, 100)
    with pytest.raises(ProtocolError, match="announced a message"):
        frames.check_sizes(1 << 31, 0, 100)
