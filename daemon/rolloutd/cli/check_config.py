"""`rolloutd check-config`."""

import os
import signal

import click

from rolloutd.cli.printing import warn
from rolloutd.config import describe, load
from rolloutd.errors import ConfigError, UnavailableError
from rolloutd.server.service.private_tmp import refuse_private_tmp
from rolloutd.server.service.reload_socket import request_reload


@click.command("check-config")
@click.argument("file", type=click.Path(readable=False))
@click.option("--quiet", "-q", is_flag=True, help="Print nothing if the file is good.")
@click.option(
    "--reload",
    "pid",
    type=click.IntRange(1, 2**31 - 1),
    metavar="PID",
    help="Have the daemon with this process id reload its file, and fail if it refuses.",
)
def command(file: str, quiet: bool, pid: int | None) -> None:
    """Check a configuration file and print the effective settings.

    Defaults are filled in, paths are made absolute and secrets are masked. Nothing is created, and without --reload
    nothing is contacted.
    """
    # The daemon comes first, so that its metrics count a bad file too.
    has_reloaded = pid is not None and _reload(pid)
    try:
        config = load(file)
        refuse_private_tmp(config)
    except ConfigError as error:
        if not has_reloaded:
            raise
        # The unit or its variables have changed since the daemon started.
        warn(f"the daemon has reloaded, but a new start would fail: {error}")
        return
    if not quiet:
        click.echo(describe(config), nl=False)


def _reload(pid: int) -> bool:
    """Whether the daemon has confirmed the reload. One of an earlier release can only be sent the signal."""
    if request_reload(pid):
        return True
    try:
        os.kill(pid, signal.SIGHUP)
    except OSError as error:
        raise UnavailableError(f"cannot signal process {pid}: {error.strerror}; give the daemon's process id") from None
    warn(f"process {pid} was sent SIGHUP, and only its log says whether it has reloaded.")
    return False
