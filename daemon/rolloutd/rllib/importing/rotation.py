"""One table's rows, from however many sources, into files of full size."""

import os
from dataclasses import replace
from typing import Any

from rolloutd.columns.batch import split
from rolloutd.columns.layout import Layout
from rolloutd.output.file import ROW_GROUP_BYTES, OpenFile, Piece, StagedFile
from rolloutd.rllib.importing.target import Target


class Rotation:
    """The caller ends it with `finish`, and in any case with `discard`. `path` is where it stages its file."""

    def __init__(self, target: Target, table: str, layout: Layout, spaces: dict[str, Any], path: str) -> None:
        self._target = target
        self._table = table
        self._layout = layout
        self._spaces = spaces
        self._path = path
        self._file = OpenFile(path, layout, target.output, table)
        self._waiting: list[Piece] = []
        self._rows = self._bytes = 0
        self._last: StagedFile | None = None
        self.files = 0

    def add(self, piece: Piece) -> None:
        row = piece.first_row
        for batch in split(piece.batch, min(ROW_GROUP_BYTES, self._file.group_bytes)):
            done = 0
            while done < batch.rows:
                count = min(batch.rows - done, self._file.rows_left - self._rows)
                self._hold(replace(piece, batch=batch.select(slice(done, done + count)), first_row=row))
                done, row = done + count, row + count

    def _hold(self, piece: Piece) -> None:
        self._waiting.append(piece)
        self._rows += piece.batch.rows
        self._bytes += piece.batch.nbytes + len(piece.run)
        # Half, since the next piece may be as large as a whole row group.
        if self._rows >= self._file.rows_left or 2 * self._bytes >= self._file.group_bytes:
            self._write()
            if self._file.is_full:
                self.finish()

    def _write(self) -> None:
        if self._waiting:
            self._file.add(self._file.encode(self._waiting))
            self._waiting, self._rows, self._bytes = [], 0, 0

    def finish(self) -> None:
        """Publish the rows that there are."""
        self._write()
        if not self._file.rows:
            return
        # To `verify` a file's predecessor is where its first log has its earlier rows.
        follows = self._last is not None and self._last.metadata.ranges[0].log == self._file.log
        previous = self._last.name if self._last and follows else None
        self._last = self._file.finish(self._target.stream, self._table, self._spaces, previous)
        self._target.publish(self._last)
        os.unlink(self._path)
        self.files += 1
        self._file = OpenFile(self._path, self._layout, self._target.output, self._table)

    def discard(self) -> None:
        self._file.discard()
