"""The writer among threads, forks, worker processes and interrupts."""

import contextlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest

import rolloutd
from tests.support.daemons import wait_for
from tests.support.samples import assert_numbered, assert_same, numbered


def run_script(tmp_path, daemon, stream, body):
    script = tmp_path / "script.py"
    head = "import multiprocessing, os, signal, sys, threading, rolloutd\nfrom tests.support.samples import numbered\n"
    script.write_text(f"{head}STREAM, ADDRESS = {stream!r}, {daemon.address!r}\n{textwrap.dedent(body)}")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_threads_share_a_writer(daemon, stream):
    def produce(source):
        for start in range(0, 300, 3):
            writer.write(numbered(start, start + 2, source))
            writer.append({name: column[0] for name, column in numbered(start + 2, start + 3, source).items()})
            if start % 60 == 0:
                writer.flush()

    with daemon.writer(stream, buffer_size=20_000) as writer:
        threads = [threading.Thread(target=produce, args=[source]) for source in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert_numbered(daemon.dataset(stream).read(), dict.fromkeys(range(8), 300))


def test_an_append_that_races_with_close_is_stored_or_raises(daemon, stream):
    def produce(writer, source):
        with contextlib.suppress(rolloutd.UsageError):
            for index in itertools.count():
                writer.append({"source": source, "index": index})
                returned[source] = index + 1

    returned, interval = {}, sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for first in range(0, 120, 3):
            with daemon.writer(stream) as writer:
                threads = [threading.Thread(target=produce, args=[writer, first + n]) for n in range(3)]
                for thread in threads:
                    thread.start()
                wait_for(lambda: len(returned) == first + 3)  # noqa: B023
            for thread in threads:
                thread.join()
            assert writer.unacknowledged == 0
    finally:
        sys.setswitchinterval(interval)
    columns = daemon.dataset(stream).read()
    for source, count in returned.items():
        assert columns["index"][columns["source"] == source].tolist() == list(range(count))


def test_a_forked_child_neither_resends_its_parents_rows_nor_hangs(tmp_path, daemon, stream):
    body = """
        writer = rolloutd.Writer(STREAM, ADDRESS, linger=600)
        writer.write(numbered(0, 10))
        # Another thread is inside the writer at the moment of the fork.
        inside, forked = threading.Event(), threading.Event()
        def hold():
            with writer._producer.outbox.lock:
                inside.set()
                forked.wait()
        threading.Thread(target=hold).start()
        inside.wait()
        for source in (1, 2):
            if not os.fork():
                if source == 1:
                    writer.write(numbered(0, 4, source))
                sys.exit()
        forked.set()
        assert [os.wait()[1] for _ in range(2)] == [0, 0]
        writer.write(numbered(10, 15))
    """
    run_script(tmp_path, daemon, stream, body)
    dataset = daemon.dataset(stream)
    assert_numbered(dataset.read(), {0: 15, 1: 4})
    assert len({run.pid for run in dataset.runs.values()}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_that_never_close_their_copy_still_flush(tmp_path, daemon, stream, method):
    body = f"""
        kept = []
        def work(writer, source):
            kept.append(writer)
            writer.write(numbered(0, 5, source))

        if __name__ == "__main__":
            writer = rolloutd.Writer(STREAM, ADDRESS, linger=600, metadata={{"seed": 7}})
            writer.write(numbered(0, 5))
            context = multiprocessing.get_context({method!r})
            workers = [context.Process(target=work, args=(writer, source)) for source in (1, 2)]
            [worker.start() for worker in workers]
            [worker.join() for worker in workers]
    """
    run_script(tmp_path, daemon, stream, body)
    dataset = daemon.dataset(stream)
    assert_numbered(dataset.read(), {0: 5, 1: 5, 2: 5})
    assert [run.metadata for run in dataset.runs.values()] == [{"seed": 7}] * 3


def test_an_unpickled_writer_is_a_new_producer_with_the_same_settings(daemon, stream):
    with daemon.writer(stream, columns={"x": "float32"}, linger=600) as writer:
        copy = pickle.loads(pickle.dumps(writer))
        with copy:
            copy.append({"x": 1})
        writer.append({"x": 2})
        assert copy.new_episode_id() != writer.new_episode_id()
    columns = daemon.dataset(stream).read()
    assert_same(columns["x"], np.array([1, 2], np.float32))
    assert columns["run_id"].tolist() == [copy.run_id, writer.run_id]


@pytest.mark.slow
def test_ctrl_c_at_any_moment_leaves_whole_calls_or_none(tmp_path, daemon, stream):
    body = """
        import random
        writer = rolloutd.Writer(STREAM, ADDRESS, buffer_size=200_000)
        armed = False
        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        interrupted = 0
        for call in range(100_000):
            batch = numbered(3 * call, 3 * call + 3)
            # Pauses that grow, so that some strike inside the first call and some let it finish.
            signal.setitimer(signal.ITIMER_REAL, 0.00002 * (call + 1) if call < 500 else random.uniform(1e-6, 2e-4))
            try:
                armed = True
                if call % 2:
                    writer.write(batch)
                else:
                    writer.append({name: column[0] for name, column in batch.items()})
                if call % 20 == 0:
                    writer.flush()
                armed = False
                print(call)
            except KeyboardInterrupt:
                interrupted += 1
                if interrupted == 1000:
                    break
        signal.setitimer(signal.ITIMER_REAL, 0)
        writer.close()
    """
    returned = np.array(run_script(tmp_path, daemon, stream, body).split(), int)
    columns = daemon.dataset(stream).read(["obs", "new_obs", "index", "source"])
    index = columns["index"]
    assert_same(columns, {name: column[index] for name, column in numbered(0, index[-1] + 1).items()})
    assert (np.diff(index) > 0).all()
    calls, rows = np.unique(index // 3, return_counts=True)
    assert rows.tolist() == np.where(calls % 2, 3, 1).tolist()
    assert np.isin(returned, calls).all()
    assert len(returned) < returned[-1], "no call was interrupted"


def test_a_batch_larger_than_a_frame_is_split_and_a_sample_larger_is_refused(make_daemon):
    daemon = make_daemon(limits={"max_frame_size": "1MiB"}).start()
    with daemon.writer("s") as writer, daemon.writer("ragged") as ragged:
        writer.write(numbered(0, 500, shape=(50, 50)))
        ragged.write({"blob": [b"x" * 900_000, b"", b"y" * 900_000]})
        for call in (
            lambda: ragged.write({"blob": [b"", bytes(2 << 20)]}),
            lambda: ragged.append({"blob": bytes(2 << 20)}),
        ):
            with pytest.raises(rolloutd.LimitError, match=r"limits\.max_frame_size is 1048576"):
                call()
    assert_numbered(daemon.dataset("s").read(), {0: 500}, shape=(50, 50))
    assert list(map(len, daemon.dataset("ragged").read()["blob"])) == [900_000, 0, 900_000]


def test_dropping_never_waits_counts_warns_and_leaves_a_hole_in_t(make_daemon):
    daemon = make_daemon()
    # With this timeout, a call that waited for the absent or stopped daemon would never return.
    writer = daemon.writer("s", on_full="drop", buffer_size=50_000, timeout=600)
    episode, sample = writer.episode(), {"obs": np.zeros(1000, np.uint8)}
    with pytest.warns(rolloutd.RecordingWarning, match="samples dropped so far, because no daemon") as caught:  # noqa: PT031
        for _ in range(200):
            episode.append(sample)
        episode.label(success=True)
    assert len(caught) == 1
    kept = 200 - writer.dropped
    assert 0 < kept == writer.unacknowledged < 60
    daemon.start()
    writer.flush()
    daemon.process.send_signal(signal.SIGSTOP)
    for _ in range(200):
        episode.append(sample)
    daemon.process.send_signal(signal.SIGCONT)
    writer.close()
    dataset = daemon.dataset("s")
    steps = dataset.read()["t"]
    assert len(steps) == 400 - writer.dropped
    assert steps[0] == 0
    assert 200 in steps
    assert (np.diff(steps) > 1).any()
    assert daemon.metric("rolloutd_dropped_samples_total", stream="s") == writer.dropped
    assert dataset.labels == {episode.id: {"success": True}}


def test_closing_a_dropping_writer_with_no_daemon_warns(make_daemon):
    daemon = make_daemon()
    writer = daemon.writer("s", on_full="drop", timeout=0.1)
    writer.append({"x": 1})
    with pytest.warns(rolloutd.RecordingWarning, match="1 samples of stream 's' are unacknowledged"):
        writer.close()
    daemon.start()
    writer.close(timeout=60)
    assert len(daemon.dataset("s")) == 1


def test_a_dropping_writer_takes_on_the_columns_that_its_stream_has(daemon, stream):
    with daemon.writer(stream) as writer:
        writer.append({"x": np.float32(0.5)})
    with daemon.writer(stream, on_full="drop") as writer:
        writer.append({"x": 1})
        writer.flush()
        writer.append({"x": 1.5})
    assert_same(daemon.dataset(stream).read()["x"], np.array([0.5, 1, 1.5], np.float32))


def test_a_signal_handler_may_flush_at_any_moment(tmp_path, daemon, stream):
    body = """
        writer = rolloutd.Writer(STREAM, ADDRESS, linger=600)
        writer.append({"x": 0})
        flushes = 0
        def flush(*_):
            global flushes
            writer.flush()
            flushes += 1
            if flushes < 300:
                signal.setitimer(signal.ITIMER_REAL, 0.0001)
        signal.signal(signal.SIGALRM, flush)
        flush()
        x = 0
        while flushes < 300:
            writer.append({"x": (x := x + 1)})
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print(x)
    """
    last = int(run_script(tmp_path, daemon, stream, body))
    assert daemon.dataset(stream).read()["x"].tolist() == list(range(last + 1))
