"""Reading from huggingface_hub's local cache, into which we never write.

The Hub says which commit a revision names, and a file that the cache has at that commit is read from the
disk. It keeps its hf:// address, so the output is the same wherever the bytes came from.

With HF_HUB_OFFLINE the cache answers in place of the Hub. Where it has kept the commit's listing, a file
that was never downloaded is an error. Without one, the downloaded files are taken for the whole repository,
as transformers takes them.
"""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from streamconv.basics.arrays import Array
from streamconv.basics.errors import NotFoundError, StorageError
from streamconv.storage.interfaces import File
from streamconv.storage.local_file import LocalFile
from streamconv.storage.remote.file import RemoteFile
from streamconv.storage.remote.hub import HubObject, HubPath
from streamconv.storage.remote.objects import RemoteObject, Stat, Write

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def from_cache_if_there(remote: RemoteFile) -> File:
    path = HubPath.parse(remote.frozen)
    if _COMMIT.fullmatch(path.revision or ""):  # A mirror may not name it, and a cached branch may be stale.
        with suppress(OSError, ValueError, StorageError):  # It cannot be read, or has no name to cache.
            found = huggingface_hub.try_to_load_from_cache(**path.named, filename=path.path)
            # A copy of another size has been cut short or edited.
            if isinstance(found, str) and (copy := LocalFile(found)).size == remote.size:
                return _CachedFile(remote, copy)
    return remote


class _CachedFile(File):
    def __init__(self, remote: RemoteFile, copy: LocalFile) -> None:
        self._remote, self._copy = remote, copy
        self.location, self.name, self.size = remote.location, remote.name, remote.size
        # With the copy's version too, so that work done from a damaged copy is compared once that is mended.
        self.version = f"{remote.version} {copy.version}"

    def __reduce__(self) -> tuple[Any, ...]:
        """An executor's worker may have another cache."""
        return from_cache_if_there, (self._remote,)

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        return self._copy.read_span(offset, length, buffer)

    def current_version(self) -> str:
        return f"{self._remote.version} {self._copy.current_version()}"


class _OfflineObject(RemoteObject):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        path = HubPath.parse(location)
        try:  # Ignoring every file, it only finds the folder.
            snapshot = Path(
                huggingface_hub.snapshot_download(**path.named, local_files_only=True, ignore_patterns="*")
            )
        except (OSError, ValueError):
            raise self._not_cached() from None
        self._path = path._replace(revision=snapshot.name)
        files = (file for file in snapshot.rglob("*") if file.is_file())
        self._sizes = {file.relative_to(snapshot).as_posix(): file.stat().st_size for file in files}
        with suppress(Exception):  # Only newer releases keep a listing, and have this call and its error.
            listing = huggingface_hub.get_cached_repo_tree(**path.named)
            self._sizes = {file.path: file.size for file in listing}

    def _not_cached(self) -> StorageError:
        return StorageError(
            f"{self.location} is not in the Hub's local cache, or not whole, and HF_HUB_OFFLINE or "
            "TRANSFORMERS_OFFLINE forbids going to the Hub. Unset that variable, or run `hf download` first"
        )

    def stat(self) -> Stat:
        if self._path.path not in self._sizes:
            raise NotFoundError(f"{self.location} is not in the Hub's local cache, and HF_HUB_OFFLINE is set")
        return Stat(self._sizes[self._path.path], self._path.revision)

    def download(self, span: range, pinned: Stat, write: Write) -> None:
        """Only a file without a cached copy is read from here."""
        raise self._not_cached()

    def entries(self) -> dict[str, int | None]:
        prefix, entries = f"{self._path.path}/".lstrip("/"), dict[str, int | None]()
        for path, size in self._sizes.items():
            if path.startswith(prefix):
                name, in_subfolder, _ = path.removeprefix(prefix).partition("/")
                entries[name] = None if in_subfolder else size
        return entries

    def frozen(self) -> str:
        return self._path.url


def hub_object(location: str) -> RemoteObject:
    return (_OfflineObject if huggingface_hub.constants.HF_HUB_OFFLINE else HubObject)(location)
