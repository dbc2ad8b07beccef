"""Chosen rows of one table's files, read as one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, starmap
from typing import Any

import numpy as np

from rolloutd import names
from rolloutd.columns import selection
from rolloutd.columns.arrow import allocate
from rolloutd.columns.batch import Batch, Flat
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import Field, Json, Layout, Node, Optional, Struct, buffer_count, fixed_arrays
from rolloutd.dataset.files import Chunk, DataFile
from rolloutd.dataset.modules import title
from rolloutd.dataset.scanning import scan, scan_each
from rolloutd.errors import DatasetError, UsageError
from rolloutd.formats.metadata import stored_layout
from rolloutd.rllib.formats.episode_ids import id_bits
from rolloutd.table.agreement import column_conflict
from rolloutd.table.rows import RowSet

Names = str | Sequence[str] | None


def listed(columns: Names) -> list[str]:
    return [columns] if isinstance(columns, str) else [] if columns is None else list(columns)


@dataclass(frozen=True)
class Table:
    """`files` are all of the table's, and are read in one layout. `chunks` are the chosen rows, and none is empty."""

    files: Sequence[DataFile]
    chunks: Sequence[Chunk]

    @classmethod
    def of(cls, files: Sequence[DataFile], dropped: RowSet | None = None) -> "Table":
        """Every row that is not `dropped`, and each only once, though copies of a file or of a spool may repeat it."""
        seen = RowSet() if dropped is None else dropped.copy()
        return cls(files, ()).only([chunk.add_to(seen) for file in files for chunk in file.chunks()])

    @property
    def layout(self) -> Layout:
        return stored_layout(self.files[0].layout, sparse=False)

    def with_columns(self, nodes: Mapping[str, Node]) -> "Table":
        """The same rows, with these columns read as these nodes. A new column comes last."""
        own = self.files[0].layout.nodes()
        own.update(nodes.items())
        layout = Struct(tuple(starmap(Field, own.items())))
        files = {file: file.read_as(layout) for file in dict.fromkeys([*self.files, *(c.file for c in self.chunks)])}
        return Table([files[file] for file in self.files], [replace(c, file=files[c.file]) for c in self.chunks])

    def expecting(self, columns: Iterable[str]) -> "Table":
        """With those of the columns that no file has yet, as None in every row."""
        unknown = [name for name in columns if not self.has(name)]
        return self.with_columns(dict.fromkeys(unknown, Json())) if unknown else self

    def changes(self) -> dict[str, dict[Node | None, int]]:
        """For each column that the files store in several ways, how many files have each. None stands for absent."""
        layouts = Counter(file.metadata.layout for file in self.files)
        changes = {}
        for key in self.files[0].layout.nodes() if len(layouts) > 1 else ():
            ways: Counter[Node | None] = Counter()
            for layout, count in layouts.items():
                node = layout.nodes().get(key)
                ways[next((known for known in ways if _agree(known, node)), node)] += count
            if len(ways) > 1:
                changes[str(key)] = dict(ways)
        return changes

    @property
    def has_evolved(self) -> bool:
        """Whether the rows may come from writers with different columns."""
        return any(file.metadata.evolves for file in self.files) or bool(self.changes())

    @property
    def has_unique_ids(self) -> bool:
        """Whether these are RLlib's files, in which episodes that shared an id got new ones on opening."""
        return all(file.share is not None for file in self.files) and id_bits([self.layout]) > 0

    def is_optional(self, column: str) -> bool:
        at = selection.named(self.layout).get(column)
        return at is not None and (bool(at.above) or isinstance(at.node, Optional))

    def __len__(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def only(self, chunks: Sequence[Chunk]) -> "Table":
        return replace(self, chunks=[chunk for chunk in chunks if chunk.rows])

    def numbered(self) -> Iterator[tuple[int, Chunk]]:
        """Each chunk, after the number of its first row among the chosen ones."""
        return zip(accumulate((chunk.rows for chunk in self.chunks), initial=0), self.chunks, strict=False)

    def has(self, column: str) -> bool:
        return column in selection.named(self.layout)

    def space(self, role: str) -> Any:
        from rolloutd.columns.spaces import rebuild

        for file in self.files:
            if role in file.metadata.spaces:
                try:
                    return rebuild(file.metadata.spaces[role])
                except DatasetError as error:
                    raise DatasetError(f"{file.place}: {error}") from error
        return None

    def names(self, columns: Names = None) -> list[str]:
        """The names that a caller's `columns` stands for."""
        known = [str(field.key) for field in self.layout.fields]
        chosen = known if columns is None else listed(columns)
        for name in chosen:
            if not (isinstance(name, str) and self.has(name)):
                where, root = title(self.files[0].metadata.table), f"{str(name).partition('.')[0]}."
                parts = [part for part in selection.named(self.layout) if part.startswith(root)]
                raise UsageError(f"{where} has no column {names.shorten(name)}; it has {parts or known}")
        return chosen

    def picked(self, columns: Iterable[str]) -> Layout:
        """The layout in which these columns are read."""
        return selection.picked(self.layout, columns)

    def read(self, columns: Names = None) -> dict[str, Any]:
        chosen = self.names(columns)
        whole = _gather(self.picked(chosen), self)
        try:
            values = decode(whole)
        except (DatasetError, UnicodeDecodeError):
            for _ in scan(self.chunks, chosen, decode):  # this raises the error again, with the file's name
                continue
            raise
        return {name: values[name] for name in chosen}


def _agree(one: Node | None, other: Node | None) -> bool:
    if one is None or other is None:
        return one is other
    return not column_conflict(Struct((Field("", one),)), Struct((Field("", other),)))


def _gather(layout: Layout, table: Table) -> Batch:
    """Columns of a fixed size are filled in place by the reading threads, so they are never in memory twice."""
    rows = len(table)
    whole: dict[str | int, list[Flat]] = {}
    for field in layout.fields:
        if (arrays := fixed_arrays(field.node)) is not None:
            whole[field.key] = [allocate(rows * array.nbytes) for array in arrays]

    def fill(start: int, batch: Batch) -> dict[str | int, list[Flat]]:
        columns = batch.columns()
        for key, targets in whole.items():
            for target, buffer in zip(targets, columns.pop(key), strict=True):
                offset = start * (len(target) // rows)
                target[offset : offset + len(buffer)] = buffer
        return columns

    jobs = ((chunk, partial(fill, start)) for start, chunk in table.numbered())
    rest = list(scan_each(jobs, [str(field.key) for field in layout.fields]))
    buffers = []
    for field in layout.fields:
        if field.key in whole:
            buffers += whole[field.key]
        else:
            empty = [np.empty(0, np.uint8)] * buffer_count(field.node)
            buffers += map(np.concatenate, zip(empty, *(part.pop(field.key) for part in rest), strict=True))
    return Batch(layout, rows, buffers)
