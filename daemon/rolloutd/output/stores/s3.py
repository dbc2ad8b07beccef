"""S3 and its kin, through s3fs's client."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial
from logging import getLogger
from typing import Any

from rolloutd.output.stores.base import Driver, DriverSettings, ObjectExistsError, content_type
from rolloutd.output.stores.upload import Part, Upload

logger = getLogger(__name__)

# AWS reserves these endings for the names of directory buckets and of their access points.
_DIRECTORY_SUFFIXES = ("--x-s3", "--xa-s3")


async def connect(settings: DriverSettings) -> Driver:
    config = {
        # The daemon tries again by itself, and says why meanwhile.
        "retries": {"mode": "standard", "total_max_attempts": 2},
        "read_timeout": 2 * settings.timeout,
        # We send a checksum of our own. Many servers reject those that botocore would add.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    } | (settings.options.get("config_kwargs") or {})
    # An asynchronous filesystem leaves the closing of its clients to us.
    fs = await asyncio.to_thread(settings.filesystem, asynchronous=True, config_kwargs=config)
    bucket = fs.split_path(settings.root)[0]
    async with AsyncExitStack() as clients:
        clients.push_async_callback((general := await fs.set_session()).close)
        # With `cache_regions`, the bucket's region has a client of its own.
        if (client := await fs.get_s3(bucket)) is not general:
            clients.push_async_callback(client.close)
        return S3(fs, client, clients.pop_all(), bucket.endswith(_DIRECTORY_SUFFIXES), settings.timeout)


class _ServerError(Exception):
    """An error that the server has named."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{message} ({code})")
        self.code = code


class S3:
    def __init__(self, fs: Any, client: Any, clients: AsyncExitStack, is_directory: bool, timeout: float) -> None:
        self._fs = fs
        self._client = client
        self._clients = clients
        self._is_directory = is_directory
        self._timeout = timeout
        self._is_conditional = True
        self._has_warned = False

    async def close(self) -> None:
        await self._clients.aclose()

    async def _call(self, method: str, **parameters: Any) -> Any:
        """Each request gets those of the user's parameters, such as a KMS key, that its operation takes."""
        meta = self._client.meta
        known = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        given = self._fs.s3_additional_kwargs | self._fs.req_kw
        extra = {name: value for name, value in given.items() if name in known and value is not None}
        try:
            return await getattr(self._client, method)(**extra | parameters)
        except self._client.exceptions.ClientError as error:
            answer = error.response.get("Error", {})
            raise _ServerError(str(answer.get("Code")), answer.get("Message") or "refused") from error

    async def _checksum(self, part: Part) -> dict[str, str]:
        """Directory buckets refuse Content-MD5, which is the one checksum that all other servers know."""
        name, checksum = ("ChecksumCRC32", part.crc32) if self._is_directory else ("ContentMD5", part.md5)
        return {name: await asyncio.to_thread(checksum)}

    def _object(self, url: str) -> dict[str, str]:
        bucket, key, _ = self._fs.split_path(url)
        return {"Bucket": bucket, "Key": key}

    async def names(self, folder: str) -> AsyncIterator[str]:
        bucket, key, _ = self._fs.split_path(folder)
        prefix = f"{key}/" if key else ""
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        while True:
            page = await self._call("list_objects_v2", **query)
            for entry in (*page.get("CommonPrefixes", ()), *page.get("Contents", ())):
                yield (entry.get("Prefix") or entry["Key"]).removeprefix(prefix)
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    async def size(self, url: str) -> int | None:
        try:
            return int((await self._call("head_object", **self._object(url)))["ContentLength"])
        except _ServerError as answer:
            if answer.code not in ("404", "NoSuchKey"):
                raise
            return None

    async def read(self, url: str, start: int, stop: int) -> bytes:
        body = (await self._call("get_object", **self._object(url), Range=f"bytes={start}-{stop - 1}"))["Body"]
        try:
            return bytes(await body.read())
        finally:
            body.close()

    async def delete(self, url: str) -> None:
        await self._call("delete_object", **self._object(url))

    async def create(self, url: str, upload: Upload) -> None:
        target, kind = self._object(url), content_type(url)
        if upload.size <= upload.part_size:
            body = upload.whole()
            await self._commit("put_object", **target, Body=body, ContentType=kind, **await self._checksum(body))
            return
        algorithm = {"ChecksumAlgorithm": "CRC32"} if self._is_directory else {}
        upload_id = (await self._call("create_multipart_upload", **target, ContentType=kind, **algorithm))["UploadId"]
        try:
            parts = await upload.send_parts(partial(self._send_part, target, upload_id))
            await self._commit(
                "complete_multipart_upload", **target, UploadId=upload_id, MultipartUpload={"Parts": parts}
            )
        except BaseException:
            await self._abort(target, upload_id, self._timeout)
            raise
        # Those that an outage or a kill has left can never be completed now, and their parts are billed.
        # The object is there, so this must end before the call is taken for hung.
        upload.reached(upload.size)
        await self._abort(target, None, self._timeout / 2)

    async def _send_part(self, target: dict[str, str], upload_id: str, number: int, part: Part) -> dict[str, Any]:
        checksum = await self._checksum(part)
        answer = await self._call("upload_part", **target, UploadId=upload_id, PartNumber=number, Body=part, **checksum)
        # The request that completes an upload must repeat each part's CRC, and has no field for an MD5.
        return {"PartNumber": number, "ETag": answer["ETag"]} | (checksum if self._is_directory else {})

    async def _commit(self, method: str, **parameters: Any) -> None:
        """The request that makes an object visible."""
        if not self._is_conditional:
            await self._call(method, **parameters)
            return
        try:
            await self._call(method, **parameters, IfNoneMatch="*")
        except _ServerError as answer:
            if answer.code == "PreconditionFailed":
                raise ObjectExistsError from answer
            if answer.code != "NotImplemented":
                raise
            if body := parameters.get("Body"):
                body.seek(0)
            await self._call(method, **parameters)
            self._is_conditional = False
            logger.warning("bucket %r has no conditional writes; names are only looked up first", parameters["Bucket"])

    async def _abort(self, target: dict[str, str], upload_id: str | None, timeout: float) -> None:
        """Abort one unfinished upload to a key, or all of them. A failure here changes nothing that is visible."""
        try:
            async with asyncio.timeout(timeout):
                for each in [upload_id] if upload_id else await self._unfinished(target):
                    await self._call("abort_multipart_upload", **target, UploadId=each)
        except Exception as error:  # noqa: BLE001 (the upload's own outcome is the one to report)
            code = error.code if isinstance(error, _ServerError) else type(error).__name__
            if code != "NoSuchUpload" and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "cannot clear unfinished uploads from bucket %r (%s); a lifecycle rule can", target["Bucket"], code
                )

    async def _unfinished(self, target: dict[str, str]) -> list[str]:
        key = target["Key"]
        # A directory bucket takes only prefixes that end in a slash, so the folder's other uploads are listed too.
        query = {"Bucket": target["Bucket"], "Prefix": key[: key.rfind("/") + 1] if self._is_directory else key}
        found: list[str] = []
        while True:
            page = await self._call("list_multipart_uploads", **query)
            found += [entry["UploadId"] for entry in page.get("Uploads", ()) if entry["Key"] == key]
            if not page.get("IsTruncated"):
                return found
            # A directory bucket gives no marker for the upload's id.
            query |= {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if page.get(f"Next{name}")}
