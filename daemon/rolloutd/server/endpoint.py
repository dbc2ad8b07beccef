"""The HTTP endpoint: `/metrics`, `/healthz` and `/readyz`, from threads of its own."""

import asyncio
import contextlib
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from http import HTTPStatus
from logging import getLogger
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from rolloutd.config import split_host_port
from rolloutd.errors import InUseError
from rolloutd.server.health import Health

logger = getLogger(__name__)

_LOOP_SECONDS = 3.0
_WRITE_SECONDS = 30.0
# Each connection takes a thread and a descriptor, and anyone who can reach the port can open one.
_MAX_CONNECTIONS = 32
_CLIENT_SECONDS = 5.0
# `serve_forever` wakes this often to see whether it should end. We wake it ourselves, so an idle daemon sleeps.
_POLL_SECONDS = 86_400.0


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, host: str, port: int, registry: CollectorRegistry, health: Health) -> None:
        self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        self.registry = registry
        self._health = health
        self._loop = asyncio.get_running_loop()
        self._places = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        super().__init__((host, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a client that has gone needs no answer
            logger.exception("an HTTP request failed")

    def problem(self, needs_ready: bool) -> str | None:
        """It asks on the loop, which shows that the loop runs."""
        answer: Future[str | None] = Future()

        def look() -> None:
            phase = self._health.phase
            answer.set_result(phase if needs_ready and phase != "serving" else self._health.problem(_WRITE_SECONDS))

        try:
            self._loop.call_soon_threadsafe(look)
            return answer.result(_LOOP_SECONDS)
        except (TimeoutError, RuntimeError):
            return "the event loop does not answer"


class _Handler(MetricsHandler):
    server: _Server
    timeout = _CLIENT_SECONDS

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        elif path in ("/healthz", "/readyz"):
            problem = self.server.problem(needs_ready=path == "/readyz")
            self._say(HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK, problem or "ok")
        else:
            self._say(HTTPStatus.NOT_FOUND, "rolloutd serves /metrics, /healthz and /readyz")

    def _say(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode(errors="backslashreplace"))


@contextlib.contextmanager
def serve_http(listen: str | None, registry: CollectorRegistry, health: Health) -> Iterator[str | None]:
    """Gives the URL of the metrics."""
    if listen is None:
        yield None
        return
    try:
        server = _Server(*split_host_port(listen), registry, health)
    except OSError as error:
        raise InUseError(
            f"cannot serve metrics on {listen}: {error.strerror}; "
            "set metrics.listen (or --metrics) to another address, or to off"
        ) from error
    thread = threading.Thread(target=server.serve_forever, args=[_POLL_SECONDS], daemon=True)
    thread.start()
    try:
        yield f"http://{listen.rpartition(':')[0]}:{server.server_address[1]}/metrics"
    finally:
        server.socket.shutdown(socket.SHUT_RDWR)
        server.shutdown()
        server.server_close()
        thread.join()
