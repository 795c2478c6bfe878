"""Sending a stretch of a local file as the body of a request.

A part is never held in memory. It is read from the disk once for its checksum, which has to be sent first,
and again while it is sent. So a connection takes the same memory however long its part is.
"""

from __future__ import annotations

import base64
import hashlib
import re
import zlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from streamconv.basics import progress
from streamconv.basics.arrays import READ_MARGIN, Array, allocate, round_up, split
from streamconv.basics.sizes import KIB, MIB
from streamconv.basics.workers import raise_if_stopping
from streamconv.storage.interfaces import File
from streamconv.storage.reader import FileReader
from streamconv.storage.remote import retries
from streamconv.storage.remote.failures import Corrupted, Refusal

T = TypeVar("T")

LEAST_PART_BYTES = 8 * MIB  # Shorter parts would spend more of their time waiting for replies.
_HASHED_AT_ONCE = 512 * KIB
_SENT_AT_ONCE = 256 * KIB
_WRONG_CHECKSUM = re.compile(r"BadDigest|MD5 hash|md5\w* validation failed")  # S3, GCS and its testbench.


def in_base64(digest: bytes) -> str:
    return base64.b64encode(digest).decode()


def md5_in_etag(etag: str, encryption: str | None) -> str | None:
    """S3's ETag is the content's MD5, unless the object came in parts or has a key of its own."""
    match = re.fullmatch(r'"?([0-9a-f]{32})"?', etag)
    return match[1] if match and encryption in (None, "AES256") else None


def equal_parts(size: int, connections: int, most: int, least_bytes: int = LEAST_PART_BYTES) -> list[range]:
    """All but the last have one length, and each connection gets as many, so that they end together."""
    count = min(max(size // least_bytes, 1), most)
    if count > connections:
        count -= count % connections
    return split(size, round_up(-(-size // count))) if size else [range(0)]


class Part(File):
    def __init__(self, file: File, span: range | None = None) -> None:
        self.location, self.name, self._file = file.location, file.name, file
        self._start, self.size = (span.start, len(span)) if span else (0, file.size)

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        return self._file.read_span(self._start + offset, length, buffer)

    def chunks(self) -> Iterator[Array]:
        """Each lasts until the next is read."""
        buffer = allocate(_HASHED_AT_ONCE + READ_MARGIN)
        for span in split(self.size, _HASHED_AT_ONCE):
            raise_if_stopping()
            yield self.read_span(span.start, len(span), buffer)

    def digest(self, algorithm: str) -> bytes:
        digest = hashlib.new(algorithm, usedforsecurity=False)
        for chunk in self.chunks():
            digest.update(chunk.data)
        return digest.digest()

    def crc32(self) -> bytes:
        crc = 0
        for chunk in self.chunks():
            crc = zlib.crc32(chunk.data, crc)
        return crc.to_bytes(4, "big")

    def send(self, name: str, request: Callable[[FileReader], Awaitable[T]]) -> T:
        """Make a request with this as its body, and again if it stalls, fails or arrives damaged."""
        body = FileReader(self)

        async def attempt() -> T:
            nonlocal body
            body = FileReader(self, _SENT_AT_ONCE)  # A cancelled attempt may still be reading the last one.
            try:
                return await request(body)
            except Refusal as refusal:
                if _WRONG_CHECKSUM.search(refusal.reason):
                    raise Corrupted from None
                raise

        # The bytes that wait in the socket's buffer look like silence, so an upload is given longer.
        reply = retries.call(name, attempt, lambda: body.tell(), 2 * retries.SILENCE_SECONDS)
        progress.watcher.uploaded(self.size)
        return reply
