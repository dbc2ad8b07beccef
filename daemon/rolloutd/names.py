"""The names of streams and tables.

A stream has one table, or one table a module, and beside those a table of labels. A table's name is
`MAIN`, `LABELS` or a module id; the three cannot be confused, since a module id starts with a letter or digit.
"""

import hashlib
import re

from rolloutd.errors import UsageError

MAIN = ""
LABELS = "@labels"
MODULE_PREFIX = "module="
# This is no table. The folder with this suffix has the record of what upkeep has removed from the stream.
DELETED = "@deleted"

# A name of this length, with the longest suffix that we add, is still one path component on any filesystem.
MAX_LENGTH = 200

_PART = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_MODULE = re.compile(_PART)
_STREAM = re.compile(rf"{_PART}(?:/{_PART})*")
_RULE = f"letters, digits, '_', '.' and '-', starting with a letter or digit, at most {MAX_LENGTH} characters"


def check_stream(name: object) -> str:
    if not isinstance(name, str) or len(name) > MAX_LENGTH or not _STREAM.fullmatch(name):
        raise UsageError(f"{shorten(name)} is not a stream name: use '/'-separated parts of {_RULE}")
    return name


def check_module(name: object) -> str:
    if not isinstance(name, str) or len(name) > MAX_LENGTH or not _MODULE.fullmatch(name):
        raise UsageError(f"{shorten(name)} is not a module id: use {_RULE}")
    return name


def personal(user: str, stream: str) -> str:
    """A stream's name under `output.per_user`. A user's name that cannot be a part of it gets a hash, to stay apart."""
    if not _MODULE.fullmatch(user):
        legible = re.sub(r"[^A-Za-z0-9]+", "_", user).strip("_")[:32] or "user"
        user = f"{legible}-{hashlib.sha256(user.encode(errors='backslashreplace')).hexdigest()[:12]}"
    return f"{user}/{stream}"


def is_module(table: str) -> bool:
    return table not in (MAIN, LABELS)


def nested(one: str, other: str) -> bool:
    """Whether the folder of one stream would lie inside the other's."""
    return one.startswith(other + "/") or other.startswith(one + "/")


def title(stream: str, table: str) -> str:
    """How messages refer to a table."""
    if is_module(table):
        return f"module {table!r} of stream {stream!r}"
    return f"the labels of stream {stream!r}" if table == LABELS else f"stream {stream!r}"


def shorten(value: object, limit: int = 80) -> str:
    """A `repr` that fits in a message, whatever a client sent."""
    return clipped(repr(value), limit)


def clipped(text: str, limit: int = 160) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
