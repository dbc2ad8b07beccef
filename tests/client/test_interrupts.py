"""Ctrl-C leaves no lock held. Python 3.14 is where a plain `with` fails at this."""

import subprocess
import sys
import textwrap

import pytest

# `interrupt(work, times)` repeats `work` until it has been interrupted that often, each time at a random moment.
PRELUDE = """
import random, signal, sys, threading, rolloutd
is_armed = False
def on_alarm(*_):
    if is_armed:
        raise KeyboardInterrupt
signal.signal(signal.SIGALRM, on_alarm)
def interrupt(work, times, within=1e-4):
    global is_armed
    for _ in range(times):
        try:
            is_armed = True
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, within))
            while True:
                work()
        except KeyboardInterrupt:
            is_armed = False
"""


def run(body, *arguments):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(body), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("call", ["writer.unacknowledged", "writer.flush()", "writer.write(batch)"])
def test_an_interrupted_call_leaves_the_writer_usable(daemon, stream, call):
    body = f"""
        writer, batch = rolloutd.Writer(*sys.argv[1:], timeout=20), {{"x": [1]}}
        writer.write(batch)
        writer.flush()
        interrupt(lambda: {call}, 1000)
        assert not writer._producer.outbox.lock._is_owned()
        writer.write(batch)
        writer.close()
    """
    run(body, stream, daemon.address)


def test_an_interrupted_inner_block_leaves_the_outer_one_its_lock():
    run("""
        from rolloutd.client.locking import InterruptSafeLock
        lock = InterruptSafeLock()
        def enter():
            with lock:
                pass
        with lock:
            interrupt(enter, 1000)
            assert lock._is_owned()
        assert not lock._is_owned()
    """)


def test_waiting_for_another_threads_lock_can_be_interrupted():
    run("""
        from rolloutd.client.locking import InterruptSafeLock
        lock, held, done = InterruptSafeLock(), threading.Event(), threading.Event()
        def hold():
            with lock:
                held.set()
                done.wait()
        def enter():
            with lock:
                raise AssertionError("two threads hold the lock")
        thread = threading.Thread(target=hold)
        thread.start()
        held.wait()
        is_armed = True
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
            enter()
        except KeyboardInterrupt:
            is_armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert not lock.acquire(blocking=False)
        done.set()
    """)


def test_an_interrupted_start_of_a_thread_leaves_others_able_to_start():
    run("""
        from rolloutd.client.locking import start_thread
        threads = [threading.Thread(target=int, daemon=True) for _ in range(10_000)]
        unused = iter(threads)
        interrupt(lambda: start_thread(next(unused)), 1000, within=3e-5)
        last = threading.Thread(target=int)
        last.start()
        last.join()
    """)
