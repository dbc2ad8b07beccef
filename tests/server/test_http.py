"""The metrics port, with clients that are slow, silent, or do not read."""

import contextlib
import gzip
import http.client
import resource
import socket
import urllib.parse

import psutil
import pytest

from tests.support.daemons import patched, wait_for

CROWD = 400
# No client's time runs out here, so only its displacement can make room. The `large` metric outgrows socket buffers.
PATIENT = patched("""
    import os, time
    from prometheus_client import Gauge
    from rolloutd.server.observe import endpoint
    from rolloutd.server.observe import http_server
    from rolloutd.server.observe import metrics

    def init(self, *arguments, original=metrics.Metrics.__init__, **options):
        original(self, *arguments, **options)
        Gauge("large", "x" * (8 << 20), registry=self.registry)
        Gauge("hanging", "", registry=self.registry).set_function(hang)

    def hang():
        while os.path.exists("hanging"):
            time.sleep(0.01)
        return 0

    metrics.Metrics.__init__ = init
    http_server._CLIENT_SECONDS = 3600
""")
SCRAPE = b"GET /metrics HTTP/1.1\r\n\r\n"


def address_of(daemon):
    return "127.0.0.1", urllib.parse.urlsplit(daemon.status().metrics).port


def get(address, path, **headers):
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=60)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(address, data):
            sock = stack.enter_context(socket.create_connection(address, timeout=60))
            sock.sendall(data)
            return sock

        yield connect


@pytest.fixture
def patient(make_daemon):
    daemon = make_daemon()
    return daemon.start(command=PATIENT, cwd=daemon.root)


def test_no_crowd_keeps_a_probe_or_a_scrape_from_its_answer(patient, connect):
    address, process = address_of(patient), psutil.Process(patient.process.pid)
    threads, descriptors = process.num_threads(), process.num_fds()
    for data in (b"", b"GET /me", SCRAPE):
        for _ in range(CROWD // 2):
            connect(address, data)
        assert get(address, "/healthz") == get(address, "/readyz") == (200, b"ok\n")
        status, body = get(address, "/metrics")
        assert (status, len(body) > 8 << 20) == (200, True)
        assert process.num_threads() <= threads + 4
        assert process.num_fds() <= descriptors + 132
    assert patient.stop() == 0


def test_a_scrape_that_is_being_read_outlasts_clients_that_are_slow_to_ask(patient, connect):
    address = address_of(patient)
    with http.client.HTTPResponse(connect(address, SCRAPE)) as response:
        response.begin()
        for _ in range(CROWD):
            connect(address, b"G")
        assert get(address, "/healthz")[0] == 200
        assert len(response.read()) > 8 << 20


def test_responses_that_nobody_reads_do_not_pile_up_in_memory(patient, connect):
    address, clients = address_of(patient), []
    for _ in range(10):
        clients.append(http.client.HTTPResponse(connect(address, SCRAPE)))
        clients[-1].begin()
    assert len(clients[-1].read()) > 8 << 20
    with pytest.raises(ConnectionResetError):
        clients[0].read()


def test_scrapes_that_hang_share_a_thread_and_leave_the_probes_alone(patient, connect):
    address, process = address_of(patient), psutil.Process(patient.process.pid)
    threads = process.num_threads()
    (patient.root / "hanging").touch()
    scrapes = [connect(address, SCRAPE) for _ in range(20)]
    assert get(address, "/healthz")[0] == 200
    assert process.num_threads() <= threads + 1
    (patient.root / "hanging").unlink()
    assert {sock.recv(12) for sock in scrapes} == {b"HTTP/1.0 200"}


def test_slow_clients_give_way_when_descriptors_run_out(patient, connect):
    address, process = address_of(patient), psutil.Process(patient.process.pid)
    limit = process.num_fds() + 8
    process.rlimit(resource.RLIMIT_NOFILE, (limit, limit))
    for _ in range(12):
        connect(address, b"G")
    assert get(address, "/healthz")[0] == 200


def test_a_client_that_takes_too_long_is_dropped(make_daemon, connect):
    hasty = patched("from rolloutd.server.observe import http_server; http_server._CLIENT_SECONDS = 1")
    sock = connect(address_of(make_daemon().start(command=hasty)), b"GET /me")
    with pytest.raises(ConnectionResetError):
        sock.recv(1)


@pytest.mark.slow
def test_an_idle_daemon_sleeps(make_daemon):
    daemon = make_daemon().start()
    assert get(address_of(daemon), "/healthz")[0] == 200
    threads = [psutil.Process(thread.id) for thread in psutil.Process(daemon.process.pid).threads()]

    def wakings():
        return sum(sum(thread.num_ctx_switches()) for thread in threads if thread.is_running())

    def sleeps_for_a_second():
        before = wakings()
        with pytest.raises(psutil.TimeoutExpired):
            threads[0].wait(1.1)
        return wakings() == before

    wait_for(sleeps_for_a_second, "a second without a waking")


def test_a_scrape_chooses_its_format_its_encoding_and_its_names(daemon):
    headers = {"Accept": "application/openmetrics-text; version=1.0.0", "Accept-Encoding": "gzip"}
    _, body = get(address_of(daemon), "/metrics?name[]=rolloutd_connections", **headers)
    lines = gzip.decompress(body).decode().splitlines()
    assert ([line.split()[0] for line in lines if line[0] != "#"], lines[-1]) == (["rolloutd_connections"], "# EOF")


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /healthz HTTP/1.0\n\n", 200),
        (b"\x16\x03\x01\r\n\r\n", 400),
        (b"GET /\xff HTTP/1.1\r\n\r\n", 404),
        (b"GET /metrics HTTP/1.1\r\nAccept: \xff\r\n\r\n", 200),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 200 + b"\r\n", 431),
        (b"GET / HTTP/1.1\r\na: ".ljust(64 << 10, b"b"), 431),
        (b"POST /metrics HTTP/1.1\r\n\r\n", 501),
    ],
    ids=["bare line feeds", "tls", "no text", "no text in a header", "many headers", "a long header", "post"],
)
def test_an_odd_request_gets_its_status(daemon, connect, data, status):
    assert connect(address_of(daemon), data).recv(12) == b"HTTP/1.0 %d" % status
