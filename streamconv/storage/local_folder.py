"""A directory on a disk."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from streamconv.errors import StorageError, safe_text
from streamconv.storage.interfaces import File, Folder
from streamconv.storage.local_file import LocalFile
from streamconv.storage.output_file import OutputFile, sync_to_disk


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_to_disk(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Network mounts have nothing to sync.
            raise
    finally:
        os.close(descriptor)


class _RenamedWhenFinished(OutputFile):
    def __init__(self, destination: Path, size: int) -> None:
        self._destination = destination
        # A name of its own, since a scheduler may run the same task twice at once.
        path = f"{destination}.{uuid.uuid4().hex}"
        super().__init__(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666), path, size)

    def finish(self) -> None:
        sync_to_disk(self._descriptor)
        os.replace(self.path, self._destination)
        _sync_directory(self._destination.parent)

    def close(self) -> None:
        super().close()
        with suppress(OSError):
            os.unlink(self.path)


class LocalFolder(Folder):
    is_remote = False

    def __init__(self, path: str) -> None:
        self.location = os.path.realpath(path)
        self.name = safe_text(path)
        self._root = Path(self.location)
        if self._root.exists() and not self._root.is_dir():
            raise StorageError(f"{path} is a file, where a folder is needed")

    def _entries(self, path: str) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(self._root / path))
        except FileNotFoundError:
            return []

    def files(self, path: str = "") -> dict[str, int]:
        entries = (entry for entry in self._entries(path) if not entry.is_dir())
        return {entry.name: entry.stat(follow_symlinks=entry.is_file()).st_size for entry in entries}

    def subfolders(self, path: str = "") -> list[str]:
        return [entry.name for entry in self._entries(path) if entry.is_dir()]

    def open(self, path: str) -> File:
        return LocalFile(str(self._root / path))

    @contextmanager
    def local_copies(self, paths: Sequence[str]) -> Iterator[Iterator[dict[str, File]]]:
        with ExitStack() as stack:
            yield iter([{path: stack.enter_context(closing(self.open(path))) for path in paths}])

    def create(self, path: str, size: int) -> OutputFile:
        return _RenamedWhenFinished(self._root / path, size)

    def make_subfolder(self, path: str) -> None:
        (self._root / path).mkdir(exist_ok=True)
        _sync_directory((self._root / path).parent)

    def move(self, old_path: str, new_path: str) -> None:
        os.replace(self._root / old_path, self._root / new_path)

    def remove(self, path: str) -> None:
        os.unlink(self._root / path)

    def remove_subfolder(self, path: str) -> None:
        shutil.rmtree(self._root / path)

    def sync(self) -> None:
        _sync_directory(self._root)

    @contextmanager
    def lock(self, subfolder: str) -> Iterator[Callable[[], None]]:
        path = self._root / subfolder / "lock"
        created = [folder for folder in (self._root, *self._root.parents) if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:

            def check_held() -> None:
                if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                    raise StorageError(f"the lock on {self.name} was removed or taken by another run")

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(
                    f"another streamconv run is writing to {self.name}; wait for it or stop it"
                ) from None
            check_held()  # The last holder may have unlinked the file since we opened it.
            try:
                for folder in (path.parent, *created):
                    _sync_directory(folder.parent)
                yield check_held
            finally:
                # A run that leaves no files leaves no folders either.
                with suppress(OSError, StorageError):
                    check_held()
                    path.unlink()
                    file.close()  # NFS keeps an open file's name in the folder.
                    for folder in (path.parent, *created):
                        folder.rmdir()
