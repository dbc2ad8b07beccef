"""The daemon's life: lock, listen, recover, serve, reload, drain."""

import contextlib
import os
import resource
import socket
from collections.abc import Callable, Coroutine
from functools import partial
from importlib.metadata import version
from logging import getLogger
from time import monotonic
from typing import Any

import anyio

from rolloutd.columns.arrow import prefer_jemalloc
from rolloutd.config import Config, reloaded
from rolloutd.disk import Disk
from rolloutd.errors import ConfigError, Error
from rolloutd.output.opening import check_output
from rolloutd.protocol.messages import Report
from rolloutd.server.intake.access import Guard
from rolloutd.server.intake.listener import Listener
from rolloutd.server.intake.sockets import bind, bind_tcp
from rolloutd.server.observe.endpoint import serve_http
from rolloutd.server.service.private_tmp import find_private_tmp
from rolloutd.server.service.systemd import Notifier
from rolloutd.server.shared import DaemonContext, in_thread
from rolloutd.server.streams import Streams, open_streams
from rolloutd.server.waiting import background_tasks
from rolloutd.spool.folder import Spool

logger = getLogger(__name__)

# It is less than the units allow, so that the daemon counts a reload as failed before systemd gives up on it.
_RELOAD_SECONDS = 60.0


class Daemon:
    """A daemon that has recovered, as its owner sees it. Cancelling `drain` gives up on publishing at the end."""

    def __init__(
        self, streams: Streams, notifier: Notifier, path: str, tcp: str | None, metrics: str | None, started: float
    ) -> None:
        self.shared = streams.shared
        self.stopping = anyio.Event()
        self.drain = anyio.CancelScope()
        self._streams = streams
        self._notifier = notifier
        self._places = path, tcp, metrics
        self._started = started
        self._version = version("rolloutd")

    def stop(self) -> None:
        """The first call ends intake and starts the drain. The second gives up on the drain."""
        if self.stopping.is_set():
            self.drain.cancel()
            return
        self.shared.health.phase = "stopping"
        self._notifier.stopping()
        self.stopping.set()

    def report(self) -> Report:
        shared, (path, tcp, metrics) = self.shared, self._places
        return Report(
            version=self._version,
            pid=os.getpid(),
            uptime=monotonic() - self._started,
            socket=path,
            tcp=tcp,
            metrics=metrics,
            spool=shared.spool.path,
            spool_bytes=shared.quota.used,
            spool_max_size=shared.config.spool.max_size,
            streams=self._streams.reports(),
            disk_free=max(shared.quota.disk_free, 0),
            disk_size=shared.quota.disk_size,
        )

    async def reload(self, load: Callable[[], Config], on_change: Callable[[], None]) -> str | None:
        """Apply the reloadable settings from `load`, or apply none and return the reason. Calls must not overlap."""
        shared, failure = self.shared, None
        self._notifier.reloading()
        try:
            with anyio.move_on_after(_RELOAD_SECONDS) as waiting:
                config, guard, pending = await in_thread(shared.lookups, partial(self._prepare, load), abandon=True)
            if waiting.cancelled_caught:
                raise ConfigError(
                    f"the settings were not read within {_RELOAD_SECONDS:.0f} s; look for a hung mount in their paths"
                )
        except Exception as error:  # a new path imports its driver, which may raise anything
            is_bug = not isinstance(error, Error | OSError)
            logger.error("cannot reload, and goes on with the settings as they were: %s", error, exc_info=is_bug)
            shared.metrics.last_reload_successful.set(0)
            status = "serving; the last reload failed"
            # A library's error may repeat a secret, and only the log masks those.
            failure = str(error) if isinstance(error, Error) else "its log has the cause"
        else:
            shared.config, shared.guard = config, guard
            for stream in self._streams.by_name.values():
                stream.reconfigure()
            on_change()
            shared.metrics.last_reload_successful.set(1)
            if pending:
                logger.warning("these changed settings need a restart: %s", ", ".join(pending))
            logger.info("reloaded the settings")
            status = f"serving; a restart is needed for {', '.join(pending)}" if pending else "serving"
        if not self.stopping.is_set():
            self._notifier.ready(status)
        return failure

    def _prepare(self, load: Callable[[], Config]) -> tuple[Config, Guard, list[str]]:
        config, pending = reloaded(self.shared.config, load())
        check_outputs(config)
        return config, Guard.load(config.listen), pending


async def serve(
    config: Config,
    owner: Callable[[Daemon], Coroutine[Any, Any, None]],
    inherited: socket.socket | None = None,
    notifier: Notifier | None = None,
) -> int:
    """Serve until `owner`, a task that starts after the recovery, stops the daemon. Returns the rows left."""
    check_outputs(config)
    # `rolloutd serve` has refused these. The service around a `rolloutd run` may copy the files away in time.
    for problem in find_private_tmp(config):
        logger.warning("%s", problem)
    started, listen, notifier = monotonic(), config.listen, notifier or Notifier()
    guard, disk = Guard.load(listen), Disk()
    with contextlib.ExitStack() as stack:
        # Listening before recovery lets writers wait in the backlog, however long that takes.
        sockets = [stack.enter_context(inherited or bind(listen.socket, listen.socket_mode))]
        spool = stack.enter_context(contextlib.closing(Spool(config.spool.path, disk)))
        tcp = None
        if listen.tcp:
            sockets.append(stack.enter_context(bind_tcp(listen.tcp)))
            tcp = f"tcp://{listen.tcp.rpartition(':')[0]}:{sockets[-1].getsockname()[1]}"
        shared = DaemonContext(config, spool, disk, guard)
        metrics = stack.enter_context(serve_http(config.metrics.listen, shared.metrics.registry, shared.health))
        async with background_tasks() as notifying:
            notifying.start_soon(notifier.feed_watchdog, shared)
            notifying.start_soon(notifier.extend, shared, "recovering")
            async with open_streams(shared) as streams, background_tasks() as tasks:
                daemon = Daemon(streams, notifier, sockets[0].getsockname(), tcp, metrics, started)
                listener = Listener(sockets, streams, daemon.report)
                shared.health.phase = "serving"
                notifier.ready()
                tasks.start_soon(owner, daemon)
                await listener.serve(daemon.stopping)
                tasks.start_soon(notifier.extend, shared, "stopping")
                with daemon.drain:
                    await streams.drain()
    return streams.unpublished()


def check_outputs(config: Config) -> None:
    for output in config.outputs():
        check_output(output)


def take_over_process() -> None:
    """Change the process-wide settings: Arrow's allocator and the limit on open files."""
    prefer_jemalloc()
    # Each connection and each busy stream takes descriptors, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
