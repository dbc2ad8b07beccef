"""RLlib's three kinds of Parquet: a batch a row, a step a row, and an episode a row."""

import hashlib
import zlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from rolloutd.columns import tagged, trees
from rolloutd.columns.decode import select
from rolloutd.columns.module_ids import DEFAULT_POLICY
from rolloutd.errors import DatasetError, UsageError
from rolloutd.formats.footers import column_chunks, open_parquet, read_footer
from rolloutd.formats.metadata import ForeignFileError
from rolloutd.rllib.formats import parsing
from rolloutd.rllib.formats.arrow_values import to_column
from rolloutd.rllib.formats.entries import Entry, EntryPosition, Problem, RllibRecord
from rolloutd.rllib.formats.episode_states import decode_episode
from rolloutd.rllib.formats.export_notes import ExportNote, note_in
from rolloutd.rllib.formats.values import MAX_RECORD_BYTES, SCALAR_COLUMNS, UnpackBudget

_Decoder: TypeAlias = Callable[[Any, Collection[str]], RllibRecord]

_BLOCK = 1 << 20
_BATCH_BYTES = 4 << 20
# A packed observation tells nothing of its size, and a few hundred images are what a batch may take.
_BATCH_ROWS = 256
_EXPORT_KEYS = ExportNote().to_pairs().keys()


class Tables:
    def __init__(self, source: Any, name: str) -> None:
        self._source = source
        self._name = name
        try:
            footer = read_footer(source)
            self._file = open_parquet(
                source, footer, page_checksum_verification=True, buffer_size=_BLOCK, pre_buffer=False
            )
            is_export = (self._file.metadata.metadata or {}).keys() >= _EXPORT_KEYS
            self._decoder = _decoder(self._file.schema_arrow, name, is_export)
            self._note = note_in(self._file.metadata.metadata)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise DatasetError(f"{name} is damaged or is no Parquet file: {_cause(error)}") from error
        if b"rolloutd" in (self._file.metadata.metadata or {}):
            raise UsageError(f"{name} is a file of rolloutd's already; read it where it is")
        self.stamp = zlib.crc32(footer)

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        self._source.seek(0)
        while block := self._source.read(_BLOCK):
            digest.update(block)
        return digest.digest()

    def fraction(self, reached: EntryPosition) -> float:
        return reached.number / max(int(self._file.metadata.num_rows), reached.number)

    def entries(self, start: EntryPosition, stop: EntryPosition | None = None) -> Iterator[Entry | Problem]:
        footer = self._file.metadata
        first, last, row = start.number, footer.num_rows + 1 if stop is None else stop.number, 1
        for group in range(footer.num_row_groups):
            end = row + footer.row_group(group).num_rows
            try:
                for batch in self._batches(group) if max(row, first) < min(end, last) else ():
                    low, high = max(row, first), min(row + len(batch), last)
                    if low < high:
                        yield from self._entries(batch.slice(low - row, high - low), low, self._decoder is _steps)
                    if (row := row + len(batch)) >= last:
                        return
            except (pa.ArrowException, OSError, ValueError) as error:
                yield Problem(f"{self._name}, rows {row} to {end - 1}", f"they cannot be read: {_cause(error)}")
            row = end

    def _batches(self, group: int) -> Any:
        """A row group in batches that fit in memory by the footer's sizes, since a page may grow a thousandfold."""
        count = self._file.metadata.row_group(group).num_rows
        usual = most = 1
        for chunk in column_chunks(self._file, group):
            usual += max(chunk.total_uncompressed_size, 4 * chunk.num_values) // count
            if chunk.has_dictionary_page and chunk.physical_type.endswith("BYTE_ARRAY"):
                # Every row may repeat one value that fills the dictionary.
                stored = max(chunk.data_page_offset - chunk.dictionary_page_offset, 0)
                most += stored * chunk.total_uncompressed_size // max(chunk.total_compressed_size, 1)
        if usual > MAX_RECORD_BYTES:
            raise ValueError(f"a row takes over {MAX_RECORD_BYTES >> 20} MiB; write smaller batches")
        rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // usual, MAX_RECORD_BYTES // 4 // most))
        return self._file.iter_batches(rows, [group], use_threads=False)

    def _entries(self, batch: Any, first: int, together: bool) -> Iterator[Entry]:
        if together and len(batch) > 1:
            where, apart = f"{self._name}, rows {first} to {first + len(batch) - 1}", (batch, first, False)
            bounds = EntryPosition(0, first), EntryPosition(0, first + len(batch))
            yield Entry(*bounds, where, partial(self._decode, batch), parts=partial(self._entries, *apart))
            return
        for row in range(first, first + len(batch)):
            decode = partial(self._decode, batch.slice(row - first, 1))
            yield Entry(EntryPosition(0, row), EntryPosition(0, row + 1), f"{self._name}, row {row}", decode)

    def _decode(self, rows: Any, unwanted: Collection[str]) -> RllibRecord:
        record, policies = self._decoder(rows, unwanted), {}
        for policy, columns in record.policies.items():
            restored = {name: _untagged(columns[name]) for name in self._note.tagged if name in columns}
            # An export names its module in the footer, which keeps its modules apart.
            policies[(self._note.module or policy) if policy == DEFAULT_POLICY else policy] = {**columns, **restored}
        return RllibRecord(policies, record.spaces)


def _untagged(texts: Any) -> list[Any]:
    return [tagged.loads(text) if text else {} for text in texts]


def _cause(error: Exception) -> str:
    """Arrow reports damage as an OSError with no number. One with a number is the system's."""
    if isinstance(error, OSError) and error.errno is not None:
        raise error
    return str(error).strip()


def _decoder(schema: Any, name: str, is_export: bool) -> _Decoder:
    columns = dict(zip(schema.names, schema.types, strict=True))
    if list(columns) == ["item"]:
        return _episode
    if is_export:
        return _steps
    if "policy_batches" in columns:
        return _batch
    if not {"obs", "actions", "rewards"} & columns.keys():
        raise ForeignFileError(f"{name} was not written by rolloutd or RLlib; move it out of the dataset's folder")
    # Each of these columns holds a number where a row is a step, and a list where a row is a batch.
    marks = [columns[mark] for mark in SCALAR_COLUMNS if mark in columns]
    is_steps = any(map(pa.types.is_primitive, marks)) if marks else "type" not in columns
    return _steps if is_steps else _batch


def _columns(batch: Any, unwanted: Collection[str]) -> dict[str, Any]:
    budget = UnpackBudget()
    pairs = zip(batch.schema, batch.columns, strict=True)
    return {field.name: to_column(field, array, budget) for field, array in pairs if field.name not in unwanted}


def _batch(row: Any, unwanted: Collection[str]) -> RllibRecord:
    """Where the records of a file differ, each has nulls for the others' columns."""
    record = {name: value for name, value in select(_columns(row, unwanted), 0).items() if value is not None}
    if isinstance(policies := record.get("policy_batches"), dict):
        record["policy_batches"] = {policy: batch for policy, batch in policies.items() if batch is not None}
    return RllibRecord(parsing.policies_of(record))


def _episode(row: Any, unwanted: Collection[str]) -> RllibRecord:
    return decode_episode(row["item"][0].as_py())


def _steps(rows: Any, unwanted: Collection[str]) -> RllibRecord:
    """Single-agent rows have nulls for their agent and module."""
    empty = [
        name
        for name in ("agent_id", "module_id")
        if name in rows.schema.names and not any(rows[name].is_valid().to_pylist())
    ]
    columns = _columns(rows, [*unwanted, *empty])
    if "module_id" not in columns:
        return RllibRecord({DEFAULT_POLICY: columns})
    modules = np.array([DEFAULT_POLICY if module is None else str(module) for module in columns["module_id"]])
    by_module = {module: np.flatnonzero(modules == module) for module in dict.fromkeys(modules.tolist())}
    return RllibRecord({module: trees.map(partial(_take, chosen), columns) for module, chosen in by_module.items()})


def _take(rows: Any, values: Any) -> Any:
    return [values[row] for row in rows] if isinstance(values, list) else values[rows]
