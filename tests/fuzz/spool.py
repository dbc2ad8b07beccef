"""Fuzzes recovery: a damaged log never stops it, never yields a wrong row, and keeps each record that is intact.

The log's table may evolve, so that its batches and its cut name layouts whose declarations the damage can take.

python -m tests.fuzz.spool -max_total_time=120
"""

import logging
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from rolloutd.columns.batch import Batch, flat
from rolloutd.columns.decode import decode
from rolloutd.columns.layout import Array, Field, Optional, Struct, holds
from rolloutd.protocol.messages import Data
from rolloutd.server.commit import entries
from rolloutd.server.commit.cache import BodyCache
from rolloutd.server.commit.payloads import IncomingBatch
from rolloutd.server.commit.stream_log import StreamLog
from rolloutd.server.commit.tail import Cursor, LogTail
from rolloutd.server.publish.row_groups import GroupBounds, RowGroupReader
from rolloutd.spool.log import START, Log
from rolloutd.spool.records import NO_PAYLOAD, Position, Record, SegmentReader, header
from tests.fuzz.choices import Choices, fuzz
from tests.support import raw_client as raw
from tests.support.simulated_disk import UnsyncedDisk

# The layouts that a table has in turn, as it evolves.
_LAYOUTS = [
    Struct((Field("row", Array("int16")),)),
    Struct((Field("row", Array("int32")),)),
    Struct((Field("row", Array("int64")), Field("note", Optional(Array("uint8"))))),
]


def run(data):
    """Returns how many rows were recovered."""
    choices = Choices(data)
    with tempfile.TemporaryDirectory(prefix="rolloutd-fuzz-") as name:
        folder = Path(name)
        _write(choices, folder)
        before = _batches(folder)
        for _ in range(choices.below(4)):
            if files := sorted(folder.iterdir()):
                _damage(choices, choices.one_of(files))
        tear = _tear(folder)
        kept = {row for position, span in _batches(folder).items() if position < tear for row in span}
        rows, has_table = _recover(folder)
        assert rows == sorted(set(rows))
        assert set(rows) <= {row for span in before.values() for row in span}
        assert kept <= set(rows) or not has_table
        assert _recover(folder)[0] == rows
    return len(rows)


def _open_log(folder, start):
    return StreamLog(Log(UnsyncedDisk(), str(folder), f"{start:020x}", 1000, lambda damage, data: None))


def _write(choices, folder):
    log = _open_log(folder, 1)
    log.commit([entries.Declared("", _LAYOUTS[0], {}), entries.Joined(1, 0)], [])
    table, layouts = log.state.tables[""], _LAYOUTS[:1]
    for sequence in range(1, 2 + choices.below(8)):
        if layouts != _LAYOUTS and choices.below(3) == 2:
            layouts = _LAYOUTS[: len(layouts) + 1]
            log.commit([entries.Declared("", _LAYOUTS[0], {}, evolved=layouts[-1])], [])
        count, layout = choices.one_of([1, 3, 40]), choices.one_of(layouts)
        rows = flat(np.arange(table.next_row, table.next_row + count, dtype=np.int16))
        buffers = Batch(_LAYOUTS[0], count, [rows]).conform(layout).buffers
        message = Data("", sequence, count, 1, list(map(len, buffers)))
        log.commit([], [IncomingBatch(1, b"{}", message, layout, flat(raw.body(buffers)), table.pack(layout))])
        if choices.below(4) == 3:
            log.commit([_cut(table.next_row, table.pack(table.current))], [])
        if choices.below(4) == 3:
            log.checkpoint({1})


def _cut(stop, layout):
    return entries.Cut("", stop, "root", "url", "parquet", "digest", layout=layout)


def _damage(choices, path):
    data = path.read_bytes()
    match choices.below(8):
        case 5:
            path.unlink()
        case 6:
            start = choices.below(len(data) + 1)
            path.write_bytes(data + data[start:])
        case 7:
            # Sound checksums around what is no entry.
            declared = entries.Declared("", _LAYOUTS[0], {}, evolved=_LAYOUTS[-1])
            cut = _cut(0, choices.damage(msgspec.json.encode(_LAYOUTS[-1])))
            entry = entries.encode(cut) if choices.below(2) else choices.damage(entries.encode(declared))
            if not _is_entry(entry):
                path.write_bytes(data + header(Position(path.name, len(data)), 0, entry, NO_PAYLOAD) + entry)
        case _:
            path.write_bytes(choices.damage(data))


def _is_entry(data):
    return entries.decode_entry(data) is not None


def _batches(folder):
    """The rows of each intact batch, by its position. A scan must account for every byte, once."""
    batches = {}
    for path in folder.glob("*.seg"):
        with closing(SegmentReader(str(path))) as reader:
            end = 0
            for item in reader.scan():
                assert end == item.position.offset < item.end
                end = item.end
                if isinstance(item, Record) and item.payload_size and reader.payload(item) is not None:
                    entry = entries.decode_entry(item.entry)
                    batches[item.position] = range(entry.first_row, entry.first_row + entry.rows)
            assert end == reader.size
    return batches


def _tear(folder):
    """Where the log may be trimmed: at the first bad bytes of its last segment that no record says were synced."""
    if (path := max(folder.glob("*.seg"), default=None)) is None:
        return START
    with closing(SegmentReader(str(path))) as reader:
        items = list(reader.scan())
        synced = max((item.synced for item in items if isinstance(item, Record)), default=0)
        bad = [item.position for item in items if not isinstance(item, Record) or reader.payload(item) is None]
        return next((position for position in bad if position.offset >= synced), Position(path.name, reader.size))


def _recover(folder):
    """The rows that would be published, and whether any copy of their layout is left."""
    log = _open_log(folder, 2)
    log.recover()
    if (table := log.state.tables.get("")) is None:
        return [], False
    assert table.cut is None or holds(table.current, table.unpack(table.cut.layout))
    rows, cursor, tail = [], Cursor(table.published, START), LogTail(log.wal)
    tail.follow("", cursor, has_rows=True)
    backlog = RowGroupReader(tail, "", table, BodyCache(1 << 20))
    while cursor.row < table.next_row:
        group = backlog.read(cursor, GroupBounds(table.current, table.next_row, None, 25, 1 << 20))
        assert group.cursor.row > cursor.row
        cursor = group.cursor
        for piece in group.pieces:
            values = decode(piece.batch)["row"].tolist()
            assert values == list(range(piece.first_row, piece.first_row + piece.batch.rows))
            rows += values
    return rows, True


if __name__ == "__main__":
    logging.disable()
    fuzz(run)
