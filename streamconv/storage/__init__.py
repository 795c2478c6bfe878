"""Files and folders, on a disk or behind a URL. Remote code is imported only when a URL needs it."""

from __future__ import annotations

import os
from importlib.util import find_spec

from streamconv.basics.errors import NotFoundError, UsageError
from streamconv.storage.interfaces import File, Folder, OutputFile, WritableFolder
from streamconv.storage.local_file import LocalFile
from streamconv.storage.local_folder import LocalFolder
from streamconv.storage.locations import looks_like_a_repository, scheme_of
from streamconv.storage.mounted_folder import MountedFolder, only_looks_like_a_disk

__all__ = [
    "File",
    "Folder",
    "OutputFile",
    "WritableFolder",
    "is_folder",
    "open_file",
    "open_folder",
    "open_if_present",
    "open_writable_folder",
    "require_extra",
]

# Scheme: the extra that serves it, and the module which that extra adds to fsspec and aiohttp.
_EXTRAS = {
    "http": ("http", "aiohttp"),
    "https": ("http", "aiohttp"),
    "gs": ("gcs", "gcsfs"),
    "s3": ("s3", "s3fs"),
    "hf": ("hub", "huggingface_hub"),
}


def _is_remote(location: str) -> bool:
    if scheme_of(location) is None:
        return False
    require_extra(location)
    return True


def require_extra(location: str) -> None:
    scheme = scheme_of(location)
    if scheme not in _EXTRAS:
        raise UsageError(f"{location}: {scheme}:// is not supported; use a path, https, gs, s3 or hf")
    extra, module = _EXTRAS[scheme]
    if not all(map(find_spec, ("fsspec", "aiohttp", module))):
        raise UsageError(
            f"{scheme}:// needs the extra streamconv[{extra}]. In a clone of streamconv, run: "
            f"pip install '.[{extra}]'"
        )


def open_file(location: str) -> File:
    if _is_remote(location):
        from streamconv.storage.remote.folder import open_remote_file

        return open_remote_file(location)
    try:
        return LocalFile(location)
    except NotFoundError as error:
        if looks_like_a_repository(location):
            error.add(f"For a repository on the Hugging Face Hub, write hf://{location}")
        raise


def open_if_present(location: str) -> File | None:
    try:
        return open_file(location)
    except NotFoundError:
        return None


def open_folder(location: str) -> Folder:
    if _is_remote(location):
        from streamconv.storage.remote.folder import RemoteFolder

        return RemoteFolder(location)
    return LocalFolder(location)


def open_writable_folder(location: str) -> WritableFolder:
    if scheme_of(location) in ("http", "https", "hf"):
        raise UsageError(f"cannot write to {location}; give a local path, or an s3:// or gs:// URL")
    if _is_remote(location):
        from streamconv.storage.remote.folder import BucketFolder

        return BucketFolder(location)
    return (MountedFolder if only_looks_like_a_disk(location) else LocalFolder)(location)


def is_folder(location: str) -> bool:
    if _is_remote(location):
        from streamconv.storage.remote.folder import is_remote_folder

        return is_remote_folder(location)
    return os.path.isdir(location)
