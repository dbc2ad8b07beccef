"""The daemon's life: lock, listen, recover, serve, drain."""

import contextlib
import os
import resource
from collections.abc import Callable, Coroutine
from importlib.metadata import version
from logging import getLogger
from time import monotonic
from typing import Any

import anyio

from rolloutd.config import Config
from rolloutd.disk import Disk
from rolloutd.output.opening import check_output
from rolloutd.protocol.messages import Report
from rolloutd.server.listener import Listener, bind
from rolloutd.server.streams import open_streams
from rolloutd.spool.folder import Spool

logger = getLogger(__name__)


class Shutdown:
    """The first `advance` ends intake and starts the drain. The second gives up on the drain."""

    def __init__(self) -> None:
        self.begun = anyio.Event()
        self.drain = anyio.CancelScope()

    def advance(self) -> None:
        if self.begun.is_set():
            self.drain.cancel()
        self.begun.set()


async def serve(
    config: Config,
    on_ready: Callable[[Callable[[], Report]], None],
    owner: Callable[[Shutdown], Coroutine[Any, Any, None]],
    disk: Disk | None = None,
) -> int:
    """Serve until `owner`, a task beside the daemon's, says to stop. Returns the rows left unpublished.

    `on_ready` gets the function that reports the daemon's status.
    """
    check_outputs(config)
    disk = disk or Disk()
    started, release = monotonic(), version("rolloutd")
    with contextlib.ExitStack() as stack:
        # Listening before recovery lets writers wait in the backlog, however long that takes.
        sock = stack.enter_context(bind(config.listen.socket, config.listen.socket_mode))
        spool = stack.enter_context(contextlib.closing(Spool(config.spool.path, config.spool.max_size, disk)))
        async with open_streams(config, spool, disk) as streams:
            metrics_url = stack.enter_context(streams.shared.metrics.serve(config.metrics.listen))

            def report() -> Report:
                return Report(
                    version=release,
                    pid=os.getpid(),
                    uptime=monotonic() - started,
                    socket=config.listen.socket,
                    metrics=metrics_url,
                    spool=spool.path,
                    spool_bytes=streams.shared.room.used,
                    spool_max_size=config.spool.max_size,
                    streams=[stream.report() for _, stream in sorted(streams.by_name.items())],
                )

            on_ready(report)
            shutdown = Shutdown()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(owner, shutdown)
                await Listener(sock, streams, report).serve(shutdown.begun)
                with shutdown.drain:
                    await streams.drain()
                tasks.cancel_scope.cancel()
    return streams.unpublished()


def check_outputs(config: Config) -> None:
    for name in config.streams:
        check_output(config.output_for(name))
    check_output(config.output)


def allow_more_files() -> None:
    """Each connection and each busy stream takes descriptors, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
