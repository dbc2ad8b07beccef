"""What the readers of RLlib's files have in common: a file is a run of entries, each decoded on request."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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


class OtherFormatError(DatasetError, ValueError):
    """Sound data in a format that is not read. The message has the way out."""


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
    """Lines or rows up to `stop`. `where` names it in messages, and `lines` has each line's text.

    `parts` gives an entry for each line or row, to be taken in its place if it cannot be decoded as a whole.
    """

    start: EntryPosition
    stop: EntryPosition
    where: str
    decode: Callable[[Collection[str]], RllibRecord]
    lines: Sequence[bytes] = ()
    parts: Callable[[], Iterator["Entry"]] | None = None


@dataclass(frozen=True)
class Problem:
    """A bad record, data in another format, or the torn end that a writer leaves when it is killed."""

    where: str
    cause: str
    is_torn: bool = False
    is_other_format: bool = False

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}"


class EntryReader(Protocol):
    """An open file. When its contents change, so does `stamp` or a line of an entry."""

    stamp: int

    def digest(self) -> bytes:
        """A digest of the contents that the entries' lines leave out."""

    def fraction(self, reached: EntryPosition) -> float:
        """About how much of the file has been read."""

    def entries(self, start: EntryPosition, stop: EntryPosition | None = None) -> Iterator[Entry | Problem]: ...
