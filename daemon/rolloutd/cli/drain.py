"""`rolloutd drain`."""

import logging
import os
import sys

import anyio
import click

from rolloutd.cli import options
from rolloutd.cli.logs import hide, log_to_stderr
from rolloutd.cli.words import counted
from rolloutd.config import Config, secrets_in
from rolloutd.errors import InUseError


@click.command("drain")
@options.settings("socket", "metrics")
def command(config: Config) -> None:
    """Publish what stopped daemons left in the spool.

    That is the spool of `serve` and those of killed `run`s. Spools in use are left alone. The status is 75 if
    samples could not be published.
    """
    hide(secrets_in(config))
    log_to_stderr(logging.INFO, config.log.format)
    published, left = anyio.run(_drain, config)
    if published or left:
        click.echo(f"Published {counted(published, 'sample')}.")
    else:
        click.echo(f"Nothing to publish in {config.spool.path}.")
    if left:
        click.echo("Some samples stay in the spool; the lines above say why.", err=True)
        sys.exit(os.EX_TEMPFAIL)


async def _drain(config: Config) -> tuple[int, int]:
    from rolloutd.server.private import drain_abandoned
    from rolloutd.server.streams import drain_spool

    published, left = await drain_abandoned(config)
    try:
        done, rest = await drain_spool(config)
    except InUseError:
        click.echo(f"A daemon is serving {config.spool.path}; `rolloutd publish` cuts its open files.", err=True)
        return published, left
    return published + done, left + rest
