"""Several threads encode one file when its encoder is behind."""

import gc
import weakref
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

from rolloutd.server.publish.parallel import ParallelEncode
from tests.support.daemons import patched
from tests.support.samples import assert_same

ROWS = 700

# Encoding starts when all rows are in, and the first group is held until a later one is done.
_OVERTAKEN = """
    import sys, threading
    from rolloutd.output.file import OpenFile
    from rolloutd.server.publish import parallel
    from rolloutd.server.publish.encoder import FileEncoder
    parallel._SECONDS = 60
    encode, until_work = OpenFile.encode, FileEncoder._until_work
    overtaken, failures = threading.Event(), [OSError("made-up failure")] * {failures}
    async def behind(self, *arguments):
        while self.acknowledged < {rows}:
            await self._wake.wait(60)
        return await until_work(self, *arguments)
    def out_of_order(self, pieces):
        if not pieces[0].first_row:
            overtaken.wait(10) or overtaken.set() or print("no second thread came", file=sys.stderr)
            if failures:
                raise failures.pop()
        group = encode(self, pieces)
        overtaken.set()
        return group
    OpenFile.encode, FileEncoder._until_work = out_of_order, behind
"""


def publish_from_behind(make_daemon, failures=0, **output):
    obs = np.random.default_rng(0).integers(0, 256, (ROWS + 1, 256, 256), np.uint8)
    columns = {"obs": obs[:-1], "new_obs": obs[1:], "t": np.arange(ROWS)}
    daemon = make_daemon(workers=3, output={"new_obs": "sparse", **output})
    daemon.start(command=patched(_OVERTAKEN.format(failures=failures, rows=ROWS)))
    with daemon.writer("behind") as writer:
        writer.write(columns)
    assert_same(daemon.dataset("behind").read(list(columns)), columns)
    assert "no second thread came" not in daemon.log
    return daemon


@pytest.mark.slow
def test_groups_keep_their_order_and_files_their_count(make_daemon):
    daemon = publish_from_behind(make_daemon, max_num_samples_per_file=300)
    assert [pq.read_metadata(path).num_rows for path in daemon.files("behind")] == [300, 300, 100]


@pytest.mark.slow
def test_a_file_keeps_to_its_size(make_daemon):
    daemon = publish_from_behind(make_daemon, max_file_size="36MiB")
    first, _ = (path.stat().st_size / (36 << 20) for path in daemon.files("behind"))
    assert 0.9 < first < 1.02


@pytest.mark.slow
def test_a_failure_in_one_thread_ends_the_others_and_the_file_is_begun_anew(make_daemon):
    daemon = publish_from_behind(make_daemon, failures=1)
    assert "made-up failure" in daemon.log
    assert len(daemon.files("behind")) == 1


def test_a_failed_turn_is_freed_without_the_collector_of_cycles():
    class FailingReader:
        def read(self, *_):
            raise OSError("made-up failure")

    turn = ParallelEncode(FailingReader(), mock.Mock(group_bytes=1), None, 1, 1, allowance=lambda: 1, on_growth=None)
    is_alive = weakref.ref(turn)
    gc.disable()
    try:
        turn.work()
        with pytest.raises(OSError, match="made-up failure"):
            turn.result()
        del turn
        assert not is_alive()
    finally:
        gc.enable()
