"""What the rest of the package needs from a disk or a bucket."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamconv.errors import InputError
from streamconv.sizes import format_size
from streamconv.storage.output_file import OutputFile

Array = NDArray[Any]


class File(ABC):
    """One version of a file, read at offsets from any number of threads."""

    location: str  # Opens it again in another process. May hold secrets.
    name: str  # For messages.
    size: int
    version: str | None  # None if the storage cannot tell one version from the next.
    is_remote: bool
    read_memory = 0  # What reading may take, beyond the caller's buffers.

    @abstractmethod
    def read_rows(self, offset: int, stride: int, rows: Array) -> None:
        """Fill row i of a two-dimensional byte array from `offset + i * stride`."""

    @abstractmethod
    def check_unchanged(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def prefetch(self, offset: int, length: int) -> None:  # noqa: B027
        """Hint that these bytes are needed soon. May block until they have arrived."""

    def release(self, offset: int, length: int) -> None:  # noqa: B027
        """Hint that these bytes are not needed again."""

    def read_uncached(self, offset: int, content: Array) -> None:
        """Fill a flat byte array with bytes that are not needed again."""
        self.read_rows(offset, content.size, content[None])

    def read(self, offset: int, length: int) -> bytes:
        """Return fewer bytes than asked for only at the end of the file."""
        row = np.empty((1, max(0, min(length, self.size - offset))), np.uint8)
        if row.size:
            self.read_rows(offset, row.size, row)
        return row.tobytes()

    def read_whole(self, limit: int, kind: str) -> bytes:
        if self.size > limit:
            raise InputError(
                f"{self.name} is {format_size(self.size)}, over the limit of {format_size(limit)} "
                f"for {kind}; is it the right file?"
            )
        return self.read(0, self.size)


class Folder(ABC):
    """A directory or a bucket prefix. Paths are relative to it and use forward slashes."""

    location: str
    name: str
    is_remote: bool
    write_memory = 0  # What finishing a file may take.

    @abstractmethod
    def files(self, path: str = "") -> dict[str, int]:
        """Names and sizes of the files directly in `path`; none if it does not exist."""

    @abstractmethod
    def subfolders(self, path: str = "") -> list[str]: ...

    @abstractmethod
    def open(self, path: str) -> File: ...

    @abstractmethod
    def local_copies(self, paths: Sequence[str]) -> AbstractContextManager[Iterator[dict[str, File]]]:
        """These files, open for many short reads, in groups. A group closes when the next is taken."""

    @abstractmethod
    def create(self, path: str, size: int) -> OutputFile:
        """A file that appears at `path`, whole and durable, when it is finished."""

    @abstractmethod
    def make_subfolder(self, path: str) -> None: ...

    @abstractmethod
    def move(self, old_path: str, new_path: str) -> None:
        """`new_path` changes in one step."""

    @abstractmethod
    def remove(self, path: str) -> None: ...

    @abstractmethod
    def remove_subfolder(self, path: str) -> None:
        """Remove it with its files."""

    @abstractmethod
    def sync(self) -> None:
        """Make the moves and removals so far outlast a power cut."""

    @abstractmethod
    def lock(self, subfolder: str) -> AbstractContextManager[Callable[[], None]]:
        """Exclude other runs, with a file in `subfolder`. Yields a check that the lock still holds."""

    def write(self, path: str, content: bytes) -> None:
        with self.create(path, len(content)) as file:
            file.write(0, content)
            file.finish()
