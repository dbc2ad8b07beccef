"""No client can keep the daemon's memory or its time from the others."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest

from tests.support.daemons import Daemon, patched, wait_for
from tests.support.raw_client import (
    BYTES,
    JSON,
    RawClient,
    array,
    batch,
    cells,
    frame,
    lengths,
    optional,
    ragged,
    record,
)
from tests.support.samples import assert_numbered, numbered

MIB = 1 << 20
# All but the body of a batch that is many times the daemon's memory.
HUGE = frame(
    {"type": "data", "table": "bad", "sequence": 1, "rows": 1, "written_at": 1, "buffers": [4, 100 * MIB]},
    announced=8 + 100 * MIB,
)
SHAPE = (64, 64)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    own = Daemon(tmp_path_factory.mktemp("fairness"), max_memory="16MiB")
    try:
        yield own.start()
        assert "Traceback" not in own.log, own.log
    finally:
        own.close()


def resident(daemon):
    return psutil.Process(daemon.process.pid).memory_info().rss


def assert_a_writer_gets_through(daemon, stream, module="good"):
    with daemon.writer(stream, timeout=60) as writer:
        for start in range(0, 100, 20):
            writer.write(numbered(start, start + 20, shape=SHAPE), module_id=module)
            writer.flush()
    assert_numbered(daemon.dataset(stream)[module].read(), {0: 100}, SHAPE)


@contextmanager
def repeating(step):
    """Call `step` again and again in a thread, from before the block to its end."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            step()

    step()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        future.result()


def stallers(stack, daemon, stream, count, sent):
    clients = [stack.enter_context(RawClient(daemon.address)).join(stream, {"x": BYTES}, "bad") for _ in range(count)]
    for client in clients:
        client.send(HUGE + bytes(sent))
    return clients


@pytest.mark.slow
@pytest.mark.parametrize(("count", "sent"), [(200, 1), (20, MIB // 2)])
def test_clients_that_stall_in_mid_frame_hold_neither_memory_nor_their_streams_writers(small, stream, count, sent):
    assert_a_writer_gets_through(small, stream, "before")
    before = resident(small)
    with ExitStack() as stack:
        stallers(stack, small, stream, count, sent)
        assert_a_writer_gets_through(small, stream)
        assert resident(small) - before < 96 * MIB


def test_clients_that_trickle_hold_up_nobody(small, stream):
    with ExitStack() as stack:
        clients = stallers(stack, small, stream, 10, 100_000)

        def trickle():
            for client in clients:
                client.send(b"\0")
            small.status()  # which paces the bytes

        with repeating(trickle):
            assert_a_writer_gets_through(small, stream)


def test_a_client_that_stalls_and_goes_on_has_its_batch_stored_whole(small, stream):
    value = bytes(range(251)) * 12_000
    data = batch(cells(value), table="slow")
    with RawClient(small.address) as client:
        client.join(stream, {"x": BYTES}, "slow")
        for number, (start, stop) in enumerate(itertools.pairwise([0, 300_000, 300_001, 700_000])):
            client.send(data[start:stop])
            assert_a_writer_gets_through(small, stream, f"good-{number}")
        client.send(data[700_000:])
        assert client.receive() == {"type": "ack", "sequence": 1}
    assert small.dataset(stream)["slow"].read()["x"].tolist() == [value]


def test_clients_that_never_read_large_replies_are_dropped(small, stream):
    wide = {f"{number:01000}": array() for number in range(600)}
    with ExitStack() as stack:
        for _ in range(10):
            client = stack.enter_context(RawClient(small.address)).join(stream, wide, "wide")
            client.send(frame({"type": "declare", "table": "wide"}) * 100)
        assert_a_writer_gets_through(small, stream)
        # An eighth of the memory has room for three of these replies.
        wait_for(lambda: small.stream(stream)["producers"] <= 3, "the daemon to drop them")


def test_a_client_that_never_reads_its_acknowledgements_is_still_served(small, stream):
    with RawClient(small.address) as client:
        client.join(stream, {"x": array()})
        client.send(b"".join(batch([b"a"], sequence=number) for number in range(1, 2001)))
        wait_for(lambda: small.stream(stream)["samples"] == 2000, "the batches")


def test_a_hot_stream_does_not_starve_a_quiet_one(small, stream):
    rows = numbered(0, 100, shape=SHAPE)
    with small.writer(f"{stream}-hot", buffer_size=16 * MIB) as hot, repeating(lambda: hot.write(rows)):
        assert_a_writer_gets_through(small, stream)


def test_absent_values_are_encoded_a_little_at_a_time(small, stream):
    wide = optional(record({str(key): array("float64") for key in range(200)}))
    assert_a_writer_gets_through(small, stream)
    before = resident(small)
    with RawClient(small.address) as client:
        client.join(stream, {"x": wide}, "wide").send(batch([bytes(50_000), *[b""] * 200], 50_000, table="wide"))
        assert client.receive() == {"type": "ack", "sequence": 1}
    assert len(small.dataset(stream)["wide"]) == 50_000
    assert resident(small) - before < 96 * MIB


_SLOW_JSON = """
    import pathlib, time
    from rolloutd.columns import batch
    validate, gate = batch._validate_json, pathlib.Path({gate!r})
    def slow(*arguments):
        gate.with_name("checking").touch()
        while not gate.exists():
            time.sleep(0.01)
        batch._validate_json = validate
        validate(*arguments)
    batch._validate_json = slow
"""


@pytest.mark.slow
def test_a_huge_frame_that_is_slow_to_check_holds_up_no_other_stream(make_daemon, tmp_path):
    daemon = make_daemon(max_memory="16MiB", workers=2)
    daemon.start(command=patched(_SLOW_JSON.format(gate=str(tmp_path / "gate"))))
    values = [b'"%s"' % (b"x" * 1000)] * 10_000
    with RawClient(daemon.address) as client:
        client.join("huge", {"x": ragged(JSON)}).send(batch([lengths(len(values)), *cells(*values)]))
        wait_for((tmp_path / "checking").exists, "the check to begin")
        assert_a_writer_gets_through(daemon, "small-frames")
        with daemon.writer("large-frames") as writer:
            writer.write({"obs": np.random.default_rng(0).random((60, 1000))})
        (tmp_path / "gate").touch()
        assert client.receive() == {"type": "ack", "sequence": 1}
