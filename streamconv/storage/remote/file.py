"""Reading one version of a remote file, in ranges, into the caller's buffer."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from streamconv.basics.arrays import Array, split_evenly
from streamconv.basics.errors import InputError, SourceChangedError, safe_text
from streamconv.basics.workers import side_by_side
from streamconv.storage.connections import CONNECTION_MEMORY, LONGEST_RANGE, MOST_RANGES, RANGE_BYTES
from streamconv.storage.interfaces import File
from streamconv.storage.remote.objects import RemoteObject, Stat, remote_object
from streamconv.storage.remote.retries import Failure

_HEAD_BYTES = 4096


def _vanished() -> ConnectionError:
    """This is retried, since caches and load balancers give stray ones."""
    return ConnectionError("it was there, but now gets HTTP 404")


class RemoteFile(File):
    read_memory = MOST_RANGES * CONNECTION_MEMORY  # For one thread. Lanes each have their own besides.
    read_ahead: Callable[[int, Array], None] | None = None  # While it is set, it takes the place of `fetch`.

    def __init__(self, location: str, pinned: Stat | None = None, frozen: str | None = None) -> None:
        self.location, self.name, self._head = location, safe_text(location), b""
        self._object: RemoteObject = remote_object(frozen or location)
        self._pinned: Stat = pinned or self._object.retried(self._object.stat)
        self.frozen = frozen or self._object.frozen()
        self.size, self.version, self.modified, _ = self._pinned

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.location, self._pinned, self.frozen)

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        if self._pinned.is_gzipped:
            raise InputError(
                f"{self.name} is stored with gzip encoding, so it cannot be read in parts. Upload it again "
                "without compression"
            )
        (self.read_ahead or self.fetch)(offset, buffer[:length])
        return buffer[:length]

    def read_whole(self, limit: int, kind: str) -> bytes:
        if not self._pinned.is_gzipped:
            return super().read_whole(limit, kind)
        self.refuse_over(limit, kind)
        self.fetch(0, packed := np.empty(self.size, np.uint8))
        with suppress(OSError, EOFError, zlib.error), gzip.open(io.BytesIO(packed.data)) as unpacked:
            if len(content := unpacked.read(limit + 1)) <= limit:
                return content
        raise InputError(f"{self.name} has gzip encoding, and is damaged or unpacks to too much for {kind}")

    def read(self, offset: int, length: int) -> bytes:
        """A file's start is read several times, to tell its kind and then for its header, so it is kept."""
        if offset + length > _HEAD_BYTES:
            return super().read(offset, length)
        self._head = self._head or super().read(0, _HEAD_BYTES)
        return self._head[offset : offset + length]

    def fetch(self, offset: int, out: Array, most_ranges: int = MOST_RANGES) -> None:
        count = min(max(out.size // RANGE_BYTES, 1), most_ranges)
        spans = split_evenly(out.size, min(-(-out.size // count), LONGEST_RANGE)) if out.size else []
        # Once this view is released, a request that was abandoned cannot write into the caller's buffer.
        with memoryview(out.data) as room:
            side_by_side([partial(self._fetch_range, offset, room, span) for span in spans], count)

    def _fetch_range(self, offset: int, room: memoryview, span: range) -> None:
        """A reply that is cut short is followed by one for the rest, any number of times."""
        filled = span.start

        def write(chunk: bytes) -> None:
            nonlocal filled
            room[filled : min(filled + len(chunk), span.stop)] = chunk  # Raises if it is too long.
            filled += len(chunk)

        def advance() -> None:
            before = filled
            try:
                self._object.download(range(offset + filled, offset + span.stop), self._pinned, write)
            except Exception as error:
                failure = Failure(error)
                if failure.status in (404, 416):
                    self._check_unchanged()
                    raise _vanished() from None
                if filled == before or not failure.may_pass:
                    raise
            if filled == before:
                raise ConnectionError("its replies are empty")

        while filled < span.stop:
            self._object.retried(advance)

    def _check_unchanged(self) -> None:
        try:
            now = self._object.stat()
        except Exception as error:
            if Failure(error).status == 404:
                raise _vanished() from None
            raise
        if (now.size, now.version) != (self.size, self.version):
            raise SourceChangedError.of(self.name)

    def current_version(self) -> str | None:
        self._object.retried(self._check_unchanged)
        return self.version
