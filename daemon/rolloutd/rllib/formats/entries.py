"""What the readers of RLlib's files have in common: a file is a run of entries, each decoded on request."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec
import pyarrow as pa

from rolloutd.columns.numbers import Mismatch
from rolloutd.errors import DatasetError, LimitError

# What decoding raises for values that are not as the format has them.
MALFORMED = (
    *(ValueError, TypeError, LookupError, ArithmeticError, RecursionError),
    *(DatasetError, LimitError, Mismatch, msgspec.DecodeError, pa.ArrowException),
)


class EntryPosition(NamedTuple):
    """`number` is that of a line or row, from 1. A line is `offset` bytes into a member of an archive."""

    member: int = 0
    number: int = 1
    offset: int = 0


@dataclass(frozen=True)
class RllibRecord:
    """Each policy's columns as the file has them, and the spaces by role where it has those."""

    policies: Mapping[str, Mapping[str, Any]]
    spaces: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    """A line, or rows up to `stop`. `where` names it in messages, and `text` is a line's own.

    `parts` gives an entry for each row, so that the bad rows among several can be found.
    """

    start: EntryPosition
    stop: EntryPosition
    where: str
    decode: Callable[[Collection[str]], RllibRecord]
    text: bytes = b""
    parts: Callable[[], Iterator["Entry"]] | None = None


@dataclass(frozen=True)
class Problem:
    """A bad record, or the torn end that a writer leaves when it is killed."""

    where: str
    cause: str
    is_torn: bool = False

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}"


class EntryReader(Protocol):
    """An open file. When its contents change, so does `stamp` or the text of an entry."""

    stamp: int

    def digest(self) -> bytes:
        """A digest of the contents that the entries' texts leave out."""

    def fraction(self, reached: EntryPosition) -> float:
        """About how much of the file has been read."""

    def entries(self, start: EntryPosition, stop: EntryPosition | None = None) -> Iterator[Entry | Problem]: ...
