"""Amazon S3, and the services that speak its protocol."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from s3fs import S3FileSystem

from streamconv.arrays import split
from streamconv.errors import SourceChangedError
from streamconv.sizes import GIB, KIB
from streamconv.storage.interfaces import File
from streamconv.storage.remote.failures import Corrupted, status_of
from streamconv.storage.remote.objects import PART_BYTES, BucketObject, Stat, read_part
from streamconv.storage.remote.retries import with_retries

_READ_SIZE = 256 * KIB
_PARTS_AT_ONCE = 2
_LARGEST_COPY = 5 * GIB


def _md5_in(reply: dict[str, Any]) -> str | None:
    """An ETag is the content's MD5, unless the object came in parts or has a key of its own."""
    has_key = reply.get("ServerSideEncryption", "AES256") != "AES256" or "SSECustomerAlgorithm" in reply
    match = re.fullmatch(r'"?([0-9a-f]{32})"?', reply.get("ETag", ""))
    return match[1] if match and not has_key else None


def _version(reply: dict[str, Any]) -> str | None:
    return str(reply.get("ETag", "")).removeprefix("W/") or None


class S3Object(BucketObject):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.filesystem = S3FileSystem(use_listings_cache=False)
        self._bucket, self._key, self._version_id = self.filesystem.split_path(location)

    async def _request(self, method: str, **parameters: Any) -> Any:
        if not self._key:
            raise FileNotFoundError
        chosen = {"VersionId": self._version_id} if self._version_id else {}
        return await self.filesystem._call_s3(
            method, Bucket=self._bucket, Key=self._key, **chosen, **parameters
        )

    async def stat(self) -> Stat:
        try:
            head = await self._request("head_object")
        except OSError as error:
            if status_of(error) == 400:  # Only the reply to a GET says why, such as an expired token.
                (await self._request("get_object", Range="bytes=0-0"))["Body"].close()
            raise
        md5 = _md5_in(head)
        gzipped = head.get("ContentEncoding") == "gzip"
        return Stat(head["ContentLength"], _version(head), ("md5", md5) if md5 else None, gzipped)

    async def stream(self, start: int, end: int, pinned: Stat) -> AsyncGenerator[bytes, None]:
        reply = await self._request("get_object", Range=f"bytes={start}-{end - 1}")
        try:
            if _version(reply) != pinned.version:
                raise SourceChangedError.of(self.location)
            self._check_range(reply.get("ContentRange"), start, pinned)
            while chunk := await reply["Body"].read(_READ_SIZE):
                yield chunk
        finally:
            reply["Body"].close()

    async def upload(self, file: File) -> None:
        async def send(method: str, part: range, **parameters: Any) -> str:
            body = read_part(file, part)
            md5 = await asyncio.to_thread(partial(hashlib.md5, body, usedforsecurity=False))
            try:
                reply = await self._request(
                    method, Body=body, ContentMD5=base64.b64encode(md5.digest()).decode(), **parameters
                )
            except OSError as error:
                if "BadDigest" in repr(getattr(error.__cause__, "response", "")):
                    raise Corrupted from None
                raise
            if _md5_in(reply) not in (None, md5.hexdigest()):  # Not every service checks Content-MD5.
                if method == "put_object":
                    await self._request("delete_object")
                raise Corrupted
            return str(reply["ETag"])

        if file.size <= PART_BYTES:
            await send("put_object", range(file.size))
        else:
            await self._in_parts(
                [partial(send, "upload_part", part) for part in split(file.size, PART_BYTES)]
            )
        await self._expect(file.size)

    async def join(self, parts: Sequence[str]) -> None:
        async def copy(source: S3Object, part: range, **parameters: Any) -> str:
            span = f"bytes={part.start}-{part.stop - 1}"
            reply = await self._request(
                "upload_part_copy", CopySource=source._as_source(), CopySourceRange=span, **parameters
            )
            return str(reply["CopyPartResult"]["ETag"])

        sources = {source: await source.stat() for source in map(S3Object, parts)}
        size = sum(stat.size for stat in sources.values())
        if len(sources) == 1 and size <= _LARGEST_COPY:
            ((source, stat),) = sources.items()
            await self._request("copy_object", CopySource=source._as_source())
            await self._expect(size, stat.checksum)
            return
        copies = []
        for source, stat in sources.items():
            count = -(-stat.size // _LARGEST_COPY)  # Equal parts, as none but the last may be small.
            copies += [partial(copy, source, part) for part in split(stat.size, -(-stat.size // count))]
        await self._in_parts(copies)
        await self._expect(size)

    def _as_source(self) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._key}

    async def _expect(self, size: int, checksum: tuple[str, str] | None = None) -> None:
        found = await self.stat()
        if found.size != size or (checksum and found.checksum not in (None, checksum)):
            await self._request("delete_object")
            raise Corrupted

    async def _in_parts(self, parts: Sequence[Callable[..., Awaitable[str]]]) -> None:
        """Each of `parts` sends one, and returns its ETag."""
        upload = {"UploadId": (await self._request("create_multipart_upload"))["UploadId"]}
        waiting, etags = enumerate(parts, 1), {}

        async def send_each() -> None:
            for number, send in waiting:
                etags[number] = await with_retries(self.location, partial(send, PartNumber=number, **upload))

        senders = [asyncio.ensure_future(send_each()) for _ in range(_PARTS_AT_ONCE)]
        try:
            await asyncio.gather(*senders)
            listed = [{"PartNumber": number, "ETag": etag} for number, etag in sorted(etags.items())]
            await self._request("complete_multipart_upload", MultipartUpload={"Parts": listed}, **upload)
        except BaseException:
            for sender in senders:
                sender.cancel()
            with suppress(Exception):
                await self._request("abort_multipart_upload", **upload)
            raise

    async def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        """The parts of a killed upload are invisible, and billed until they are aborted."""
        call, prefix = self.filesystem._call_s3, f"{self._key.rstrip('/')}/".lstrip("/")
        after: dict[str, str] = {}
        while True:
            page = await call("list_multipart_uploads", Bucket=self._bucket, Prefix=prefix, **after)
            for upload in page.get("Uploads", ()):
                if is_ours(upload["Key"].removeprefix(prefix)):
                    await call(
                        "abort_multipart_upload",
                        Bucket=self._bucket,
                        Key=upload["Key"],
                        UploadId=upload["UploadId"],
                    )
            if not page.get("IsTruncated"):
                return
            after = {"KeyMarker": page.get("NextKeyMarker", ""), "UploadIdMarker": page["NextUploadIdMarker"]}
