"""`ArrivalQueue`: the row groups that a follower has yet to give, as files are published and daemons sync rows."""

import math
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rolloutd import names, system
from rolloutd.dataset.catalog import Catalog
from rolloutd.dataset.files import Chunk, DataFile, oldest_first, warn
from rolloutd.errors import UsageError
from rolloutd.formats.metadata import RowRange
from rolloutd.table.names import FileName
from rolloutd.table.rows import RowSet

if TYPE_CHECKING:
    from rolloutd.dataset.live import LiveFeeds
    from rolloutd.protocol.messages import Subscribed

Live = bool | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class ArrivalQueue:
    """Rows are told apart by their log and number, so each is queued once, however many files and daemons have it.

    A daemon sends only rows that follow those in its files as of its answer. So the files are listed at each answer,
    and each table's rows are queued in order.
    """

    def __init__(
        self,
        catalog: Catalog,
        module: str | None,
        given: RowSet,
        poll: float,
        live: Live = False,
        only: RowSet | None = None,
    ) -> None:
        self._addresses = _addresses(live)
        self.catalog = catalog.with_own_labels() if self._addresses else catalog
        self.given = given
        self.waiting: deque[Chunk] = deque()
        # If this is set, no other rows are queued.
        self.only = only
        # If this is set, it gets the new files before their rows are queued.
        self.on_files: Callable[[Sequence[DataFile]], None] | None = None
        self._module = module
        self._poll = poll
        self._planned = given.copy()
        # The rows of this many of the catalog's files have been given or are waiting.
        self._known = 0
        self._looked_at = -math.inf
        self._must_look = False
        # These rows of the catalog's records have been passed over.
        self._dropped: RowSet | None = None
        self._live_kinds: set[tuple[Any, ...]] = set()
        self._doubted: set[str] = set()
        self._feeds: LiveFeeds | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy subscribes anew, and gets the rows that were waiting from the files or the daemon."""
        forgotten = {"waiting": deque(), "_planned": self.given.copy(), "_known": 0, "_feeds": None, "_dropped": None}
        return vars(self) | forgotten

    @property
    def is_live(self) -> bool:
        return bool(self._addresses)

    @property
    def feeds(self) -> "LiveFeeds":
        if self._feeds is None:
            system.require_linux("following live")
            from rolloutd.dataset.live import LiveFeeds  # loaded late, since it needs Linux

            progress = partial(_progress, weakref.ref(self))
            self._feeds = LiveFeeds(self._addresses, self.catalog.sources, self._module, progress)
        return self._feeds

    def connect(self) -> None:
        """Raise a daemon's refusal now, and not at the first batch."""
        self.receive(0)
        while self.feeds.is_connecting:
            self.receive(self._poll)

    def close(self) -> None:
        if self._feeds:
            self._feeds.close()

    @property
    def has_lost_a_file(self) -> bool:
        """Whether the queue has been emptied by `forget`, and not been filled again."""
        return self._must_look

    def look(self) -> None:
        """Queue the rows of new files."""
        self._must_look, self._looked_at = True, time.monotonic()
        records, self.catalog = self.catalog.records, self.catalog.refreshed()
        checked = self._known
        # A listing that is made while two files appear may have only the second, and the next listing has both.
        while checked < len(self.catalog.files) and not self._follow_known_files(self.catalog.files[checked:]):
            checked, self.catalog = len(self.catalog.files), self.catalog.refreshed()
        self._pass_over_dropped()
        files = self.catalog.files[self._known :]
        # A follower may run for months, and must not keep each file that upkeep has removed.
        if self.catalog.records is not records and not self.catalog.records.is_locked:
            self.catalog = self.catalog.pruned()
        self._known = len(self.catalog.files)
        self._queue(oldest_first(files))
        self._must_look = False

    def _pass_over_dropped(self) -> None:
        """They count as given, so that a cursor is told of them only once."""
        if (dropped := self.catalog.records.dropped) is self._dropped:
            return
        missed = dropped.without(self._planned)
        wanted = missed if self.only is None else missed.without(missed.without(self.only))
        own = (span for table, span in wanted.spans() if self._module in (None, table.rpartition(":")[2]))
        count = sum(span.stop - span.start for span in own)
        self._planned.update(missed)
        self.given.update(missed)
        self._dropped = dropped
        if count:
            warn(f"{count:,} rows of {self.catalog.sources[0]} were dropped before they were read, and are skipped")

    def _follow_known_files(self, new: Sequence[DataFile]) -> bool:
        known = {file.place.name for file in self.catalog.files}
        return all(file.metadata.previous in known for file in new if file.metadata.previous)

    def _queue(self, files: Sequence[DataFile]) -> None:
        for file in files:
            if self._module in (None, file.metadata.table):
                if self.only is not None:
                    self._pass_over_others(file, self.only)
                self.waiting += (new for chunk in file.chunks() if (new := chunk.add_to(self._planned)).rows)
        if files and self.on_files:
            self.on_files(files)

    def _pass_over_others(self, file: DataFile, wanted: RowSet) -> None:
        for span in file.metadata.ranges:
            for unwanted in wanted.missing(file.table_id, span):
                self._planned.add(file.table_id, unwanted)

    def wait(self, timeout: float) -> bool:
        """Queue what comes next, and list the files when that is due. Returns False if nothing has come in time."""
        until_look = self._looked_at + self._poll - time.monotonic()
        if until_look <= 0:
            self.look()
            return True
        if self.is_live:
            return self.receive(min(timeout, until_look))
        time.sleep(min(timeout, until_look))
        return False

    def begin_catching_up(self) -> None:
        """Once `is_caught_up`, every row that exists by now has been queued. Until then, call `receive`."""
        self.look()
        if self.is_live:
            self.feeds.catch_up()

    def is_caught_up(self) -> bool:
        return not self.is_live or self.feeds.is_caught_up()

    def receive(self, timeout: float) -> bool:
        """Returns whether any daemon has sent anything."""
        try:
            joined, files, has_heard = self.feeds.receive(timeout)
            if labels := [file for file in files if file.metadata.table == names.LABELS]:
                self.catalog.labels.add(labels)
            if joined or self._must_look:
                self.look()
            for answer in joined:
                self._check_folder(answer)
            for file in files:
                if file.metadata.table != names.LABELS:
                    self._expect(file)
                    self._queue([file])
        except BaseException:
            # The rows that were on their way are sent again, since a new subscription starts from those given.
            self.close()
            raise
        return has_heard

    def _expect(self, file: DataFile) -> None:
        if (kind := (file.table_id, file.metadata.layout, file.metadata.evolves)) not in self._live_kinds:
            self.catalog = self.catalog.expecting(file)
            self._live_kinds.add(kind)

    def _check_folder(self, answer: "Subscribed") -> None:
        """A reader that falls behind needs the daemon's files, so it must have the daemon's folder."""
        if answer.is_same_folder:
            return
        for table, name in answer.last_files.items():
            rows, file = self.catalog.labels.rows if table == names.LABELS else self._planned, FileName.parse(name)
            if file and rows.missing(
                f"{answer.stream}:{table}", RowRange(file.log, file.first_row, file.first_row + 1)
            ):
                raise UsageError(
                    f"the daemon publishes stream {answer.stream!r} to {answer.folder}, whose {name} is not in this "
                    "dataset; open that folder, or give `live` the address of this folder's daemon"
                )
        if not answer.last_files and answer.folder not in self._doubted:
            self._doubted.add(answer.folder)
            warn(f"the daemon's {answer.folder} has no file yet, and is taken to be this dataset under another path")

    def pop(self) -> None:
        """The first row group has been given."""
        self.waiting.popleft().add_to(self.given)

    def skip(self, chunks: Iterable[Chunk]) -> None:
        skipped = set(chunks)
        for chunk in skipped:
            chunk.add_to(self.given)
        self.waiting = deque(chunk for chunk in self.waiting if chunk not in skipped)

    def forget(self, gone: DataFile) -> None:
        """Another file may have the rows of one that has gone, so all files are planned anew."""
        self.catalog, self._known, self._planned = self.catalog.without(gone), 0, self.given.copy()
        self.waiting.clear()
        self._dropped = None
        self.close()
        self._must_look, self._looked_at = True, -math.inf


def _progress(queue: "weakref.ref[ArrivalQueue]") -> tuple[Sequence[DataFile], RowSet]:
    """The reference is weak, so that a follower that is dropped closes its sockets at once."""
    return (alive.catalog.files, alive.given) if (alive := queue()) else ((), RowSet())


def _addresses(live: Any) -> list[str | None]:
    """None stands for the daemon that a writer would find."""
    if live is None or isinstance(live, bool):
        return [None] if live else []
    listed = [live] if isinstance(live, str | os.PathLike) else live
    if not (isinstance(listed, Sequence) and listed and all(a and isinstance(a, str | os.PathLike) for a in listed)):
        raise UsageError(f"live is True, a daemon's address or a list of addresses; got {names.shorten(live)}")
    return list(dict.fromkeys(os.fspath(address) for address in listed))
