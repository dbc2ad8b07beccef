"""`rolloutd publish`."""

import click

from rolloutd import addresses
from rolloutd.cli import options
from rolloutd.config import parse_duration
from rolloutd.config.units import RuleError


def _seconds(context: click.Context, parameter: click.Parameter, text: str) -> float:
    try:
        return parse_duration(text)
    except RuleError as error:
        raise click.BadParameter(str(error)) from None


@click.command("publish")
@click.argument("stream", required=False)
@options.address
@click.option("--timeout", default="5m", show_default=True, metavar="TIME", callback=_seconds, help="How long to wait.")
def command(stream: str | None, address: str | None, timeout: float) -> None:
    """Cut the open files of one stream, or of all, and wait until they are visible."""
    from rolloutd.client.control import ask
    from rolloutd.protocol.messages import Done, Publish

    ask(addresses.candidates(address), Publish(stream), Done, timeout)
    click.echo("Everything acknowledged so far is published.")
