"""`rolloutd publish`."""

import click

from rolloutd import addresses
from rolloutd.cli import options
from rolloutd.config import parse_duration


@click.command("publish")
@click.argument("stream", required=False)
@options.address
@click.option("--timeout", default="5m", show_default=True, metavar="TIME", help="How long to wait.")
def command(stream: str | None, address: str | None, timeout: str) -> None:
    """Cut the open files of one stream, or of all, and wait until they are visible."""
    from rolloutd.client.control import ask
    from rolloutd.protocol.messages import Done, Publish

    ask(addresses.candidates(address), Publish(stream), Done, parse_duration(timeout))
    click.echo("Everything acknowledged so far is published.")
