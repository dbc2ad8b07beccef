"""`rolloutd check-config`."""

import click

from rolloutd.config import describe, load


@click.command("check-config")
@click.argument("file", type=click.Path(readable=False))
@click.option("--quiet", "-q", is_flag=True, help="Print nothing if the file is good.")
def command(file: str, quiet: bool) -> None:
    """Check a configuration file and print the effective settings.

    Defaults are filled in, paths are made absolute and secrets are masked. Nothing is created or contacted.
    """
    config = load(file)
    if not quiet:
        click.echo(describe(config), nl=False)
