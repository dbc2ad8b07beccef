"""Memory, descriptors and the spool stay flat. `make soak` runs these at full length and prints the figures."""

import os
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import rolloutd
from tests.faults.test_no_room import size_of
from tests.support.daemons import wait_for

pytestmark = pytest.mark.timeout(3600)

SOAK = bool(os.environ.get("ROLLOUTD_SOAK"))
MB = 1e6
STAGES = 10


def run_in_stages(daemon, work):
    """The highest memory, descriptor count and spool size of each of ten equal stages of work."""
    process, peaks = psutil.Process(daemon.process.pid), []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(STAGES):
            stage, seen = pool.submit(work), []
            done = threading.Event()
            stage.add_done_callback(lambda _, done=done: done.set())
            while not done.wait(0.02):
                seen.append((process.memory_info().rss / MB, process.num_fds(), size_of(daemon.spool) / MB))
            stage.result()
            peaks.append(np.max(seen, axis=0))
    figures = dict(zip(("memory in MB", "descriptors", "spool in MB"), np.transpose(peaks), strict=True))
    for name, values in figures.items():
        print(f"{name:>13}: {' '.join(f'{value:5.0f}' for value in values)}")
    return figures.values()


def assert_flat(values, slack):
    """The first stages fill caches, which are bounded, so the last three are held against three before them."""
    assert statistics.median(values[-3:]) <= max(values[2:5]) + slack, values


def test_short_lived_producers_leave_nothing_behind(make_daemon):
    count = 100_000 if SOAK else 5_000
    daemon = make_daemon(output={"max_num_samples_per_file": count // 50}).start()

    def produce(number):
        with daemon.writer("s", metadata={"number": number}) as writer:
            writer.append({"x": number})

    def work():
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(produce, range(count // STAGES)))
        daemon.publish()

    memory, descriptors, spool = run_in_stages(daemon, work)
    assert_flat(memory, 10)
    assert_flat(descriptors, 10)
    assert_flat(spool, 2)
    dataset = daemon.dataset("s")
    assert len(dataset) == len(dataset.runs) == count
    wait_for(lambda: size_of(daemon.spool) < 4096, "the spool to empty")


def test_ten_times_the_data_takes_no_more_room(make_daemon):
    daemon = make_daemon(output={"max_num_samples_per_file": 5_000}, spool={"max_size": "1GiB"}).start()
    batches = 1_000 if SOAK else 100
    frames = np.random.default_rng(0).integers(0, 2, (65, 4, 28, 28), np.uint8).repeat(3, 2).repeat(3, 3)

    def work():
        with daemon.writer("s", timeout=600) as writer:
            for _ in range(batches):
                writer.write({"obs": frames[:-1], "new_obs": frames[1:]})
            # This producer outruns the encoder, and the spool takes up the difference until it pauses.
            writer.publish()

    memory, descriptors, spool = run_in_stages(daemon, work)
    assert_flat(memory, 60)
    assert_flat(descriptors, 5)
    assert_flat(spool, max(spool[:5]))
    print(f"{len(daemon.dataset('s'))} samples")
    assert len(daemon.dataset("s")) == STAGES * batches * 64


def test_twenty_writers_and_a_stalled_store_fill_the_spool_and_not_the_memory(make_daemon):
    daemon = make_daemon(output={"max_num_samples_per_file": 500}, max_memory="32MiB").start()
    daemon.output.mkdir()
    (daemon.output / "s").touch()
    noise = np.random.default_rng(0).integers(0, 256, (100, 100, 100), np.uint8)
    writers = [daemon.writer("s", timeout=600) for _ in range(20)]

    def work():
        for writer in writers * 3:
            writer.write({"obs": noise})
        for writer in writers:
            writer.flush()

    memory, _, spool = run_in_stages(daemon, work)
    assert spool[-1] > 500
    assert_flat(memory, 30)
    for writer in writers:
        writer.close()
    (daemon.output / "s").unlink()
    assert len(daemon.dataset("s")) == STAGES * 60 * 100


def test_a_file_with_more_than_two_gibibytes_in_one_column(make_daemon):
    daemon = make_daemon().start()
    frames = np.zeros((100, 1000, 1000), np.uint8)
    with daemon.writer("s", timeout=600) as writer:
        for batch in range(22):
            frames[:, -1, -1] = batch
            writer.write({"obs": frames, "blob": [frame.tobytes() for frame in frames]})
        writer.publish()
    (path,) = daemon.files("s")
    expected = np.arange(22).repeat(100).tolist()
    assert rolloutd.Dataset(path).read("obs")["obs"][:, -1, -1].tolist() == expected
    assert [blob[-1] for blob in rolloutd.Dataset(path).read("blob")["blob"]] == expected
