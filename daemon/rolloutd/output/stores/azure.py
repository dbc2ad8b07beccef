"""Azure Blob Storage, through adlfs's client."""

import asyncio
import secrets
import weakref
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from rolloutd.output.stores.base import Driver, DriverSettings, ObjectExistsError, content_type
from rolloutd.output.stores.upload import Part, Upload


async def connect(settings: DriverSettings) -> Driver:
    return Azure(await asyncio.to_thread(_filesystem, settings, asyncio.get_running_loop()), settings.timeout)


def _filesystem(settings: DriverSettings, loop: asyncio.AbstractEventLoop) -> Any:
    # Nobody can write anonymously, yet adlfs before 2026.4 prefers that to the machine's identity.
    fs = settings.filesystem(loop=loop, anon=settings.options.get("anon") or False)
    # adlfs's finalizers hold the filesystem until the process ends, and then fail on our closed loop.
    for reference in weakref.getweakrefs(fs):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.detach()
    return fs


class Azure:
    def __init__(self, fs: Any, timeout: float) -> None:
        self._fs = fs
        # The client's first retry would come after 15 s. The daemon tries again by itself, and says why meanwhile.
        self._limits = {"retry_total": 0, "read_timeout": 2 * timeout}

    def _blob(self, url: str) -> Any:
        container, key, _ = self._fs.split_path(url)
        return self._fs.service_client.get_blob_client(container, key)

    async def names(self, folder: str) -> AsyncIterator[str]:
        container, key, _ = self._fs.split_path(folder)
        prefix = f"{key}/" if key else ""
        client = self._fs.service_client.get_container_client(container)
        async for entry in client.walk_blobs(name_starts_with=prefix, delimiter="/", **self._limits):
            yield entry.name.removeprefix(prefix)

    async def size(self, url: str) -> int | None:
        from azure.core.exceptions import ResourceNotFoundError

        try:
            return int((await self._blob(url).get_blob_properties(**self._limits)).size)
        except ResourceNotFoundError:
            return None

    async def read(self, url: str, start: int, stop: int) -> bytes:
        download = await self._blob(url).download_blob(start, stop - start, **self._limits)
        return bytes(await download.readall())

    async def delete(self, url: str) -> None:
        from azure.core.exceptions import ResourceNotFoundError

        with suppress(ResourceNotFoundError):
            await self._blob(url).delete_blob(**self._limits)

    async def create(self, url: str, upload: Upload) -> None:
        """Blocks cannot be aborted. They are invisible, and go at the name's next commit or after a week."""
        from azure.core import MatchConditions
        from azure.core.exceptions import HttpResponseError
        from azure.storage.blob import BlobBlock, ContentSettings

        blob = self._blob(url)
        # All uploads to a name share its block ids, so each attempt takes its own.
        attempt = secrets.token_hex(8)

        async def send(number: int, part: Part) -> Any:
            block = f"{attempt}{number:08d}"
            checksum = {"Content-MD5": await asyncio.to_thread(part.md5)}
            await blob.stage_block(block, part, part.size, headers=checksum, **self._limits)
            return BlobBlock(block)

        blocks = await upload.send_parts(send)
        try:
            content = ContentSettings(content_type=content_type(url))
            await blob.commit_block_list(blocks, content, match_condition=MatchConditions.IfMissing, **self._limits)
        except HttpResponseError as error:
            if getattr(error, "error_code", None) in ("BlobAlreadyExists", "ConditionNotMet"):
                raise ObjectExistsError from error
            raise

    async def close(self) -> None:
        await self._fs.service_client.close()
        # adlfs has this pair only where it made the credentials itself. Those of a caller stay open.
        if self._fs.sync_credential is not None:
            self._fs.sync_credential.close()
            await self._fs.credential.close()
