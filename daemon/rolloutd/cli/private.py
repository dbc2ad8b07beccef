"""The process that a writer launches for `output=`. It is no verb, since only writers run it.

Its request comes on standard input, which keeps credentials off the command line. It tells the writers everything
through its log, in which a critical line means that it could not start.
"""

import json
import logging
import os
import signal
import sys
from typing import Any

from rolloutd.cli.logs import hide, log_to_stderr
from rolloutd.errors import Error
from rolloutd.leases import LeaseFolder
from rolloutd.redaction import find_secrets

logger = logging.getLogger("rolloutd.private")

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main() -> None:
    request = json.load(sys.stdin.buffer)
    folder = LeaseFolder(request["folder"])
    log = os.open(folder.log, os.O_WRONLY | os.O_APPEND)
    if os.fork():
        os._exit(0)
    os.dup2(log, sys.stderr.fileno())
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    hide(find_secrets(request["path"], request["storage_options"]))
    log_to_stderr(logging.WARNING, "json")
    # A refusal is raised in the writer that it concerns, and all writers repeat this log.
    logging.getLogger("rolloutd.server.intake.refusals").setLevel(logging.ERROR)
    status = _serve(folder, request["path"], request["storage_options"])
    # The last writer waits for this process, which has nothing left that needs Python's slow shutdown.
    os._exit(status)


def _serve(folder: LeaseFolder, path: str, storage_options: dict[str, Any]) -> int:
    level = logging.CRITICAL
    try:
        import anyio

        from rolloutd.server import daemon, leased

        async def stop_on_signals(running: daemon.Daemon) -> None:
            nonlocal level
            level = logging.ERROR
            with anyio.open_signal_receiver(*_STOP_SIGNALS) as signals:
                async for _ in signals:
                    running.stop()

        daemon.take_over_process()
        anyio.run(leased.serve, folder, path, storage_options, stop_on_signals)
    except Exception as error:
        logger.log(level, "%s", error, exc_info=not isinstance(error, Error))
        return 1
    return 0


if __name__ == "__main__":
    main()
