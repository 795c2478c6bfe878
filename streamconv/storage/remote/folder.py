"""A prefix in a bucket, or a folder on the Hub. A bucket's every write is atomic and durable."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from streamconv.basics import progress
from streamconv.basics.errors import NotFoundError, StorageError, safe_text
from streamconv.basics.workers import side_by_side
from streamconv.storage import locations
from streamconv.storage.connections import UPLOADS_AT_ONCE, Connections
from streamconv.storage.interfaces import File, Folder, OutputFile, WritableFolder
from streamconv.storage.remote.file import RemoteFile
from streamconv.storage.remote.lease import Lease
from streamconv.storage.remote.objects import remote_object
from streamconv.storage.temporary import UploadedWhenFinished


def open_remote_file(location: str) -> File:
    file = RemoteFile(location)
    if locations.scheme_of(location) != "hf":
        return file
    from streamconv.storage.remote.hub_cache import from_cache_if_there

    return from_cache_if_there(file)


class RemoteFolder(Folder):
    is_remote = True

    def __init__(self, location: str) -> None:
        self.location = self._frozen = location
        self.name = safe_text(location)
        self._listings: dict[str, dict[str, int | None]] = {}
        with suppress(NotFoundError):
            self._frozen = remote_object(location).frozen()

    def _url(self, path: str) -> str:
        return locations.child(self._frozen, path)

    def _object(self, path: str) -> Any:
        return remote_object(self._url(path))

    def _entries(self, path: str) -> dict[str, int | None]:
        """A folder that is only read is listed once."""
        if path not in self._listings:
            folder = self._object(path)
            try:
                self._listings[path] = folder.retried(folder.entries)
            except NotFoundError:
                self._listings[path] = {}
        return self._listings[path]

    def files(self, path: str = "") -> dict[str, int]:
        return {name: size for name, size in self._entries(path).items() if size is not None}

    def subfolders(self, path: str = "") -> list[str]:
        return [name for name, size in self._entries(path).items() if size is None]

    def open(self, path: str) -> File:
        return open_remote_file(self._url(path))


class BucketFolder(RemoteFolder, WritableFolder):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.write_memory = UPLOADS_AT_ONCE * self._object("").upload_memory

    def _entries(self, path: str) -> dict[str, int | None]:
        self._listings.clear()
        return super()._entries(path)

    def create(self, path: str, size: int) -> OutputFile:
        target = self._object(path)
        progress.watcher.will_upload(size)
        return UploadedWhenFinished(size, partial(target.retried, target.upload))

    def write(self, path: str, content: bytes) -> None:
        target = self._object(path)
        target.retried(target.put, content)

    def join(self, parts: Sequence[str], path: str, connections: int = 1) -> None:
        target, files = self._object(path), side_by_side([partial(self.open, p) for p in parts], connections)
        target.retried(target.join, files, Connections(connections))

    def move(self, old_path: str, new_path: str) -> None:
        self.join([old_path], new_path)
        self.remove(old_path)

    def remove(self, path: str) -> None:
        target = self._object(path)
        with suppress(NotFoundError):  # A retry may find that its first attempt worked.
            target.retried(target.delete)

    def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        folder = self._object("")
        with suppress(StorageError):  # It takes a permission that a role may lack.
            folder.retried(folder.abort_uploads, is_ours)

    @contextmanager
    def lock(self, subfolder: str) -> Iterator[Callable[[], None]]:
        lease = Lease(self._object(f"{subfolder}/lock"), self.name)
        with progress.watcher.writing_remotely(), lease:
            yield lease.check
