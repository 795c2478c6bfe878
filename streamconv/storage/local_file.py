"""Reading a file on a disk.

It is opened for each read, which costs microseconds and lets a model have any number of files. It is
not memory-mapped: mapped pages count as resident, and a trainer that truncates the file would kill
us with SIGBUS.

gcsfuse starts a new download for each read that does not follow the last one on its descriptor. So there
each thread keeps the file open, and reads exactly the bytes that are wanted.
"""

from __future__ import annotations

import os
import stat
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager

from streamconv.basics import system
from streamconv.basics.arrays import Array
from streamconv.basics.errors import (
    InputError,
    NotFoundError,
    SourceChangedError,
    os_errors_reported,
    safe_text,
)
from streamconv.storage.disk import DiskFile
from streamconv.storage.interfaces import File


def _version(status: os.stat_result) -> str:
    # No device or inode number: those change when a disk is mounted again or on another machine.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def is_read_in_order(location: str) -> bool:
    return os.path.isabs(location) and system.file_system(location) == "fuse.gcsfuse"


class _KeptOpen(threading.local):
    disk: DiskFile | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _KeptOpen, ()

    def read_span(self, path: str, offset: int, out: Array) -> Array:
        if not self.disk:
            self.disk = DiskFile(path, os.O_RDONLY)
            weakref.finalize(self.disk, os.close, self.disk.descriptor)
        filled = 0
        while count := os.preadv(self.disk.descriptor, [out[filled:].data], offset + filled):
            filled += count
        return out[:filled]


class LocalFile(File):
    def __init__(self, path: str) -> None:
        self.location = os.path.abspath(path)
        self.name = safe_text(path)
        with os_errors_reported(path):
            try:
                # Without O_NONBLOCK, opening a named pipe waits for a writer.
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            except FileNotFoundError:
                raise NotFoundError(f"{path} does not exist") from None
            status = os.fstat(descriptor)
            os.close(descriptor)
        if stat.S_ISDIR(status.st_mode):
            raise InputError(f"{path} is a folder, where a file is needed")
        if not stat.S_ISREG(status.st_mode):
            raise InputError(
                f"{path} is a pipe or a device, and streamconv has to seek. Give a file, or the "
                "URL itself (https://, gs://, s3:// or hf://), which is read without a local copy"
            )
        self.size, self.version, self._written_at = status.st_size, _version(status), status.st_mtime_ns
        self.modified = status.st_mtime
        self._kept_open = _KeptOpen() if is_read_in_order(self.location) else None

    @contextmanager
    def _opened(self) -> Iterator[tuple[DiskFile, os.stat_result]]:
        """Opening also makes NFS ask the server, where stat may answer from its cache."""
        with os_errors_reported(self.name):
            try:
                disk = DiskFile(self.location, os.O_RDONLY)
            except FileNotFoundError:
                raise SourceChangedError.of(self.name) from None
            with closing(disk):
                status = os.fstat(disk.descriptor)
                if (status.st_size, status.st_mtime_ns) != (self.size, self._written_at):
                    raise SourceChangedError.of(self.name)
                yield disk, status

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        if self._kept_open:
            with os_errors_reported(self.name):
                span = self._kept_open.read_span(self.location, offset, buffer[:length])
        else:
            with self._opened() as (disk, _):
                span = disk.read_span(offset, length, buffer)
        if len(span) < length:
            raise SourceChangedError.of(self.name)
        return span

    def current_version(self) -> str:
        """A new change time alone may come from chmod or ln, or from a rewrite whose times were put back."""
        with self._opened() as (_, status):
            return _version(status)
