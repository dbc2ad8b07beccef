"""`Follower`: rows as their files are published."""

import copy
import json
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from rolloutd import names
from rolloutd.columns.layout import Layout
from rolloutd.dataset.catalog import Catalog
from rolloutd.dataset.files import Chunk, DataFile, oldest_first, warn
from rolloutd.dataset.filters import Filter, check_keys, cutting, required, warn_of_unknown
from rolloutd.dataset.labels import Labels
from rolloutd.dataset.modules import ModuleBatch
from rolloutd.dataset.scanning import scan, writable_columns
from rolloutd.dataset.table import Names, Table
from rolloutd.errors import UsageError
from rolloutd.formats.metadata import stored_layout
from rolloutd.table.location import MissingFileError
from rolloutd.table.rows import RowSet

_CURSOR_VERSION = 1


class Follower(Iterator[Any]):
    """Gives each row once, a row group at a time. After a timeout has ended a loop, another loop goes on.

    Rows are told apart by their log and number, not by file name or time, so a file that appears late, from
    whichever host, is still found. A file that is deleted before its rows were given is skipped with a warning.

    A batch has the columns of all the files that have been found so far, so a stream that evolves changes its batches.

    Attributes:
        layout: The layout of the table that the last batch came from.
        choose: If set, it gets the names of a table's columns and gives those to read, in place of `columns`.
    """

    layout: Layout | None = None
    choose: Callable[[list[str]], list[str]] | None = None
    # The user has been warned that no file has these columns.
    _awaited: frozenset[str] = frozenset()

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
    ) -> None:
        self._catalog = catalog
        self._module = module
        self._filters = filters
        self._columns = columns
        self._poll = poll
        self._timeout = timeout
        self._given = _parse(cursor)
        # The rows of this many of the catalog's files have been given or are waiting.
        self._known = 0
        self._waiting: deque[Chunk] = deque()
        self._reading: Iterator[Any] | None = None
        self._check_columns()
        if last is not None and cursor is None:
            self._look()
            self._skip_all_but(last)

    def _check_columns(self) -> None:
        """This is done at once, since the next file may be minutes away. No rows are read: their file may have gone."""
        named = [name for name in _listed(self._columns) if name not in required(self._filters)]
        tables = self._catalog.tables(self._module).values() if named else ()
        if not all(table.has(name) for table in tables for name in named):
            # The stream may have gained the column since the dataset was opened.
            self._catalog = self._catalog.refreshed()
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
        return json.dumps({"version": _CURSOR_VERSION, "rows": self._given.edges}, separators=(",", ":"))

    @property
    def labels(self) -> Labels:
        """The labels as of the last look for files."""
        return self._catalog.labels

    @property
    def dropped(self) -> frozenset[int]:
        """The episodes of which a writer has dropped steps, as of the last look for files."""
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

    def __next__(self) -> Any:
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        while True:
            while self._waiting:
                if (batch := self._advance()) is not None:
                    return batch
            self._look()
            if not self._waiting:
                left = self._poll if deadline is None else deadline - time.monotonic()
                if left <= 0:
                    raise StopIteration
                time.sleep(min(self._poll, left))

    def _look(self) -> None:
        """Queue the rows of new files. Nothing is waiting when this is called."""
        self._catalog = self._catalog.refreshed()
        files, self._known = self._catalog.files[self._known :], len(self._catalog.files)
        check_keys(self._filters, files)
        planned = copy.deepcopy(self._given) if files else self._given
        for file in oldest_first(files):
            if self._module in (None, file.metadata.table):
                self._waiting += (new for chunk in file.chunks() if (new := chunk.add_to(planned)).rows)

    def _skip_all_but(self, last: int) -> None:
        """Keep whole row groups: as few of each table's newest as have `last` rows that pass the filters."""
        counts: dict[str, int] = {}
        kept: deque[Chunk] = deque()
        for file, group in groupby(reversed(self._waiting), lambda chunk: chunk.file):
            chunks, table = list(group), file.metadata.table
            rows: dict[int, int] = {}
            if counts.get(table, 0) < last:
                with suppress(MissingFileError):  # `_advance` warns of it
                    rows = {chunk.group: chunk.rows for chunk in self._filtered(file, chunks).chunks}
            for chunk in chunks:
                if counts.get(table, 0) < last:
                    counts[table] = counts.get(table, 0) + rows.get(chunk.group, 0)
                    kept.appendleft(chunk)
                else:
                    chunk.add_to(self._given)
        self._waiting = kept

    def _advance(self) -> Any:
        """The next row group's rows; None where the filters leave none."""
        file = self._waiting[0].file
        # After an error no reader is left, so that a retry starts from the same rows.
        reading, self._reading = self._reading or self._read_file(file), None
        try:
            batch = next(reading)
        except MissingFileError:
            # Another file may have these rows too, so the next look plans all files anew.
            self._waiting.clear()
            self._catalog, self._known = self._catalog.without(file), 0
            warn(f"{file.place} has gone before it was read; its rows are skipped unless another file has them")
            return None
        self._waiting.popleft().add_to(self._given)
        if self._waiting and self._waiting[0].file is file:
            self._reading = reading
        return batch

    def _filtered(self, file: DataFile, chunks: list[Chunk]) -> Table:
        viewed = file.read_as(self._catalog.layout(file.metadata.table))
        table = Table([viewed], [replace(chunk, file=viewed) for chunk in chunks])
        for narrow in self._filters:
            table = narrow(table, self._catalog.labels)
        return table

    def _read_file(self, file: DataFile) -> Iterator[Any]:
        chunks = list(takewhile(lambda chunk: chunk.file is file, self._waiting))
        table = self._filtered(file, chunks)
        if not table.chunks:
            yield from [None] * len(chunks)
            return
        wanted = self.choose(table.names()) if self.choose else self._columns
        table = self._expecting(table, _listed(wanted))
        chosen, self.layout = table.names(wanted), table.layout
        parts = scan(table.chunks, chosen, writable_columns)
        kept = {chunk.group for chunk in table.chunks}
        module = file.metadata.table if self._module is None and names.is_module(file.metadata.table) else None
        for chunk in chunks:
            if chunk.group in kept:
                values = next(parts)
                columns = {name: values[name] for name in chosen}
                yield columns if module is None else ModuleBatch({module: columns})
            else:
                yield None


def _listed(columns: Names) -> list[str]:
    return [columns] if isinstance(columns, str) else [] if columns is None else list(columns)


def _parse(cursor: str | None) -> RowSet:
    if cursor is None:
        return RowSet()
    try:
        parsed = json.loads(cursor)
        rows = parsed["rows"]
        is_sound = parsed["version"] == _CURSOR_VERSION and all(
            len(edges) % 2 == 0 and edges == sorted(set(map(int, edges))) for edges in rows.values()
        )
    except (TypeError, ValueError, KeyError, AttributeError):
        is_sound = False
    if not is_sound:
        raise UsageError(f"{names.shorten(cursor)} is no cursor; give the text that `follower.cursor` had")
    return RowSet(rows)
