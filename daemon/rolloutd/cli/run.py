"""`rolloutd run`."""

import logging
import os
import shutil
import sys
import tempfile

import anyio
import click
from msgspec.structs import replace

from rolloutd import addresses
from rolloutd.cli import options
from rolloutd.cli.job import CANNOT_EXECUTE, NOT_FOUND, WatchedCommand, block_signals
from rolloutd.cli.logs import hide, log_to_stderr
from rolloutd.cli.printing import counted
from rolloutd.config import Config, Listen, secrets_in


@click.command("run", context_settings={"allow_interspersed_args": False})
@options.settings("socket", metrics="off")
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
def command(config: Config, argv: tuple[str, ...]) -> None:
    """Run a command with a private daemon.

    The command finds the daemon through $ROLLOUTD_ADDRESS and gets our signals. When it ends, everything is
    published, and its status is ours; or 75, if it succeeded and samples had to stay in the spool.
    Metrics are off unless --metrics is given.
    """
    if shutil.which(argv[0]) is None:
        exists = os.sep in argv[0] and os.path.exists(argv[0])
        click.echo(f"Error: cannot run {argv[0]!r}: {'it is not executable' if exists else 'not found'}", err=True)
        sys.exit(CANNOT_EXECUTE if exists else NOT_FOUND)
    hide(secrets_in(config))
    log_to_stderr(logging.WARNING, "text", "rolloutd:")
    block_signals()  # before NumPy starts its threads, which inherit the mask
    status = anyio.run(_run, config, WatchedCommand(argv))
    _say("")  # A log line that is stuck in the buffer would make Python exit with 120.
    sys.exit(status)


def _say(text: str) -> None:
    """Write to standard error. A terminal or pipe that has closed must not cost the command its status."""
    try:
        click.echo(text, err=True, nl=bool(text))
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


async def _run(config: Config, job: WatchedCommand) -> int:
    from rolloutd.server import daemon, private

    ended, impatient = anyio.Event(), anyio.CancelScope()
    served: list[daemon.Daemon] = []

    async def watch(running: daemon.Daemon) -> None:
        await job.next_event()
        ended.set()
        await job.next_event()
        running.drain.cancel()
        impatient.cancel()

    async def own(running: daemon.Daemon) -> None:
        served.append(running)
        job.start(running.report().socket)
        daemon.take_over_process()  # only now, since the command would inherit it
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch, running)
            with impatient:
                if recovered := (await private.drain_abandoned(config))[0]:
                    _say(f"rolloutd: published {counted(recovered, 'sample')} that a killed run had left")
            await ended.wait()
            running.stop()

    daemon.check_outputs(config)  # before there is a spool to leave behind
    with private.new_spool(config) as own_config, _socket_folder() as folder:
        listen = Listen(socket=os.path.join(folder, "rolloutd.sock"), socket_mode=0o600)
        left = await daemon.serve(replace(own_config, listen=listen), own)
        if not left:
            private.delete_spool(own_config)
    for stream in served[0].report().streams:
        if stream.published_samples:
            samples, files = counted(stream.published_samples, "sample"), counted(stream.published_files, "file")
            _say(f"rolloutd: {samples} in {files} at {stream.output}")
    return job.status or (os.EX_TEMPFAIL if left else 0)


def _socket_folder() -> tempfile.TemporaryDirectory[str]:
    """Make a folder that is private to this user and has a short path, which a scheduler's $TMPDIR often lacks."""
    is_short = len(os.fsencode(tempfile.gettempdir())) < addresses.MAX_SOCKET_PATH - 40
    return tempfile.TemporaryDirectory(prefix="rolloutd-", dir=None if is_short else "/tmp")
