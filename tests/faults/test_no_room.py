"""A spool that is full, and a disk that is."""

import os
import resource
import threading

import numpy as np
import psutil
import pytest

import rolloutd
from tests.support.daemons import wait_for
from tests.support.samples import assert_same

NOISE = np.random.default_rng(0).integers(0, 256, (2000, 64, 64), np.uint8)


def size_of(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.stat(os.path.join(parent, name)).st_size
            except FileNotFoundError:
                continue
    return total


def write_in_background(daemon, stream):
    def write():
        with daemon.writer(stream, timeout=120, buffer_size=1 << 20) as writer:
            for start in range(0, len(NOISE), 20):
                writer.write({"obs": NOISE[start : start + 20]})

    thread = threading.Thread(target=write)
    thread.start()
    return thread


def assert_recovers(daemon, thread, stream="s"):
    daemon.publish()
    thread.join()
    assert_same(daemon.dataset(stream).read()["obs"], NOISE)
    assert daemon.metric("rolloutd_backpressure", stream=stream) == 0
    assert daemon.stream(stream)["error"] is None
    assert "the spool takes batches again" in daemon.log


@pytest.mark.slow
def test_a_spool_smaller_than_a_file_cuts_early_and_drains(make_daemon):
    daemon = make_daemon(spool={"max_size": "1MiB"}).start()
    thread = write_in_background(daemon, "s")
    while thread.is_alive():
        assert size_of(daemon.spool) < 1.2 * (1 << 20)
    assert_same(daemon.dataset("s").read()["obs"], NOISE)


@pytest.mark.slow
def test_a_full_spool_holds_its_writers_back_spares_other_streams_and_recovers(make_daemon):
    daemon = make_daemon(spool={"max_size": "4MiB"}).start()
    daemon.output.mkdir()
    (daemon.output / "s").touch()  # no folder can be made here
    thread = write_in_background(daemon, "s")
    wait_for(lambda: daemon.metric("rolloutd_backpressure", stream="s") == 1, "backpressure")
    assert "the spool is full (spool.max_size is 4 MiB); its writers wait" in daemon.log
    assert "cannot publish a file" in wait_for(lambda: daemon.stream("s")["error"])
    assert 2 << 20 < size_of(daemon.spool) < 4.3 * (1 << 20)
    with daemon.writer("healthy") as writer:
        writer.write({"obs": NOISE[:200]})
    assert_same(daemon.dataset("healthy").read()["obs"], NOISE[:200])
    assert daemon.stream("s")["samples"] < len(NOISE)
    (daemon.output / "s").unlink()
    assert_recovers(daemon, thread)


@pytest.mark.slow
def test_writes_that_fail_halfway_are_not_acknowledged_and_the_daemon_recovers(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        writer.write({"obs": NOISE[:20]})
        writer.flush()
        process = psutil.Process(daemon.process.pid)
        # Room for small entries and for the daemon's own log, and for no batch.
        process.rlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
        writer.write({"obs": NOISE[20:40]})
        wait_for(lambda: daemon.metric("rolloutd_spool_errors_total", stream="s") >= 3, "several attempts")
        with pytest.raises(rolloutd.UnavailableError, match="20 samples"):
            writer.flush(timeout=1.5)  # long enough for the batch to be turned back and sent again
        assert daemon.stream("s")["samples"] == 20
        assert "the spool cannot be written" in daemon.log
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    daemon.kill()
    assert_same(daemon.start().dataset("s").read()["obs"], NOISE[:40])
    assert not (daemon.spool / "damaged").exists()


@pytest.mark.slow
def test_shutdown_ends_though_a_file_can_never_be_encoded(make_daemon):
    daemon = make_daemon(shutdown_timeout="1s").start()
    with daemon.writer("s") as writer:
        writer.write({"obs": NOISE[:20]})
    psutil.Process(daemon.process.pid).rlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    assert daemon.stop() == 0
    assert "20 rows stay in the spool" in daemon.log
    assert len(daemon.start().dataset("s")) == 20


@pytest.mark.slow
def test_more_streams_than_descriptors(make_daemon):
    daemon = make_daemon().start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48)))
    for number in range(60):
        with daemon.writer(f"s{number}") as writer:
            writer.append({"x": number})
    assert daemon.stop() == 0
    assert [daemon.dataset(f"s{number}").read()["x"].item() for number in range(60)] == list(range(60))
