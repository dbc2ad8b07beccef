"""RLlib's packed values: base64 of an lz4 frame of a pickle."""

import binascii
import re
from typing import Any, TypeGuard

import lz4.frame

from rolloutd.errors import UsageError
from rolloutd.rllib.formats.pickling import dumps
from rolloutd.rllib.formats.templates import loads
from rolloutd.rllib.formats.unpickle import PickleError

# The pickle inside a packed value has at most this many bytes.
MAX_SIZE = 1 << 30
# No lz4 frame holds more than this many times its own size.
_MAX_RATIO = 255
# An lz4 frame's magic number, and then nothing but base64.
_BASE64 = re.compile(r"BCJNG[A-Za-z0-9+/]*+={0,2}")
# The pickle's first bytes come within this many characters, even in a block of 4 MiB with nothing to compress.
_HEAD = 24_000
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
# A block's length, and then its bytes as they are, or the length of its first literals.
_BLOCK_START = re.compile(rb"...[\x80-\xff]|...[\x00-\x7f](?:[\x20-\xef]|[\xf0-\xff]\xff*+.)", re.DOTALL)
# `pyarrow.serialize` starts with its count of tensors, and then has a schema with a field for each kind of value.
_ARROW_START = re.compile(rb"...\0.{0,4096}?\0(?:ndarray|tensor|list)\0", re.DOTALL)


def pack(data: Any) -> str:
    """Plain data and NumPy arrays as text. The same value always gives the same text."""
    frame = lz4.frame.compress(dumps(data, MAX_SIZE), content_checksum=True)
    return binascii.b2a_base64(frame, newline=False).decode("ascii")


def unpack(data: str | bytes) -> Any:
    """The value that was packed, here or by RLlib. Anything but plain data and NumPy arrays is refused."""
    if not isinstance(data, str | bytes):
        raise UsageError(f"a packed value is text or bytes, not a {type(data).__name__}")
    try:
        pickled = _decompress(binascii.a2b_base64(data, strict_mode=True))
    except (ValueError, RuntimeError) as error:
        raise PickleError(f"cannot read a packed value: {error}") from error
    return loads(pickled)


def is_packed(value: object) -> TypeGuard[str | bytes]:
    """Whether this is base64 throughout, of an lz4 frame with a valid header, that starts with a pickle.

    A value that is damaged further in still counts, so that it is reported and does not pass for text.
    """
    text = value.decode("latin-1") if isinstance(value, bytes) and value.startswith(b"BCJNG") else value
    if not isinstance(text, str) or not _BASE64.fullmatch(text):
        return False
    digits = text[:_HEAD].rstrip("=")
    head = binascii.a2b_base64(digits[: len(digits) // 4 * 4])
    try:
        lz4.frame.get_frame_info(head)
    except RuntimeError:
        return False
    block = _BLOCK_START.match(head, _header_size(head[4]))
    return bool(block and _PICKLE_START.match(head, block.end()))


def is_packed_by_arrow(value: object) -> bool:
    """Whether this is an array as RLlib packed it in 2019, with `pyarrow.serialize` in place of pickle."""
    if not isinstance(value, str) or not _BASE64.fullmatch(value):
        return False
    try:
        serialized = _decompress(binascii.a2b_base64(value))
    except (ValueError, RuntimeError):
        return False
    return bool(_ARROW_START.match(serialized))


def _header_size(flags: int) -> int:
    has_content_size, has_dictionary = flags & 8, flags & 1
    return 7 + (8 if has_content_size else 0) + (4 if has_dictionary else 0)


def _decompress(frame: bytes) -> bytes:
    # The stated size is only a claim, and may be absent.
    stated = lz4.frame.get_frame_info(frame)["content_size"]
    if stated > MAX_SIZE:
        raise ValueError(f"it holds more than {MAX_SIZE >> 20} MiB")
    limit = min(stated or MAX_SIZE, _MAX_RATIO * len(frame))
    data, used, ended = lz4.frame.decompress_chunk(lz4.frame.create_decompression_context(), frame, limit + 1)
    if len(data) > limit:
        raise ValueError(f"it holds more than {'it states' if stated else f'{MAX_SIZE >> 20} MiB'}")
    if not ended or used != len(frame):
        raise ValueError("something follows its lz4 frame" if ended else "it is cut short")
    return bytes(data)
