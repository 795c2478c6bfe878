"""Files and folders, on a disk or behind a URL. A client is imported only when a URL needs it."""

from __future__ import annotations

import os

from streamconv.basics.errors import NotFoundError, UsageError
from streamconv.storage.interfaces import File, Folder, OutputFile, WritableFolder
from streamconv.storage.local_file import LocalFile
from streamconv.storage.local_folder import LocalFolder
from streamconv.storage.locations import is_web, looks_like_a_repository, refuse_hub_page, scheme_of
from streamconv.storage.mounted_folder import MountedFolder, only_looks_like_a_disk
from streamconv.storage.remote.folder import BucketFolder, RemoteFolder, open_remote_file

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
]


def open_file(location: str) -> File:
    if scheme_of(location):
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
    return RemoteFolder(location) if scheme_of(location) else LocalFolder(location)


def open_writable_folder(location: str) -> WritableFolder:
    refuse_hub_page(location)
    if scheme_of(location) in ("http", "https", "hf"):
        raise UsageError(f"cannot write to {location}; give a local path, or an s3:// or gs:// URL")
    if scheme_of(location):
        return BucketFolder(location)
    return (MountedFolder if only_looks_like_a_disk(location) else LocalFolder)(location)


def is_folder(location: str) -> bool:
    if not scheme_of(location):
        return os.path.isdir(location)
    if is_web(location):
        return location.partition("?")[0].endswith("/")
    if not location.endswith("/") and open_if_present(location):
        return False
    folder = RemoteFolder(location)
    return bool(folder.files() or folder.subfolders())
