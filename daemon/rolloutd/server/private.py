"""The spools of private daemons: one each, side by side, so that any later one can finish a killed one's work."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from logging import getLogger
from typing import Any

import anyio.to_thread
import msgspec
from msgspec.structs import replace

from rolloutd.config import Config, Output
from rolloutd.disk import Disk
from rolloutd.errors import Error, InUseError, SpoolError
from rolloutd.server.streams import drain_spool
from rolloutd.spool.folder import Spool

logger = getLogger(__name__)

_RUNS = "runs"
_SETTINGS = "output.json"


class _Settings(msgspec.Struct):
    """Where a private daemon's rows were meant to go. Credentials are not written down."""

    output: Output
    streams: dict[str, dict[str, Any]]


@contextlib.contextmanager
def new_spool(config: Config) -> Iterator[Config]:
    """The settings for a daemon with a spool of its own, which nobody takes for abandoned meanwhile."""
    disk, runs = Disk(), os.path.join(config.spool.path, _RUNS)
    streams = {
        name: {k: v for k, v in changes.items() if k != "storage_options"} for name, changes in config.streams.items()
    }
    with contextlib.ExitStack() as stack:
        try:
            disk.make_folder(runs)
            with _locked(runs):
                path = tempfile.mkdtemp(prefix="", dir=runs)
                stack.enter_context(_locked(path))
            settings = _Settings(replace(config.output, storage_options={}), streams)
            disk.replace(os.path.join(path, _SETTINGS), [msgspec.json.encode(settings)])
        except OSError as error:
            raise SpoolError(f"cannot make a spool in {runs}: {error}; give access there, or set --spool") from error
        yield replace(config, spool=replace(config.spool, path=path))


def delete_spool(config: Config) -> None:
    """Delete a private spool that the caller holds and that has nothing left to publish."""
    path = config.spool.path
    try:
        # Under the lock of all spools, or a daemon that looks for abandoned ones would make a lock file in this one.
        with contextlib.closing(Spool(path, config.spool.max_size, Disk())) as spool, _locked(os.path.dirname(path)):
            spool.destroy()
    except (OSError, SpoolError) as error:
        logger.warning("cannot delete the finished spool %s: %s", path, error)


@contextlib.contextmanager
def _locked(folder: str, flags: int = fcntl.LOCK_EX) -> Iterator[None]:
    fd = os.open(os.path.join(folder, ".owner"), os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(fd, flags)
        yield
    finally:
        os.close(fd)


async def drain_abandoned(config: Config) -> tuple[int, int]:
    """Publish and delete the private spools whose daemons are gone. Returns the samples published and the rows left."""
    runs = os.path.join(config.spool.path, _RUNS)
    published = left = 0
    for name in _names_in(runs):
        path = os.path.join(runs, name)
        with contextlib.ExitStack() as stack:
            try:
                if not await anyio.to_thread.run_sync(_claim, path, stack):
                    continue
                settings = _settings_of(path, config)
                done, rest = await drain_spool(settings)
                if not rest:
                    await anyio.to_thread.run_sync(delete_spool, settings)
            except InUseError:
                continue
            except (Error, OSError) as error:
                logger.error("cannot publish the spool %s: %s", path, error)
                done, rest = 0, 1
            published, left = published + done, left + rest
    return published, left


def _claim(path: str, stack: contextlib.ExitStack) -> bool:
    """Whether `path` is an abandoned spool, which is then ours until `stack` closes."""
    try:
        with _locked(os.path.dirname(path)):
            stack.enter_context(_locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
            if os.path.basename(path).startswith("."):
                shutil.rmtree(path)  # its daemon was killed while deleting it
                return False
    except (BlockingIOError, FileNotFoundError, NotADirectoryError, PermissionError):
        return False  # it is in use, has just been finished, or is another user's
    return True


def _names_in(folder: str) -> list[str]:
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def _settings_of(path: str, config: Config) -> Config:
    """The killed daemon's output settings, with the credentials that we have for the same place."""
    config = replace(config, spool=replace(config.spool, path=path))
    try:
        with open(os.path.join(path, _SETTINGS), "rb") as file:
            saved = msgspec.json.decode(file.read(), type=_Settings)
    except FileNotFoundError:
        return config  # it was killed before it took a sample
    except (OSError, msgspec.DecodeError) as error:
        logger.error("cannot read %s (%s); that spool is published with the settings at hand", _SETTINGS, error)
        return config
    is_same_kind = saved.output.path.partition("://")[0] == config.output.path.partition("://")[0]
    for name, changes in saved.streams.items():
        if changes.get("compress_columns") is not None:
            changes["compress_columns"] = tuple(changes["compress_columns"])
        if "storage_options" in config.streams.get(name, {}):
            changes["storage_options"] = config.streams[name]["storage_options"]
    output = replace(saved.output, storage_options=config.output.storage_options if is_same_kind else {})
    return replace(config, output=output, streams=saved.streams)
