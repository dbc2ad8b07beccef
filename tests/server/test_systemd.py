"""The daemon's side of systemd's protocols, with systemd's own activator and a real notify socket."""

import os
import secrets
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.daemons import ROLLOUTD, http_get, patched, wait_for
from tests.support.samples import assert_numbered, numbered

# While a file is there, the disk or the loop has that fault.
FAULTS = patched("""
    import errno, os, time
    from rolloutd import disk
    from rolloutd.server.observe import endpoint
    from rolloutd.server import daemon
    from rolloutd.spool import records

    def hanging(call, name):
        def wrapper(*arguments):
            while os.path.exists(name):
                time.sleep(0.01)
            return call(*arguments)
        return wrapper

    def failing(self, fd):
        for name, number in (("failing", errno.EIO), ("full", errno.ENOSPC)):
            if os.path.exists(name):
                raise OSError(number, os.strerror(number))
        os.fdatasync(fd)

    def slow(*arguments, payload=records.SegmentReader.payload):
        time.sleep(0.1 * os.path.exists("slow"))
        return payload(*arguments)

    disk.Disk.sync = hanging(failing, "hanging")
    daemon.Daemon.report = hanging(daemon.Daemon.report, "stuck")
    records.SegmentReader.payload = slow
    endpoint._WRITE_SECONDS = endpoint._LOOP_SECONDS = 0.5
""")
# Hands the daemon a socket that outlives it, as systemd does.
INHERIT = "import os, sys; os.dup2(int(sys.argv[1]), 3); os.environ['LISTEN_PID'] = str(os.getpid()); "
INHERIT += "os.execv(sys.argv[2], sys.argv[2:])"


class Manager:
    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))
        self.environment = os.environ | {"NOTIFY_SOCKET": address}

    def until(self, start):
        """The lines up to one that starts so, with the rest of its message."""
        self.socket.settimeout(60)
        lines = []
        while not any(line.startswith(start) for line in lines):
            lines += self.socket.recv(4096).decode().split("\n")
        return lines

    def hears(self, seconds):
        self.socket.settimeout(seconds)
        try:
            return self.socket.recv(4096).decode()
        except TimeoutError:
            return None


@pytest.fixture
def manager():
    made = Manager(f"@rolloutd-test-{secrets.token_hex(8)}")
    with made.socket:
        yield made


def probe(metrics, path):
    return http_get(metrics.replace("/metrics", path))


def expect(metrics, path, status, text):
    """It waits, since a busy machine can look ill for a moment."""
    wait_for(lambda: probe(metrics, path) == (status, f"{text}\n"), f"{path} to say {text}")


def test_systemds_activator_starts_it_for_the_first_writer(make_daemon):
    daemon = make_daemon()
    address, manager = f"{daemon.address}.unit", Manager(f"{daemon.address}.notify")
    activate = ["systemd-socket-activate", "--listen", address, "-E", f"NOTIFY_SOCKET={daemon.address}.notify"]
    with manager.socket:
        daemon.start(wait=False, command=[*activate, *ROLLOUTD])
        unused, daemon.settings["listen"]["socket"] = daemon.address, address
        with daemon.writer("s") as writer:
            writer.write(numbered(0, 5))
        assert "STATUS=serving" in manager.until("READY=1")
        assert daemon.status().socket == address

        daemon.process.send_signal(signal.SIGHUP)
        assert manager.until("RELOADING=1")[-1].startswith("MONOTONIC_USEC=")
        manager.until("READY=1")
        assert daemon.stop() == 0
        manager.until("STOPPING=1")
    assert (os.path.exists(address), os.path.exists(unused)) == (True, False)
    assert_numbered(daemon.dataset("s").read(), {0: 5})


def start_with(daemon, sock, count=1, **options):
    command = [sys.executable, "-c", INHERIT, str(sock.fileno()), *ROLLOUTD]
    return daemon.start(
        command=command, pass_fds=[sock.fileno()], env=os.environ | {"LISTEN_FDS": str(count)}, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_writers_wait_in_the_inherited_socket_through_a_restart(make_daemon, signum):
    daemon = make_daemon()
    with socket.create_server(daemon.address, family=socket.AF_UNIX) as sock:
        start_with(daemon, sock)
        with daemon.writer("s") as writer:
            writer.write(numbered(0, 5))
            writer.flush()
            daemon.stop(signum)
            writer.write(numbered(5, 10))
            start_with(daemon, sock)
        assert_numbered(daemon.dataset("s").read(), {0: 10})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "count"), [(("127.0.0.1", 0), 1), ("", 1), (None, 2)], ids=["tcp", "abstract", "two"]
)
def test_an_inherited_socket_that_would_be_open_to_all_is_a_configuration_error(make_daemon, address, count):
    daemon = make_daemon()
    family = socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX
    with socket.create_server(daemon.address if address is None else address, family=family) as sock:
        assert start_with(daemon, sock, count, wait=False).process.wait(60) == 78
    assert "one ListenStream= with a path" in daemon.log


@pytest.mark.slow
def test_a_long_recovery_asks_for_time_and_is_ready_only_at_its_end(make_daemon, manager):
    daemon = make_daemon().start()
    with daemon.writer("s") as writer:
        for n in range(300):
            writer.write(numbered(n, n + 1))
            writer.flush()
    metrics = daemon.status().metrics
    daemon.kill()
    daemon.configure(metrics={"listen": metrics.split("/")[2]})
    (daemon.root / "slow").touch()

    daemon.start(wait=False, command=FAULTS, cwd=daemon.root, env=manager.environment)
    assert [manager.until("EXTEND") for _ in range(2)] == [["EXTEND_TIMEOUT_USEC=80000000"]] * 2
    expect(metrics, "/healthz", 200, "ok")
    expect(metrics, "/readyz", 503, "recovering")
    (daemon.root / "slow").unlink()
    manager.until("READY=1")
    expect(metrics, "/readyz", 200, "ok")
    assert_numbered(daemon.dataset("s").read(), {0: 300})


@pytest.fixture
def watched(make_daemon, manager):
    daemon = make_daemon()
    return daemon.start(command=FAULTS, cwd=daemon.root, env=manager.environment | {"WATCHDOG_USEC": "400000"})


@pytest.mark.parametrize(("fault", "cause"), [("hanging", "has not returned"), ("failing", "Input/output error")])
def test_a_sick_spool_starves_the_watchdog_until_it_is_well(watched, manager, fault, cause):
    metrics = watched.status().metrics
    with watched.writer("s") as writer:
        writer.write(numbered(0, 5))
        writer.flush()
        (watched.root / fault).touch()
        writer.write(numbered(5, 10))
        wait_for(lambda: cause in probe(metrics, "/healthz")[1], "the probe to fail")
        assert (probe(metrics, "/healthz")[0], probe(metrics, "/readyz")[0]) == (503, 503)
        wait_for(lambda: not manager.hears(0.01), "the end of what was said earlier")
        for _ in range(3):
            (status,) = manager.until("STATUS=")
        assert cause in status
        (watched.root / fault).unlink()
        assert manager.until("WATCHDOG=1")[-2:] == ["WATCHDOG=1", "STATUS=serving"]
    assert_numbered(watched.dataset("s").read(), {0: 10})


def test_a_stuck_loop_starves_the_watchdog(watched, manager):
    metrics = watched.status().metrics
    (watched.root / "stuck").touch()
    with subprocess.Popen([*ROLLOUTD, "status", "--address", watched.address], stdout=subprocess.DEVNULL):
        wait_for(lambda: not manager.hears(0.4), "the feeding to stop")
        expect(metrics, "/healthz", 503, "the event loop does not answer")
        (watched.root / "stuck").unlink()
    manager.until("WATCHDOG=1")


def test_a_full_disk_is_backpressure_and_no_ill_health(watched):
    with watched.writer("s") as writer:
        writer.write(numbered(0, 5))
        writer.flush()
        (watched.root / "full").touch()
        writer.write(numbered(5, 10))
        wait_for(lambda: watched.metric("rolloutd_backpressure", stream="s"), "backpressure")
        expect(watched.status().metrics, "/readyz", 200, "ok")
        (watched.root / "full").unlink()


def test_it_is_not_ready_while_it_stops_and_a_missing_manager_costs_one_warning(make_daemon):
    daemon = make_daemon().start(env=os.environ | {"NOTIFY_SOCKET": "/nonexistent/notify"})
    metrics = daemon.status().metrics
    with daemon.writer("s") as writer:
        writer.write(numbered(0, 5))
    daemon.output.touch()
    daemon.process.terminate()
    expect(metrics, "/readyz", 503, "stopping")
    assert (probe(metrics, "/healthz")[0], probe(metrics, "/other")[0]) == (200, 404)
    assert daemon.log.count("cannot notify") == 1
