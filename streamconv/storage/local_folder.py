"""A directory on a disk."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streamconv.basics.errors import InputError, StorageError, safe_text
from streamconv.storage.disk import DiskFile, sync_to_disk
from streamconv.storage.interfaces import File, OutputFile, WritableFolder, lock_is_lost, lock_is_taken
from streamconv.storage.local_file import LocalFile

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_to_disk(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Network mounts have nothing to sync.
            raise
    finally:
        os.close(descriptor)


def _refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise InputError(
            f"{path} is a symbolic link. streamconv keeps unfinished work there, and will not write or "
            "delete behind a link; remove the link"
        )


class RenamedWhenFinished(OutputFile):
    def __init__(self, destination: Path, beside: Path) -> None:
        self._destination = destination
        # A name of its own, since a scheduler may run the same task twice at once.
        self.path = f"{beside}.{os.urandom(8).hex()}"
        self.disk = DiskFile(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def finish(self) -> None:
        self.disk.sync()
        os.replace(self.path, self._destination)
        _sync_directory(self._destination.parent)

    def close(self) -> None:
        super().close()
        with suppress(OSError):
            os.unlink(self.path)


class LocalFolder(WritableFolder):
    is_remote = uploads = False

    def __init__(self, path: str) -> None:
        self.location = os.path.realpath(path)
        self.name = safe_text(path)
        self._root = Path(self.location)
        self._unsynced: set[Path] = set()  # The directories that have gained or lost a file.
        if self._root.exists() and not self._root.is_dir():
            raise StorageError(f"{path} is a file, where a folder is needed")

    def _entries(self, path: str) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(self._root / path))
        except FileNotFoundError:
            return []

    def files(self, path: str = "") -> dict[str, int]:
        sizes = {}
        for entry in self._entries(path):
            if not os.path.isdir(entry):
                with suppress(FileNotFoundError):  # A trainer may delete old checkpoints at any time.
                    sizes[entry.name] = entry.stat(follow_symlinks=os.path.isfile(entry)).st_size
        return sizes

    def subfolders(self, path: str = "") -> list[str]:
        return [entry.name for entry in self._entries(path) if os.path.isdir(entry)]

    def open(self, path: str) -> File:
        return LocalFile(str(self._root / path))

    def create(self, path: str, size: int) -> OutputFile:
        file = RenamedWhenFinished(self._root / path, beside=self._root / path)
        try:
            file.disk.reserve(size)
        except BaseException:
            file.close()
            raise
        return file

    def make_subfolder(self, path: str) -> None:
        (self._root / path).mkdir(exist_ok=True)
        _sync_directory((self._root / path).parent)

    def move(self, old_path: str, new_path: str) -> None:
        os.replace(self._root / old_path, self._root / new_path)
        self._unsynced.add((self._root / new_path).parent)

    def remove(self, path: str) -> None:
        os.unlink(self._root / path)
        self._unsynced.add((self._root / path).parent)

    def remove_if_empty(self, subfolder: str) -> None:
        with suppress(OSError):
            os.rmdir(self._root / subfolder)

    def sync(self) -> None:
        while self._unsynced:
            with suppress(FileNotFoundError):  # It was left empty, and has been removed.
                _sync_directory(self._unsynced.pop())

    @contextmanager
    def lock(self, subfolder: str) -> Iterator[Callable[[], None]]:
        path = self._root / subfolder / "lock"
        _refuse_link(path.parent)
        for entry in self._entries(subfolder):
            _refuse_link(Path(entry))
        created = [folder for folder in (self._root, *self._root.parents) if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:

            def check_held() -> None:
                if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                    raise lock_is_lost(self.name)

            try:
                self._flock(file.fileno())
                check_held()  # The last holder may have unlinked the file since we opened it.
                for folder in (path.parent, *created):
                    _sync_directory(folder.parent)
                yield check_held
            except BlockingIOError:
                raise lock_is_taken(self.name) from None
            finally:
                # A command that leaves no files leaves no folders either.
                with suppress(OSError, StorageError):
                    with suppress(StorageError):  # Where there are no locks, there is no other holder.
                        self._flock(file.fileno())
                    check_held()
                    path.unlink()
                    file.close()  # NFS keeps an open file's name in the folder.
                    for folder in (path.parent, *created):
                        folder.rmdir()

    def _flock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise StorageError(
                f"the file system of {self.name} does not support flock, which keeps two commands from "
                "writing there at once. Write to another disk, or mount this one with locking (on "
                "Lustre, -o flock)"
            ) from None
