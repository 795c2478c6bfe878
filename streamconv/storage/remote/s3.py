"""Amazon S3, and the services that speak its protocol. s3fs gives the client, with the user's options.

The requests keep to what all of them accept:

- A body has one checksum. Cloudflare R2 refuses a second one, which botocore would add.
- That checksum is an MD5, except in an S3 directory bucket, which knows none and takes a CRC-32.
- Every part of an object but the last has the same size, as R2 requires.
"""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate
from tempfile import gettempdir
from typing import Any

import fsspec.config
from botocore.exceptions import ClientError
from s3fs import S3FileSystem

from streamconv.basics.arrays import allocate
from streamconv.basics.errors import NotFoundError, SourceChangedError, StorageError
from streamconv.basics.sizes import KIB, MIB
from streamconv.storage.connections import COPY_CONNECTIONS, Connections
from streamconv.storage.interfaces import File
from streamconv.storage.reader import FileReader
from streamconv.storage.remote import retries
from streamconv.storage.remote.certificates import ca_bundle
from streamconv.storage.remote.failures import Corrupted, Refusal
from streamconv.storage.remote.file import RemoteFile
from streamconv.storage.remote.objects import BucketObject, Stat, entries_under
from streamconv.storage.remote.parts import LEAST_PART_BYTES, Part, equal_parts, in_base64, md5_in_etag
from streamconv.storage.remote.retries import call, in_parallel, side_by_side, try_briefly, with_retries
from streamconv.storage.temporary import MemoryFile, TemporaryFile

BotoReply = dict[str, Any]

_READ_SIZE = 256 * KIB
_MOST_PARTS = 10_000
# One copy within the service is as slow as one connection, so a larger object is copied in parts.
_COPY_PART_BYTES = 64 * MIB
_DIRECTORY_BUCKET_ENDINGS = ("--x-s3", "--xa-s3")


def _filesystem() -> Any:
    users = fsspec.config.conf.get("s3", {}).get("config_kwargs") or {}
    ours = {
        "retries": {"total_max_attempts": 1},  # with_retries does the retrying.
        "connect_timeout": retries.SILENCE_SECONDS,
        "read_timeout": retries.COPY_SILENCE_SECONDS,  # with_retries is stricter with other requests.
        "max_pool_connections": 1000,  # A wait for a free one would look like silence.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    }
    # The checksum is signed, so the body need not be read once more to sign that too.
    s3 = {"payload_signing_enabled": False, **users.get("s3", {})}
    # As the session's default, it also serves requests for credentials, and AWS's own settings come first.
    bundle = ca_bundle() or ""
    trust = {"ca_bundle": ("ca_bundle", "AWS_CA_BUNDLE", bundle if os.path.isfile(bundle) else None, None)}
    filesystem = S3FileSystem(
        use_listings_cache=False, config_kwargs={**ours, **users, "s3": s3}, session_vars=trust
    )
    filesystem.retries = 1  # s3fs shares an instance only among callers with the very same options.
    return filesystem


def _version(reply: BotoReply) -> str | None:
    return str(reply.get("ETag", "")).removeprefix("W/") or None


class S3Object(BucketObject):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.filesystem = _filesystem()
        self._bucket, self._key, self._version_id = self.filesystem.split_path(location)
        self._in_directory_bucket = self._bucket.endswith(_DIRECTORY_BUCKET_ENDINGS)
        self._prefix = f"{self._key.rstrip('/')}/".lstrip("/")

    async def _ask_bucket(self, method: str, **parameters: Any) -> BotoReply:
        try:
            return dict(await self.filesystem._call_s3(method, Bucket=self._bucket, **parameters))
        except Exception as error:
            if not isinstance(error.__cause__, ClientError):
                raise
            said, reply = error.__cause__.response["Error"], error.__cause__.response["ResponseMetadata"]
        # A copy can fail after the service has answered 200. For a HEAD, botocore makes up a code.
        status = reply["HTTPStatusCode"] if reply["HTTPStatusCode"] >= 300 else 500
        words = () if str(said.get("Code")).isdecimal() else (said.get("Code"), said.get("Message"))
        raise Refusal(status, reply.get("HTTPHeaders", {}), ": ".join(filter(None, words)))

    async def _ask(self, method: str, **parameters: Any) -> BotoReply:
        if not self._key:
            raise Refusal(404, {}, "")  # The bucket itself is no file.
        chosen = {"VersionId": self._version_id} if self._version_id else {}
        return await self._ask_bucket(method, Key=self._key, **chosen, **parameters)

    def _have_service_work(self, method: str, **parameters: Any) -> BotoReply:
        request = partial(self._ask, method, **parameters)
        return call(self.location, request, silence=retries.COPY_SILENCE_SECONDS)

    def _md5_in(self, reply: BotoReply) -> str | None:
        if self._in_directory_bucket or "SSECustomerAlgorithm" in reply:
            return None
        return md5_in_etag(reply.get("ETag", ""), reply.get("ServerSideEncryption"))

    async def stat(self) -> Stat:
        try:
            head = await self._ask("head_object")
        except Refusal as refusal:
            if refusal.status in (400, 403):  # Only the reply to a GET says why.
                (await self._ask("get_object", Range="bytes=0-0"))["Body"].close()
            raise
        md5 = self._md5_in(head)
        gzipped = head.get("ContentEncoding") == "gzip"
        modified = head["LastModified"].timestamp() if "LastModified" in head else None
        return Stat(head["ContentLength"], _version(head), ("md5", md5) if md5 else None, gzipped, modified)

    async def stream(self, start: int, end: int, pinned: Stat) -> AsyncGenerator[bytes, None]:
        reply = await self._ask("get_object", Range=f"bytes={start}-{end - 1}")
        with closing(reply["Body"]) as body:
            if _version(reply) != pinned.version:
                raise SourceChangedError.of(self.location)
            self._check_range(reply.get("ContentRange"), start, pinned)
            while chunk := await body.read(_READ_SIZE):
                yield chunk

    def _pages(self, method: str, markers: Sequence[str], **parameters: Any) -> Iterator[BotoReply]:
        """A listing of this folder. `markers` are the parameters that say where the next page starts."""
        request = partial(self._ask_bucket, method, Prefix=self._prefix, **parameters)
        start: dict[str, str] = {}
        while True:
            page = call(self.location, partial(request, **start))
            yield page
            if not page.get("IsTruncated"):
                return
            following = {marker: page[f"Next{marker}"] for marker in markers if page.get(f"Next{marker}")}
            if following in ({}, start):
                raise StorageError(
                    f"the service lists only part of {self.location}, and does not say how to get the rest. "
                    "Check the endpoint and the proxy"
                )
            start = following

    def entries(self) -> dict[str, int | None]:
        sizes: dict[str, int | None] = {}
        for page in self._pages("list_objects_v2", ["ContinuationToken"], Delimiter="/"):
            sizes |= {folder["Prefix"]: None for folder in page.get("CommonPrefixes", ())}
            sizes |= {file["Key"]: file["Size"] for file in page.get("Contents", ())}
        return entries_under(self._prefix, sizes)

    async def get(self) -> bytes:
        with closing((await self._ask("get_object"))["Body"]) as body:
            return bytes(await body.read())

    async def put(self, content: bytes, only_if_absent: bool = False) -> None:
        condition = {"IfNoneMatch": "*"} if only_if_absent else {}
        checksum, _ = self._checksum(Part(MemoryFile.of(content)))
        await self._ask("put_object", Body=content, **checksum, **condition)

    async def delete(self) -> None:
        await self._ask("delete_object")

    def _checksum(self, part: Part) -> tuple[dict[str, str], str | None]:
        """The parameter with which the service checks a body, and the ETag that it may then give."""
        if self._in_directory_bucket:
            return {"ChecksumCRC32": in_base64(part.crc32())}, None
        md5 = part.digest("md5")
        return {"ContentMD5": in_base64(md5)}, md5.hex()

    def _send(self, method: str, part: Part, **parameters: Any) -> BotoReply:
        checksum, md5 = self._checksum(part)

        async def request(body: FileReader) -> BotoReply:
            reply = await self._ask(method, Body=body, ContentLength=part.size, **checksum, **parameters)
            if self._md5_in(reply) not in (None, md5):  # Not every service checks Content-MD5.
                if method == "put_object":
                    await self.delete()
                raise Corrupted
            return reply | checksum

        return part.send(self.location, request)

    def upload(self, file: File, connections: Connections) -> None:
        parts = [Part(file, span) for span in equal_parts(file.size, connections.count, _MOST_PARTS)]
        if len(parts) == 1:
            with connections.take_one():
                self._send("put_object", parts[0])
            return
        self._in_parts([partial(self._send, "upload_part", part) for part in parts], connections)
        self._expect(file.size)

    def join(self, parts: Sequence[str], connections: Connections) -> None:
        sources = in_parallel([partial(RemoteFile, part) for part in parts], connections)
        size = sum(source.size for source in sources)
        if len(sources) == 1:
            connections, part_bytes = Connections(COPY_CONNECTIONS), _COPY_PART_BYTES
        else:  # A part that spans two sources has to pass through this machine, so parts are short.
            part_bytes = LEAST_PART_BYTES
        spans = equal_parts(size, connections.count, _MOST_PARTS, part_bytes)
        if len(sources) == len(spans) == 1:
            self._have_service_work("copy_object", CopySource=self._as_source(sources[0]))
            self._expect(size, sources[0].checksum)
            return
        self._in_parts([partial(self._copy_part, sources, span) for span in spans], connections)
        self._expect(size)

    def _as_source(self, file: File) -> dict[str, str]:
        bucket, key, _ = self.filesystem.split_path(file.location)
        return {"Bucket": bucket, "Key": key}

    def _copy_part(self, sources: Sequence[File], span: range, **parameters: Any) -> BotoReply:
        """`span` counts the bytes of the sources end to end."""
        starts = accumulate((source.size for source in sources), initial=0)
        pieces = [
            (source, range(max(span.start - start, 0), min(span.stop - start, source.size)))
            for source, start in zip(sources, starts, strict=False)
            if start < span.stop and span.start < start + source.size
        ]
        if len(pieces) == 1:
            source, piece = pieces[0]
            parameters |= {"CopySourceRange": f"bytes={piece.start}-{piece.stop - 1}"}
            reply = self._have_service_work(
                "upload_part_copy", CopySource=self._as_source(source), **parameters
            )
            return dict(reply["CopyPartResult"])
        with closing(TemporaryFile(gettempdir(), len(span))) as file:
            filled, spare = 0, allocate(MIB)
            for chunk in (chunk for source, piece in pieces for chunk in Part(source, piece).chunks()):
                file.write(filled, chunk, spare)
                filled += chunk.size
            return self._send("upload_part", Part(file), **parameters)

    def _expect(self, size: int, checksum: tuple[str, str] | None = None) -> None:
        found = call(self.location, self.stat)
        if found.size != size or (checksum and found.checksum not in (None, checksum)):
            raise self._remove_as_damaged()

    async def _current_version(self) -> str | None:
        try:
            return (await self.stat()).version
        except Refusal as refusal:
            if refusal.status != 404:
                raise
        return None

    def _in_parts(self, parts: Sequence[Callable[..., BotoReply]], connections: Connections) -> None:
        """Each of `parts` is given a part number and the upload's id, and sends or copies that part."""
        algorithm = {"ChecksumAlgorithm": "CRC32"} if self._in_directory_bucket else {}
        kept = ("ETag", "ChecksumCRC32") if self._in_directory_bucket else ("ETag",)
        first: list[Callable[[], Awaitable[Any]]] = [
            partial(self._ask, "create_multipart_upload", **algorithm),
            self._current_version,
        ]
        started, replaced = side_by_side(with_retries(self.location, request) for request in first)
        upload = {"UploadId": started["UploadId"]}
        try:
            tasks = [partial(part, PartNumber=number, **upload) for number, part in enumerate(parts, 1)]
            listed = [
                {"PartNumber": number} | {key: reply[key] for key in kept}
                for number, reply in enumerate(in_parallel(tasks, connections), 1)
            ]
            self._complete(replaced, MultipartUpload={"Parts": listed}, **upload)
        except BaseException:
            try_briefly(self._ask("abort_multipart_upload", **upload))
            raise

    def _complete(self, replaced: str | None, **parameters: Any) -> None:
        try:
            self._have_service_work("complete_multipart_upload", **parameters)
        except NotFoundError:
            # The upload is gone also when an earlier attempt completed it, and only the reply was lost.
            if call(self.location, self._current_version) == replaced:
                raise

    def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        """The parts of a killed upload are invisible, and billed until they are aborted."""
        # A directory bucket has only the first of these markers.
        for page in self._pages("list_multipart_uploads", ["KeyMarker", "UploadIdMarker"]):
            for upload in page.get("Uploads", ()):
                if is_ours(upload["Key"].removeprefix(self._prefix)):
                    named = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                    call(self.location, partial(self._ask_bucket, "abort_multipart_upload", **named))
