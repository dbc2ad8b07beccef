"""Frames: two lengths, a JSON message, and for a batch its buffers."""

import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import msgspec

from rolloutd.columns.batch import Flat
from rolloutd.columns.frames import Frames
from rolloutd.columns.images import codec_leaves
from rolloutd.columns.layout import Image, Layout
from rolloutd.columns.paged import CompressedPage, PagedBuffer
from rolloutd.errors import LimitError, ProtocolError
from rolloutd.names import shorten
from rolloutd.protocol.messages import Data, FrameSizes, Pages, Reply, Request, Rows

VERSION = 1

_MAGIC = b"rolloutd"
_PREAMBLE = struct.Struct("<8sI")
PREAMBLE = _PREAMBLE.pack(_MAGIC, VERSION)

PREFIX = struct.Struct("<II")

# This leaves room for a layout with a thousand columns, and for spaces whose bounds differ in every element.
MAX_MESSAGE_SIZE = 4 << 20

# Buffers start at multiples of this, so that their numbers can be used without a copy.
ALIGNMENT = 8

_MAX_PAGES = 4096

_LZ4_HEADER = struct.Struct("<IBxQ")
_LZ4_MAGIC, _LZ4_HAS_SIZE = 0x184D2204, 0x08

_encode = msgspec.json.Encoder().encode
_requests: msgspec.json.Decoder[Request] = msgspec.json.Decoder(Request)
_replies: msgspec.json.Decoder[Reply] = msgspec.json.Decoder(Reply)

_M = TypeVar("_M")


def check_preamble(data: bytes) -> None:
    magic, version = _PREAMBLE.unpack(data)
    if magic != _MAGIC:
        raise ProtocolError(f"this is a rolloutd socket, and the client began with {data!r}, not {_MAGIC!r}")
    if version != VERSION:
        raise ProtocolError(
            f"the client speaks protocol version {version} and this daemon version {VERSION}; "
            "upgrade the older of the two"
        )


def check_sizes(message: int, body: int, max_frame_size: int) -> None:
    if message > MAX_MESSAGE_SIZE:
        raise ProtocolError(f"the client announced a message of {message} bytes; the most is {MAX_MESSAGE_SIZE}")
    _check_body(body, max_frame_size)


def _check_body(size: int, max_frame_size: int) -> None:
    if size > max_frame_size:
        raise LimitError(
            f"the client announced a batch of {size} bytes, and limits.max_frame_size is {max_frame_size}; "
            "send smaller batches or raise the limit"
        )


def parse_request(data: Any) -> Request:
    return _parse(_requests, data, "client")


def _parse(decoder: "msgspec.json.Decoder[_M]", data: Any, peer: str) -> _M:
    try:
        return decoder.decode(data)
    except RecursionError:
        raise ProtocolError(f"the {peer} sent a message that is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"the {peer} sent a malformed message: {shorten(str(error), 200)}") from None


def padding(size: int) -> int:
    return -size % ALIGNMENT


def body_size(sizes: Sequence[int]) -> int:
    return sum(size + padding(size) for size in sizes)


def head(message: Request | Reply, body: int = 0) -> bytes:
    """A frame up to its body, which for all but a batch is the whole frame."""
    text = _encode(message)
    return PREFIX.pack(len(text), body) + text


def split_body(body: Flat, sizes: Sequence[int]) -> list[Flat]:
    if min(sizes, default=0) < 0 or body_size(sizes) != len(body):
        raise ProtocolError(f"a batch came whose buffer sizes do not add up to its {len(body)} bytes")
    buffers, start = [], 0
    for size in sizes:
        buffers.append(body[start : start + size])
        start += size + padding(size)
    return buffers


def stored_sizes(sizes: Sequence[int], pages: Pages, frames: FrameSizes) -> Sequence[int]:
    """The bytes that each buffer takes in a body, before its padding."""
    if not (pages or frames):
        return sizes
    parts = {number: [stored for _, stored in own] for number, own in pages.items()} | frames
    return [sum(parts[number]) if number in parts else size for number, size in enumerate(sizes)]


def with_frames(buffers: Sequence[Any], layout: Layout, frames: FrameSizes) -> list[Any]:
    """A stored body's buffers, with `Frames` for each leaf that has a codec."""
    result, leaves = list(buffers), {at.buffer: at.node for at in codec_leaves(layout) if isinstance(at.node, Image)}
    if leaves.keys() != frames.keys():
        raise ProtocolError("a batch came whose frames are not those of its layout")
    for number, node in leaves.items():
        bounds = pairwise(accumulate(frames[number], initial=0))
        result[number] = Frames.of(node, [buffers[number][start:stop].tobytes() for start, stop in bounds])
    return result


def to_wire(buffers: Sequence[Any]) -> tuple[list[Any], Pages]:
    """A batch's buffers as a body has them, and the message's `pages`. A paged buffer must have no plain part."""
    pages = {n: buffer.parts for n, buffer in enumerate(buffers) if isinstance(buffer, PagedBuffer)}
    stored = [b"".join(page.data for page in pages[n]) if n in pages else buffer for n, buffer in enumerate(buffers)]
    return stored, {n: [(len(page), len(page.data)) for page in parts] for n, parts in pages.items()}


def split_pages(buffer: Flat, sizes: Sequence[tuple[int, int]]) -> list[CompressedPage]:
    pages, start = [], 0
    for plain, stored in sizes:
        pages.append(CompressedPage(buffer[start : start + stored], plain))
        start += stored
    return pages


def check_pages(message: Data | Rows) -> None:
    if bool(message.pages) != (message.codec == "zstd"):
        raise ProtocolError("a batch came with only one of `pages` and the codec zstd")
    if sum(map(len, message.pages.values())) > _MAX_PAGES:
        raise LimitError(f"a batch has at most {_MAX_PAGES} pages; send larger ones")
    for number, sizes in message.pages.items():
        is_sound = 0 <= number < len(message.buffers) and min(map(min, sizes), default=0) > 0
        if not is_sound or sum(size for size, _ in sizes) != message.buffers[number]:
            raise ProtocolError(f"a batch came with pages whose sizes do not add up to buffer {number}")


def plain_size(message: Data | Rows, max_frame_size: int) -> int:
    """What a compressed body takes once it is decoded, which has the same limit as any other."""
    if min(message.buffers, default=0) < 0:
        raise ProtocolError("the client sent a batch with a negative buffer size")
    _check_body(size := body_size(message.buffers), max_frame_size)
    return size


def check_lz4_size(body: Flat, size: int) -> None:
    """Require the size in the header, which LZ4 enforces. Without it, a short frame would leave bytes unwritten."""
    fields = _LZ4_HEADER.unpack_from(body.data) if len(body) >= _LZ4_HEADER.size else (0, 0, 0)
    if (fields[0], fields[1] & _LZ4_HAS_SIZE, fields[2]) != (_LZ4_MAGIC, _LZ4_HAS_SIZE, size) or not size:
        raise ProtocolError(f"the client sent a body that is no LZ4 frame with the content size {size}")


class ReplyParser:
    """Turns the daemon's bytes into replies, however they are divided."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes, takes_rows: bool = False) -> list[Reply]:
        self._pending += data
        replies = []
        while len(self._pending) >= PREFIX.size:
            size, body = PREFIX.unpack_from(self._pending)
            if body and not takes_rows:
                raise ProtocolError("the peer is no rolloutd daemon: it answered with bytes that are no reply")
            end = PREFIX.size + size
            if len(self._pending) < end + body:
                break
            replies.append(reply := _parse(_replies, self._pending[PREFIX.size : end], "daemon"))
            if isinstance(reply, Rows):
                reply.body = self._pending[end : end + body]
            del self._pending[: end + body]
        return replies
