"""What each kind of URL must offer. A method is one attempt, and raises the client's own errors."""

from __future__ import annotations

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from streamconv.basics.errors import NotFoundError, SourceChangedError, StorageError, UsageError
from streamconv.storage.connections import CONNECTION_MEMORY, Connections
from streamconv.storage.interfaces import File
from streamconv.storage.locations import refuse_hub_page, scheme_of
from streamconv.storage.remote.retries import call

T = TypeVar("T")
Write = Callable[[bytes], None]

CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
# Scheme: the extra that serves it, our module for it, and what in that module makes an object.
_KINDS = {
    "http": ("http", "web", "WebObject"),
    "https": ("http", "web", "WebObject"),
    "s3": ("s3", "s3", "S3Object"),
    "gs": ("gcs", "gcs", "GcsObject"),
    "hf": ("hub", "hub_cache", "hub_object"),
}
_making_a_client = threading.Lock()


class Stat(NamedTuple):
    size: int
    version: str | None
    modified: float | None = None
    is_gzipped: bool = False  # As `gcloud storage cp -z json` stores small files.


class RemoteObject(ABC):
    is_anonymous = False

    def __init__(self, location: str) -> None:
        self.location = location

    @abstractmethod
    def stat(self) -> Stat: ...

    @abstractmethod
    def download(self, span: range, pinned: Stat, write: Write) -> None:
        """Bytes of the pinned version, and of no other. They may stop before the end of `span`."""

    @abstractmethod
    def entries(self) -> dict[str, int | None]:
        """With this address as a folder: the size of each file in it, and None for each subfolder."""

    def frozen(self) -> str:
        """An address at which this file or folder stays as it is now, if the service has one."""
        return self.location

    def retried(self, method: Callable[..., T], *arguments: object) -> T:
        return call(self.location, lambda: method(*arguments), self.is_anonymous)

    def _check_range(self, content_range: str | None, span: range, pinned: Stat) -> None:
        match = CONTENT_RANGE.fullmatch(content_range or "")
        if match and int(match[2]) != pinned.size:
            raise SourceChangedError.of(self.location)
        if (int(match[1]) if match else 0) != span.start:
            raise self._ignores_range()

    def _ignores_range(self) -> StorageError:
        return StorageError(
            f"the server of {self.location} ignores Range requests, so the file cannot be read in parts. "
            "Serve it from one that supports them, such as nginx or a bucket, or download it"
        )


class BucketObject(RemoteObject):
    upload_memory = CONNECTION_MEMORY  # For each connection.

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._bucket, _, self._key = location.partition("://")[2].partition("/")
        self._prefix = f"{self._key.rstrip('/')}/".lstrip("/")

    def _refuse_bucket_as_file(self) -> None:
        if not self._key:
            raise NotFoundError(f"{self.location} is a bucket, where a file is needed")

    @abstractmethod
    def get(self) -> bytes:
        """A few bytes, whatever their version. The client does not retry this, nor `put` and `delete`."""

    @abstractmethod
    def put(self, content: bytes, only_if_absent: bool = False) -> None: ...

    @abstractmethod
    def delete(self) -> None: ...

    @abstractmethod
    def upload(self, file: File, connections: Connections) -> None:
        """The object appears whole, with every byte under a checksum on its way."""

    @abstractmethod
    def join(self, parts: Sequence[File], connections: Connections) -> None:
        """Become these objects of the same bucket, end to end."""

    def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        """With this address as a folder. `is_ours` is given paths within it."""

    def _by_name(self, sizes: dict[str, int | None]) -> dict[str, int | None]:
        """From the keys in a listing. Consoles mark a folder with an object that has the folder's own key."""
        sizes.pop(self._prefix, None)
        return {key.removeprefix(self._prefix).rstrip("/"): size for key, size in sizes.items()}


def shared_client(location: str, make: Callable[[], Any]) -> Any:
    """A client is slow to make and keeps its connections, so it serves until its settings may differ."""
    with _making_a_client:
        known = _clients(os.getpid(), frozenset(os.environ.items()))
        if make not in known:
            known[make] = call(location, make)
        return known[make]


@lru_cache(1)
def _clients(process: int, environment: object) -> dict[object, Any]:
    return {}


def remote_object(location: str) -> Any:
    refuse_hub_page(location)
    if (scheme := str(scheme_of(location))) not in _KINDS:
        raise UsageError(f"{location}: {scheme}:// is not supported; use a path, https, gs, s3 or hf")
    extra, module, name = _KINDS[scheme]
    try:
        make = getattr(import_module(f"{__package__}.{module}"), name)
    except ImportError:
        raise UsageError(
            f"{scheme}:// needs the extra streamconv[{extra}]. In a clone of streamconv, run: "
            f"pip install '.[{extra}]'"
        ) from None
    return make(location)
