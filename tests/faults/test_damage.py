"""A spool that a killed daemon has left, damaged in named ways, and exactly which rows survive."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import anyio
import pytest

import rolloutd
from rolloutd.config import Config, Output, SpoolSettings
from rolloutd.server.commit.entries import Stored, decode_entry
from rolloutd.server.streams import drain_spool
from rolloutd.spool.records import HEADER_SIZE, SegmentReader
from tests.support.daemons import Daemon, cli
from tests.support.samples import assert_numbered, assert_same, numbered

BATCHES, ROWS = 5, 3


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("pristine"))
    with closing(daemon.start()), daemon.writer("s") as writer, daemon.writer("other") as other:
        other.write(numbered(0, 4))
        for batch in range(BATCHES):
            writer.write(numbered(batch * ROWS, (batch + 1) * ROWS))
            writer.flush()
    return daemon.spool


class Victim:
    """The one segment of stream `s`, cut off where its last batch had just been acknowledged."""

    def __init__(self, pristine, root):
        self.spool, self.output = Path(shutil.copytree(pristine, root / "spool")), root / "output"
        self.checkpoint = self.spool / "streams/s/checkpoint"
        self.segment = max((self.spool / "streams/s").glob("*.seg"))
        with closing(SegmentReader(str(self.segment))) as reader:
            entries = [(decode_entry(record.entry), record) for record in reader.scan() if record.entry]
        self.batches = [record for entry, record in entries if isinstance(entry, Stored)]
        self.cut_off(self.end(-1) + HEADER_SIZE)

    def start(self, batch):
        return self.batches[batch].position.offset

    def end(self, batch):
        return self.batches[batch].end

    def overwrite(self, offset, data=None, path=None):
        with open(path or self.segment, "r+b") as file:
            file.seek(offset)
            data = data or bytes([file.read(1)[0] ^ 1])
            file.seek(offset)
            file.write(data)

    def cut_off(self, size):
        self.segment.write_bytes(self.segment.read_bytes()[:size])

    def drain(self):
        config = Config(spool=SpoolSettings(path=str(self.spool)), output=Output(path=str(self.output)))
        assert anyio.run(drain_spool, config)[1] == 0
        assert_numbered(rolloutd.Dataset(self.output / "other").read(), {0: 4})

    def assert_survivors(self, batches):
        rows = [batch * ROWS + row for batch in batches for row in range(ROWS)]
        expected = {name: column[rows] for name, column in numbered(0, BATCHES * ROWS).items()}
        assert_same(rolloutd.Dataset(self.output / "s").read(list(expected)), expected)


@pytest.fixture
def victim(pristine, tmp_path):
    return Victim(pristine, tmp_path)


TORN = {
    "in the last header": (lambda v: v.cut_off(v.start(4) + 10), [0, 1, 2, 3]),
    "in the last payload": (lambda v: v.cut_off(v.end(4) - 1), [0, 1, 2, 3]),
    "in the last mark": (lambda v: v.cut_off(v.end(4) + 5), [0, 1, 2, 3, 4]),
    "zeros after the end": (lambda v: v.overwrite(v.end(4) + HEADER_SIZE, bytes(4096)), [0, 1, 2, 3, 4]),
    "a mark before intact records": (lambda v: (v.cut_off(v.end(4)), v.overwrite(v.end(3) + 9)), [0, 1, 2, 3]),
}


@pytest.mark.parametrize("case", TORN)
def test_a_torn_tail_is_trimmed_and_is_no_damage(victim, caplog, case):
    tear, survivors = TORN[case]
    tear(victim)
    victim.drain()
    victim.assert_survivors(survivors)
    assert not caplog.records
    assert not (victim.spool / "damaged").exists()


# How to damage it, where the damage is found to start, and which batches survive.
DAMAGE = {
    "a header": (lambda v: v.overwrite(v.start(1) + 17), lambda v: v.start(1), [0, 2, 3, 4]),
    "a magic": (lambda v: v.overwrite(v.start(0)), lambda v: v.start(0), [1, 2, 3, 4]),
    "an entry": (lambda v: v.overwrite(v.start(2) + HEADER_SIZE + 20), lambda v: v.start(2), [0, 1, 3, 4]),
    "a payload": (lambda v: v.overwrite(v.end(3) - 1), lambda v: v.start(3), [0, 1, 2, 4]),
    "the last payload": (lambda v: v.overwrite(v.end(4) - 1), lambda v: v.start(4), [0, 1, 2, 3]),
    "a mark": (lambda v: v.overwrite(v.end(1) + 9), lambda v: v.end(1), [0, 1, 2, 3, 4]),
    "two records": (lambda v: v.overwrite(v.start(1), bytes(v.end(2) - v.start(1))), lambda v: v.start(1), [0, 3, 4]),
    "all before the first batch": (lambda v: v.overwrite(0, bytes(v.start(0))), lambda v: 0, [0, 1, 2, 3, 4]),
    "a record written over another": (
        lambda v: v.overwrite(v.start(1), v.segment.read_bytes()[v.start(0) : v.start(0) + 100]),
        lambda v: v.start(1),
        [0, 2, 3, 4],
    ),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_reported_and_kept_aside_and_every_intact_record_is_published(victim, caplog, case):
    damage, place, survivors = DAMAGE[case]
    damage(victim)
    offset, damaged = place(victim), victim.segment.read_bytes()
    victim.drain()
    victim.assert_survivors(survivors)
    (kept,) = (victim.spool / "damaged/s").iterdir()
    assert kept.name == f"{victim.segment.name}@{offset}"
    assert damaged[offset:].startswith(kept.read_bytes())
    assert caplog.text.count(f"{kept.stat().st_size} bytes at offset {offset} of {victim.segment}") == 1
    lost = ROWS * (BATCHES - len(survivors))
    assert (f"{lost} acknowledged rows are lost" in caplog.text) == bool(lost)


@pytest.mark.parametrize("name", ["streams/s/checkpoint", "spool.json"])
@pytest.mark.parametrize("contents", [b"", bytes(100), None], ids=["emptied", "zeroed", "deleted"])
def test_the_files_beside_the_log_can_be_lost(victim, name, contents):
    (victim.spool / name).unlink()
    if contents is not None:
        (victim.spool / name).write_bytes(contents)
    victim.drain()
    victim.assert_survivors(range(BATCHES))


def test_batches_whose_layout_is_lost_twice_over_are_kept_aside(victim):
    victim.overwrite(50, path=victim.checkpoint)
    victim.overwrite(0, bytes(victim.start(0)))
    victim.drain()
    assert len(list((victim.spool / "damaged/s").iterdir())) == 2 + BATCHES


def test_damage_under_a_running_daemon_is_counted_and_the_stream_goes_on(make_daemon):
    # With so little memory, the encoder has to read the batches back from the spool.
    daemon = make_daemon(max_memory="1MiB").start()
    with daemon.writer("s") as writer:
        writer.write({"blob": [b"needle" + bytes(600_000)]})
        writer.write({"blob": [b"intact"]})
        writer.flush()
        (segment,) = (daemon.spool / "streams/s").glob("*.seg")
        with open(segment, "r+b") as file:
            file.seek(segment.read_bytes().index(b"needle"))
            file.write(b"N")
    assert daemon.dataset("s").read()["blob"].tolist() == [b"intact"]
    assert daemon.metric("rolloutd_spool_damage_total", stream="s") == 1
    assert daemon.metric("rolloutd_lost_samples_total", stream="s") == 1


def test_a_spool_of_a_newer_version_is_refused_by_name_and_left_as_it_is(victim):
    (victim.spool / "spool.json").write_text(json.dumps({"version": 3, "other": "fields"}))
    before = {path: path.read_bytes() for path in victim.spool.rglob("*") if path.is_file() and path.name != "lock"}
    result = cli("drain", "--spool", victim.spool, "--output", victim.output)
    assert result.returncode == 1
    assert f"the spool {victim.spool} has format version 3, and this rolloutd knows up to 2" in result.stderr
    assert {path: path.read_bytes() for path in before} == before
