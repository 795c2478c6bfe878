"""What each kind of URL must offer. web.py, s3.py, gcs.py and hub.py each serve one.

fsspec's own readers hold whole replies in memory, read ahead, and accept a server that ignores
Range, and its writers check little. So fsspec gives the sessions, credentials and addresses, and the
requests are made here.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from streamconv.errors import SourceChangedError, StorageError, StreamconvError
from streamconv.sizes import MIB
from streamconv.storage.interfaces import File
from streamconv.storage.locations import scheme_of
from streamconv.storage.remote.failures import explain

SILENCE_SECONDS = 30.0
# S3 allows 10,000 parts, which makes 80 GB a shard. GCS wants a multiple of 256 KiB.
PART_BYTES = 8 * MIB
CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")

_KINDS = {
    "http": ("web", "WebObject"),
    "https": ("web", "WebObject"),
    "s3": ("s3", "S3Object"),
    "gs": ("gcs", "GcsObject"),
    "gcs": ("gcs", "GcsObject"),
    "hf": ("hub", "HubObject"),
}


def read_part(file: File, part: range) -> bytes:
    """Call it on the event loop's own thread. In a pool, glibc would keep a freed part for every thread."""
    return file.read(part.start, len(part))


class Stat(NamedTuple):
    size: int
    version: str | None
    checksum: tuple[str, str] | None = None  # Its kind, and its value in hexadecimal.
    gzipped: bool = False  # The size and the checksum are then those of the compressed bytes.


class RemoteObject(ABC):
    def __init__(self, location: str) -> None:
        self.location = location

    @abstractmethod
    async def stat(self) -> Stat: ...

    @abstractmethod
    def stream(self, start: int, end: int, pinned: Stat) -> AsyncGenerator[bytes, None]:
        """Bytes from `start` on, of the pinned version. They may stop before `end`, or run past it."""

    @abstractmethod
    async def entries(self) -> dict[str, int | None]:
        """With this address as a folder: the size of each file in it, and None for each subfolder."""

    async def frozen(self) -> str:
        """An address at which this folder's files stay as they are now, if the service has one."""
        return self.location

    def _ignores_range(self) -> StorageError:
        return StorageError(
            f"the server of {self.location} ignores Range requests, so the file cannot be read in parts. "
            "Serve it from one that supports them, such as nginx or a bucket, or download it"
        )

    def _check_range(self, content_range: str | None, start: int, pinned: Stat) -> None:
        match = CONTENT_RANGE.fullmatch(content_range or "")
        if match and int(match[2]) != pinned.size:
            raise SourceChangedError.of(self.location)
        if (int(match[1]) if match else 0) != start:
            raise self._ignores_range()


class BucketObject(RemoteObject):
    filesystem: Any

    @abstractmethod
    async def upload(self, file: File) -> None:
        """The object appears whole, and only if the service received the file's bytes."""

    @abstractmethod
    async def join(self, parts: Sequence[str]) -> None:
        """Become these objects of the same bucket, end to end."""

    async def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        """With this address as a folder. `is_ours` is given paths within it."""

    async def entries(self) -> dict[str, int | None]:
        url = self.location.rstrip("/")
        itself = self.filesystem._strip_protocol(url)  # Consoles put an empty object there to mark a folder.
        named = {entry["name"].rstrip("/"): entry for entry in await self.filesystem._ls(url, detail=True)}
        return {
            name.rpartition("/")[2]: entry["size"] if entry["type"] == "file" else None
            for name, entry in named.items()
            if name != itself
        }


def remote_object(location: str) -> RemoteObject:
    module, name = _KINDS[str(scheme_of(location))]
    try:  # Each module needs its own extra, so only one is imported.
        found: RemoteObject = getattr(import_module(f"{__package__}.{module}"), name)(location)
    except StreamconvError:
        raise
    except Exception as error:  # Credentials are read here, and each library has its own errors for them.
        raise explain(error, location) from None
    return found
