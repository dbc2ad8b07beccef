"""The entries of a stream's log, and the state that they add up to.

Every entry states where things stand, not how they changed, so losing one to damage shifts nothing
that follows it.
"""

from functools import lru_cache
from typing import Any, TypeAlias

import msgspec

from rolloutd.columns.images import codec_leaves
from rolloutd.columns.layout import Struct as Layout
from rolloutd.columns.layout import holds, merge

Spaces: TypeAlias = dict[str, dict[str, Any]]


class _Entry(msgspec.Struct, tag=str.lower):
    pass


class Declared(_Entry):
    """`layout` is the table's first. If the table may evolve, `evolved` is the one that holds all its batches."""

    table: str
    layout: Layout
    spaces: Spaces
    owner: str = ""
    evolved: Layout | None = None


class Joined(_Entry):
    """A producer is connected, and needs nothing up to `sequence` stored."""

    producer: int
    sequence: int
    identity: str = ""


class Left(_Entry):
    producer: int


class Stored(_Entry, omit_defaults=True):
    """A batch, whose buffers are the record's payload. It has its run's entry, so that it stands alone."""

    table: str
    first_row: int
    rows: int
    producer: int
    sequence: int
    written_at: int
    run: bytes
    sparse: bool
    buffers: list[int]
    codec: str
    delays: list[int] = []
    # A batch of labels has the state's `labelled_at` as of its commit.
    labelled_at: int = 0
    # The batch's layout, as `TableState.pack` gives it.
    layout: bytes = b""
    # With the codec zstd, the plain and the stored size of each page, by the number of its buffer.
    pages: dict[int, list[tuple[int, int]]] = {}
    # The size of each encoded frame, by the number of its buffer.
    frames: dict[int, list[int]] = {}


class Cut(_Entry):
    """The table's unpublished rows before `stop` are the file `url`, which may be there from now on.

    A file that no longer fits on the spool's disk is cut again, with fewer rows and the same URL. `replaced` has the
    `stop` and `digest` of each earlier cut, whose upload may still be the one that arrives.
    """

    table: str
    stop: int
    root: str
    url: str
    format: str
    digest: str
    replaced: list[tuple[int, str]] = []
    # The file's layout, as `TableState.pack` gives it.
    layout: bytes = b""

    @property
    def stops(self) -> dict[str, int]:
        """By digest, the `stop` of each file of ours that may be at the URL."""
        return {digest: stop for stop, digest in [*self.replaced, (self.stop, self.digest)]}


class Published(_Entry):
    """The table's rows before `stop` are done with. The last of them are in `file`."""

    table: str
    stop: int
    file: str | None


class TableState(msgspec.Struct):
    layout: Layout
    spaces: Spaces
    next_row: int = 0
    published: int = 0
    last_file: str | None = None
    cut: Cut | None = None
    evolved: Layout | None = None

    @property
    def current(self) -> Layout:
        return self.evolved or self.layout

    def pack(self, layout: Layout) -> bytes:
        """How an entry names a layout. Where the table has never evolved, it names none, as in version 1."""
        return b"" if self.evolved is None or layout == self.layout else layout_json(layout)

    def unpack(self, packed: bytes) -> Layout:
        return _unpack_layout(packed) if packed else self.layout

    def hold(self, packed: bytes) -> None:
        """Evolve to hold the layout of an entry. That changes the table only if damage has taken a declaration."""
        if packed:
            current, layout = self.current, self.unpack(packed)
            self.evolved = current if holds(current, layout) else merge(current, layout, evolve=True)


layout_json = lru_cache(maxsize=1024)(msgspec.json.encode)
_unpack_layout = lru_cache(maxsize=1024)(msgspec.json.Decoder(Layout).decode)


def needs_version_2(table: Declared | TableState) -> bool:
    """Whether the first release would misread the table's batches."""
    return table.evolved is not None or bool(codec_leaves(table.layout))


class ProducerState(msgspec.Struct, array_like=True):
    sequence: int
    seen: float
    identity: str = ""


class StreamState(_Entry, tag="ledger"):
    """All that is known of a stream. `clock` counts the seconds that daemons have run on it.

    `labelled_at` is the latest time that the daemon's wall clock has shown when it stored a label.
    """

    tables: dict[str, TableState] = {}
    producers: dict[int, ProducerState] = {}
    clock: float = 0.0
    owner: str = ""
    labelled_at: int = 0

    def apply(self, entry: "Change") -> None:
        match entry:
            case Stored():
                self.take_rows(entry)
                self.labelled_at = max(self.labelled_at, entry.labelled_at)
                self._advance(entry.producer, entry.sequence)
            case Joined():
                self._advance(entry.producer, entry.sequence).identity = entry.identity
            case Left():
                self.producers.pop(entry.producer, None)
            case Declared():
                table = self.tables.setdefault(entry.table, TableState(entry.layout, {}))
                table.spaces, table.evolved = entry.spaces, entry.evolved
                self.owner = entry.owner
            case Cut() | Published():
                table = self.tables[entry.table]
                table.next_row = max(table.next_row, entry.stop)
                table.cut = entry if isinstance(entry, Cut) else None
                if isinstance(entry, Published):
                    table.published, table.last_file = entry.stop, entry.file
                else:
                    table.hold(entry.layout)

    def take_rows(self, entry: Stored) -> None:
        """Give a batch's rows their place in its table, which they keep even if their payload is damaged."""
        table = self.tables[entry.table]
        table.next_row = entry.first_row + entry.rows
        table.hold(entry.layout)

    @property
    def needs_version_2(self) -> bool:
        return any(map(needs_version_2, self.tables.values()))

    def _advance(self, producer: int, sequence: int) -> ProducerState:
        state = self.producers.setdefault(producer, ProducerState(0, 0.0))
        state.sequence, state.seen = max(sequence, state.sequence), self.clock
        return state


class Checkpoint(msgspec.Struct):
    """The stream's state as of a position in the log. The format calls it `ledger`."""

    segment: str
    offset: int
    ledger: StreamState


Change: TypeAlias = Declared | Joined | Left | Stored | Cut | Published
Entry: TypeAlias = Change | StreamState

encode = msgspec.msgpack.encode
_entries: msgspec.msgpack.Decoder[Entry] = msgspec.msgpack.Decoder(Entry)
decode_checkpoint = msgspec.msgpack.Decoder(Checkpoint).decode


def decode_entry(data: bytes) -> Entry | None:
    """None if the bytes are no entry, which is damage."""
    try:
        entry = _entries.decode(data)
        if isinstance(entry, Stored | Cut) and entry.layout:
            _unpack_layout(entry.layout)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return entry
