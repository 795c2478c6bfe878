"""What each kind of URL must offer. web.py, s3.py, gcs.py and hub.py each serve one.

fsspec's own readers hold whole replies in memory, read ahead, and accept a server that ignores Range. The
libraries' writers check little, and can wait for ever. So they give the sessions, credentials and addresses,
and the requests are made here.

A coroutine here is one attempt at a request, which its caller retries. A plain method does its own retrying.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

from streamconv.basics.errors import NotFoundError, SourceChangedError, StorageError, StreamconvError
from streamconv.storage.connections import Connections
from streamconv.storage.interfaces import File
from streamconv.storage.locations import scheme_of
from streamconv.storage.remote.failures import explain
from streamconv.storage.remote.retries import call

CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")

_KINDS = {
    "http": ("web", "WebObject"),
    "https": ("web", "WebObject"),
    "s3": ("s3", "S3Object"),
    "gs": ("gcs", "GcsObject"),
    "hf": ("hub_cache", "hub_object"),
}


class Stat(NamedTuple):
    size: int
    version: str | None
    checksum: tuple[str, str] | None = None  # Its kind, and its value in hexadecimal.
    gzipped: bool = False  # The size and the checksum are then those of the compressed bytes.
    modified: float | None = None


class RemoteObject(ABC):
    def __init__(self, location: str) -> None:
        self.location = location

    @abstractmethod
    async def stat(self) -> Stat: ...

    @abstractmethod
    def stream(self, start: int, end: int, pinned: Stat) -> AsyncGenerator[bytes, None]:
        """Bytes from `start` on, of the pinned version. They may stop before `end`, or run past it."""

    @abstractmethod
    def entries(self) -> dict[str, int | None]:
        """With this address as a folder: the size of each file in it, and None for each subfolder."""

    def frozen(self) -> str:
        """An address at which this file or folder stays as it is now, if the service has one."""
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
    @abstractmethod
    async def get(self) -> bytes:
        """Read a few bytes in one request, whatever their version."""

    @abstractmethod
    async def put(self, content: bytes, only_if_absent: bool = False) -> None:
        """Write a few bytes in one request."""

    @abstractmethod
    async def delete(self) -> None: ...

    @abstractmethod
    def upload(self, file: File, connections: Connections) -> None:
        """The object appears whole, and only if the service received the file's bytes."""

    @abstractmethod
    def join(self, parts: Sequence[str], connections: Connections) -> None:
        """Become these objects of the same bucket, end to end."""

    def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        """With this address as a folder. `is_ours` is given paths within it."""

    def remove(self) -> None:
        with suppress(NotFoundError):  # A retry may find that its first attempt worked.
            call(self.location, self.delete)

    def _remove_as_damaged(self) -> StorageError:
        self.remove()
        return StorageError(
            f"{self.location} came out with another size or checksum than what was sent, so it was removed. "
            "Run the same command again",
            retry=True,
        )


def entries_under(prefix: str, sizes: Mapping[str, int | None]) -> dict[str, int | None]:
    """Turn the keys in a bucket's listing into names. Consoles mark a folder with an object at `prefix`."""
    return {key.removeprefix(prefix).rstrip("/"): size for key, size in sizes.items() if key != prefix}


def remote_object(location: str) -> RemoteObject:
    module, name = _KINDS[str(scheme_of(location))]
    try:  # Each module needs its own extra, so only one is imported.
        found: RemoteObject = getattr(import_module(f"{__package__}.{module}"), name)(location)
    except StreamconvError:
        raise
    except Exception as error:  # Credentials are read here, and each library has its own errors for them.
        raise explain(error, location) from None
    return found
