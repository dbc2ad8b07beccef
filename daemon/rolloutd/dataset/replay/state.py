"""A replay's saved state: which rows it holds and all that its draws depend on, but none of their values.

The file is NumPy's `.npz`, with no objects in it. `header` is JSON, and each table has arrays with a value a slot.
"""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutd.columns.steps import AGENT, EPISODE, STEP
from rolloutd.dataset.files import Chunk
from rolloutd.dataset.passes import Columns
from rolloutd.dataset.replay.buffer import Buffer
from rolloutd.dataset.replay.slots import NONE, Slots
from rolloutd.errors import DatasetError, UsageError, VersionError
from rolloutd.table.rows import RowSet

VERSION = 1

File = str | os.PathLike[str] | BinaryIO


class _TableHeader(msgspec.Struct):
    added: int
    logs: list[tuple[str, str]]


class _Version(msgspec.Struct):
    version: int


class Header(_Version):
    capacity: int | None
    alpha: float | None
    cursor: str
    # This is the generator's state as JSON text, since its integers have 128 bits.
    rng: str
    inserted: int
    drawn: int
    newest: dict[str, int | float]
    # The learner has told its own `newest` of these columns.
    told: list[str]
    tables: dict[str, _TableHeader] = {}


class _Arrays(NamedTuple):
    ids: NDArray[np.int64]
    log: NDArray[np.int32]
    row: NDArray[np.int64]
    times_drawn: NDArray[np.int64]
    next: Slots
    tails: Slots
    heads: Slots
    priorities: NDArray[np.float64]


def write(file: File, header: Header, buffers: Mapping[str, Buffer]) -> None:
    arrays: dict[str, Any] = {}
    for number, (name, buffer) in enumerate(buffers.items()):
        used, origins = buffer.used, buffer.origins
        if (origins.log[buffer.held()] == NONE).any():
            raise UsageError("the first release pickled this replay, and kept no record of its rows; make it anew")
        by_slot = (buffer.ids, origins.log, origins.row, buffer.times_drawn, buffer.links.next)
        priorities = buffer.priorities.state(used) if buffer.priorities else np.empty(0)
        own = (*(array[:used] for array in by_slot), *buffer.links.loose_ends(), priorities)
        arrays |= {f"{number}.{field}": array for field, array in zip(_Arrays._fields, own, strict=True)}
        header.tables[name] = _TableHeader(buffer.added, list(origins.logs))
    arrays["header"] = np.frombuffer(msgspec.json.encode(header), np.uint8)
    if not isinstance(file, str | os.PathLike):
        np.savez(file, **arrays)
        return
    with tempfile.TemporaryDirectory(prefix=".replay-", dir=Path(file).parent) as folder:
        with Path(folder, "state").open("wb") as staged:
            np.savez(staged, **arrays)
            staged.flush()
            os.fsync(staged.fileno())
        os.replace(staged.name, file)


def read(file: File) -> tuple[Header, dict[str, "SavedBuffer"]]:
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else "the state"
    try:
        with np.load(file, allow_pickle=False) as saved:
            text = saved["header"].tobytes()
            if (version := msgspec.json.decode(text, type=_Version).version) > VERSION:
                raise VersionError(f"{name} has version {version}, and this rolloutd reads up to {VERSION}; upgrade it")
            header = msgspec.json.decode(text, type=Header)
            return header, {
                table: SavedBuffer(own, _Arrays(*(saved[f"{number}.{f}"] for f in _Arrays._fields)), header)
                for number, (table, own) in enumerate(header.tables.items())
            }
    except (VersionError, FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:  # `zipfile` and NumPy raise a dozen kinds for damage
        raise DatasetError(f"{name} is damaged, or is no file of Replay.save: {error}") from error


class SavedBuffer:
    """It puts each row that is read again into the slot that the row had."""

    def __init__(self, table: _TableHeader, arrays: _Arrays, header: Header) -> None:
        used = min(table.added, header.capacity or table.added)
        held = np.flatnonzero(arrays.ids != NONE)
        is_sound = (
            all(array.ndim == 1 and array.dtype.kind == "i" for array in arrays[:-1])
            and all(len(array) == used for array in arrays[:5])
            and arrays.priorities.shape == (0 if header.alpha is None else used + 1,)
            and all(((slots >= NONE) & (slots < used)).all() for slots in (arrays.next, arrays.tails, arrays.heads))
            and ((arrays.log[held] >= 0) & (arrays.log[held] < len(table.logs))).all()
        )
        if not is_sound:
            raise ValueError("its arrays do not fit each other")
        self._table, self._arrays = table, arrays
        # For each log, the rows that were held in their order, and their slots.
        held = held[np.lexsort((arrays.row[held], arrays.log[held]))]
        by_log = np.split(held, arrays.log[held].searchsorted(np.arange(1, len(table.logs))))
        self._slots = {log: (arrays.row[slots], slots) for log, slots in zip(table.logs, by_log, strict=False)}
        self._is_lacking = arrays.ids != NONE

    @property
    def lacking(self) -> int:
        """How many of the samples have not been found yet."""
        return int(np.count_nonzero(self._is_lacking))

    def add_rows_to(self, wanted: RowSet) -> None:
        for (table, log), (rows, _) in self._slots.items():
            wanted.add_numbers(table, log, rows)

    def begin(self, buffer: Buffer, example: Columns) -> None:
        """Every slot gets the first row of `example`, so that none is without values."""
        used, origins = len(self._arrays.ids), buffer.origins
        buffer.make_room(used)
        buffer.added, origins.logs = self._table.added, {log: number for number, log in enumerate(self._table.logs)}
        buffer.ids[:], buffer.times_drawn[:] = self._arrays.ids, self._arrays.times_drawn
        origins.log[:], origins.row[:] = self._arrays.log, self._arrays.row
        for name, column in buffer.columns.items():
            column.fill(example[name])
        if buffer.priorities:
            buffer.priorities.restore(self._arrays.priorities)

    def put(self, buffer: Buffer, columns: Columns, chunk: Chunk) -> Slots:
        """The chunk has only rows that were held."""
        found = ((self._slots[chunk.file.table_id, log], rows) for log, rows in chunk.identities() if len(rows))
        slots = np.concatenate([slots[held.searchsorted(rows)] for (held, slots), rows in found])
        self._is_lacking[slots] = False
        following = self._arrays.next[slots] if buffer.schema.has_links else np.append(slots[1:], NONE)
        buffer.put_flags(slots, columns)
        buffer.put_columns(slots, columns, (slots[following != NONE], following[following != NONE]))
        return slots

    def finish(self, buffer: Buffer) -> None:
        if buffer.schema.has_links:
            ends = [slots[~self._is_lacking[slots]] for slots in (self._arrays.tails, self._arrays.heads)]
            buffer.links.restore(self._arrays.next, *(_places(buffer, slots) for slots in ends))
        buffer.remove(np.flatnonzero(self._is_lacking | (self._arrays.ids == NONE)))
        buffer.touch_all()


def _places(buffer: Buffer, slots: Slots) -> dict[int, tuple[Any, Any, Any]]:
    """Each slot's episode, agent and `t`, as `Links` has them."""
    known = {name: buffer.keys(name, slots).tolist() for name in buffer.schema.keys}
    steps = known[STEP] if buffer.schema.has_steps else [None] * len(slots)
    places = zip(known.get(EPISODE, [0] * len(slots)), known.get(AGENT, [0] * len(slots)), steps, strict=True)
    return dict(zip(slots.tolist(), places, strict=True))
