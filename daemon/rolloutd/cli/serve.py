"""`rolloutd serve`."""

import logging
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

import anyio
import click

from rolloutd.cli import options
from rolloutd.cli.logs import log_to_stderr
from rolloutd.config import Config, redact_url

if TYPE_CHECKING:
    from rolloutd.protocol.messages import Report

logger = logging.getLogger(__name__)


@click.command("serve")
@options.settings()
def command(config: Config) -> None:
    """Run the daemon.

    SIGTERM or Ctrl-C stops intake, publishes the open files and exits. A second one stops waiting for that:
    what is left stays in the spool for the next start.
    """
    log_to_stderr(logging.INFO)
    anyio.run(_serve, config)


async def _serve(config: Config) -> None:
    # Under `nohup`, the end of the terminal is no reason to stop.
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    # From here on, so that a signal during the imports or the recovery is not lost.
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, *hangup) as signals:
        from rolloutd.server import daemon

        def ready(status: "Callable[[], Report]") -> None:
            report = status()
            logger.info(
                "rolloutd %s is listening on %s (output %s, spool %s, metrics %s)",
                *(
                    report.version,
                    report.socket,
                    redact_url(config.output.path),
                    report.spool,
                    report.metrics or "off",
                ),
            )

        async def watch(shutdown: daemon.Shutdown) -> None:
            async for _ in signals:
                logger.info("stopping now" if shutdown.begun.is_set() else "stopping: publishing the open files")
                shutdown.advance()

        daemon.allow_more_files()
        await daemon.serve(config, ready, watch)
        logger.info("stopped")
