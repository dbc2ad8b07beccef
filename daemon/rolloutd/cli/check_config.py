"""`rolloutd check-config`."""

import click

from rolloutd.config import describe, load


@click.command("check-config")
@click.argument("file", type=click.Path(readable=False))
def command(file: str) -> None:
    """Check a configuration file and print the effective settings.

    Defaults are filled in, paths are made absolute and secrets are masked. Nothing is created or contacted.
    """
    click.echo(describe(load(file)), nl=False)
