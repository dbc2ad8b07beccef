"""`Follower`: rows as their files are published, or as daemons sync them."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, takewhile
from typing import Any, NamedTuple, Self

from rolloutd import names
from rolloutd.columns.batch import Batch
from rolloutd.columns.layout import Layout
from rolloutd.dataset import cursors
from rolloutd.dataset.arrivals import ArrivalQueue, Live
from rolloutd.dataset.catalog import Catalog
from rolloutd.dataset.files import Chunk, DataFile, warn
from rolloutd.dataset.filters import Filter, check_keys, cutting, required, warn_of_unknown
from rolloutd.dataset.labels import Labels
from rolloutd.dataset.modules import ModuleBatch
from rolloutd.dataset.scanning import scan, writable_columns
from rolloutd.dataset.table import Names, Table, listed
from rolloutd.formats.metadata import stored_layout
from rolloutd.table.location import DroppedRowsError, MissingFileError
from rolloutd.table.rows import RowSet

# While it waits for a daemon to catch up, a follower checks this often that the daemon still answers.
_CATCH_UP_SECONDS = 0.1


class Part(NamedTuple):
    """One row group's chosen rows. `rows` is what `Follower.finish` has made of them."""

    module: str | None
    chunk: Chunk
    rows: Any
    columns: list[str]
    # The table's layout, and those of its columns that only stand in for ones that no file has yet.
    layout: Layout
    awaited: frozenset[str]
    left: Sequence[str] = ()

    def decoded(self) -> dict[str, Any]:
        return {name: self.rows[name] for name in self.columns}


class Follower(Iterator[Any]):
    """Gives each row once, a row group at a time. After a timeout has ended a loop, another loop goes on.

    Rows are told apart by their log and number, not by file name or time, so a file that appears late, from
    whichever host, is still found. Rows that are deleted before they were given are skipped with a warning.

    A batch has the columns of all the files that have been found so far, so a stream that evolves changes its batches.

    Attributes:
        layout: The layout of the table that the last batch came from.
        choose: If set, it gets the names of a table's columns and gives those to read, in place of `columns`.
        leave: If set, it gets a table's layout and the chosen columns, and gives those that are not to be read.
        finish: What is done with each row group in the thread that has read it.
    """

    layout: Layout | None = None
    choose: Callable[[list[str]], list[str]] | None = None
    leave: Callable[[Layout, list[str]], list[str]] | None = None
    finish: Callable[[Batch], Any] = staticmethod(writable_columns)
    # The user has been warned that no file has these columns.
    _awaited: frozenset[str] = frozenset()
    # These rows are left of a live loop with a timeout of 0, which must end however fast more come.
    _loop: Iterator[Part] | None = None

    def __init__(
        self,
        catalog: Catalog,
        module: str | None,
        filters: Sequence[Filter],
        columns: Names,
        cursor: str | None,
        last: int | None,
        poll: float,
        timeout: float | None,
        live: Live = False,
        only: RowSet | None = None,
    ) -> None:
        self._module = module
        self._filters = filters
        self._columns = columns
        self._timeout = timeout
        self._reading: Iterator[Part | None] | None = None
        # A follower that starts afresh has not missed the rows that were dropped before its dataset was opened.
        given = catalog.records.dropped.copy() if cursor is None and only is None else cursors.loads(cursor)
        self.arrivals = ArrivalQueue(catalog, module, given, poll, live, only)
        self.arrivals.on_files = partial(check_keys, filters)
        self._check_columns()
        if self.arrivals.is_live:
            self.arrivals.connect()
        if last is not None and cursor is None:
            self._begin_with(last)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reading": None, "_loop": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "arrivals" not in state:  # Version 1 pickled the queue's fields here.
            state["arrivals"] = ArrivalQueue(state["_catalog"], state["_module"], state["_given"], state["_poll"])
        vars(self).update(state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the subscriptions of `live`. A later loop makes them anew."""
        self.arrivals.close()

    @property
    def _catalog(self) -> Catalog:
        return self.arrivals.catalog

    def _check_columns(self) -> None:
        """This is done at once, since the next file may be minutes away. No rows are read: their file may have gone."""
        named = [name for name in listed(self._columns) if name not in required(self._filters)]
        tables = self._catalog.tables(self._module).values() if named else ()
        if not all(table.has(name) for table in tables for name in named):
            # The stream may have gained the column since the dataset was opened.
            self.arrivals.catalog = self._catalog.refreshed()
            for table in self._catalog.tables(self._module).values():
                if all(map(table.has, required(self._filters))) or not names.is_module(table.files[0].metadata.table):
                    self._expecting(table, named)

    def _expecting(self, table: Table, columns: list[str]) -> Table:
        """A column that no file has is a mistake, unless the stream may yet gain it."""
        unknown = [name for name in columns if not table.has(name)]
        if unknown and not self._catalog.may_change:
            table.names(unknown)
        for name in unknown:
            if name not in self._awaited:
                self._awaited = self._awaited | {name}
                warn_of_unknown(name, [table], "it is None until one does")
        return table.expecting(unknown)

    def first_layout(self, module: str | None) -> Layout:
        """The layout of the first file that was found of a module, or of the only table that is followed."""
        return stored_layout(self.found(module).files[0].metadata.layout, sparse=False)

    @property
    def may_change(self) -> bool:
        """Whether the stream is known to evolve, or the dataset is a union."""
        return self._catalog.may_change

    @property
    def cursor(self) -> str:
        """Text to save. A follower that starts from it gives the rows after the last batch that this one gave."""
        return cursors.dumps(self.arrivals.given)

    @property
    def labels(self) -> Labels:
        """The labels as of the last batch. Those of a live follower change in place."""
        return self._catalog.labels

    def watch_labels(self) -> set[Any]:
        """A set that gets each episode whose labels change from now on. The caller empties it."""
        self.arrivals.catalog = self._catalog.with_own_labels()
        if self.labels.changed is None:
            self.labels.changed = set()
        return self.labels.changed

    @property
    def dropped(self) -> frozenset[Any]:
        """The episodes of which a writer has dropped steps, as of the last batch."""
        return self._catalog.dropped

    @property
    def cutting_columns(self) -> list[str]:
        """The columns by which the filters may leave holes in an episode."""
        return cutting(self._filters)

    def found(self, module: str | None) -> Table:
        """The files that have been found of a module, or of the only table that is followed, with no rows chosen."""
        return Table(
            [file for file in self._catalog.files if (module or self._module) in (None, file.metadata.table)], ()
        )

    def __iter__(self) -> Self:
        self._loop = self.present() if self._timeout == 0 and self.arrivals.is_live else None
        return self

    def __next__(self) -> Any:
        loop, self._loop = self._loop, None
        part = next(loop, None) if loop else self.take(math.inf if self._timeout is None else self._timeout)
        if part is None:
            raise StopIteration
        self._loop = loop
        return part.decoded() if part.module is None else ModuleBatch({part.module: part.decoded()})

    def take(self, timeout: float, until: Callable[[], object] = lambda: False) -> Part | None:
        """The next rows. None once `until` holds, or the time is over and every row that exists has been given."""
        arrivals, deadline, is_ending = self.arrivals, time.monotonic() + timeout, False
        while not (part := self.next_waiting()) and not until():
            if (left := deadline - time.monotonic()) > 0:
                arrivals.wait(left)
            elif arrivals.is_live and not is_ending and arrivals.receive(0):
                continue
            elif not is_ending:
                arrivals.begin_catching_up()
                is_ending = True
            elif arrivals.is_caught_up():
                if not arrivals.has_lost_a_file:
                    break
                is_ending = False
            else:
                arrivals.receive(_CATCH_UP_SECONDS)
        return part

    def present(self) -> Iterator[Part]:
        """Every row that exists by now. It ends however fast more come."""
        arrivals = self.arrivals
        arrivals.begin_catching_up()
        while True:
            yield from iter(self.next_waiting, None)
            if arrivals.has_lost_a_file:
                arrivals.begin_catching_up()
            elif arrivals.is_caught_up():
                return
            else:
                arrivals.receive(_CATCH_UP_SECONDS)

    def _begin_with(self, last: int) -> None:
        arrivals = self.arrivals
        arrivals.begin_catching_up()
        self.skip_all_but(last)
        kept = len(arrivals.waiting)
        while not arrivals.is_caught_up():
            arrivals.receive(_CATCH_UP_SECONDS)
            # Live rows wait in memory, so they are thinned out as they come.
            if len(arrivals.waiting) > 2 * kept or arrivals.is_caught_up():
                self.skip_all_but(last)
                kept = len(arrivals.waiting)

    def skip_all_but(self, last: int) -> None:
        """Keep whole row groups: as few of each table's newest as have `last` rows that pass the filters."""
        counts: dict[str, int] = {}
        skipped = []
        for file, group in groupby(reversed(self.arrivals.waiting), lambda chunk: chunk.file):
            chunks, table = list(group), file.metadata.table
            rows: dict[int, int] = {}
            if counts.get(table, 0) < last:
                with suppress(MissingFileError):  # `next_waiting` warns of it
                    rows = {chunk.group: chunk.rows for chunk in self._filtered(file, chunks).chunks}
            for chunk in chunks:
                if counts.get(table, 0) < last:
                    counts[table] = counts.get(table, 0) + rows.get(chunk.group, 0)
                else:
                    skipped.append(chunk)
        if skipped:
            self.arrivals.skip(skipped)
            self._reading = None

    def next_waiting(self) -> Part | None:
        """The next row group of which the filters leave any rows."""
        arrivals = self.arrivals
        while arrivals.waiting:
            file = arrivals.waiting[0].file
            # After an error no reader is left, so that a retry starts from the same rows.
            reading, self._reading = self._reading or self._read_file(file), None
            try:
                part = next(reading)
            except MissingFileError as error:
                arrivals.forget(file)
                if not isinstance(error, DroppedRowsError):  # The next look counts those rows and tells of them.
                    warn(f"{file.place} has gone before it was read; its rows are skipped unless another file has them")
                continue
            arrivals.pop()
            if arrivals.waiting and arrivals.waiting[0].file is file:
                self._reading = reading
            if part:
                self.layout = part.layout
                return part
        return None

    def _filtered(self, file: DataFile, chunks: list[Chunk]) -> Table:
        viewed = file.read_as(self._catalog.layout(file.metadata.table))
        table = Table([viewed], [replace(chunk, file=viewed) for chunk in chunks])
        for narrow in self._filters:
            table = narrow(table, self._catalog.labels)
        return table

    def _read_file(self, file: DataFile) -> Iterator[Part | None]:
        chunks = list(takewhile(lambda chunk: chunk.file is file, self.arrivals.waiting))
        table = self._filtered(file, chunks)
        if not table.chunks:
            yield from [None] * len(chunks)
            return
        wanted = self.choose(table.names()) if self.choose else self._columns
        awaited = frozenset(name for name in listed(wanted) if not table.has(name))
        table = self._expecting(table, listed(wanted))
        chosen = table.names(wanted)
        left = self.leave(table.layout, chosen) if self.leave else []
        chosen = [name for name in chosen if name not in left]
        rows = scan(table.chunks, chosen, self.finish)
        kept = {chunk.group: chunk for chunk in table.chunks}
        module = file.metadata.table if self._module is None and names.is_module(file.metadata.table) else None
        for chunk in chunks:
            is_kept = chunk.group in kept
            yield Part(module, kept[chunk.group], next(rows), chosen, table.layout, awaited, left) if is_kept else None
