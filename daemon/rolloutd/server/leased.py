"""The life of the private daemon behind `output=`: it serves for as long as any writer holds a lease."""

import concurrent.futures
import contextlib
import fcntl
import hashlib
import os
from collections.abc import Callable, Coroutine
from functools import partial
from logging import getLogger
from typing import Any

import anyio
from msgspec.structs import replace

from rolloutd.config import Config, Listen, Output, load, redact_url
from rolloutd.config.rules import output_path
from rolloutd.disk import Disk
from rolloutd.errors import ConfigError, StoreError
from rolloutd.leases import LeaseFolder, try_lock
from rolloutd.output.opening import open_store
from rolloutd.output.threads import detach
from rolloutd.server import daemon, private
from rolloutd.server.declaring import SURVEY_SECONDS
from rolloutd.server.shared import in_thread
from rolloutd.units import RuleError

logger = getLogger(__name__)


async def serve(
    folder: LeaseFolder,
    path: str,
    storage_options: dict[str, Any],
    owner: Callable[[daemon.Daemon], Coroutine[Any, Any, None]],
) -> None:
    """Serve until the last writer has gone, or until `owner` stops the daemon."""
    leases = folder.open()

    async def own(running: daemon.Daemon) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(owner, running)
            await private.drain_abandoned(config)
            await in_thread(anyio.CapacityLimiter(1), partial(fcntl.flock, leases, fcntl.LOCK_EX), abandon=True)
            if not running.stopping.is_set():
                running.stop()

    config = _settings(folder, path, storage_options)
    earlier = _earlier_spool(folder)
    daemon.check_outputs(config)  # before there is a spool to leave behind
    if "://" in path and not earlier:
        _try_store(config.output)
    with private.new_spool(config, resume=earlier) as own_config:
        if own_config.spool.path != earlier:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(folder.spool_link)
            os.symlink(own_config.spool.path, folder.spool_link)
        left = await daemon.serve(own_config, own)
        # Only the spool can tell a writer that is still there which of its batches are stored.
        if left or not try_lock(leases, fcntl.LOCK_EX):
            return
        private.delete_spool(own_config)
    private.remove_if_empty(config)
    folder.remove(leases)


def _earlier_spool(folder: LeaseFolder) -> str | None:
    return os.readlink(folder.spool_link) if os.path.isdir(folder.spool_link) else None


def _settings(folder: LeaseFolder, path: str, storage_options: dict[str, Any]) -> Config:
    try:
        path = output_path(path)
    except RuleError as error:
        raise ConfigError(f"output {error.rule}; got {redact_url(path)!r}") from None
    config = load(None, {"output.path": path, "spool.path": _spool_folder(path), "metrics.listen": "off"})
    # Settings lose the spaces around them, and a folder's name may end in one.
    output = replace(config.output, path=path, storage_options=storage_options)
    return replace(config, output=output, listen=Listen(socket=folder.socket, socket_mode=0o600))


def _spool_folder(output: str) -> str:
    """It depends on the user and the output alone, so that the next use finds what a crash has left."""
    if "://" not in output:
        return os.path.join(output, f".rolloutd-{os.geteuid()}")
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.path.join(state, "rolloutd", hashlib.sha256(redact_url(output).encode()).hexdigest()[:16])


def _try_store(output: Output) -> None:
    """Tell of a wrong bucket or key now, and not after a long run. It may also be an outage, which stops no run."""
    store = open_store(output.path, output.storage_options, output.timeout, "", Disk())
    look = detach(partial(store.list, f"{output.path}/.look"))
    try:
        look.result(SURVEY_SECONDS)
    except concurrent.futures.TimeoutError:
        logger.warning("%s does not answer; samples wait in the spool until it does", redact_url(output.path))
    except StoreError as error:
        if isinstance(error.__context__, TypeError):
            raise ConfigError(f"the store's driver does not take these storage_options: {error}") from None
        logger.warning("%s; samples wait in the spool until that is mended", error)
