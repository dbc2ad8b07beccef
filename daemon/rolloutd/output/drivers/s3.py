"""S3 and its kin, through s3fs's client."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from logging import getLogger
from typing import Any

from rolloutd.output.drivers.base import Driver, Settings, Taken, content_type
from rolloutd.output.drivers.upload import Part, Upload

logger = getLogger(__name__)


async def connect(settings: Settings) -> Driver:
    config = {
        # The daemon tries again by itself, and says why meanwhile.
        "retries": {"mode": "standard", "total_max_attempts": 2},
        "read_timeout": 2 * settings.timeout,
        # We send Content-MD5, which all servers know. Many reject the checksums that botocore would add.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    } | (settings.options.get("config_kwargs") or {})
    fs = await asyncio.to_thread(settings.filesystem, loop=asyncio.get_running_loop(), config_kwargs=config)
    fs.retries = 1
    await fs.set_session()
    return S3(fs, settings.timeout)


class _Answer(Exception):
    """An error that the server has named."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{message} ({code})")
        self.code = code


class S3:
    def __init__(self, fs: Any, timeout: float) -> None:
        self._fs = fs
        self._timeout = timeout
        self._is_conditional = True
        self._has_warned = False

    async def _call(self, method: str, **parameters: Any) -> Any:
        try:
            return await self._fs._call_s3(method, **parameters)
        except OSError as error:
            # s3fs folds many codes into one errno, and keeps the answer in the cause.
            if answer := (getattr(error.__cause__, "response", None) or {}).get("Error"):
                raise _Answer(str(answer.get("Code")), answer.get("Message") or "refused") from error
            raise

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
        except _Answer as answer:
            if answer.code not in ("404", "NoSuchKey"):
                raise
            return None

    async def read(self, url: str, start: int, stop: int) -> bytes:
        body = (await self._call("get_object", **self._object(url), Range=f"bytes={start}-{stop - 1}"))["Body"]
        try:
            return bytes(await body.read())
        finally:
            body.close()

    async def create(self, url: str, upload: Upload) -> None:
        target, kind = self._object(url), content_type(url)
        if upload.size <= upload.part_size:
            body = upload.whole()
            await self._commit("put_object", **target, Body=body, ContentMD5=await body.md5(), ContentType=kind)
            return
        upload_id = (await self._call("create_multipart_upload", **target, ContentType=kind))["UploadId"]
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
        answer = await self._call(
            "upload_part", **target, UploadId=upload_id, PartNumber=number, Body=part, ContentMD5=await part.md5()
        )
        return {"PartNumber": number, "ETag": answer["ETag"]}

    async def _commit(self, method: str, **parameters: Any) -> None:
        """The request that makes an object visible."""
        if not self._is_conditional:
            await self._call(method, **parameters)
            return
        try:
            await self._call(method, **parameters, IfNoneMatch="*")
        except _Answer as answer:
            if answer.code == "PreconditionFailed":
                raise Taken from answer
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
            code = error.code if isinstance(error, _Answer) else type(error).__name__
            if code != "NoSuchUpload" and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "cannot clear unfinished uploads from bucket %r (%s); a lifecycle rule can", target["Bucket"], code
                )

    async def _unfinished(self, target: dict[str, str]) -> list[str]:
        answer = await self._call("list_multipart_uploads", Bucket=target["Bucket"], Prefix=target["Key"])
        return [entry["UploadId"] for entry in answer.get("Uploads", ()) if entry["Key"] == target["Key"]]
