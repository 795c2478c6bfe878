"""Amazon S3 and the services that speak its protocol, through boto3.

Its own `upload_fileobj` holds every part in memory, and `upload_file` fills the page cache, so we name the
parts. All but the last have one size, as Cloudflare R2 requires.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate
from tempfile import gettempdir
from typing import Any

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError

from streamconv.basics import progress
from streamconv.basics.arrays import allocate
from streamconv.basics.errors import SourceChangedError
from streamconv.basics.sizes import MIB
from streamconv.storage.connections import COPY_CONNECTIONS, MOST_KEPT_OPEN, PIECE_BYTES, Connections
from streamconv.storage.interfaces import File
from streamconv.storage.reader import FileReader, pieces_of
from streamconv.storage.remote.objects import BucketObject, Stat, Write, shared_client
from streamconv.storage.temporary import TemporaryFile

_MOST_PARTS = 10_000
_PART_RECEIPT = {"ETag", "ChecksumCRC32"}
# One copy within the service is as slow as one connection, so a larger object is copied in parts.
_COPY_PART_BYTES = 64 * MIB


def _new_clients() -> tuple[Any, Any, dict[str, str], bool]:
    """A client, one that does not retry, the checksum for uploads, and whether they are anonymous."""
    settings = botocore.session.get_session()
    session = boto3.Session(botocore_session=settings)
    is_anonymous = session.get_credentials() is None  # This raises if they are there but out of reach.
    takes_crc = settings.get_config_variable("request_checksum_calculation") == "when_supported"
    # Either a CRC or a signature guards a body. Each takes a pass over it, so one is enough.
    config = Config(max_pool_connections=MOST_KEPT_OPEN, s3={"payload_signing_enabled": not takes_crc})
    if is_anonymous:
        config = config.merge(Config(signature_version=botocore.UNSIGNED))
    once = session.client("s3", config=config.merge(Config(retries={"total_max_attempts": 1})))
    checksum = {"ChecksumAlgorithm": "CRC32"} if takes_crc else {}
    return session.client("s3", config=config), once, checksum, is_anonymous


def _version(reply: dict[str, Any]) -> str | None:
    return str(reply.get("ETag", "")).removeprefix("W/") or None


class _Body(FileReader):
    def read(self, size: int | None = -1) -> bytes:
        """boto3 asks for 1 MiB and takes less. Each thread's heap would keep several pieces of that size."""
        return super().read(size and min(size, PIECE_BYTES))


class S3Object(BucketObject):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._client, self._once, self._checksum, self.is_anonymous = shared_client(location, _new_clients)
        self._named = {"Bucket": self._bucket, "Key": self._key}
        self._under = {"Bucket": self._bucket, "Prefix": self._prefix}

    def stat(self) -> Stat:
        self._refuse_bucket_as_file()
        try:
            head = self._client.head_object(**self._named)
        except ClientError as error:
            if error.response["Error"].get("Code") in ("400", "403"):  # Only the reply to a GET says why.
                self._client.get_object(**self._named, Range="bytes=0-0")["Body"].close()
            raise
        modified = head["LastModified"].timestamp() if "LastModified" in head else None
        return Stat(head["ContentLength"], _version(head), modified, head.get("ContentEncoding") == "gzip")

    def download(self, span: range, pinned: Stat, write: Write) -> None:
        reply = self._client.get_object(**self._named, Range=f"bytes={span.start}-{span.stop - 1}")
        with closing(reply["Body"]) as body:
            if _version(reply) != pinned.version:  # Not IfMatch, which a service may ignore.
                raise SourceChangedError.of(self.location)
            self._check_range(reply.get("ContentRange"), span, pinned)
            for piece in body.iter_chunks(PIECE_BYTES):
                write(piece)

    def entries(self) -> dict[str, int | None]:
        sizes: dict[str, int | None] = {}
        for page in self._client.get_paginator("list_objects_v2").paginate(**self._under, Delimiter="/"):
            sizes |= {folder["Prefix"]: None for folder in page.get("CommonPrefixes", ())}
            sizes |= {file["Key"]: file["Size"] for file in page.get("Contents", ())}
        return self._by_name(sizes)

    def get(self) -> bytes:
        return bytes(self._once.get_object(**self._named)["Body"].read())

    def put(self, content: bytes, only_if_absent: bool = False) -> None:
        self._once.put_object(**self._named, Body=content, **({"IfNoneMatch": "*"} if only_if_absent else {}))

    def delete(self) -> None:
        self._once.delete_object(**self._named)

    def _send_part(self, file: File, span: range, **part: object) -> Any:
        with _Body(file, PIECE_BYTES, span) as body:
            reply = self._client.upload_part(**self._named, **self._checksum, **part, Body=body)
        progress.watcher.uploaded(len(span))
        return reply

    def upload(self, file: File, connections: Connections) -> None:
        spans = connections.equal_parts(file.size, _MOST_PARTS)
        self._in_parts(partial(self._send_part, file), spans, connections)

    def join(self, parts: Sequence[File], connections: Connections) -> None:
        size = sum(part.size for part in parts)
        if len(parts) > 1:  # A part that spans two sources has to pass through this machine, so it is short.
            spans = connections.equal_parts(size, _MOST_PARTS)
        else:
            connections = Connections(COPY_CONNECTIONS)
            spans = connections.equal_parts(size, _MOST_PARTS, _COPY_PART_BYTES)
        if len(parts) == len(spans) == 1:
            self._client.copy_object(**self._named, CopySource=parts[0].location.removeprefix("s3://"))
        else:
            self._in_parts(partial(self._copy_part, parts), spans, connections)

    def _copy_part(self, sources: Sequence[File], span: range, **part: object) -> Any:
        """`span` counts the bytes of the sources end to end."""
        starts = accumulate((source.size for source in sources), initial=0)
        shares = [
            (source, range(max(span.start - start, 0), min(span.stop - start, source.size)))
            for source, start in zip(sources, starts, strict=False)
            if start < span.stop and span.start < start + source.size
        ]
        if len(shares) == 1:
            source, share = shares[0]
            part["CopySource"] = source.location.removeprefix("s3://")
            part["CopySourceRange"] = f"bytes={share[0]}-{share[-1]}"
            return self._client.upload_part_copy(**self._named, **part)["CopyPartResult"]
        with closing(TemporaryFile(gettempdir(), len(span))) as file:
            filled, spare = 0, allocate(MIB)
            for piece in (piece for source, share in shares for piece in pieces_of(source, share)):
                file.write(filled, piece, spare)
                filled += piece.size
            return self._send_part(file, range(filled), **part)

    def _in_parts(self, make: Callable[..., Any], spans: Sequence[range], connections: Connections) -> None:
        started = self._client.create_multipart_upload(**self._named, **self._checksum)
        upload = {"UploadId": started["UploadId"]}

        def part(number: int, span: range) -> dict[str, object]:
            reply = make(span, PartNumber=number, **upload)
            return {"PartNumber": number} | {key: reply[key] for key in reply.keys() & _PART_RECEIPT}

        try:
            parts = connections.run([partial(part, *numbered) for numbered in enumerate(spans, 1)])
            self._client.complete_multipart_upload(**self._named, **upload, MultipartUpload={"Parts": parts})
        except BaseException:
            with suppress(Exception):  # The next command aborts it otherwise.
                self._once.abort_multipart_upload(**self._named, **upload)
            raise

    def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        """The parts of a killed upload are invisible, and billed until they are aborted."""
        pages = self._client.get_paginator("list_multipart_uploads").paginate(**self._under)
        for upload in pages.search("Uploads"):
            if upload and is_ours(upload["Key"].removeprefix(self._prefix)):
                named = {"Bucket": self._bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                self._client.abort_multipart_upload(**named)
