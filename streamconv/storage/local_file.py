"""Reading a file on a disk.

It is not memory-mapped: mapped pages count as resident, and a trainer that truncates the file
would kill us with SIGBUS.
"""

from __future__ import annotations

import os
import stat
import threading
from contextlib import suppress
from itertools import repeat

from streamconv.errors import InputError, NotFoundError, SourceChangedError, os_errors_reported, safe_text
from streamconv.storage import page_cache
from streamconv.storage.interfaces import Array, File

_MOST_BUFFERS_PER_CALL = 1024  # IOV_MAX on Linux and macOS.


def _version(status: os.stat_result) -> str:
    # No device or inode number: those change when a disk is mounted again or on another machine.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _direct(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_DIRECT)


class LocalFile(File):
    is_remote = False

    def __init__(self, path: str) -> None:
        self.location = os.path.abspath(path)
        self.name = safe_text(path)
        with os_errors_reported(path):
            try:
                # Without O_NONBLOCK, opening a named pipe waits for a writer.
                self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            except FileNotFoundError:
                raise NotFoundError(f"{path} does not exist") from None
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            self.close()
            if stat.S_ISDIR(status.st_mode):
                raise InputError(f"{path} is a folder, where a file is needed")
            raise InputError(
                f"{path} is a pipe or a device, and streamconv has to seek. Give a file, or the "
                "URL itself (https://, gs://, s3:// or hf://), which is read without a local copy"
            )
        os.set_blocking(self._descriptor, True)
        self.size = status.st_size
        self.version = _version(status)
        # Two threads that both make short system calls spend their time passing the GIL back and forth.
        self._short_reads = threading.Lock()

    def read_rows(self, offset: int, stride: int, rows: Array) -> None:
        offsets = range(offset, offset + len(rows) * stride, stride)
        with os_errors_reported(self.name):
            if stride == rows.shape[1]:
                step = _MOST_BUFFERS_PER_CALL
                batches = (list(rows[first : first + step]) for first in range(0, len(rows), step))
                count = sum(map(os.preadv, repeat(self._descriptor), batches, offsets[::step]))
            else:
                with self._short_reads:
                    page_cache.request_if_absent(self._descriptor, offsets, rows.shape[1])
                    count = sum(map(os.preadv, repeat(self._descriptor), zip(rows), offsets))
            if count != rows.size:
                for row, row_offset in zip(rows, offsets, strict=True):
                    self._read_fully(row_offset, row)

    def read_uncached(self, offset: int, content: Array) -> None:
        """A direct read spares a copy. It is refused unless it is aligned and the file system has them."""
        if hasattr(os, "O_DIRECT"):
            with (
                suppress(OSError),
                open(f"/proc/self/fd/{self._descriptor}", "rb", 0, opener=_direct) as file,
            ):
                count = os.preadv(file.fileno(), [content.data], offset)
                offset, content = offset + count, content[count:]
        with os_errors_reported(self.name):
            self._read_fully(offset, content)

    def _read_fully(self, offset: int, left: Array) -> None:
        while left.size:
            count = os.preadv(self._descriptor, [left.data], offset)
            if not count:
                raise SourceChangedError.of(self.name)
            left, offset = left[count:], offset + count

    def prefetch(self, offset: int, length: int) -> None:
        page_cache.prefetch(self._descriptor, offset, length)

    def release(self, offset: int, length: int) -> None:
        page_cache.release(self._descriptor, offset, length)

    def check_unchanged(self) -> None:
        try:
            # Opening again makes NFS ask the server, where stat may answer from its cache.
            with open(self.location, "rb") as again:
                versions = {_version(os.fstat(again.fileno())), _version(os.fstat(self._descriptor))}
        except FileNotFoundError:
            versions = set()
        if versions != {self.version}:
            raise SourceChangedError.of(self.name)

    def close(self) -> None:
        os.close(self._descriptor)
