"""`rolloutd drain`."""

import logging
import os
import sys

import anyio
import click

from rolloutd.cli import options
from rolloutd.cli.logs import hide, log_to_stderr
from rolloutd.cli.printing import counted
from rolloutd.config import Config, secrets_in
from rolloutd.errors import InUseError, SpoolError
from rolloutd.spool.folder import is_spool, reserve
from rolloutd.spool.lock import OwnerInDoubtError

logger = logging.getLogger(__name__)


@click.command("drain")
@options.settings("socket", "metrics")
@click.option(
    "--host",
    "gone_hosts",
    metavar="NAME",
    multiple=True,
    help="Also take the spools of this host, on which no rolloutd is running any more. It can be repeated.",
)
def command(config: Config, gone_hosts: tuple[str, ...]) -> None:
    """Publish what stopped daemons left in the spool.

    That is the spool of `serve` and those of killed `run`s. Spools in use are left alone, and so are those of
    other hosts, unless --host names them. The status is 75 if samples could not be published.
    """
    hide(secrets_in(config))
    log_to_stderr(logging.INFO, config.log.format)
    published, left = anyio.run(_drain, config, gone_hosts)
    if published or left:
        click.echo(f"Published {counted(published, 'sample')}.")
    else:
        click.echo(f"Nothing to publish in {config.spool.path}.")
    if left:
        click.echo("Some samples stay in the spool; the lines above say why.", err=True)
        sys.exit(os.EX_TEMPFAIL)


async def _drain(config: Config, gone_hosts: tuple[str, ...]) -> tuple[int, int]:
    from rolloutd.server.private import drain_abandoned

    published, left = await drain_abandoned(config, gone_hosts)
    done, rest = await _drain_served(config, gone_hosts)
    return published + done, left + rest


async def _drain_served(config: Config, gone_hosts: tuple[str, ...]) -> tuple[int, int]:
    """Drain the spool of `serve`, which is the folder itself."""
    from rolloutd.server.streams import drain_spool

    path = config.spool.path
    # A daemon that was killed as it made its spool has left only its record, which --host must be able to clear.
    if not is_spool(path) and not (gone_hosts and await anyio.Path(path).is_dir()):
        return 0, 0
    try:
        with reserve(path, gone_hosts):
            return await drain_spool(config)
    except OwnerInDoubtError as error:
        logger.warning("%s", error)
    except InUseError:
        click.echo(f"A daemon is serving {path}; `rolloutd publish` cuts its open files.", err=True)
    except OSError as error:
        raise SpoolError(f"cannot drain the spool {path}: {error}; make room or give access there") from error
    return 0, 0
