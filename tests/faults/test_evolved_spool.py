"""A table that has evolved, recovered from a spool that a kill or damage has left."""

import json
import shutil
from contextlib import closing

import numpy as np
import pyarrow.parquet as pq
import pytest

import rolloutd
from rolloutd.formats.parquet import ParquetReader
from rolloutd.server.commit.entries import Cut, Declared, Stored, decode_entry
from rolloutd.spool.records import HEADER_SIZE, SegmentReader
from tests.support import raw_client as raw
from tests.support.daemons import cli, patched, wait_for

NEVER_PUBLISHES = patched("""
    import threading
    from rolloutd.output.destination import Destination
    Destination.publish = lambda *arguments: threading.Event().wait()
""")


def records(daemon, kind):
    """The segment, record and entry of each entry of this kind."""
    found = []
    for path in sorted((daemon.spool / "streams/s").glob("*.seg")):
        with closing(SegmentReader(str(path))) as reader:
            found += [(path, item, decode_entry(item.entry)) for item in reader.scan() if getattr(item, "entry", None)]
    return [each for each in found if isinstance(each[2], kind)]


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def lose_the_change(daemon):
    (daemon.spool / "streams/s/checkpoint").unlink()
    for path, record, entry in records(daemon, Declared):
        if entry.evolved:
            flip(path, record.position.offset + HEADER_SIZE)


def drain(daemon):
    result = cli("drain", "--spool", daemon.spool, "--output", daemon.output)
    assert "Traceback" not in result.stderr
    return rolloutd.Dataset(daemon.output / "s").read()


def contents(path):
    with open(path, "rb") as source:
        metadata = ParquetReader(source, str(path)).metadata
    return metadata.digest, metadata.layout, pq.read_table(path).to_pydict()


@pytest.mark.slow
@pytest.mark.parametrize("changes_before_the_cut", [0, 1])
def test_recovery_makes_a_cut_file_as_it_was_before_a_later_change(make_daemon, tmp_path, changes_before_the_cut):
    daemon = make_daemon(output={"max_num_samples_per_file": 2}).start(command=NEVER_PUBLISHES)
    with daemon.writer("s") as old, daemon.writer("s", evolve=True) as new:
        old.append({"x": np.uint8(1)}), old.flush()
        new.append({"x": np.int16(-2), "b": 2} if changes_before_the_cut else {"x": np.uint8(2)}), new.flush()
        wait_for(lambda: records(daemon, Cut), "the cut")
        first = shutil.copy(*(daemon.spool / "staging").iterdir(), tmp_path / "first.parquet")
        new.append({"x": 0.1, "c": 3})
    daemon.kill()
    assert drain(daemon)["x"].tolist() == [1, -2 if changes_before_the_cut else 2, 0.1]
    assert contents(daemon.files("s")[0]) == contents(first)


@pytest.mark.slow
@pytest.mark.parametrize("loses_the_batch", [False, True])
def test_batches_stand_in_for_a_damaged_declaration(make_daemon, loses_the_batch):
    daemon = make_daemon().start()
    with daemon.writer("s") as old, daemon.writer("s", evolve=True) as new:
        old.append({"x": np.uint8(1)}), old.flush()
        new.append({"x": 0.1, "b": 2}), new.flush()
        old.append({"x": np.uint8(3)})
    daemon.kill()
    lose_the_change(daemon)
    if loses_the_batch:
        path, record, _ = records(daemon, Stored)[1]
        flip(path, record.end - 1)
    assert drain(daemon)["x"].tolist() == ([1, 3] if loses_the_batch else [1, 0.1, 3])


@pytest.mark.slow
def test_a_cut_stands_in_for_a_damaged_declaration(make_daemon):
    daemon = make_daemon(output={"max_num_samples_per_file": 2}).start(command=NEVER_PUBLISHES)
    with daemon.writer("s") as old:
        old.append({"x": 1}), old.flush()
        with raw.RawClient(daemon.address) as new:
            new.hello("s")
            new.ask("declare", table="", layout=raw.record({"b": raw.array()}), evolve=True)
        old.write({"x": [2, 3]}), old.flush()
        wait_for(lambda: records(daemon, Cut), "the cut")
    daemon.kill()
    lose_the_change(daemon)
    assert drain(daemon)["x"].tolist() == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("x", [1, np.zeros((1024, 1024), np.uint8)], ids=["evolved", "with pages"])
def test_a_spool_regains_its_version_after_the_loss_of_spool_json(make_daemon, x):
    daemon = make_daemon().start()
    with daemon.writer("s", evolve=isinstance(x, int)) as writer:
        writer.append({"x": x})
    daemon.kill()
    (daemon.spool / "spool.json").unlink()
    assert len(daemon.start().dataset("s")) == 1
    assert json.loads((daemon.spool / "spool.json").read_bytes())["version"] == 2
