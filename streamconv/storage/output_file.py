"""Writing one file at offsets, past the page cache where the system allows it."""

from __future__ import annotations

import errno
import fcntl
import os
from abc import ABC, abstractmethod
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamconv.storage import page_cache

# Direct writes need their address, offset and length to be multiples of the disk's block size.
ALIGNMENT = 4096


def sync_to_disk(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):
        # On macOS fsync stops at the drive's cache. Not every file system there can go further.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


class OutputFile(ABC):
    """A local file on its way to a folder. Closing it unfinished leaves nothing behind."""

    def __init__(self, descriptor: int, path: str, size: int) -> None:
        self.path = path
        self._descriptor = descriptor
        self._open_descriptors = [descriptor]
        self._direct: int | None = None
        try:
            os.ftruncate(descriptor, size)
        except BaseException:
            self.close()
            raise
        if hasattr(os, "O_DIRECT"):
            with suppress(OSError):
                self._direct = os.open(path, os.O_WRONLY | os.O_DIRECT)
                self._open_descriptors.append(self._direct)

    def write(self, offset: int, content: bytes | NDArray[Any]) -> None:
        left = np.frombuffer(content, np.uint8)
        while left.size:
            aligned = not (left.ctypes.data | offset | left.size) % ALIGNMENT
            descriptor = self._direct if aligned and self._direct is not None else self._descriptor
            try:
                written = os.pwrite(descriptor, left.data, offset)
            except OSError as error:
                if descriptor == self._descriptor or error.errno != errno.EINVAL:
                    raise
                self._direct = None  # This file system wants another alignment.
                continue
            left, offset = left[written:], offset + written

    def write_rows(self, offset: int, stride: int, rows: NDArray[Any]) -> None:
        """Write row i of a contiguous byte array at `offset + i * stride`."""
        if stride == rows.shape[1]:
            self.write(offset, rows)
            return
        offsets = range(offset, offset + len(rows) * stride, stride)
        if sum(map(os.pwrite, repeat(self._descriptor), rows, offsets)) != rows.size:
            for row, row_offset in zip(rows, offsets, strict=True):
                self.write(row_offset, row)

    def start_write_back(self) -> None:
        """Keeps the closing sync short, and dirty pages from piling up."""
        page_cache.release(self._descriptor, 0, 0)

    @abstractmethod
    def finish(self) -> None: ...

    def close(self) -> None:
        while self._open_descriptors:
            os.close(self._open_descriptors.pop())

    def __enter__(self) -> OutputFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
