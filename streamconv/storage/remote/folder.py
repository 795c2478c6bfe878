"""A prefix in a bucket, or a folder on the Hub. A bucket's every write is atomic and durable."""

from __future__ import annotations

import asyncio
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

from streamconv.errors import InputError, NotFoundError, StorageError, os_errors_reported, safe_text
from streamconv.sizes import MIB
from streamconv.storage import locations
from streamconv.storage.interfaces import File, Folder
from streamconv.storage.local_file import LocalFile
from streamconv.storage.output_file import OutputFile
from streamconv.storage.remote.file import RemoteFile
from streamconv.storage.remote.filesystems import filesystem_for
from streamconv.storage.remote.lease import hold_lease
from streamconv.storage.remote.retries import call
from streamconv.workers import Workers

# S3 allows 10,000 parts, which makes 80 GB a shard. GCS wants a multiple of 256 KiB.
_PART_BYTES = 8 * MIB
_S3_PARTS_AT_ONCE = 2


def _nameless_file() -> tuple[int, str]:
    """A descriptor and a path that opens it. With no name on the disk, a kill leaves nothing behind."""
    with tempfile.TemporaryFile() as file:
        descriptor = os.dup(file.fileno())
    return descriptor, f"/dev/fd/{descriptor}"


class _UploadedWhenFinished(OutputFile):
    def __init__(self, size: int, upload: Callable[[str], None]) -> None:
        self._upload = upload
        super().__init__(*_nameless_file(), size)

    def finish(self) -> None:
        self._upload(self.path)


class _Copy(LocalFile):
    def check_unchanged(self) -> None:
        """It has no name by which anyone could change it."""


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
    write_memory = 5 * _PART_BYTES  # The parts in flight, and the libraries' copies of them.

    def __init__(self, location: str) -> None:
        self.location = location
        self.name = safe_text(location)
        self._filesystem = filesystem_for(location)
        self._is_s3 = locations.scheme_of(location) == "s3"

    def _url(self, path: str) -> str:
        return locations.child(self.location, path)

    def _entries(self, path: str, kind: str) -> dict[str, int]:
        if locations.is_web(self.location):
            raise InputError(f"{self.name} is a web folder, which cannot be listed; give the file's own URL")
        url = self._url(path).rstrip("/")

        async def list_folder() -> Any:
            if self._filesystem.async_impl:
                return await self._filesystem._ls(url, detail=True)
            return await asyncio.to_thread(self._filesystem.ls, url, detail=True, refresh=True)

        try:
            entries = call(url, list_folder)
        except NotFoundError:
            return {}
        itself = self._filesystem._strip_protocol(url)  # Consoles put an empty object there to mark a folder.
        named = {entry["name"].rstrip("/"): entry for entry in entries if entry["type"] == kind}
        return {name.rpartition("/")[2]: entry["size"] for name, entry in named.items() if name != itself}

    def files(self, path: str = "") -> dict[str, int]:
        return self._entries(path, "file")

    def subfolders(self, path: str = "") -> list[str]:
        return list(self._entries(path, "directory"))

    def open(self, path: str) -> File:
        return RemoteFile(self._url(path))

    @contextmanager
    def local_copies(self, paths: Sequence[str]) -> Iterator[Iterator[dict[str, File]]]:
        """One at a time, while the next downloads."""
        with Workers() as workers:
            pool = workers.pool(1)

            def groups() -> Any:
                upcoming = pool.submit(self._download, paths[0])
                for path, following in zip(paths, [*paths[1:], None], strict=True):
                    with closing(upcoming.result()) as copy:
                        if following:
                            upcoming = pool.submit(self._download, following)
                        yield {path: copy}

            with closing(groups()) as copies:
                yield copies

    def _download(self, path: str) -> File:
        file = self.open(path)
        with os_errors_reported(tempfile.gettempdir()):
            descriptor, local_path = _nameless_file()
            with open(descriptor, "wb") as copy:
                for offset in range(0, file.size, 2 * _PART_BYTES):
                    copy.write(file.read(offset, 2 * _PART_BYTES))
                copy.flush()
                return _Copy(local_path)

    def create(self, path: str, size: int) -> OutputFile:
        url = self._url(path)
        options = {"max_concurrency": _S3_PARTS_AT_ONCE} if self._is_s3 else {}

        def upload(local_path: str) -> None:
            # Not a file opened for writing: fsspec would finalize that, cut short, after an error.
            call(url, lambda: self._filesystem._put_file(local_path, url, chunksize=_PART_BYTES, **options))

        with os_errors_reported(tempfile.gettempdir()):
            return _UploadedWhenFinished(size, upload)

    def make_subfolder(self, path: str) -> None:
        """A prefix needs no making."""

    def move(self, old_path: str, new_path: str) -> None:
        old, new = self._url(old_path), self._url(new_path)
        call(new, lambda: self._filesystem._cp_file(old, new))
        self.remove(old_path)

    def remove(self, path: str) -> None:
        url = self._url(path)
        with suppress(NotFoundError):  # A retry may find that its first attempt worked.
            call(url, lambda: self._filesystem._rm_file(url))

    def remove_subfolder(self, path: str) -> None:
        for name in self.files(path):
            self.remove(f"{path}/{name}")
        if self._is_s3:
            with suppress(StorageError):  # It takes a permission that a role may lack.
                call(self.name, lambda: self._abort_uploads(path))

    async def _abort_uploads(self, path: str) -> None:
        """The parts of a killed upload are invisible, and billed until they are aborted."""
        bucket, prefix, _ = self._filesystem.split_path(self._url(path))
        listing = await self._filesystem._call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in listing.get("Uploads", ()):
            await self._filesystem._call_s3(
                "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
            )

    def sync(self) -> None:
        """Nothing is pending."""

    def lock(self, subfolder: str) -> AbstractContextManager[Callable[[], None]]:
        return hold_lease(self._filesystem, self._url(f"{subfolder}/lock"), self.name)
