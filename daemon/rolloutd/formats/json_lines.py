"""Writing and reading our JSON files: RLlib's records, one a line, and a footer that no JSON reader sees.

An extra line or key would reach RLlib as a broken record or as a column, and a second file could not appear
together with the first. So the footer is the white space that ends the last line: a space for 0, a tab for 1.
"""

import os
import re
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, BinaryIO

import msgspec
import numpy as np

from rolloutd import names
from rolloutd.columns.batch import Batch, Index, split
from rolloutd.columns.layout import Array, narrow
from rolloutd.columns.selection import columns_of
from rolloutd.errors import DatasetError, UsageError
from rolloutd.formats.metadata import ForeignFileError, from_pairs, stored_layout
from rolloutd.rllib.formats import cells
from rolloutd.rllib.formats.writing import DEFAULT_PACKED, multi_agent_batch, sample_batch

# Lines are kept short, because RLlib takes each for one batch and because encoding one holds the GIL throughout.
_LINE_ROWS = 1024
_LINE_BYTES = 2 << 20

_MAGIC = b"rolloutd"
_TAIL = struct.Struct("<Q8s")
_TAIL_SIZE = 8 * _TAIL.size + 1
_MAX_FOOTER = 256 << 20
_MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError, msgspec.DecodeError, zlib.error)
_BLANKS = np.frombuffer(b" \t", np.uint8)


class TooLargeForJson(UsageError):
    """A value is past the limits of RLlib's packed form. Parquet can hold it."""


class _Footer(msgspec.Struct):
    """`lines` has each record's size without its line break, its rows and its CRC-32."""

    pairs: dict[str, str]
    lines: list[tuple[int, int, int]]


_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class JsonWriter:
    """A `FileWriter`. `columns` are those to pack, or None for the ones that RLlib packs."""

    def __init__(self, table: str, compression: str, columns: tuple[str, ...] | None) -> None:
        self._table = table
        self._packed = () if compression == "none" else DEFAULT_PACKED if columns is None else columns
        self._lines: list[tuple[int, int, int]] = []

    def encode(self, batch: Batch) -> Iterable[Batch]:
        """Encoding JSON holds the GIL and makes a large result, so it is left to `add`, a line at a time."""
        batch = batch.plain()
        for start in range(0, batch.rows, _LINE_ROWS):
            yield from split(batch.select(slice(start, min(start + _LINE_ROWS, batch.rows))), _LINE_BYTES)

    def add(self, sink: BinaryIO, group: Iterable[Batch]) -> None:
        for part in group:
            record = self._record(part)
            if self._lines:
                sink.write(b"\n")
            sink.write(record)
            self._lines.append((len(record), part.rows, zlib.crc32(record)))

    def _record(self, batch: Batch) -> bytes:
        try:
            if not names.is_module(self._table):
                return sample_batch(batch, self._packed)
            return multi_agent_batch({self._table: batch}, _environment_steps(batch), self._packed)
        except UsageError as error:
            raise TooLargeForJson(str(error)) from error

    def finish(self, sink: BinaryIO, pairs: Mapping[bytes, bytes]) -> None:
        texts = {key.decode(): value.decode() for key, value in pairs.items()}
        footer = zlib.compress(msgspec.json.encode(_Footer(texts, self._lines)))
        bits = np.unpackbits(np.frombuffer(footer + _TAIL.pack(len(footer), _MAGIC), np.uint8))
        sink.write(_BLANKS[bits].tobytes() + b"\n")


def _environment_steps(batch: Batch) -> int:
    """Agents that acted in the same step share `eps_id` and `env_t`. Without those, a row is a step."""
    nodes, columns = batch.layout.nodes(), batch.columns()
    keys = [nodes.get(name) for name in ("eps_id", "env_t")]
    if not all(isinstance(node, Array) and not node.shape for node in keys):
        return batch.rows
    steps = np.hstack([columns[name][0].reshape(batch.rows, -1) for name in ("eps_id", "env_t")])
    return len(np.unique(steps, axis=0))


class JsonReader:
    """A `FileReader` that checks each line's checksum. `name` is what errors call it."""

    def __init__(self, source: Any, name: str) -> None:
        self._source = source
        self._name = name
        with self._reading():
            footer, size = self._footer()
            self.metadata = from_pairs({key.encode(): value.encode() for key, value in footer.pairs.items()}, name)
            self._lines = footer.lines
            self._starts = list(accumulate((length + 1 for length, _, _ in footer.lines), initial=0))
            self.group_rows = [rows for _, rows, _ in footer.lines]
            if min((min(line) for line in footer.lines), default=0) < 0 or self._starts[-1] - 1 != size:
                raise ValueError(f"its records take {size} bytes and should take {self._starts[-1] - 1}")
            if sum(self.group_rows) != self.metadata.rows:
                raise ValueError(f"it has {sum(self.group_rows)} rows and should have {self.metadata.rows}")

    def _footer(self) -> tuple[_Footer, int]:
        """The footer, and the size of the records before it."""
        self._source.seek(0, os.SEEK_END)
        end = self._source.tell() - _TAIL_SIZE
        tail = self._at(end, _TAIL_SIZE) if end >= 0 else b""
        length, magic = _TAIL.unpack(_bits(tail[:-1])) if re.fullmatch(rb"[ \t]+\n", tail) else (0, b"")
        if magic != _MAGIC:
            raise ForeignFileError(f"{self._name} was not written by rolloutd; move it out of the dataset's folder")
        if 8 * length > end:
            raise ValueError("its footer is longer than the file")
        inflater = zlib.decompressobj()
        text = inflater.decompress(_bits(self._at(end - 8 * length, 8 * length)), _MAX_FOOTER)
        if not inflater.eof:
            raise ValueError("its footer is incomplete")
        return msgspec.json.decode(text, type=_Footer), end - 8 * length

    def read(self, group: int, columns: Collection[str], rows: Index | None = None) -> Batch:
        """A line, with these columns in the file's order."""
        size, count, checksum = self._lines[group]
        stored = stored_layout(self.metadata.layout, sparse=False)
        layout = narrow(stored, columns_of(stored, columns))
        with self._reading():
            line = self._at(self._starts[group], size)
            if zlib.crc32(line) != checksum:
                raise ValueError(f"line {group + 1} fails its checksum")
            record = raw_columns(line)
            buffers = [part for f in layout.fields for part in cells.from_json(f.node, record[str(f.key)], count)]
        return Batch(layout, count, buffers).select(rows)

    def _at(self, offset: int, size: int) -> bytes:
        self._source.seek(offset)
        return bytes(self._source.read(size))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            raise DatasetError(f"{self._name} is damaged: {error}") from error


def raw_columns(line: bytes) -> dict[str, msgspec.Raw]:
    """The text of each column in one of our lines, which has at most one module."""
    record = _members(line)
    if bytes(record.pop("type")) == b'"MultiAgentBatch"':
        (policy,) = _members(record["policy_batches"]).values()
        return _members(policy)
    return record


def _bits(blanks: bytes) -> bytes:
    characters = np.frombuffer(blanks, np.uint8)
    if not np.isin(characters, _BLANKS).all():
        raise ValueError("its footer is not all white space")
    return np.packbits(characters == _BLANKS[1]).tobytes()
