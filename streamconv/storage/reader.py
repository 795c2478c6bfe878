"""A `File` for the libraries that want one of Python's file objects."""

from __future__ import annotations

import io

from streamconv.storage.interfaces import File


class FileReader(io.BufferedIOBase):
    def __init__(self, file: File, least_read: int = 0) -> None:
        self._file, self._least_read = file, least_read
        self._position, self._window_start, self._window = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._file.size)[whence] + offset, 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._file.size - self._position, 0)
        size = left if size is None or size < 0 else min(size, left)
        start = self._position - self._window_start
        if not 0 <= start <= len(self._window) - size:
            self._window_start, start = self._position, 0
            self._window = self._file.read(self._position, max(size, self._least_read))
        self._position += size
        return self._window[start : start + size]
