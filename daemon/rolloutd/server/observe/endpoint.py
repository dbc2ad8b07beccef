"""The HTTP endpoint: `/metrics`, `/healthz` and `/readyz`.

It has an event loop and a thread of its own, so that it can report that the daemon's loop is stuck.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from logging import getLogger
from time import monotonic

from anyio.from_thread import start_blocking_portal
from prometheus_client import CollectorRegistry, make_wsgi_app

from rolloutd.errors import InUseError
from rolloutd.output.threads import detach
from rolloutd.server.intake.sockets import bind_tcp
from rolloutd.server.observe.health import Health
from rolloutd.server.observe.http_server import HttpRequest, HttpResponse, HttpServer

logger = getLogger(__name__)

_LOOP_SECONDS = 3.0
_WRITE_SECONDS = 30.0
_RENDER_SECONDS = 30.0
_RENDER_THREADS = 2
# A rendering that this many scrapes have waited for is used again, for a multiple of the time that it took.
# A crowd of scrapes then costs one rendering, and the probes behind it wait for no more than that.
_CROWD = 8
_REUSE_FACTOR = 4


class _Probes:
    """Asks for the daemon's health on the daemon's loop, which shows that the loop runs. Probes share a question."""

    def __init__(self, health: Health, loop: asyncio.AbstractEventLoop) -> None:
        self._health = health
        self._loop = loop
        self._question: asyncio.Future[tuple[str, str | None]] | None = None
        self._asked_at = 0.0

    async def problem(self, needs_ready: bool) -> str | None:
        if self._question is None or self._question.done():
            answer: Future[tuple[str, str | None]] = Future()
            self._loop.call_soon_threadsafe(
                lambda: answer.set_result((self._health.phase, self._health.problem(_WRITE_SECONDS)))
            )
            self._question, self._asked_at = asyncio.wrap_future(answer), monotonic()
        question = self._question
        await asyncio.wait([question], timeout=max(0, self._asked_at + _LOOP_SECONDS - monotonic()))
        if not question.done():
            return "the event loop does not answer"
        phase, problem = question.result()
        return phase if needs_ready and phase != "serving" else problem


@dataclass
class _Rendering:
    response: asyncio.Task[HttpResponse]
    scrapes: int = 0


class _Scrapes:
    """Renders the metrics in other threads. Scrapes that ask for the same at the same time share the result."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._app = make_wsgi_app(registry)
        self._threads = asyncio.Semaphore(_RENDER_THREADS)
        self._renderings: dict[tuple[str, str, str], _Rendering] = {}

    async def respond(self, request: HttpRequest) -> HttpResponse:
        key = request.query, str(request.headers.get("Accept", "")), str(request.headers.get("Accept-Encoding", ""))
        if key not in self._renderings:
            self._renderings[key] = _Rendering(asyncio.create_task(self._render_in_thread(key)))
        self._renderings[key].scrapes += 1
        return await asyncio.shield(self._renderings[key].response)

    async def _render_in_thread(self, key: tuple[str, str, str]) -> HttpResponse:
        reuse_seconds = 0.0
        try:
            async with asyncio.timeout(_RENDER_SECONDS):
                await self._threads.acquire()
                began, call = monotonic(), asyncio.wrap_future(detach(partial(self._render, *key)))
                # A thread that hangs counts until it returns.
                call.add_done_callback(lambda _: self._threads.release())
                response = await asyncio.shield(call)
            if self._renderings[key].scrapes >= _CROWD:
                reuse_seconds = _REUSE_FACTOR * (monotonic() - began)
            return response
        except TimeoutError:
            return HttpResponse.text(HTTPStatus.SERVICE_UNAVAILABLE, "the metrics could not be collected in time")
        finally:
            if reuse_seconds:
                asyncio.get_running_loop().call_later(reuse_seconds, self._renderings.pop, key)
            else:
                del self._renderings[key]

    def _render(self, query: str, accept: str, accept_encoding: str) -> HttpResponse:
        environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/metrics", "QUERY_STRING": query}
        environ |= {"HTTP_ACCEPT": accept, "HTTP_ACCEPT_ENCODING": accept_encoding}
        headers: list[tuple[str, str]] = []
        body = b"".join(self._app(environ, lambda status, fields: headers.extend(fields)))
        return HttpResponse(HTTPStatus.OK, headers, body)


async def _route(scrapes: _Scrapes, probes: _Probes, request: HttpRequest) -> HttpResponse:
    if request.path == "/metrics":
        return await scrapes.respond(request)
    if request.path in ("/healthz", "/readyz"):
        problem = await probes.problem(needs_ready=request.path == "/readyz")
        return HttpResponse.text(HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK, problem or "ok")
    return HttpResponse.text(HTTPStatus.NOT_FOUND, "rolloutd serves /metrics, /healthz and /readyz")


@contextlib.contextmanager
def serve_http(listen: str | None, registry: CollectorRegistry, health: Health) -> Iterator[str | None]:
    """Gives the URL of the metrics. It is called on the daemon's loop."""
    if listen is None:
        yield None
        return
    try:
        sock = bind_tcp(listen)
    except InUseError as error:
        raise InUseError(
            f"cannot serve metrics on {listen}: {getattr(error.__cause__, 'strerror', error)}; "
            "set metrics.listen (or --metrics) to another address, or to off"
        ) from error
    server = HttpServer(partial(_route, _Scrapes(registry), _Probes(health, asyncio.get_running_loop())))
    with sock, start_blocking_portal() as portal:
        serving = portal.start_task_soon(server.serve, sock)
        serving.add_done_callback(_report_failure)
        try:
            yield f"http://{listen.rpartition(':')[0]}:{sock.getsockname()[1]}/metrics"
        finally:
            serving.cancel()


def _report_failure(serving: Future[None]) -> None:
    if not serving.cancelled():
        logger.error("metrics and health checks are no longer served", exc_info=serving.exception())
