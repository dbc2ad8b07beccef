"""What a file says about itself."""

import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np

from rolloutd.columns.batch import Batch, flat
from rolloutd.columns.checking import MAX_NESTING, check_layout
from rolloutd.columns.images import codec_leaves
from rolloutd.columns.layout import RUN_ID, WRITTEN_AT, Array, Field, Struct
from rolloutd.columns.sparse import sparse_form
from rolloutd.errors import ColumnError, DatasetError, LimitError, VersionError

# A file stays at version 1, which the first release can read, unless it has a codec.
FORMAT_VERSION = 2

# An import describes each source under this key of its run's metadata.
IMPORTED = "imported"

_KEY = b"rolloutd"
_CHECKSUM_KEY = b"rolloutd.crc32"


class ForeignFileError(DatasetError):
    """A sound file that rolloutd did not write."""


class Run(msgspec.Struct, frozen=True):
    """One writer's life. `id` is the `run_id` of its rows, and `started_at` is in nanoseconds since 1970."""

    id: int
    started_at: int
    host: str
    user: str
    pid: int
    metadata: dict[str, Any]


class RowRange(msgspec.Struct, frozen=True):
    """Consecutive rows of a table, as the log that acknowledged them numbers them."""

    log: str
    start: int
    stop: int


class _Version(msgspec.Struct):
    version: int


class FileMetadata(_Version, omit_defaults=True):
    stream: str
    table: str
    layout: Struct
    layout_hash: str
    sparse: bool
    spaces: dict[str, dict[str, Any]]
    runs: list[Run]
    ranges: list[RowRange]
    previous: str | None
    cut_at: int
    digest: str
    # Whether the table's other files may have other layouts, which merge with this one by the rules of `evolve`.
    evolves: bool = False
    # These are the dotted names of the leaves whose codec has changed their values.
    lossy: list[str] = []

    @property
    def rows(self) -> int:
        return sum(span.stop - span.start for span in self.ranges)

    @property
    def table_id(self) -> str:
        """The name under which a `RowSet` has the file's rows."""
        return f"{self.stream}:{self.table}"

    def to_pairs(self) -> dict[bytes, bytes]:
        text = msgspec.json.encode(self)
        return {_KEY: text, _CHECKSUM_KEY: _checksum(text)}


def version_for(layout: Struct) -> int:
    return FORMAT_VERSION if codec_leaves(layout) else 1


@lru_cache(maxsize=1024)
def stored_layout(layout: Struct, sparse: bool) -> Struct:
    """A file's columns: the table's, and the two that the daemon adds."""
    added = (Field(RUN_ID, Array("int64")), Field(WRITTEN_AT, Array("int64")))
    return Struct((sparse_form(layout) if sparse else layout).fields + added)


def with_added_columns(batch: Batch, run_ids: Sequence[int], times: Sequence[Any], counts: Sequence[int]) -> Batch:
    """A batch with the daemon's two columns. Each run of `counts` rows has one run's id, and one time or one a row."""
    written_at = np.empty(batch.rows, np.int64)
    for time, count, stop in zip(times, counts, accumulate(counts), strict=True):
        written_at[stop - count : stop] = time
    added = np.repeat(np.array(run_ids, np.int64), counts), written_at
    return Batch(stored_layout(batch.layout, sparse=False), batch.rows, [*batch.buffers, *map(flat, added)])


def by_run(batch: Batch) -> Iterator[tuple[int, slice]]:
    """Each stretch of one run's rows in a batch that has the daemon's two columns, after that run's id."""
    ids = batch.buffers[-2].view(np.int64)
    bounds = [0, *(np.flatnonzero(ids[1:] != ids[:-1]) + 1).tolist(), batch.rows]
    return ((int(ids[start]), slice(start, stop)) for start, stop in pairwise(bounds))


def from_pairs(pairs: Mapping[bytes, bytes], name: str) -> FileMetadata:
    if _KEY not in pairs:
        raise ForeignFileError(f"{name} was not written by rolloutd; move it out of the dataset's folder")
    text = pairs[_KEY]
    try:
        version = msgspec.json.decode(text, type=_Version).version
        if version > FORMAT_VERSION:
            raise VersionError(
                f"{name} has format version {version}, and this rolloutd reads up to {FORMAT_VERSION}; upgrade rolloutd"
            )
        if pairs.get(_CHECKSUM_KEY) != _checksum(text):
            raise DatasetError(f"{name} is damaged: its metadata fails its checksum")
        metadata = msgspec.json.decode(text, type=FileMetadata)
        metadata.layout = _checked(metadata.layout, metadata.sparse)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, ColumnError, LimitError) as error:
        raise DatasetError(f"{name} is damaged: its metadata cannot be read ({error})") from error
    return metadata


@lru_cache(maxsize=1024)
def _checked(layout: Struct, sparse: bool) -> Struct:
    """All files with one layout share one object, which is checked once and compares by identity."""
    check_layout(layout, MAX_NESTING, max_columns=sys.maxsize)
    stored_layout(layout, sparse)
    return layout


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)
