"""Timeouts count only the time in which the writer's process ran, and an outage still ends in one."""

import contextlib
import signal
import socket
import subprocess
import sys
import textwrap

import psutil
import pytest

import rolloutd
from rolloutd.client import clock, control
from rolloutd.protocol.messages import Report, Status
from tests.support.daemons import wait_for

# A child's system clock is put forward by an hour while it is stopped, so a suspension takes the tests no time.
PRELUDE = """
import os, sys, time
real_monotonic = time.monotonic
time.monotonic = lambda: real_monotonic() + 3600 * os.path.getsize(sys.argv[1])
import rolloutd
from rolloutd.client import control
from rolloutd.protocol.messages import Report, Status
ADDRESS = sys.argv[2]
def pause():
    print(flush=True)
    input()
"""


class Child:
    def __init__(self, folder, address, body):
        self._hours = folder / "hours"
        self._hours.touch()
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(body), self._hours, address]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)

    def reach_pause(self):
        assert self.process.stdout.readline(), self.process.stderr.read()

    def go_on(self):
        print(file=self.process.stdin, flush=True)

    def suspend_for_an_hour(self):
        """A waiting process wakes many times a second, which shows that it is inside its wait, and stays there."""
        self._let_it_wake()
        self.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)
        self._hours.write_bytes(self._hours.read_bytes() + b"h")
        self.process.send_signal(signal.SIGCONT)
        self._let_it_wake()

    def _let_it_wake(self):
        process = psutil.Process(self.process.pid)

        def wakings():
            return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for thread in process.threads())

        enough = wakings() + 6
        wait_for(lambda: self.process.poll() is not None or wakings() >= enough, "the child to wake")

    def finish(self):
        _, errors = self.process.communicate(timeout=60)
        assert (self.process.returncode, errors) == (0, "")


@pytest.fixture
def spawn(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(address, body):
            child = Child(tmp_path, address, body)
            stack.enter_context(child.process)
            stack.callback(child.process.kill)
            return child

        yield start


@contextlib.contextmanager
def stopped(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


WAITS = {
    "flush": "writer.flush()",
    "close": "writer.close()",
    "publish": "writer.publish()",
    "room": "writer.write({'x': [2]}, module_id='a')",
    "first batch": "writer.write({'x': [2]}, module_id='b')",
    "request": "control.ask([ADDRESS], Status(), Report, 60)",
    "exit": "",
}


@pytest.mark.slow
@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_goes_on_after_a_suspension(spawn, daemon, stream, wait):
    body = f"""
        writer = rolloutd.Writer({stream!r}, ADDRESS, timeout=60, buffer_size=1)
        writer.write({{"x": [0]}}, module_id="a")
        writer.flush()
        pause()
        writer.write({{"x": [1]}}, module_id="a")
        print(flush=True)
        {WAITS[wait]}
    """
    child = spawn(daemon.address, body)
    child.reach_pause()
    with stopped(daemon):
        child.go_on()
        child.reach_pause()
        child.suspend_for_an_hour()
        assert child.process.poll() is None, child.process.stderr.read()
    child.finish()
    assert daemon.dataset(stream)["a"].read()["x"].tolist()[:2] == [0, 1]


@pytest.mark.slow
def test_a_suspension_does_not_make_a_short_outage_a_long_one(spawn, make_daemon):
    daemon = make_daemon().start()
    body = """
        writer = rolloutd.Writer("s", ADDRESS, timeout=60)
        writer.write({"x": [0]})
        writer.flush()
        pause()
        writer.write({"x": [1]})
        print(flush=True)
    """
    child = spawn(daemon.address, body)
    child.reach_pause()
    daemon.kill()
    child.suspend_for_an_hour()
    child.go_on()
    child.reach_pause()
    daemon.start()
    child.finish()
    assert daemon.dataset("s").read()["x"].tolist() == [0, 1]


@pytest.fixture
def silent_server(tmp_path):
    """A TCP listener that answers nothing, and its address. Its backlog holds one connection."""
    (tmp_path / "token").write_text("a-token-that-nobody-reads")
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        listener.settimeout(60)
        yield listener, f"tcp://127.0.0.1:{listener.getsockname()[1]}?token_file={tmp_path / 'token'}"


def test_connecting_goes_on_after_a_suspension(spawn, silent_server):
    listener, address = silent_server
    body = """
        try:
            control.ask([ADDRESS], Status(), Report, 60)
        except control.NoDaemonError as error:
            assert "the daemon closed the connection" in str(error), error
    """
    child = spawn(address, body)
    with listener.accept()[0] as connection:
        child.suspend_for_an_hour()
        connection.shutdown(socket.SHUT_WR)
        child.finish()


@pytest.mark.parametrize("is_backlog_full", [False, True])
def test_connecting_to_a_silent_server_times_out(silent_server, is_backlog_full):
    listener, address = silent_server
    with socket.socket() as other:
        if is_backlog_full:
            other.connect(listener.getsockname())
        with pytest.raises(control.NoDaemonError, match="timed out"):
            control.ask([address], Status(), Report, 0.2)


@pytest.mark.parametrize("outage", ["absent", "stuck"])
def test_an_outage_is_counted_while_no_call_waits(tmp_path_factory, outage):
    """The writer's thread alone keeps the clock running, so a later write knows how long the daemon has been gone."""
    path = str(tmp_path_factory.mktemp("s") / "s")
    with socket.socket(socket.AF_UNIX) as listener:
        if outage == "stuck":
            listener.bind(path)
            listener.listen()
        writer = rolloutd.Writer("s", path)
        with pytest.raises(rolloutd.UnavailableError):
            writer.publish(timeout=0)
        began = clock.now()
        # This looks at the last reading, since a new one would do the thread's work for it.
        wait_for(lambda: clock._last_reading[1] > began + 0.6, "the clock to run")
        assert writer._producer.outbox.offline_for() > 0.6
    writer.close()


def test_a_timeout_is_on_time_when_threads_wake_late():
    """It runs in a process of its own, since the clock is shared with the threads of other tests' writers."""
    script = """
        import time
        passed = 0.0
        time.monotonic = lambda: passed
        from rolloutd.client.clock import Deadline
        for step in Deadline(30).steps():
            passed += step and step + 0.15
        print(passed)
    """
    assert 30 <= float(subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)])) <= 30.2 + 1e-6
