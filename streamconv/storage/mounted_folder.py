"""A directory on a mount that only looks like a disk, such as a bucket behind gcsfuse.

gcsfuse streams a file that is written once, from start to end. Any other file it uploads whole at every
sync, and one that has lost its name is stale at once. So we treat such a mount as a bucket: a file is built
on a real disk, as are temporary files, and then copied over in order.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from streamconv.basics import system
from streamconv.basics.arrays import READ_MARGIN, Array, allocate, split
from streamconv.basics.errors import StorageError
from streamconv.basics.sizes import MIB
from streamconv.basics.workers import raise_if_stopping
from streamconv.storage.connections import UPLOADS_AT_ONCE
from streamconv.storage.disk import DiskFile
from streamconv.storage.interfaces import File, OutputFile
from streamconv.storage.local_folder import LocalFolder, RenamedWhenFinished
from streamconv.storage.temporary import MemoryFile, UploadedWhenFinished

# FUSE, except where it is the disk of a rootless container, and the drives of Windows within WSL.
_NOT_A_DISK = re.compile(r"fuse(\.(?!fuse-overlayfs$).+)?|9p|drvfs")


def only_looks_like_a_disk(path: str) -> bool:
    return bool(_NOT_A_DISK.fullmatch(system.file_system(path)))


def _chunks(file: File | DiskFile, size: int) -> Iterator[Array]:
    """Each lasts until the next is read."""
    buffer = allocate(MIB + READ_MARGIN)
    for span in split(size, MIB):
        raise_if_stopping()
        chunk = file.read_span(span.start, len(span), buffer)
        if len(chunk) < len(span):
            raise StorageError("a finished part was cut short; run this command again", retry=True)
        yield chunk


class MountedFolder(LocalFolder):
    uploads = True
    write_memory = UPLOADS_AT_ONCE * (2 * MIB + READ_MARGIN)  # Each copy has a chunk and a block.

    def create(self, path: str, size: int) -> OutputFile:
        return UploadedWhenFinished(size, lambda file, _: self._copy(_chunks(file, size), path, beside=path))

    def write(self, path: str, content: bytes) -> None:
        self._copy(_chunks(MemoryFile.of(content), len(content)), path, beside=path)

    def join(self, parts: Sequence[str], path: str, connections: int = 1) -> None:
        """The parts are read back and sent again. Appending would fetch the whole file for each."""
        if len(parts) == 1:
            self.move(parts[0], path)
            return

        def chunks() -> Iterator[Array]:
            for file in map(self.open, parts):
                # Opened once, since gcsfuse starts a new download for each descriptor.
                with closing(DiskFile(file.location, os.O_RDONLY)) as disk:
                    yield from _chunks(disk, file.size)

        self._copy(chunks(), path, beside=parts[0])

    def _copy(self, chunks: Iterable[Array], path: str, beside: str) -> None:
        """In whole blocks, since ends that went through the page cache would arrive out of order."""
        block, written, filled = allocate(MIB), 0, 0
        with closing(RenamedWhenFinished(self._root / path, self._root / beside)) as file:
            for chunk in chunks:
                while chunk.size:
                    taken, chunk = chunk[: MIB - filled], chunk[MIB - filled :]
                    block[filled : filled + taken.size] = taken
                    filled += taken.size
                    if filled == MIB:
                        file.write(written, block)
                        written, filled = written + MIB, 0
            file.write(written, block[:filled])
            file.finish()
