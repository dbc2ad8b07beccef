"""Any other fsspec protocol. Its uploads may be neither atomic nor conditional: upload aside, look, move."""

import asyncio
import contextlib
import inspect
import posixpath
import secrets
from collections.abc import AsyncIterator, Callable
from functools import partial
from logging import getLogger
from typing import Any, TypeVar

from fsspec import FSMap
from fsspec.callbacks import Callback

from rolloutd.output.stores.base import Driver, DriverSettings, ObjectExistsError
from rolloutd.output.stores.local import INCOMING
from rolloutd.output.stores.upload import Upload
from rolloutd.output.threads import detach

logger = getLogger(__name__)

_T = TypeVar("_T")

# This process's drivers share the mark, so that a new one does not sweep away what the one before it is uploading.
_PROCESS_MARK = secrets.token_hex(4)


async def connect(settings: DriverSettings) -> Driver:
    return FsspecDriver(settings)


class FsspecDriver:
    """A blocking call cannot be cancelled, only left behind. So each step is one call, and none follows a late one."""

    def __init__(self, settings: DriverSettings) -> None:
        self._settings = settings
        self._idle: list[Any] = []
        self._mark = f"{settings.owner}-{_PROCESS_MARK}-"
        self._is_swept = False

    async def _step(self, work: Callable[[Any], _T]) -> _T:
        """Many filesystems are one connection, which cannot be shared, and is of no use after a failure."""
        fs = self._idle.pop() if self._idle else await asyncio.to_thread(self._settings.filesystem)
        try:
            result = await asyncio.to_thread(work, fs)
        except BaseException:
            detach(partial(_disconnect, fs))
            raise
        self._idle.append(fs)
        return result

    async def close(self) -> None:
        while self._idle:
            await asyncio.to_thread(_disconnect, self._idle.pop())

    async def names(self, folder: str) -> AsyncIterator[str]:
        for name in await self._step(lambda fs: self._names(fs, _path(fs, folder))):
            yield name

    def _names(self, fs: Any, folder: str) -> list[str]:
        try:
            entries = fs.ls(folder, detail=True)
        except FileNotFoundError:
            entries = []
        if not entries:
            # The first part of the path may be a bucket, which making the folders would create.
            root = _path(fs, self._settings.root)
            top = root.removesuffix(root.lstrip("/")) + root.lstrip("/").partition("/")[0]
            if top.strip("/") and not fs.exists(top):
                raise OSError(f"{top} does not exist, and is never created")
        return [
            posixpath.basename(entry["name"].rstrip("/")) + ("/" if entry["type"] == "directory" else "")
            for entry in entries
            if entry["name"].strip("/") != folder.strip("/")
        ]

    async def size(self, url: str) -> int | None:
        return await self._step(lambda fs: _size(fs, _path(fs, url)))

    async def read(self, url: str, start: int, stop: int) -> bytes:
        return bytes(await self._step(lambda fs: fs.cat_file(_path(fs, url), start=start, end=stop)))

    async def delete(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await self._step(lambda fs: fs.rm_file(_path(fs, url)))

    async def create(self, url: str, upload: Upload) -> None:
        incoming = f"{self._settings.root}/{INCOMING}"
        copy = f"{incoming}/{self._mark}{secrets.token_hex(8)}"
        callback = Callback(hooks={"progress": lambda size, value, **_: upload.reached(value)})
        await self._step(lambda fs: fs.makedirs(_path(fs, incoming), exist_ok=True))
        await self._step(lambda fs: fs.makedirs(_path(fs, posixpath.dirname(url)), exist_ok=True))
        await self._sweep(incoming)
        try:
            await self._step(lambda fs: fs.put_file(upload.path, _path(fs, copy), callback=callback))
            if (size := await self.size(copy)) != upload.size:
                raise OSError(f"{size} of {upload.size} bytes have arrived")
            if await self.size(url) is not None:
                raise ObjectExistsError
            await self._step(lambda fs: fs.mv(_path(fs, copy), _path(fs, url)))
        except BaseException:
            await self._discard(copy)
            raise

    async def _sweep(self, incoming: str) -> None:
        """Delete the copies that earlier starts of this daemon left unfinished."""
        if not self._is_swept:
            async for name in self.names(incoming):
                if name.startswith(f"{self._settings.owner}-") and not name.startswith(self._mark):
                    await self._discard(f"{incoming}/{name}")
            self._is_swept = True

    async def _discard(self, copy: str) -> None:
        try:
            async with asyncio.timeout(self._settings.timeout):
                with contextlib.suppress(FileNotFoundError):
                    await self._step(lambda fs: fs.rm(_path(fs, copy)))
        except Exception as error:  # noqa: BLE001 (the upload's own outcome is the one to report)
            logger.warning("an unfinished copy stays in %s until the next start (%s)", INCOMING, type(error).__name__)


def _disconnect(fs: Any) -> None:
    """fsspec has no common way to close. Most filesystems close when they are freed, but SFTP's client does not."""
    close = getattr(getattr(fs, "client", None), "close", None)
    try:
        if close is not None and not inspect.iscoroutinefunction(close):
            close()
    except Exception as error:  # noqa: BLE001 (each driver has its own family of errors)
        logger.warning("a store's connection could not be closed (%s)", type(error).__name__)


def _path(fs: Any, url: str) -> str:
    return str(FSMap(url.rpartition("::")[2], fs).root)


def _size(fs: Any, path: str) -> int | None:
    try:
        return int(fs.info(path)["size"])
    except FileNotFoundError:
        return None
