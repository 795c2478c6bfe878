"""Reading a `File` in order: in pieces, or for a library that wants one of Python's file objects."""

from __future__ import annotations

import io
from collections.abc import Iterator

from streamconv.basics.arrays import READ_MARGIN, Array, allocate
from streamconv.basics.sizes import MIB
from streamconv.basics.workers import raise_if_stopping
from streamconv.storage.interfaces import File


def pieces_of(file: File, span: range) -> Iterator[Array]:
    """Each lasts until the next is read."""
    buffer = allocate(MIB + READ_MARGIN)
    for start in span[::MIB]:
        raise_if_stopping()
        yield file.read_span(start, min(MIB, span.stop - start), buffer)


class FileReader(io.BufferedIOBase):
    def __init__(self, file: File, least_read: int = 0, span: range | None = None) -> None:
        self._file, self._least_read, self._span = file, least_read, span or range(file.size)
        self._position, self._window_start, self._window = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, len(self._span))[whence] + offset, 0)
        return self._position

    def close(self) -> None:
        self._window = b""  # A client may keep its request, and so this object, for a long time.

    def read(self, size: int | None = -1) -> bytes:
        left = max(len(self._span) - self._position, 0)
        size = left if size is None or size < 0 else min(size, left)
        start = self._position - self._window_start
        if not 0 <= start <= len(self._window) - size:
            raise_if_stopping()
            self._window_start, start, self._window = self._position, 0, b""
            self._window = self._file.read(self._span.start + self._position, max(size, self._least_read))
        self._position += size
        return self._window[start : start + size]
