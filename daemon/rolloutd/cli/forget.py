"""`rolloutd forget`."""

import click

from rolloutd import addresses, names
from rolloutd.cli import options

_TIMEOUT = 60.0


@click.command("forget")
@click.argument("stream")
@options.address
def command(stream: str, address: str | None) -> None:
    """Free a stream's name for other columns.

    Its writers must be gone, its samples published, and its folder moved or emptied. No data is deleted.
    """
    from rolloutd.client.control import ask
    from rolloutd.protocol.messages import Done, Forget

    ask(addresses.candidates(address), Forget(names.check_stream(stream)), Done, _TIMEOUT)
    click.echo(f"Forgot {stream}. Its next first batch fixes its columns anew.")
