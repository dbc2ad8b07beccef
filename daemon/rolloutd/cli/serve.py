"""`rolloutd serve`."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial

import anyio
import click

from rolloutd.cli import logs, options
from rolloutd.config import Config, redact_url, secrets_in
from rolloutd.errors import ConfigError, Error
from rolloutd.server.service.private_tmp import refuse_private_tmp
from rolloutd.server.service.reload_socket import ReloadSocket

logger = logging.getLogger(__name__)


@click.command("serve")
@options.loader()
def command(load: Callable[[], Config]) -> None:
    """Run the daemon.

    SIGTERM or Ctrl-C stops intake, publishes the open files and exits. A second one stops waiting for that:
    what is left stays in the spool for the next start. SIGHUP reloads the settings.
    """
    # Until the daemon can reload, a request for that must not end it.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    asked = (click.get_current_context().params["log_format"] or "").lower()
    form = logs.log_to_stderr(logging.INFO, asked if asked in ("text", "journal", "json") else "auto")
    load = partial(_load_checked, load)
    try:
        config = load()
        form = _set_up_log(config)
        anyio.run(_serve, config, load)
    except Error as error:
        if form == "text":
            raise
        logger.critical("%s", error)
        sys.exit(os.EX_CONFIG if isinstance(error, ConfigError) else 1)
    except Exception:
        logger.critical("stopped on an unexpected error; what was acknowledged is in the spool", exc_info=True)
        sys.exit(1)


def _load_checked(load: Callable[[], Config]) -> Config:
    config = load()
    refuse_private_tmp(config)
    return config


def _set_up_log(config: Config) -> str:
    logs.hide(secrets_in(config))
    return logs.log_to_stderr(config.log.level.upper(), config.log.format)


async def _serve(config: Config, load: Callable[[], Config]) -> None:
    # Signals are caught from here on, so that one during the imports or the recovery is not lost.
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        from rolloutd.server.daemon import Daemon, serve, take_over_process
        from rolloutd.server.service import systemd

        def update_log(daemon: Daemon) -> None:
            logs.hide(daemon.shared.guard.secrets)
            _set_up_log(daemon.shared.config)

        async def reload(daemon: Daemon, lock: anyio.Lock) -> str | None:
            async with lock:
                if daemon.stopping.is_set():
                    return "it is stopping"
                return await daemon.reload(load, partial(update_log, daemon))

        async def supervise(daemon: Daemon) -> None:
            update_log(daemon)
            report, lock = daemon.report(), anyio.Lock()
            logger.info(
                "rolloutd %s is listening on %s (output %s, spool %s, metrics %s)",
                *(report.version, " and ".join(filter(None, (report.socket, report.tcp)))),
                *(redact_url(config.output.path), report.spool, report.metrics or "off"),
            )
            async with anyio.create_task_group() as reloads:
                reloads.start_soon(requests.serve, partial(reload, daemon, lock))
                async for signum in signals:
                    is_stopping = daemon.stopping.is_set()
                    if signum != signal.SIGHUP:
                        logger.info("stopping now" if is_stopping else "stopping: publishing the open files")
                        daemon.stop()
                    elif not is_stopping:
                        reloads.start_soon(reload, daemon, lock)

        take_over_process()
        inherited = systemd.inherited_socket()
        with closing(ReloadSocket()) as requests:
            await serve(config, supervise, inherited, systemd.Notifier.from_environment())
        logger.info("stopped")
