"""`rolloutd run`."""

import logging
import os
import queue
import shutil
import signal
import sys
import tempfile
import threading

import anyio
import anyio.to_thread
import click
from msgspec.structs import replace

from rolloutd import addresses
from rolloutd.cli import options
from rolloutd.cli.logs import hide, log_to_stderr
from rolloutd.cli.words import counted
from rolloutd.config import Config, Listen, secrets_in

logger = logging.getLogger(__name__)

_STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
# Schedulers send the last two to ask for a checkpoint.
_FORWARDED = {*_STOPPING, signal.SIGUSR1, signal.SIGUSR2}
# The `si_code` of a signal from the terminal, which the command gets by itself while it is in our process group.
_SI_KERNEL = 0x80
_CANNOT_EXECUTE, _NOT_FOUND = 126, 127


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
        sys.exit(_CANNOT_EXECUTE if exists else _NOT_FOUND)
    hide(secrets_in(config))
    log_to_stderr(logging.WARNING, "text", "rolloutd:")
    # Where our parent ignores it, the kernel would discard the command's status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Before NumPy starts its threads, which inherit the mask, so that every signal waits for `_Command`.
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
    sys.exit(anyio.run(_run, config, _Command(argv)))


class _Command:
    """The command, watched by a thread that takes all our signals."""

    def __init__(self, argv: tuple[str, ...]) -> None:
        self.status = _CANNOT_EXECUTE
        self._argv = argv
        self._events: queue.SimpleQueue[None] = queue.SimpleQueue()

    async def next_event(self) -> None:
        """The first is the command's end, and each later one a request to stop."""
        try:
            await anyio.to_thread.run_sync(self._events.get, abandon_on_cancel=True)
        except anyio.get_cancelled_exc_class():
            self._events.put(None)  # frees the abandoned thread, which Python would wait for at exit
            raise

    def start(self, address: str) -> None:
        # A Ctrl-C while the daemon was starting had no command to reach.
        if early := [s for s in signal.sigpending() & _STOPPING if signal.getsignal(s) != signal.SIG_IGN]:
            self.status = 128 + min(early)
            self._events.put(None)
            return
        environment = os.environ | {addresses.ENVIRONMENT_VARIABLE: address}
        try:
            pid = os.posix_spawnp(
                self._argv[0],
                self._argv,
                environment,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except OSError as error:
            logger.error("cannot run %r: %s", self._argv[0], error.strerror)
            self._events.put(None)
        else:
            threading.Thread(target=self._watch, args=[pid], daemon=True).start()

    def _watch(self, pid: int) -> None:
        while (ended := os.waitpid(pid, os.WNOHANG))[0] != pid:
            received = signal.sigwaitinfo({*_FORWARDED, signal.SIGCHLD})
            is_keyboard = received.si_code == _SI_KERNEL and received.si_signo != signal.SIGHUP
            has_it_too = is_keyboard and os.getpgid(pid) == os.getpgrp()
            if received.si_signo != signal.SIGCHLD and not has_it_too:
                os.kill(pid, received.si_signo)
        code = os.waitstatus_to_exitcode(ended[1])
        self.status = code if code >= 0 else 128 - code
        # A signal that ended the command must not also cut the publishing short.
        while signal.sigtimedwait(_STOPPING, 0):
            continue
        while True:
            self._events.put(None)
            signal.sigwaitinfo({signal.SIGINT, signal.SIGQUIT})


async def _run(config: Config, child: _Command) -> int:
    from rolloutd.server import daemon, private

    ended, impatient = anyio.Event(), anyio.CancelScope()
    served: list[daemon.Daemon] = []

    async def watch(running: daemon.Daemon) -> None:
        await child.next_event()
        ended.set()
        await child.next_event()
        running.drain.cancel()
        impatient.cancel()

    async def own(running: daemon.Daemon) -> None:
        served.append(running)
        child.start(running.report().socket)
        daemon.take_over_process()  # only now, since the command would inherit it
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch, running)
            with impatient:
                if recovered := (await private.drain_abandoned(config))[0]:
                    click.echo(
                        f"rolloutd: published {counted(recovered, 'sample')} that a killed run had left", err=True
                    )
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
            click.echo(f"rolloutd: {samples} in {files} at {stream.output}", err=True)
    return child.status or (os.EX_TEMPFAIL if left else 0)


def _socket_folder() -> tempfile.TemporaryDirectory[str]:
    """Private to this user, and with a short path, which a scheduler's $TMPDIR often is not."""
    is_short = len(os.fsencode(tempfile.gettempdir())) < addresses.MAX_SOCKET_PATH - 40
    return tempfile.TemporaryDirectory(prefix="rolloutd-", dir=None if is_short else "/tmp")
