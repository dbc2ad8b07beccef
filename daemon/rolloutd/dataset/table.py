"""Chosen rows of one table's files, read as one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rolloutd import names
from rolloutd.columns.batch import Batch, Flat
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import Array, Layout, Struct, buffer_count, difference, walk
from rolloutd.dataset.files import Chunk, DataFile
from rolloutd.dataset.scanning import scan
from rolloutd.errors import DatasetError, UsageError
from rolloutd.formats.metadata import stored_layout

EPISODE = "eps_id"

Names = str | Sequence[str] | None


def check_agreement(file: DataFile, first: DataFile) -> None:
    if file.metadata.layout != first.metadata.layout:
        raise DatasetError(
            f"the columns of {file.place} disagree with those of {first.place}: "
            f"{difference(file.metadata.layout, first.metadata.layout)}; open them as two datasets"
        )


@dataclass(frozen=True)
class Table:
    """`files` are all of the table's, and have one layout. `chunks` are the chosen rows, and none is empty."""

    files: Sequence[DataFile]
    chunks: Sequence[Chunk]

    @property
    def layout(self) -> Layout:
        return stored_layout(self.files[0].metadata.layout, sparse=False)

    def __len__(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def only(self, chunks: Sequence[Chunk]) -> "Table":
        return replace(self, chunks=[chunk for chunk in chunks if chunk.rows])

    def has(self, column: str) -> bool:
        return column in self.layout.nodes()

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
        chosen = known if columns is None else [columns] if isinstance(columns, str) else list(columns)
        for name in chosen:
            if name not in known:
                table = self.files[0].metadata.table
                where = f"module {table!r}" if names.is_module(table) else "the dataset"
                raise UsageError(f"{where} has no column {names.shorten(name)}; it has {known}")
        return chosen

    def read(self, columns: Names = None) -> dict[str, Any]:
        chosen = self.names(columns)
        layout = Struct(tuple(field for field in self.layout.fields if field.key in chosen))
        whole = _gather(layout, len(self), scan(self.chunks, chosen, lambda batch: batch))
        try:
            values = decode(whole)
        except (DatasetError, UnicodeDecodeError):
            for _ in scan(self.chunks, chosen, decode):  # to raise it with the file's name
                continue
            raise
        return {name: values[name] for name in chosen}


def _gather(layout: Layout, rows: int, batches: Iterator[Batch]) -> Batch:
    """Like `concat`, but columns of a fixed size are filled in place, so they are never in memory twice."""
    whole: dict[str | int, list[Flat]] = {}
    parts: dict[str | int, list[list[Flat]]] = {}
    for field in layout.fields:
        nodes = list(walk(field.node))
        if all(isinstance(node, Array | Struct) for node in nodes):
            whole[field.key] = [np.empty(rows * node.nbytes, np.uint8) for node in nodes if isinstance(node, Array)]
        else:
            parts[field.key] = [[np.empty(0, np.uint8)] * buffer_count(field.node)]
    done = 0
    for batch in batches:
        for key, buffers in batch.columns().items():
            if key in parts:
                parts[key].append(buffers)
                continue
            for target, buffer in zip(whole[key], buffers, strict=True):
                start = done * (len(target) // rows)
                target[start : start + len(buffer)] = buffer
        done += batch.rows
    whole |= {key: [np.concatenate(part) for part in zip(*lists, strict=True)] for key, lists in parts.items()}
    return Batch(layout, rows, [buffer for field in layout.fields for buffer in whole[field.key]])
