"""`rolloutd publish`."""

import click

from rolloutd import addresses
from rolloutd.cli import options
from rolloutd.client.control import ask
from rolloutd.protocol.messages import Done, Publish


@click.command("publish")
@click.argument("stream", required=False)
@options.address
@options.duration("--timeout", "5m", "How long to wait.")
def command(stream: str | None, address: str | None, timeout: float) -> None:
    """Cut the open files of one stream, or of all, and wait until they are visible."""
    ask(addresses.candidates(address), Publish(stream), Done, timeout)
    click.echo("Everything acknowledged so far is published.")
