"""`rolloutd forget`."""

from contextlib import closing

import anyio
import click

from rolloutd import addresses, names
from rolloutd.cli import options
from rolloutd.client.control import NoDaemonError, ask
from rolloutd.config import Config
from rolloutd.disk import Disk
from rolloutd.errors import InUseError, RefusedError
from rolloutd.protocol.messages import Done, Forget
from rolloutd.spool.folder import Spool, is_spool
from rolloutd.spool.lock import OwnerInDoubtError

_TIMEOUT = 60.0
_SPOOL_FLAGS = ("config", "spool", "output")


@click.command("forget")
@click.argument("stream")
@options.address
@options.settings(only=("spool", "output"))
def command(config: Config, stream: str, address: str | None) -> None:
    """Free a stream's name for other columns.

    Its writers must be gone, its samples published, and its folder moved or emptied. No data is deleted.

    This asks the running daemon, and with none it changes ./.rolloutd itself. For a stopped daemon with other
    paths, give the --config, --spool and --output that it had.
    """
    names.check_stream(stream)
    flags = click.get_current_context().params
    names_a_spool = any(flags[flag] is not None for flag in _SPOOL_FLAGS)
    if address is not None and names_a_spool:
        raise click.UsageError(
            "--address is for a running daemon, and --config, --spool and --output for a stopped one"
        )
    if names_a_spool:
        _in_spool(config, stream)
    else:
        try:
            ask(addresses.candidates(address), Forget(stream), Done, _TIMEOUT)
        except NoDaemonError:
            if address is not None:
                raise
            _in_spool(config, stream)
    click.echo(f"Forgot {stream}. Its next first batch fixes its columns anew.")


def _in_spool(config: Config, stream: str) -> None:
    try:
        was_known = anyio.run(_forget_stopped, config, stream)
    except OwnerInDoubtError:
        raise
    except InUseError as error:
        raise InUseError(
            f"a daemon is using the spool {config.spool.path}; ask it with `rolloutd forget {stream} --address SOCKET`"
        ) from error
    if not was_known:
        raise RefusedError(
            f"no spool at {config.spool.path} remembers a stream {stream!r}; name the daemon with --address, or its "
            "spool with --config or --spool. After `rolloutd run`, moving the stream's folder away is enough"
        )


class _NarrowSpool(Spool):
    """A spool that lists one stream. Recovering the others would publish their rows, perhaps to the wrong output."""

    only: str | None = None

    def streams(self) -> list[str]:
        return [name for name in super().streams() if self.only in (None, name)]


async def _forget_stopped(config: Config, stream: str) -> bool:
    """False if the spool does not remember the stream."""
    from rolloutd.server.shared import DaemonContext
    from rolloutd.server.streams import open_streams

    if not is_spool(config.spool.path):
        return False
    disk = Disk()
    with closing(_NarrowSpool(config.spool.path, disk)) as spool:
        spool.only = stream
        if not spool.streams():
            return False
        async with open_streams(DaemonContext(config, spool, disk)) as streams:
            if rows := streams.unpublished():
                raise RefusedError(
                    f"stream {stream!r} has {rows} rows that are not published yet; "
                    "run `rolloutd drain`, and then move its folder away"
                )
            await streams.forget(stream)
    return True
