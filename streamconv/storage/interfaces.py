"""What the rest of the package needs from a disk or a bucket."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing

import numpy as np

from streamconv.basics.arrays import ALIGNMENT, READ_MARGIN, Array, allocate
from streamconv.basics.errors import InputError, SourceChangedError, StorageError
from streamconv.basics.sizes import MIB, format_size
from streamconv.storage.connections import Connections
from streamconv.storage.disk import DiskFile


def lock_is_taken(folder_name: str) -> StorageError:
    return StorageError(
        f"another streamconv command is writing to {folder_name}; wait for it or stop it", retry=True
    )


def lock_is_lost(folder_name: str) -> StorageError:
    return StorageError(
        f"the lock on {folder_name} was removed, or taken by another streamconv command. "
        "Run this command again once no other is writing there",
        retry=True,
    )


class File(ABC):
    """One version of a file, read at offsets by any thread. It needs no closing, and can be pickled."""

    location: str  # May hold secrets.
    name: str  # For messages.
    size: int
    version: str | None = None  # Changes with the content, and maybe without. None if there is no telling.
    modified: float | None = None  # In seconds since the epoch. None if its service does not say.
    read_memory = 0  # What reading may take, beyond the caller's buffers.

    @abstractmethod
    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        """The bytes, as a part of `buffer`, which is aligned and has `READ_MARGIN` to spare."""

    def current_version(self) -> str | None:
        """Raises SourceChangedError if the file has plainly been rewritten since it was opened."""
        return self.version

    def refuse_if_rewritten(self) -> None:
        """A version that is merely new, as after `chmod`, passes."""
        self.current_version()

    def has_changed(self) -> bool:
        try:
            return self.current_version() != self.version
        except SourceChangedError:
            return True

    def read(self, offset: int, length: int) -> bytes:
        """Return fewer bytes than asked for only at the end of the file."""
        length = min(length, self.size - offset)
        if length <= 0:
            return b""
        buffer = np.empty(length + READ_MARGIN + ALIGNMENT, np.uint8)
        return self.read_span(offset, length, buffer[-buffer.ctypes.data % ALIGNMENT :]).tobytes()

    def refuse_over(self, limit: int, kind: str) -> None:
        if self.size > limit:
            raise InputError(
                f"{self.name} is {format_size(self.size)}, over the limit of {format_size(limit)} "
                f"for {kind}; is it the right file?"
            )

    def read_whole(self, limit: int, kind: str) -> bytes:
        self.refuse_over(limit, kind)
        return self.read(0, self.size)

    def __repr__(self) -> str:
        return f"<file {self.name}>"


class OutputFile(ABC):
    """Local bytes on their way to their place. Closing it unfinished leaves nothing behind."""

    disk: DiskFile
    path: str  # Opens the local bytes, for as long as this is open.
    start = 0  # Where in `disk` they begin.
    connections: Connections  # For its upload, shared with other files. Whoever fills the file sets this.

    @abstractmethod
    def finish(self) -> object:
        """Make them durable in their place. Returns whatever publishing needs to know of that."""

    def write(self, offset: int, content: bytes | Array, spare: Array | None = None) -> None:
        self.disk.write(self.start + offset, np.frombuffer(content, np.uint8), spare)

    def close(self) -> None:
        self.disk.close()


class Folder(ABC):
    """A directory, a bucket prefix or a repository. Paths are relative to it and use forward slashes."""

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


class WritableFolder(Folder):
    uploads = True  # Whether a file is built under TMPDIR, and sent here when it is finished.

    @abstractmethod
    def create(self, path: str, size: int) -> OutputFile:
        """A file that appears at `path`, whole and durable, when it is finished."""

    def make_subfolder(self, path: str) -> None:
        """A bucket needs neither this, nor `remove_if_empty` and `sync`."""

    @abstractmethod
    def move(self, old_path: str, new_path: str) -> None:
        """`new_path` changes in one step."""

    @abstractmethod
    def remove(self, path: str) -> None: ...

    def remove_if_empty(self, subfolder: str) -> None: ...

    def sync(self) -> None:
        """Make the moves and removals so far outlast a power cut."""

    @abstractmethod
    def lock(self, subfolder: str) -> AbstractContextManager[Callable[[], None]]:
        """Exclude other commands, with a file in `subfolder`. Yields a check that the lock still holds."""

    def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        """Drop what killed commands left of their uploads to these paths, where a service keeps that."""

    def join(self, parts: Sequence[str], path: str, connections: int = 1) -> None:
        """Make `path`, in one step, of these files end to end. Only where files are uploaded.

        `connections` is for several files. A single one is copied over up to `COPY_CONNECTIONS`.
        """
        raise NotImplementedError

    def write(self, path: str, content: bytes) -> None:
        with closing(self.create(path, len(content))) as file:
            file.write(0, content, allocate(MIB))
            file.finish()
