"""Google Cloud Storage's JSON API, through gcsfs's session and credentials."""

import asyncio
import importlib
import json
from collections.abc import AsyncIterator, Mapping
from logging import getLogger
from typing import Any, NamedTuple
from urllib.parse import quote

from rolloutd.output.stores.base import Driver, DriverSettings, ObjectExistsError, content_type
from rolloutd.output.stores.upload import Upload

logger = getLogger(__name__)

_API = "/storage/v1/"
_INCOMPLETE = 308
_NOT_FOUND = 404
_PRECONDITION_FAILED = 412


async def connect(settings: DriverSettings) -> Driver:
    # gcsfs's default class adds pools for gRPC, which we never use and could not close.
    http_only = importlib.import_module("gcsfs.core").GCSFileSystem
    fs = await asyncio.to_thread(http_only, **settings.arguments(loop=asyncio.get_running_loop()))
    # No public method makes the session, which has the client's certificate. The `gcs` extra bounds the version.
    return Gcs(fs, await fs._set_session(), settings.timeout)


class _Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes

    def checked(self) -> "_Reply":
        if self.status < 300:
            return self
        if self.status == _PRECONDITION_FAILED:
            raise ObjectExistsError
        try:
            message = json.loads(self.body)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = "Not found" if self.status == _NOT_FOUND else self.body.decode(errors="replace")
        raise OSError(f"HTTP {self.status}: {message}")


class Gcs:
    def __init__(self, fs: Any, session: Any, timeout: float) -> None:
        self._fs = fs
        self._session = session
        self._timeout = timeout
        self._endpoint = fs.base.removesuffix(_API)
        payer = fs.project if fs.requester_pays is True else fs.requester_pays
        self._billing = {"userProject": payer} if payer else {}

    async def _request(
        self, method: str, address: str, query: dict[str, str], headers: dict[str, str] | None = None, **body: Any
    ) -> _Reply:
        headers = dict(headers or {})
        # Now and then this fetches a new token, and blocks.
        await asyncio.to_thread(self._fs.credentials.apply, headers)
        # With no limit of aiohttp's, which would be on the whole request and not on a lack of progress.
        options = {"params": query | self._billing, "allow_redirects": False, "timeout": None}
        async with self._session.request(method, address, headers=headers, **options, **body) as response:
            return _Reply(response.status, response.headers, await response.read())

    def _locate(self, url: str, service: str = "") -> tuple[str, str]:
        """The address of the bucket's objects, and the key."""
        bucket, key, _ = self._fs.split_path(url)
        return f"{self._endpoint}{service}{_API}b/{quote(bucket, '')}/o", key

    async def names(self, folder: str) -> AsyncIterator[str]:
        objects, key = self._locate(folder)
        prefix = f"{key}/" if key else ""
        query = {"prefix": prefix, "delimiter": "/", "fields": "items(name),prefixes,nextPageToken"}
        while True:
            page = json.loads((await self._request("GET", objects, query)).checked().body)
            for name in (*page.get("prefixes", ()), *(item["name"] for item in page.get("items", ()))):
                yield name.removeprefix(prefix)
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    async def size(self, url: str) -> int | None:
        objects, key = self._locate(url)
        reply = await self._request("GET", f"{objects}/{quote(key, '')}", {})
        return None if reply.status == _NOT_FOUND else int(json.loads(reply.checked().body)["size"])

    async def read(self, url: str, start: int, stop: int) -> bytes:
        objects, key = self._locate(url, "/download")
        span = {"Range": f"bytes={start}-{stop - 1}"}
        return (await self._request("GET", f"{objects}/{quote(key, '')}", {"alt": "media"}, span)).checked().body

    async def delete(self, url: str) -> None:
        objects, key = self._locate(url)
        if (reply := await self._request("DELETE", f"{objects}/{quote(key, '')}", {})).status != _NOT_FOUND:
            reply.checked()

    async def create(self, url: str, upload: Upload) -> None:
        objects, key = self._locate(url, "/upload")
        # The server holds the bytes against the hash, and the name against generation 0, before the object exists.
        md5 = await asyncio.to_thread(upload.whole().md5)
        described = {"name": key, "contentType": content_type(url), "md5Hash": md5}
        query = {"uploadType": "resumable", "ifGenerationMatch": "0"}
        session = (await self._request("POST", objects, query, json=described)).checked().headers["Location"]
        try:
            await self._send(session, upload)
        except BaseException:
            await self._abort(session)
            raise

    async def close(self) -> None:
        await self._session.close()

    async def _send(self, session: str, upload: Upload) -> None:
        start = 0
        while True:
            part = upload.part(start)
            span = f"{start}-{start + part.size - 1}" if part.size else "*"
            headers = {"Content-Range": f"bytes {span}/{upload.size}", "Content-Length": str(part.size)}
            reply = await self._request("PUT", session, {}, headers, data=part)
            if reply.status != _INCOMPLETE:
                reply.checked()
                return
            # The server may keep less than it was sent.
            kept = int(reply.headers["Range"].rpartition("-")[2]) + 1 if "Range" in reply.headers else 0
            if kept <= start:
                raise OSError(f"the server kept none of the bytes from {start} on")
            start = kept
            upload.reached(start)

    async def _abort(self, session: str) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._request("DELETE", session, {})
        except Exception as error:  # noqa: BLE001 (the upload's own failure is the one to report)
            logger.debug("an unfinished upload is left to expire (%s)", type(error).__name__)
