"""A prefix in a bucket, or a folder on the Hub. A bucket's every write is atomic and durable."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from streamconv.basics import progress
from streamconv.basics.errors import NotFoundError, StorageError, safe_text
from streamconv.storage import locations
from streamconv.storage.connections import LEAST_UPLOAD_MEMORY, Connections
from streamconv.storage.interfaces import CHECKED, File, Folder, OutputFile, WritableFolder
from streamconv.storage.remote.file import RemoteFile
from streamconv.storage.remote.lease import hold_lease
from streamconv.storage.remote.objects import BucketObject, remote_object
from streamconv.storage.temporary import MemoryFile, UploadedWhenFinished


def open_remote_file(location: str) -> File:
    file = RemoteFile(location)
    if locations.scheme_of(location) != "hf":
        return file
    from streamconv.storage.remote.hub_cache import from_cache_if_there

    return from_cache_if_there(file)


def is_remote_folder(location: str) -> bool:
    if locations.is_web(location):
        return location.partition("?")[0].endswith("/")
    if not location.endswith("/"):
        with suppress(NotFoundError):
            RemoteFile(location)
            return False
    folder = RemoteFolder(location)
    return bool(folder.files() or folder.subfolders())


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

    def _entries(self, path: str) -> dict[str, int | None]:
        """A folder that is only read is listed once."""
        if path not in self._listings:
            try:
                self._listings[path] = remote_object(self._url(path)).entries()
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
    write_memory = LEAST_UPLOAD_MEMORY

    def files(self, path: str = "") -> dict[str, int]:
        self._listings.clear()
        return super().files(path)

    def subfolders(self, path: str = "") -> list[str]:
        """Right after `files`, its listing answers this too."""
        names = super().subfolders(path)
        self._listings.clear()
        return names

    def _object(self, path: str) -> BucketObject:
        found = remote_object(self._url(path))
        assert isinstance(found, BucketObject)
        return found

    def create(self, path: str, size: int) -> OutputFile:
        def upload(file: File, connections: Connections) -> None:
            self._object(path).upload(file, connections)
            self.write(path + CHECKED, b"")

        progress.watcher.will_upload(size)
        return UploadedWhenFinished(size, upload)

    def write(self, path: str, content: bytes) -> None:
        self._object(path).upload(MemoryFile.of(content), Connections(1))

    def join(self, parts: Sequence[str], path: str, connections: int = 1) -> None:
        self._object(path).join([self._url(part) for part in parts], Connections(connections))

    def move(self, old_path: str, new_path: str) -> None:
        self.join([old_path], new_path)
        self.remove(old_path)

    def remove(self, path: str) -> None:
        self._object(path).remove()

    def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        with suppress(StorageError):  # It takes a permission that a role may lack.
            self._object("").abort_uploads(is_ours)

    def make_subfolder(self, path: str) -> None:
        """A prefix needs no making."""

    def remove_if_empty(self, subfolder: str) -> None:
        """A prefix goes with its last object."""

    def sync(self) -> None:
        """Nothing is pending."""

    @contextmanager
    def lock(self, subfolder: str) -> Iterator[Callable[[], None]]:
        lease = hold_lease(self._object(f"{subfolder}/lock"), self.name)
        with progress.watcher.writing_remotely(), lease as check:
            yield check
