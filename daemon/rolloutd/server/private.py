"""Each private daemon has its own spool. They lie side by side, so a later daemon can drain a killed one's."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Collection, Iterator
from logging import getLogger
from typing import Any

import anyio.to_thread
import msgspec
from msgspec.structs import replace

from rolloutd.config import Config, Output
from rolloutd.disk import Disk
from rolloutd.errors import Error, InUseError, SpoolError
from rolloutd.server.streams import drain_spool
from rolloutd.spool.folder import OUTPUT_SETTINGS, Spool, is_reserved, remove_remains, reserve
from rolloutd.spool.lock import OwnerInDoubtError, describe_hosts, drain_command

logger = getLogger(__name__)

_RUNS = "runs"
_ATTEMPTS = 10


class _Settings(msgspec.Struct):
    """Where a private daemon's rows were meant to go. Credentials are not written down."""

    output: Output
    streams: dict[str, dict[str, Any]]


@contextlib.contextmanager
def new_spool(config: Config, resume: str | None = None) -> Iterator[Config]:
    """Make and reserve a private spool, or go on with the one at `resume`, and give the settings for its daemon."""
    disk, runs = Disk(), os.path.join(config.spool.path, _RUNS)
    streams = {
        name: {k: v for k, v in changes.items() if k != "storage_options"} for name, changes in config.streams.items()
    }
    with contextlib.ExitStack() as stack:
        try:
            if resume:
                stack.enter_context(reserve(resume))
            path = resume or _reserve_new(runs, disk, stack)
            settings = _Settings(replace(config.output, storage_options={}), streams)
            disk.replace(os.path.join(path, OUTPUT_SETTINGS), [msgspec.json.encode(settings)])
        except OSError as error:
            raise SpoolError(
                f"cannot make a spool in {runs}: {error}; give access there, or use `rolloutd run --spool FOLDER`"
            ) from error
        yield replace(config, spool=replace(config.spool, path=path))


def _reserve_new(runs: str, disk: Disk, stack: contextlib.ExitStack) -> str:
    # Until a new folder is reserved, another daemon can take it for abandoned and delete it.
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(InUseError, FileNotFoundError):
            return _reserve_once(runs, disk, stack)
    return _reserve_once(runs, disk, stack)


def _reserve_once(runs: str, disk: Disk, stack: contextlib.ExitStack) -> str:
    disk.make_folder(runs)
    path = tempfile.mkdtemp(prefix="", dir=runs)
    stack.enter_context(reserve(path))
    return path


def delete_spool(config: Config) -> None:
    """Delete a private spool that the caller has reserved and that has nothing left to publish."""
    path = config.spool.path
    try:
        with contextlib.closing(Spool(path, Disk())) as spool:
            spool.destroy()
    except (OSError, SpoolError, InUseError) as error:
        logger.warning("cannot delete the finished spool %s: %s", path, error)


def remove_if_empty(config: Config) -> None:
    """Remove the folder of private spools, unless another daemon has one there."""
    for folder in (os.path.join(config.spool.path, _RUNS), config.spool.path):
        try:
            os.rmdir(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                logger.warning("cannot remove the folder %s: %s", folder, error)


async def drain_abandoned(config: Config, gone_hosts: Collection[str] = ()) -> tuple[int, int]:
    """Publish and delete the private spools whose daemons are gone. Returns the samples published and the rows left."""
    runs = os.path.join(config.spool.path, _RUNS)
    published = left = 0
    in_doubt: list[str] = []
    for name in _names_in(runs):
        path = os.path.join(runs, name)
        with contextlib.ExitStack() as stack:
            try:
                if not await anyio.to_thread.run_sync(_claim, path, gone_hosts, stack):
                    continue
                settings = _settings_of(path, config)
                done, rest = await drain_spool(settings)
                if not rest:
                    await anyio.to_thread.run_sync(delete_spool, settings)
            except OwnerInDoubtError as error:
                in_doubt.append(error.host)
                continue
            except InUseError:
                continue
            except (Error, OSError) as error:
                logger.error("cannot publish the spool %s: %s", path, error)
                done, rest = 0, 1
            published, left = published + done, left + rest
    if hosts := set(in_doubt):
        logger.warning(
            "passed over %d of the spools in %s, whose runs may still be going on %s; if they have ended, run `%s`",
            *(len(in_doubt), runs, describe_hosts(hosts)),
            drain_command(config.spool.path, in_doubt[0] if len(hosts) == 1 else "NAME"),
        )
    return published, left


def _claim(path: str, gone_hosts: Collection[str], stack: contextlib.ExitStack) -> bool:
    """Whether `path` is an abandoned spool, which is then ours until `stack` closes."""
    if is_reserved(path) or not os.path.isdir(path) or not os.access(path, os.W_OK):
        return False  # it is our own, is no spool, or is another user's
    if os.path.basename(path).startswith("."):
        remove_remains(path)  # its daemon was killed while deleting it
        return False
    try:
        stack.enter_context(reserve(path, gone_hosts))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE, errno.EACCES):
            raise
        return False  # it has just been finished, or its lock is another user's
    return True


def _names_in(folder: str) -> list[str]:
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def _settings_of(path: str, config: Config) -> Config:
    """The killed daemon's output settings, with the credentials that we have for the same place."""
    config = replace(config, spool=replace(config.spool, path=path))
    try:
        with open(os.path.join(path, OUTPUT_SETTINGS), "rb") as file:
            saved = msgspec.json.decode(file.read(), type=_Settings)
    except FileNotFoundError:
        return config  # it was killed before it took a sample
    except (OSError, msgspec.DecodeError) as error:
        logger.error("cannot read %s (%s); that spool is published with the settings at hand", OUTPUT_SETTINGS, error)
        return config
    is_same_kind = saved.output.path.partition("://")[0] == config.output.path.partition("://")[0]
    for name, changes in saved.streams.items():
        if changes.get("compress_columns") is not None:
            changes["compress_columns"] = tuple(changes["compress_columns"])
        if "storage_options" in config.streams.get(name, {}):
            changes["storage_options"] = config.streams[name]["storage_options"]
    output = replace(saved.output, storage_options=config.output.storage_options if is_same_kind else {})
    return replace(config, output=output, streams=saved.streams)
