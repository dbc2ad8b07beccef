"""The files of one table, read as one."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd import names
from rolloutd.columns.batch import Batch, Flat
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import Array, Layout, Struct, difference, walk
from rolloutd.dataset.files import DataFile
from rolloutd.errors import DatasetError, UsageError
from rolloutd.formats.metadata import stored_layout

EPISODE = "eps_id"


class Table:
    """Rows of the episodes in `hidden` are left out."""

    def __init__(self, files: Sequence[DataFile], hidden: Collection[int] = ()) -> None:
        first = files[0]
        for file in files:
            if file.metadata.layout != first.metadata.layout:
                raise DatasetError(
                    f"the columns of {file.place} disagree with those of {first.place}: "
                    f"{difference(file.metadata.layout, first.metadata.layout)}; open them as two datasets"
                )
        self.files = files
        self.layout = stored_layout(first.metadata.layout, sparse=False)
        episodes = self.layout.nodes().get(EPISODE)
        self._hidden = np.array(sorted(hidden) if isinstance(episodes, Array) and not episodes.shape else [], np.int64)

    @cached_property
    def _kept(self) -> dict[tuple[int, int], NDArray[np.int64]]:
        """For each row group with hidden rows, by file and group, the rows that are left."""
        kept = {}
        for number, file in enumerate(self.files if len(self._hidden) else ()):
            with file.place.reader() as reader:
                for group in range(len(file.group_rows)):
                    hidden = np.isin(decode(reader.read(group, [EPISODE]))[EPISODE], self._hidden)
                    if hidden.any():
                        kept[number, group] = np.flatnonzero(~hidden)
        return kept

    def __len__(self) -> int:
        stored = sum(file.metadata.rows for file in self.files)
        return stored - sum(self.files[f].group_rows[g] - len(rows) for (f, g), rows in self._kept.items())

    def space(self, role: str) -> Any:
        from rolloutd.columns.spaces import rebuild

        for file in self.files:
            if role in file.metadata.spaces:
                try:
                    return rebuild(file.metadata.spaces[role])
                except DatasetError as error:
                    raise DatasetError(f"{file.place}: {error}") from error
        return None

    def narrow(self, columns: str | Sequence[str] | None) -> list[str]:
        known = [str(field.key) for field in self.layout.fields]
        chosen = known if columns is None else [columns] if isinstance(columns, str) else list(columns)
        for name in chosen:
            if name not in known:
                raise UsageError(f"the dataset has no column {names.shorten(name)}; it has {known}")
        return chosen

    def groups(self, columns: Collection[str]) -> Iterator[Batch]:
        for number, file in enumerate(self.files):
            with file.place.reader() as reader:
                for group in range(len(file.group_rows)):
                    batch, kept = reader.read(group, columns), self._kept.get((number, group))
                    yield batch if kept is None else batch.select(kept)

    def read(self, columns: str | Sequence[str] | None = None) -> dict[str, Any]:
        chosen = self.narrow(columns)
        layout = Struct(tuple(field for field in self.layout.fields if field.key in chosen))
        values = decode(_gather(layout, len(self), self.groups(chosen)))
        return {name: values[name] for name in chosen}


def _gather(layout: Layout, rows: int, batches: Iterator[Batch]) -> Batch:
    """Like `concat`, but columns of a fixed size are filled in place, so they are never in memory twice."""
    whole: dict[str | int, list[Flat]] = {}
    for field in layout.fields:
        nodes = list(walk(field.node))
        if all(isinstance(node, Array | Struct) for node in nodes):
            whole[field.key] = [np.empty(rows * node.nbytes, np.uint8) for node in nodes if isinstance(node, Array)]
    parts: dict[str | int, list[list[Flat]]] = {field.key: [] for field in layout.fields if field.key not in whole}
    done = 0
    for batch in batches:
        for key, buffers in batch.columns().items():
            if key in parts:
                parts[key].append(buffers)
                continue
            for target, buffer in zip(whole[key], buffers, strict=True):
                start = done * (len(target) // max(rows, 1))
                target[start : start + len(buffer)] = buffer
        done += batch.rows
    whole |= {key: [np.concatenate(part) for part in zip(*lists, strict=True)] for key, lists in parts.items()}
    return Batch(layout, rows, [buffer for field in layout.fields for buffer in whole[field.key]])
