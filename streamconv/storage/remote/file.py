"""Reading one version of a remote file, in explicit ranges, straight into the caller's buffer."""

from __future__ import annotations

import hashlib
import zlib
from contextlib import aclosing, suppress
from typing import Any

import numpy as np

from streamconv.basics.arrays import Array, split
from streamconv.basics.errors import InputError, SourceChangedError, StorageError, safe_text
from streamconv.basics.sizes import KIB, format_size
from streamconv.storage.connections import CONNECTION_MEMORY, MOST_RANGES, RANGE_BYTES
from streamconv.storage.interfaces import File
from streamconv.storage.remote.failures import Vanished, status_of
from streamconv.storage.remote.objects import Stat, remote_object
from streamconv.storage.remote.retries import call, side_by_side, with_retries

_WHOLE_READS = 3
_HEAD_BYTES = 4 * KIB


def git_id(content: bytes, digits: int) -> str:
    """A repository's ids have 40 digits if it uses SHA-1, and 64 if it uses SHA-256."""
    header = b"blob %d\0" % len(content)
    digest = hashlib.new("sha256" if digits == 64 else "sha1", header, usedforsecurity=False)
    digest.update(content)
    return digest.hexdigest()


def has_checksum(content: bytes, checksum: tuple[str, str] | None) -> bool:
    if checksum is None:
        return True
    kind, expected = checksum
    if kind == "hub":  # The SHA-256 of a large file, or the git id of a small one, which may be as long.
        return expected == git_id(content, len(expected)) or expected == hashlib.sha256(content).hexdigest()
    return expected == hashlib.new(kind, content, usedforsecurity=False).hexdigest()


class RemoteFile(File):
    read_memory = MOST_RANGES * CONNECTION_MEMORY  # For one thread. Lanes each have their own besides.

    def __init__(self, location: str, pinned: Stat | None = None, frozen: str | None = None) -> None:
        self.location = location
        self.name = safe_text(location)
        self._object = remote_object(frozen or location)
        self._pinned = pinned or call(self.name, self._object.stat)
        self.frozen = frozen or self._object.frozen()
        self.size, self.version = self._pinned.size, self._pinned.version
        self.checksum, self.modified = self._pinned.checksum, self._pinned.modified
        self._head = b""

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.location, self._pinned, self.frozen)

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        if self._pinned.gzipped:
            raise InputError(
                f"{self.name} is stored with gzip encoding, so it cannot be read in parts. Upload it again "
                "without compression"
            )
        count = min(max(length // RANGE_BYTES, 1), MOST_RANGES)
        ranges = split(length, max(-(-length // count), 1))
        side_by_side(self._fetch(offset + part.start, buffer[part.start : part.stop]) for part in ranges)
        return buffer[:length]

    def read(self, offset: int, length: int) -> bytes:
        """A file's start is read several times, to tell its kind and then for its header, so it is kept."""
        if offset + length > _HEAD_BYTES:
            return super().read(offset, length)
        self._head = self._head or super().read(0, _HEAD_BYTES)
        return self._head[offset : offset + length]

    def read_whole(self, limit: int, kind: str) -> bytes:
        self.refuse_over(limit, kind)
        for _ in range(_WHOLE_READS):
            buffer = np.empty(self.size, np.uint8)
            if self.size:
                side_by_side([self._fetch(0, buffer)])
            content = buffer.tobytes()
            if has_checksum(content, self.checksum):
                return self._unpacked(content, limit, kind) if self._pinned.gzipped else content
        raise StorageError(
            f"{self.name} does not match the checksum that its server gives for it, even when fetched again. "
            "Something on the way, such as a proxy, may be changing it; try again later",
            retry=True,
        )

    def _unpacked(self, content: bytes, limit: int, kind: str) -> bytes:
        stream = zlib.decompressobj(wbits=31)
        with suppress(zlib.error):
            content = stream.decompress(content, limit)
        if not stream.eof or stream.unused_data:
            raise InputError(
                f"{self.name} is stored with gzip encoding, and is damaged or unpacks to over the limit of "
                f"{format_size(limit)} for {kind}"
            )
        return content

    async def _fetch(self, offset: int, out: Array) -> None:
        """Fill `out` from one range. A retry goes on from the byte where the last reply stopped."""
        filled = 0

        async def attempt() -> None:
            nonlocal filled
            if filled == out.size:  # The last reply brought every byte, and then stalled before its end.
                return
            if self._pinned.gzipped:
                filled = 0
            try:
                async with aclosing(
                    self._object.stream(offset + filled, offset + out.size, self._pinned)
                ) as reply:
                    async for chunk in reply:
                        wanted = np.frombuffer(chunk, np.uint8)[: out.size - filled]
                        out[filled : filled + wanted.size] = wanted
                        filled += wanted.size
                        if len(chunk) > wanted.size:
                            break
            except Exception as error:
                if status_of(error) == 416:  # It has shrunk.
                    raise SourceChangedError.of(self.name) from None
                if status_of(error) == 404:  # On GCS, so is a generation that has been replaced.
                    await self._check_unchanged()
                    raise Vanished from None
                if filled < out.size:
                    raise
            if filled < out.size:
                raise ConnectionError(0, "its replies stop short")

        await with_retries(self.name, attempt, lambda: filled)

    async def _check_unchanged(self) -> None:
        try:
            now = await self._object.stat()
        except Exception as error:
            if status_of(error) == 404:
                raise Vanished from None
            raise
        if (now.size, now.version) != (self.size, self.version):
            raise SourceChangedError.of(self.name)

    def current_version(self) -> str | None:
        call(self.name, self._check_unchanged)
        return self.version
