"""Once a fault has gone, everything is published with nobody's help, and a sick stream never stops a healthy one."""

import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest

import rolloutd
from tests.faults.test_no_room import NOISE, size_of
from tests.support.daemons import cli, http_get, patched, wait_for
from tests.support.samples import assert_numbered, assert_same, numbered

# No test waits out the pauses between attempts at their real length.
IMPATIENT = """
    from rolloutd.server.publish import retries
    retries.LONGEST_PAUSE = 0.2
"""
# Publishing waits at a gate, after the cut is in the log. It leaves a copy of the file, and its URL.
GATED = """
    import pathlib, shutil, time
    from rolloutd.output.destination import Destination
    publish, gate = Destination.publish, pathlib.Path({gate!r})
    def gated(self, file, root, url, *arguments):
        if not gate.exists():
            shutil.copy(file.path, gate.with_suffix(".file"))
            gate.with_suffix(".url").write_text(url)
        while not gate.exists():
            time.sleep(0.01)
        return publish(self, file, root, url, *arguments)
    Destination.publish = gated
"""


def wait_until_published(daemon, stream):
    wait_for(lambda: daemon.stream(stream).get("unpublished") == 0, f"{stream} to be published")


def rows_in_files(daemon, stream):
    """As a reader sees them that does not drop repeats."""
    return [pq.read_metadata(path).num_rows for path in daemon.files(stream)]


@pytest.mark.slow
@pytest.mark.parametrize("count", [4, 24])
def test_streams_with_a_dead_output_stay_within_the_limit_spare_the_others_and_drain(make_daemon, tmp_path, count):
    dead, limit, rows = tmp_path / "dead", 4 << 20, NOISE[: 1200 // count]
    streams = {"sick-*": {"path": str(dead), "max_file_age": "0.2s"}}
    daemon = make_daemon(spool={"max_size": limit}, streams=streams).start(command=patched(IMPATIENT))
    sick = [f"sick-{number}" for number in range(count)]
    dead.touch()

    def write(stream):
        with daemon.writer(stream, timeout=120) as writer:
            writer.write({"obs": rows})

    with ThreadPoolExecutor(count) as pool:
        writing = pool.map(write, sick)
        try:
            error = wait_for(
                lambda: next((s.error for s in daemon.status().streams if "is full" in (s.error or "")), None)
            )
            with daemon.writer("healthy") as writer:
                for start in range(0, 1000, 20):
                    writer.write({"obs": NOISE[start : start + 20]})
                    writer.flush()
                    assert size_of(daemon.spool) < limit
            assert_same(daemon.dataset("healthy").read()["obs"], NOISE[:1000])
        finally:
            dead.unlink()
        list(writing)
    assert "stream 'sick-" in error
    assert "so the spool is full (spool.max_size is 4 MiB)" in error
    for stream in sick:
        wait_until_published(daemon, stream)
        assert_same(rolloutd.Dataset(dead / stream).read()["obs"], rows)


@pytest.mark.slow
def test_hung_streams_say_so_and_leave_threads_to_another_in_the_same_output_path(make_daemon):
    daemon = make_daemon(output={"max_num_samples_per_file": 5, "timeout": "1s"})
    hung = [f"hung-{number}" for number in range(3)]
    daemon.start(command=patched(f"{IMPATIENT}\n    from rolloutd.server import shared; shared._UPLOAD_THREADS = 2"))
    fifos = [daemon.output / name / "stuck.parquet" for name in hung]
    for name, fifo in zip(hung, fifos, strict=True):
        with daemon.writer(name) as writer:
            writer.write(numbered(0, 4))
            writer.flush()
            fifo.parent.mkdir(parents=True)
            os.mkfifo(fifo)  # Opening it hangs, as on a dead NFS server.
            writer.write(numbered(4, 5))
    with daemon.writer("well") as writer:
        writer.write(numbered(0, 5))
    assert_numbered(daemon.dataset("well").read(), {0: 5})
    for name, fifo in zip(hung, fifos, strict=True):
        assert "has not answered for 1 s (output.timeout)" in wait_for(lambda: daemon.stream(name)["error"])  # noqa: B023
        fifo.rename(away := daemon.root / name)
        os.close(os.open(away, os.O_RDWR))
        wait_until_published(daemon, name)
        assert_numbered(daemon.dataset(name).read(), {0: 5})


@pytest.mark.slow
def test_a_log_that_cannot_be_recovered_stops_no_other_stream_and_is_tried_again(make_daemon):
    daemon = make_daemon(shutdown_timeout="0.2s").start()
    for name in ("bad", "good"):
        with daemon.writer(name) as writer:
            writer.write(numbered(0, 5))
    daemon.kill()
    (obstacle := daemon.spool / "streams/bad" / f"{0:020x}-00000000.seg").mkdir()
    drained = cli("drain", "--config", daemon.config)
    assert (drained.returncode, drained.stdout) == (os.EX_TEMPFAIL, "Published 5 samples.\n")
    assert "stream 'bad' stays in the spool" in drained.stderr
    daemon.start(command=patched(IMPATIENT))
    assert "its log cannot be recovered" in daemon.stream("bad")["error"]
    assert daemon.metric("rolloutd_backpressure", stream="bad") == 1
    assert daemon.stream("bad")["spool_bytes"] == size_of(daemon.spool / "streams/bad") > 0
    with daemon.writer("good") as writer:
        writer.write(numbered(5, 10))
    assert_numbered(daemon.dataset("good").read(), {0: 10})
    obstacle.rmdir()
    with daemon.writer("bad") as writer:
        writer.write(numbered(5, 10))
    assert_numbered(daemon.dataset("bad").read(), {0: 10})


@pytest.mark.slow
@pytest.mark.parametrize("part", ["", "staging", "streams"])
def test_a_spool_that_is_removed_under_the_daemon_is_made_again(make_daemon, part):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 5))
        writer.publish()
        wait_for(lambda: daemon.stream("s")["spool_bytes"] == 0)
        shutil.rmtree(daemon.spool / part)
        writer.write(numbered(5, 10))
        writer.publish()
        writer.write(numbered(10, 15))
    daemon.kill()
    assert_numbered(daemon.start().dataset("s").read(), {0: 15})


def test_rows_that_go_with_a_removed_spool_are_counted_as_lost(make_daemon):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        writer.write({"i": np.arange(5)})
        writer.flush()
        shutil.rmtree(daemon.spool)
        writer.write({"i": np.arange(5, 8)})
    assert daemon.dataset("s").read()["i"].tolist() == [5, 6, 7]
    assert daemon.metric("rolloutd_lost_samples_total", stream="s") == 5
    assert "was removed while in use" in daemon.log


def leave_a_cut(daemon, gate, rows):
    """Kill the daemon once it has logged the cut of `rows`, which fill a file. Returns that file and its URL."""
    daemon.start(command=patched(GATED.format(gate=str(gate))))
    with daemon.writer("s") as writer:
        writer.write({"obs": rows})
    url = wait_for(lambda: gate.with_suffix(".url").exists() and gate.with_suffix(".url").read_text(), "the cut")
    daemon.kill()
    return gate.with_suffix(".file"), url


@pytest.mark.slow
@pytest.mark.parametrize("upload", ["never arrives", "has arrived", "arrives late", "arrives after another kill"])
def test_a_cut_that_no_longer_fits_is_published_in_parts_and_nothing_is_doubled(make_daemon, tmp_path, upload):
    daemon = make_daemon(output={"max_num_samples_per_file": 100})
    file, url = leave_a_cut(daemon, tmp_path / "first", NOISE[:100])
    gate = tmp_path / "second"

    def start():
        limit = (150_000, resource.RLIM_INFINITY)
        command = patched(GATED.format(gate=str(gate)))
        daemon.start(command=command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))

    os.makedirs(os.path.dirname(url), exist_ok=True)
    if upload == "has arrived":
        shutil.copy(file, url)
    start()
    if upload.startswith("arrives"):
        wait_for(gate.with_suffix(".url").exists, "the smaller cut")
        if upload == "arrives after another kill":
            daemon.kill()
        shutil.copy(file, url)
        if upload == "arrives after another kill":
            start()
    gate.touch()
    wait_until_published(daemon, "s")
    assert_same(daemon.dataset("s").read()["obs"], NOISE[:100])
    counts = rows_in_files(daemon, "s")
    assert sum(counts) == 100
    assert (len(counts) > 1) == (upload == "never arrives")
    assert cli("verify", daemon.output / "s").returncode == 0


def test_checkpoints_and_damaged_bytes_count_as_the_spools(make_daemon):
    daemon = make_daemon()
    (daemon.spool / "damaged").mkdir(parents=True)
    (daemon.spool / "damaged/old").write_bytes(bytes(5000))
    with daemon.start().writer("s") as writer:
        writer.write(numbered(0, 5))
    daemon.publish()
    checkpoint = daemon.spool / "streams/s/checkpoint"
    wait_for(lambda: daemon.status().spool_bytes == 5000 + checkpoint.stat().st_size)
    free, size = (daemon.metric(f"rolloutd_spool_disk_{name}_bytes") for name in ("free", "size"))
    assert 0 < free < size == shutil.disk_usage(daemon.spool).total == daemon.status().disk_size


@pytest.mark.slow
def test_a_writer_that_gives_up_names_the_limit_and_the_stream_that_holds_it(make_daemon):
    daemon = make_daemon(spool={"max_size": "1MiB"}).start()
    daemon.output.mkdir()
    (daemon.output / "s").touch()  # no folder can be made here
    with daemon.writer("s") as writer:
        writer.write({"obs": NOISE[:1]})
        with pytest.raises(rolloutd.UnavailableError, match=r"says of stream 's': cannot publish a file: .*directory"):
            writer.publish(timeout=1)
        writer.write({"obs": NOISE[1:300]})
        wait_for(lambda: "is full" in daemon.stream("s")["error"])
        with pytest.raises(rolloutd.UnavailableError, match=r"'s' holds .* cannot publish, .*spool.max_size is 1 MiB"):
            writer.flush(timeout=0.5)
        (daemon.output / "s").unlink()
    assert_same(daemon.dataset("s").read()["obs"], NOISE[:300])


def test_a_folder_that_is_slower_than_the_timeout_still_gets_its_files(make_daemon):
    slow = """
    import time
    from rolloutd.output.destination import Destination
    choose = Destination.choose
    Destination.choose = lambda *arguments: time.sleep(0.3) or choose(*arguments)
    """
    daemon = make_daemon(output={"timeout": "0.1s"}).start(command=patched(IMPATIENT + slow))
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 5))
    assert_numbered(daemon.dataset("s").read(), {0: 5})
    assert "has not answered for 0.1 s" in daemon.log


def test_one_log_that_cannot_be_written_is_no_ill_health_while_others_are(make_daemon):
    daemon = make_daemon().start()
    health = daemon.status().metrics.replace("/metrics", "/healthz")
    (daemon.spool / "streams").mkdir()
    (obstacle := daemon.spool / "streams/bad").touch()
    with daemon.writer("bad", on_full="drop") as bad:
        bad.write(numbered(0, 5))
        wait_for(lambda: http_get(health)[0] == 503, "the failure")
        with daemon.writer("good") as good:
            good.write(numbered(0, 5))
        assert http_get(health)[0] == 200
        obstacle.unlink()
    assert_numbered(daemon.dataset("bad").read(), {0: 5})
