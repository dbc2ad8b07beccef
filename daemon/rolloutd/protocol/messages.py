"""What clients and the daemon say to each other. A reader ignores fields that it does not know."""

from typing import Any, Literal, TypeAlias

import msgspec

from rolloutd import errors
from rolloutd.columns.layout import Struct as Layout

# A run's entry is stored with each of its batches and in each of its files.
MAX_METADATA_BYTES = 48 * 1024

Pages: TypeAlias = dict[int, list[tuple[int, int]]]
# By the number of its buffer, the size of each encoded frame of a leaf with a codec.
FrameSizes: TypeAlias = dict[int, list[int]]


class _Message(msgspec.Struct, tag_field="type", tag=str.lower, omit_defaults=True):
    pass


class Authenticate(_Message):
    """The first message over TCP."""

    token: str


class Hello(_Message):
    """Opens a producer's connection. `acknowledged` and `sent` are sequence numbers, 0 before the first."""

    stream: str
    producer: int
    acknowledged: int = 0
    sent: int = 0
    started_at: int = 0
    host: str = ""
    pid: int = 0
    metadata: dict[str, Any] = {}


class Declare(_Message):
    """Proposes a table's layout, or with none only asks for it. With `evolve`, the table changes to hold it."""

    table: str
    layout: Layout | None = None
    spaces: dict[str, dict[str, Any]] = {}
    evolve: bool = False


class Data(_Message):
    """A batch. The frame's body has its buffers, whose sizes are `buffers`; or an LZ4 frame of that.

    With zstd, each buffer that `pages` has by its number is sent as zstd frames, of these plain and stored sizes.
    `delays` has, for each row, the nanoseconds by which it was written after `written_at`. Only labels need them.
    """

    table: str
    sequence: int
    rows: int
    written_at: int
    buffers: list[int]
    sparse: bool = False
    codec: Literal["none", "lz4", "zstd"] = "none"
    delays: list[int] = []
    pages: Pages = {}


class Dropped(_Message):
    samples: int


class Goodbye(_Message):
    """The producer has every acknowledgement and will not be back."""


class Publish(_Message):
    """Cut the open files of one stream, or of all, and answer once they are visible."""

    stream: str | None = None


class Forget(_Message):
    stream: str


class Status(_Message):
    pass


class Subscribe(_Message):
    """Asks for the rows that are not yet in the reader's `folder`, which is a stream's real path or URL.

    `stream` is the name that its files give, if it has any. With `table`, only that table and the labels are sent.
    Batches are left out if `have` has their rows, as starts and stops under `<stream>:<table>:<log>`.
    """

    folder: str
    stream: str = ""
    table: str | None = None
    have: dict[str, list[int]] = {}


class CatchUp(_Message):
    """Answer once every row that is synced by now has been sent."""


class Welcome(_Message):
    """`batch_size` is the body size that suits this daemon, and `max_frame_size` the most that it takes."""

    spool: str
    stored: int
    batch_size: int
    max_frame_size: int
    # The stream's full name, which under `output.per_user` starts with the user's.
    stream: str = ""
    # The plain size that suits a batch with pages, or 0 from a daemon that takes none.
    paged_batch_size: int = 0
    # Whether a layout may have nodes of the kind `image`.
    takes_codecs: bool = False


class Agreed(_Message):
    """The layout that the table's batches must have. `evolve` says whether this writer's declarations can change it."""

    layout: Layout | None
    evolve: bool = False


class Ack(_Message):
    """Every batch up to this one is synced to the spool."""

    sequence: int


class Subscribed(_Message):
    """Every row that will not be sent is in the daemon's `folder` by now. `last_files` has each table's latest file."""

    stream: str
    folder: str
    # Whether that is known to be the reader's folder. Otherwise it only has the same stream's name.
    is_same_folder: bool
    last_files: dict[str, str] = {}


class Rows(_Message):
    """A synced batch for a subscriber. The frame's body is its payload in the spool, which has this CRC-32.

    `run` and the layouts are JSON. `table_layout` is null unless the table may evolve, and then holds `layout`.
    """

    stream: str
    table: str
    log: str
    first_row: int
    rows: int
    written_at: int
    run: msgspec.Raw
    layout: msgspec.Raw
    table_layout: msgspec.Raw
    buffers: list[int]
    checksum: int
    sparse: bool = False
    codec: Literal["none", "lz4", "zstd"] = "none"
    delays: list[int] = []
    pages: Pages = {}
    frames: FrameSizes = {}
    # The parser puts the frame's body here.
    body: Any = None


class Done(_Message):
    pass


class StreamReport(msgspec.Struct):
    """Counts are since the daemon started; `unpublished` includes what it recovered."""

    name: str
    output: str
    producers: int
    samples: int
    published_samples: int
    published_files: int
    published_bytes: int
    unpublished: int
    dropped: int
    spool_bytes: int
    error: str | None
    owner: str = ""
    rate: float = 0.0
    unpublished_age: float = 0.0
    # Unlike `error`, this stays once the trouble is over, and includes what writers were refused.
    last_error: str | None = None
    last_error_age: float | None = None
    subscribers: int = 0
    # The samples that the slowest subscriber has yet to be sent.
    subscriber_lag: int = 0


class Report(_Message):
    version: str
    pid: int
    uptime: float
    socket: str
    metrics: str | None
    spool: str
    spool_bytes: int
    spool_max_size: int
    streams: list[StreamReport]
    tcp: str | None = None
    # Of the spool's filesystem, when it was last measured. The size is 0 where it is not known.
    disk_free: int = 0
    disk_size: int = 0


_ERRORS: dict[str, type[errors.Error]] = {
    "columns": errors.ColumnError,
    "limit": errors.LimitError,
    "protocol": errors.ProtocolError,
    "in_doubt": errors.InDoubtError,
    "usage": errors.UsageError,
    "version": errors.VersionError,
    "denied": errors.AccessError,
    "refused": errors.RefusedError,
}
REASONS = tuple(_ERRORS)


class Refused(_Message):
    """The answer to a request; or, with `sequence`, to that batch; or, with `closing`, to the connection."""

    reason: str
    message: str
    sequence: int | None = None
    closing: bool = False

    @classmethod
    def of(cls, error: errors.Error, sequence: int | None = None, closing: bool = False) -> "Refused":
        reason = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), "refused")
        return cls(reason, str(error), sequence, closing)

    def error(self) -> errors.Error:
        return _ERRORS.get(self.reason, errors.RefusedError)(self.message)


Request: TypeAlias = (
    Authenticate | Hello | Declare | Data | Dropped | Goodbye | Publish | Forget | Status | Subscribe | CatchUp
)
Reply: TypeAlias = Welcome | Agreed | Ack | Done | Report | Refused | Subscribed | Rows
