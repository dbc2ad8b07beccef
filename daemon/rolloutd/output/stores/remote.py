"""Publishing to a URL: the `Store` contract over a driver, with a limit on every wait."""

import asyncio
import concurrent.futures
import errno
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from rolloutd.config import redact_url
from rolloutd.errors import StoreError
from rolloutd.output.store import StagedFileError
from rolloutd.output.stores.base import Driver, DriverSettings, ObjectExistsError
from rolloutd.output.stores.driver_thread import DriverThread
from rolloutd.output.stores.upload import SeekableFile, Upload
from rolloutd.redaction import find_secrets, redact_text
from rolloutd.table.storage import FOOTER_THREADS, Listing

_T = TypeVar("_T")

# Each request of a long read is a sign of life.
_READ_STEP = 1 << 20
_MAX_ERROR_LENGTH = 400


class _Heartbeat:
    """When a call last made progress."""

    def __init__(self) -> None:
        self.beat()

    def beat(self) -> None:
        self.at = monotonic()


class RemoteStore:
    """It connects at its first use, serves any thread, and closes when the last reference to it goes."""

    def __init__(self, root: str, storage_options: dict[str, Any], timeout: float, owner: str) -> None:
        self._settings = DriverSettings(root, storage_options, timeout, owner)
        self._secrets = find_secrets(root, storage_options)
        self._thread = DriverThread(self._settings)
        weakref.finalize(self, self._thread.close).atexit = False

    def list(self, folder: str) -> Listing:
        heartbeat = _Heartbeat()

        async def gather(driver: Driver) -> Listing:
            listing = Listing([], [])
            async for entry in driver.names(folder):
                heartbeat.beat()
                # Some tools mark a folder with an object of the folder's own name.
                if name := entry.removesuffix("/"):
                    (listing.files if name == entry else listing.folders).append(name)
            return listing

        return self._run("listing", folder, gather, heartbeat)

    def open(self, url: str) -> AbstractContextManager[Any]:
        size = self._size(url)
        if size is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), redact_url(url))
        return _Object(size, partial(self._read, url))

    def _size(self, url: str) -> int | None:
        size = self._run("looking for", url, lambda driver: driver.size(url))
        if size is None:
            # Only a listing tells a missing object from a missing bucket.
            self.list(url)
        return size

    def _read(self, url: str, start: int, stop: int) -> bytes:
        data = self._run("reading", url, lambda driver: driver.read(url, start, stop))
        if len(data) != stop - start:
            # A short read would make our file look like someone else's, and ours would be published again.
            raise StoreError(f"reading {redact_url(url)} gave {len(data)} bytes in place of {stop - start}")
        return data

    def put(self, staged: str, url: str, progress: Callable[[int], None]) -> None:
        heartbeat = _Heartbeat()

        async def create(driver: Driver) -> None:
            try:
                file = await asyncio.to_thread(open, staged, "rb")
            except FileNotFoundError:
                raise StagedFileError(f"{staged} has been deleted") from None
            with file:
                upload = Upload(file, progress, heartbeat.beat)
                await driver.create(url, upload)
                upload.reached(upload.size)

        try:
            # Some stores ignore an upload's condition, so the name is looked up first.
            if self._size(url) is not None:
                raise ObjectExistsError
            self._run("uploading", url, create, heartbeat)
        except ObjectExistsError:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), redact_url(url)) from None

    def remove(self, folder: str, files: Sequence[str]) -> None:
        async def delete(some: Sequence[str], driver: Driver) -> None:
            await asyncio.gather(*(driver.delete(f"{folder}/{name}") for name in some))

        for start in range(0, len(files), FOOTER_THREADS):
            self._run("deleting from", folder, partial(delete, files[start : start + FOOTER_THREADS]))

    def make_durable(self, url: str) -> None:
        """An object that can be seen is durable."""

    def lock(self, folder: str) -> AbstractContextManager[None]:
        return nullcontext()

    def _run(
        self, doing: str, url: str, work: Callable[[Driver], Awaitable[_T]], heartbeat: _Heartbeat | None = None
    ) -> _T:
        """The clock is kept in the caller's thread, where it runs even if the driver blocks its loop."""
        heartbeat, timeout = heartbeat or _Heartbeat(), self._settings.timeout
        heartbeat.beat()
        call = self._thread.submit(work, heartbeat.beat)
        while not call.done():
            left = heartbeat.at + timeout - monotonic()
            if left <= 0 and call.cancel():
                raise StoreError(f"{doing} {redact_url(url)} made no progress for {timeout:g} s (output.timeout)")
            concurrent.futures.wait([call], min(left, threading.TIMEOUT_MAX))
        try:
            return call.result()
        except (ObjectExistsError, StagedFileError):
            raise
        except Exception as error:  # noqa: BLE001 (each driver has its own family of errors)
            # Callers give an `OSError` a meaning, and a chained error could show a secret, so this is neither.
            raise StoreError(f"{doing} {redact_url(url)} failed: {describe_error(error, self._secrets)}") from None


def describe_error(error: BaseException, secrets: set[str]) -> str:
    """A driver's exception as one line that is fit for a log and for `rolloutd status`."""
    # Later lines hold request ids and times, with which every retry would look like a new failure.
    line = redact_text(str(error), secrets).strip().partition("\n")[0].strip()
    if not line or isinstance(error, KeyError | FileNotFoundError):
        line = f"{type(error).__name__} {line}".strip()
    return line[:_MAX_ERROR_LENGTH]


class _Object(SeekableFile):
    """An object as a file, which fetches only what is read."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        super().__init__(size)
        self._fetch = fetch

    def read(self, size: int | None = -1) -> bytes:
        stop = self.size if size is None or size < 0 else min(self._position + size, self.size)
        starts = range(self._position, stop, _READ_STEP)
        data = b"".join(self._fetch(start, min(start + _READ_STEP, stop)) for start in starts)
        self._position += len(data)
        return data
