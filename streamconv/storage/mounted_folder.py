"""A directory on a mount that only looks like a disk, such as a bucket behind gcsfuse.

gcsfuse streams a file that is written once, from start to end. Any other file it uploads whole at every
sync, and one that has lost its name is stale at once. So we treat such a mount as a bucket: a file is built
on a real disk, as are temporary files, and then copied over in order.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from streamconv.basics import system
from streamconv.basics.arrays import READ_MARGIN, allocate
from streamconv.basics.errors import StorageError
from streamconv.basics.sizes import MIB
from streamconv.storage.connections import UPLOADS_AT_ONCE
from streamconv.storage.interfaces import File, OutputFile
from streamconv.storage.local_folder import LocalFolder, RenamedWhenFinished
from streamconv.storage.reader import pieces_of
from streamconv.storage.temporary import MemoryFile, UploadedWhenFinished

# FUSE, except where it is the disk of a rootless container, and the drives of Windows within WSL.
_NOT_A_DISK = re.compile(r"fuse(\.(?!fuse-overlayfs$).+)?|9p|drvfs")


def only_looks_like_a_disk(path: str) -> bool:
    return bool(_NOT_A_DISK.fullmatch(system.file_system(path)))


class MountedFolder(LocalFolder):
    uploads = True
    write_memory = UPLOADS_AT_ONCE * (2 * MIB + READ_MARGIN)  # Each copy has a chunk and a block.

    def create(self, path: str, size: int) -> OutputFile:
        return UploadedWhenFinished(size, lambda file, _: self._copy([file], path, beside=path))

    def write(self, path: str, content: bytes) -> None:
        self._copy([MemoryFile.of(content)], path, beside=path)

    def join(self, parts: Sequence[str], path: str, connections: int = 1) -> None:
        """The parts are read back and sent again. Appending would fetch the whole file for each."""
        if len(parts) == 1:
            self.move(parts[0], path)
        else:
            self._copy(map(self.open, parts), path, beside=parts[0])

    @contextmanager
    def lock(self, subfolder: str) -> Iterator[Callable[[], None]]:
        with super().lock(subfolder) as check_held:
            trial = self._root / subfolder / "rename-trial"
            trial.write_bytes(b"")
            try:
                trial = trial.replace(trial.with_name("renamed"))
            except OSError as error:
                raise StorageError(
                    f"{self.name} is on a mount that cannot rename files ({error.strerror}), such as "
                    "Mountpoint for S3. Give OUTPUT as the bucket's own URL, s3://BUCKET/PATH"
                ) from None
            finally:
                with suppress(OSError):
                    trial.unlink()
            yield check_held

    def _copy(self, sources: Iterable[File], path: str, beside: str) -> None:
        """In whole blocks, since ends that went through the page cache would arrive out of order."""
        block, written, filled = allocate(MIB), 0, 0
        with closing(RenamedWhenFinished(self._root / path, self._root / beside)) as file:
            for chunk in (piece for source in sources for piece in pieces_of(source, range(source.size))):
                while chunk.size:
                    taken, chunk = chunk[: MIB - filled], chunk[MIB - filled :]
                    block[filled : filled + taken.size] = taken
                    filled += taken.size
                    if filled == MIB:
                        file.write(written, block)
                        written, filled = written + MIB, 0
            file.write(written, block[:filled])
            file.finish()
