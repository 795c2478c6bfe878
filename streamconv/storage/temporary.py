"""Files with no name on the disk, so that a kill leaves nothing behind."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable

import numpy as np

from streamconv.basics.arrays import Array
from streamconv.basics.errors import StorageError, os_errors_reported
from streamconv.storage.connections import Connections
from streamconv.storage.disk import DiskFile
from streamconv.storage.interfaces import File, OutputFile

PREFIX = "streamconv-scratch-"


class MemoryFile(File):
    location = name = "memory"

    def __init__(self, content: Array) -> None:
        self.content, self.size = content, len(content)

    @classmethod
    def of(cls, content: bytes) -> MemoryFile:
        return cls(np.frombuffer(content, np.uint8))

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        return self.content[offset : offset + length]

    def write(self, offset: int, data: Array, spare: Array | None = None) -> None:
        self.content[offset : offset + data.size] = data


class TemporaryFile(File):
    def __init__(self, folder: str, size: int, syncs_early: bool = False) -> None:
        self.location = self.name = folder
        self.size = size
        with os_errors_reported(folder):
            descriptor, path = tempfile.mkstemp(prefix=PREFIX, dir=folder)
            os.close(descriptor)
            try:
                self.disk = DiskFile(path, os.O_RDWR)
            finally:
                os.unlink(path)
            self.disk.syncs_early = syncs_early
            try:
                self.disk.reserve(size)
            except BaseException:
                self.close()
                raise

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        span = self.disk.read_span(offset, length, buffer)
        if len(span) < length:
            raise StorageError(
                f"a temporary file in {self.name} is shorter than what was written to it; check that disk",
                retry=True,
            )
        return span

    def write(self, offset: int, data: Array, spare: Array | None = None) -> None:
        self.disk.write(offset, data, spare)

    def close(self) -> None:
        self.disk.close()


class UploadedWhenFinished(OutputFile):
    def __init__(self, size: int, upload: Callable[[File, Connections], object]) -> None:
        """`upload` is given the local file, and the connections that it may use."""
        self._file, self._upload = TemporaryFile(tempfile.gettempdir(), size), upload
        self.disk, self.path = self._file.disk, f"/dev/fd/{self._file.disk.descriptor}"

    def finish(self) -> object:
        return self._upload(self._file, self.connections)
