"""Rows as daemons sync them. They come as files in memory, so that all else treats them as it does published rows."""

import os
import select
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from rolloutd import names
from rolloutd.client.feed_link import FeedLink
from rolloutd.client.subscription import LiveBatch, unpack
from rolloutd.columns import arrow, sparse
from rolloutd.columns.batch import MAX_ROWS, Batch, Index, concat
from rolloutd.columns.layout import fingerprint, narrow
from rolloutd.columns.selection import columns_of
from rolloutd.dataset.files import DataFile, warn
from rolloutd.errors import ColumnError, ProtocolError, UsageError
from rolloutd.formats.metadata import FORMAT_VERSION, FileMetadata, RowRange, Run, stored_layout, with_added_columns
from rolloutd.table.listing import may_be_folder, stream_folder
from rolloutd.table.location import Place
from rolloutd.table.rows import RowSet

if TYPE_CHECKING:
    from rolloutd.protocol.messages import Rows, Subscribed

# Small batches that have come together are joined up to this size.
_JOINED_BYTES = 4 << 20
# While a daemon is being connected to, or is away, the reader looks after it this often.
_CONNECTING_SECONDS, _AWAY_SECONDS = 0.002, 0.05
# A daemon is told of the latest rows that the reader has of this many logs.
_MAX_LOGS = 256


class Arrivals(NamedTuple):
    """If a daemon has `joined`, the published files must be listed before its `files` in memory are used."""

    joined: "list[Subscribed]"
    files: list[DataFile]
    # A daemon may have sent only a part of a batch.
    has_heard: bool


class LiveFeeds:
    """A subscription at each daemon for each source. `progress` gives the known files and the rows that were given."""

    def __init__(
        self,
        addresses: Sequence[str | None],
        sources: Sequence[Place],
        module: str | None,
        progress: Callable[[], tuple[Sequence[DataFile], RowSet]],
    ) -> None:
        for source in sources:
            if not may_be_folder(source):
                raise UsageError(f"only a stream's or a module's folder can be followed live, and {source} is neither")
        folders = {stream_folder(source).target(): stream_folder(source) for source in sources}
        self._folders = list(map(str, folders))
        self._links = {
            FeedLink(address, str(real), module, partial(_progress, given, progress), warn): real
            for address in addresses
            for real, given in folders.items()
        }
        self._pid = os.getpid()
        # Batches that have been received, and that an error has kept from being given.
        self._received: list[tuple[Place, Rows]] = []
        self._joined: list[Subscribed] = []
        weakref.finalize(self, _close, list(self._links))

    def close(self) -> None:
        _close(self._links)

    @property
    def trouble(self) -> str | None:
        return next((link.trouble for link in self._links if link.trouble), None)

    @property
    def is_connecting(self) -> bool:
        return any(link.is_connecting for link in self._links)

    def catch_up(self) -> None:
        self._follow_fork()
        for link in self._links:
            link.catch_up()

    def is_caught_up(self) -> bool:
        return all(link.is_caught_up() for link in self._links)

    def receive(self, timeout: float) -> Arrivals:
        """Wait at most `timeout` for a daemon to send something or to join. The result may be empty even sooner."""
        self._follow_fork()
        poll, by_descriptor = select.poll(), {}
        for link, folder in self._links.items():
            if joined := link.reconnect():
                self._note_joined(link, folder, *joined)
            if link.subscription:
                by_descriptor[link.subscription.fileno()] = link
                poll.register(link.subscription, select.POLLIN)
            else:
                timeout = min(timeout, _CONNECTING_SECONDS if link.is_connecting else _AWAY_SECONDS)
        ready = poll.poll(0 if self._joined or self._received else timeout * 1000)
        for descriptor, _ in ready:
            link = by_descriptor[descriptor]
            self._received += [(self._links[link], message) for message in link.receive()]
        joined_now, received, self._joined, self._received = self._joined, self._received, [], []
        return Arrivals(joined_now, list(_as_files(received)), bool(ready or joined_now))

    def _note_joined(self, link: FeedLink, folder: Place, answer: "Subscribed", rows: "list[Rows]") -> None:
        if not answer.is_same_folder and answer.folder in self._folders:
            # The daemon has another of the sources, whose stream has the same name.
            link.close()
            self._links = {other: place for other, place in self._links.items() if other is not link}
            return
        self._joined.append(answer)
        self._received += [(folder, message) for message in rows]

    def _follow_fork(self) -> None:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self.close()


def _close(links: Collection[FeedLink]) -> None:
    for link in links:
        link.close()


def _progress(
    folder: Place, progress: Callable[[], tuple[Sequence[DataFile], RowSet]]
) -> tuple[str, dict[str, list[int]]]:
    files, given = progress()
    own = (file for file in reversed(files) if file.share is None and stream_folder(file.place.parent) == folder)
    keys = sorted(given.edges, key=lambda key: key.rpartition(":")[2])[-_MAX_LOGS:]
    return next((file.metadata.stream for file in own), ""), {key: given.edges[key][-2:] for key in keys}


def _as_files(received: "Sequence[tuple[Place, Rows]]") -> Iterator[DataFile]:
    for folder, messages in groupby(received, lambda pair: pair[0]):
        run: list[LiveBatch] = []
        size = rows = 0
        for _, message in messages:
            if (live := unpack(message)) is None:
                where = names.title(message.stream, message.table)
                warn(f"{message.rows} rows of {where} are damaged in the spool; they come only if a file gets them")
                continue
            size, rows = size + live.batch.nbytes, rows + message.rows
            if run and (_kind(live) != _kind(run[0]) or size > _JOINED_BYTES or rows > MAX_ROWS):
                yield _as_file(folder, run)
                run, size, rows = [], live.batch.nbytes, message.rows
            run.append(live)
        if run:
            yield _as_file(folder, run)


def _kind(live: LiveBatch) -> tuple[Any, ...]:
    return live.message.stream, live.message.table, live.layout, live.table_layout


def _as_file(folder: Place, batches: list[LiveBatch]) -> DataFile:
    first, ranges = batches[0], list[RowRange]()
    for message, *_ in batches:
        is_next = ranges and (ranges[-1].log, ranges[-1].stop) == (message.log, message.first_row)
        start = ranges.pop().start if is_next else message.first_row
        ranges.append(RowRange(message.log, start, message.first_row + message.rows))
    layout = first.table_layout or first.layout
    runs = [_run(bytes(live.message.run)) for live in batches]
    metadata = FileMetadata(
        version=FORMAT_VERSION,
        stream=first.message.stream,
        table=first.message.table,
        layout=layout,
        layout_hash=_fingerprint(layout),
        sparse=False,
        spaces={},
        runs=list({run.id: run for run in runs}.values()),
        ranges=ranges,
        previous=None,
        cut_at=time.time_ns(),
        digest="",
        evolves=first.table_layout is not None,
    )
    reader = _LiveReader(metadata, batches, [run.id for run in runs])
    return DataFile(folder.child("(live rows)"), metadata, reader.group_rows, live=reader)


_fingerprint = lru_cache(maxsize=1024)(fingerprint)


@lru_cache(maxsize=1024)
def _run(text: bytes) -> Run:
    try:
        return msgspec.json.decode(text, type=Run)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"the daemon sent a run's entry that cannot be read: {error}") from error


class _LiveReader:
    """A `FileReader` of one row group."""

    def __init__(self, metadata: FileMetadata, batches: list[LiveBatch], run_ids: list[int]) -> None:
        self.metadata = metadata
        self.group_rows = [metadata.rows]
        self._batches = batches
        self._run_ids = run_ids

    def read(self, group: int, columns: Collection[str], rows: Index | None = None) -> Batch:
        stored = stored_layout(self.metadata.layout, sparse=False)
        names = columns_of(stored, columns)
        try:
            batch = self._joined(names).select(rows).without_pages(arrow.allocate)
        except ColumnError as error:
            raise ProtocolError(f"the daemon sent a batch that cannot be read: {error}") from error
        return batch.conform(narrow(stored, names))

    def _joined(self, names: frozenset[str | int]) -> Batch:
        own, messages = self._batches[0].layout, [live.message for live in self._batches]
        parts = [sparse.full_columns(live.batch, own, narrow(own, names), arrow.allocate) for live in self._batches]
        batch = parts[0] if len(parts) == 1 else concat(parts, arrow.allocate)
        times = [m.written_at + np.array(m.delays) if m.delays else m.written_at for m in messages]
        return with_added_columns(batch, self._run_ids, times, [message.rows for message in messages]).only(names)
