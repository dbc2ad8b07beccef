"""A stream's log is read once, however many tables share it, and each table gets its own rows in order."""

import random

import numpy as np
import pytest

from rolloutd.columns.batch import flat
from rolloutd.columns.layout import Array, Field, Struct
from rolloutd.protocol.messages import Data
from rolloutd.server.commit import entries, tail
from rolloutd.server.commit.cache import BodyCache
from rolloutd.server.commit.payloads import IncomingBatch
from rolloutd.server.commit.stream_log import StreamLog
from rolloutd.server.commit.tail import Cursor, LogTail
from rolloutd.server.publish.row_groups import GroupBounds, RowGroupReader
from rolloutd.spool.log import START, Log
from tests.support.daemons import patched
from tests.support.simulated_disk import UnsyncedDisk

LAYOUT = Struct((Field("row", Array("int64")),))


class Stream:
    """A real log, in which each row holds its own number."""

    def __init__(self, folder, tables):
        self.log = StreamLog(Log(UnsyncedDisk(), str(folder), f"{1:020x}", 20_000, self._damaged))
        self.log.commit([*(entries.Declared(table, LAYOUT, {}) for table in tables), entries.Joined(1, 0)], [])
        self.cursors = dict.fromkeys(tables, Cursor(0, START))
        self._sequence = 0
        self.restart()

    def _damaged(self, damage, data):
        raise AssertionError(damage)

    def restart(self):
        self.tail = LogTail(self.log.wal)
        for table, cursor in self.cursors.items():
            self.cursors[table] = Cursor(cursor.row, START)
            self.tail.follow(table, self.cursors[table], has_rows=self.waiting(table) > 0)

    def waiting(self, table):
        return self.log.state.tables[table].next_row - self.cursors[table].row

    def write(self, table, rows=1):
        first, self._sequence = self.log.state.tables[table].next_row, self._sequence + 1
        body = flat(np.arange(first, first + rows))
        arrival = IncomingBatch(1, b"{}", Data(table, self._sequence, rows, 1, [len(body)]), LAYOUT, body)
        self.log.commit([], [arrival])
        self.tail.add(table, arrival.position)

    def read(self, table, rows):
        cursor, rows = self.cursors[table], min(rows, self.waiting(table))
        if rows:
            bounds = GroupBounds(LAYOUT, cursor.row + self.waiting(table), None, rows, 1 << 30)
            group = RowGroupReader(self.tail, table, self.log.state.tables[table], BodyCache(0)).read(cursor, bounds)
            got = [row for piece in group.pieces for row in piece.batch.buffers[0].view(np.int64).tolist()]
            assert got == list(range(cursor.row, cursor.row + rows))
            self.cursors[table] = group.cursor


@pytest.mark.parametrize("seed", range(20))
def test_tables_that_lag_rewind_and_restart_each_get_their_rows_in_order(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(tail, "SCAN_BATCHES", 2)
    rng, tables = random.Random(seed), ["a", "b", "c", "d"]
    stream = Stream(tmp_path, tables)
    earlier = dict(stream.cursors)
    for _ in range(400):
        table = rng.choices(tables, [8, 4, 2, 1])[0]
        match rng.choices(["write", "read", "cut", "rewind", "restart"], [60, 20, 5, 3, 1])[0]:
            case "write":
                stream.write(table, rng.randint(1, 4))
            case "read":
                stream.read(rng.choice(tables), rng.randint(1, 20))
            case "cut":
                earlier[table] = stream.cursors[table]
            case "rewind":
                stream.cursors[table] = earlier[table]
            case "restart":
                stream.restart()
    for table in tables:
        stream.read(table, 1 << 20)
        assert not stream.waiting(table)


@pytest.mark.slow
@pytest.mark.parametrize("situation", ["live", "restarted", "past the queues' bounds"])
def test_each_record_is_decoded_a_few_times_at_most(tmp_path, monkeypatch, situation):
    tables, rounds, decoded = [f"m{number}" for number in range(50)], 60, []
    monkeypatch.setattr(tail, "SCAN_BATCHES", 5 if situation == "past the queues' bounds" else 4096)
    monkeypatch.setattr(tail, "decode_entry", lambda data: decoded.append(1) or entries.decode_entry(data))
    stream = Stream(tmp_path, tables)
    for table in tables * rounds:
        stream.write(table)
    if situation == "restarted":
        stream.restart()
    for table in tables * (rounds // 10):
        stream.read(table, 10)
    assert not any(map(stream.waiting, tables))
    assert len(decoded) < 3 * len(tables) * rounds


@pytest.mark.slow
def test_a_daemon_with_short_queues_publishes_every_module_whole(make_daemon):
    daemon = make_daemon(output={"max_num_samples_per_file": 25})
    daemon.start(command=patched("from rolloutd.server.commit import tail; tail.SCAN_BATCHES = 2"))
    with daemon.writer("s") as writer:
        for step in range(60):
            for module in "abcde":
                writer.append({"step": step}, module)
            writer.flush()
    read = daemon.dataset("s").read("step")
    assert {module: read[module]["step"].tolist() for module in read} == {m: list(range(60)) for m in "abcde"}
