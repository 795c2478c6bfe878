"""One checkpoint file, with small files beside it.

In a bucket its shards are objects, which the service joins. On a disk they are stretches of one staged
file, and an empty file in the journal marks each that is durable.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from streamconv.basics.errors import InputError, UsageError, safe_text, some_of
from streamconv.engine.execute import Receipts
from streamconv.engine.plan import Shard
from streamconv.output.destination import Destination, Found, Output
from streamconv.output.journal import CLEARED, STAGING, JournalDestination, JournalWriter, shortened
from streamconv.storage import File, OutputFile, WritableFolder, locations, open_writable_folder
from streamconv.storage.disk import DiskFile

_WHOLE = "whole"  # The staged file on a disk.
_LONGEST_FILE_NAME = 255  # Bytes, on every common file system.


def file_destination(location: str, output: Output) -> Destination:
    name = locations.base_name(location)
    if location.endswith("/") or name in (".", "..") or location.partition("://")[2] == name:
        raise UsageError(
            f"{location} is a folder; give the name of the checkpoint to write, such as model.easylm"
        )
    if locations.scheme_of(location) not in (None, "s3", "gs"):
        raise UsageError(f"cannot write a checkpoint to {location}; give a path, or an s3:// or gs:// URL")
    folder = open_writable_folder(locations.parent(location))
    excess = max(len(os.fsencode(each)) for each in (name, *output.small_files)) - _LONGEST_FILE_NAME
    if excess > 0 and not folder.is_remote:
        raise UsageError(
            f"OUTPUT's name is too long for the files that are named after it, as a file name may have "
            f"{_LONGEST_FILE_NAME} bytes. Shorten it by {excess}"
        )
    destination = (_SingleFile if folder.is_remote else _FileOnDisk)(folder, name, output)
    destination.name = safe_text(location)
    return destination


class _SingleFile(JournalDestination):
    is_one_file = True

    def __init__(self, folder: WritableFolder, file_name: str, output: Output) -> None:
        super().__init__(folder, f"{STAGING}-{shortened(file_name)}", output)
        self._file_name = file_name

    def _publishes(self, name: str) -> bool:
        return name == self._file_name

    def published(self) -> list[Found]:
        if self._folder.files().get(self._file_name) != self.output.plan.size:
            return []
        file = self._folder.open(self._file_name)
        return [Found(shard, file, shard.start) for shard in self.output.plan.shards]

    def refuse_losses(self, staying: Collection[str]) -> None:
        self._names_to_write(staying)

    def _names_to_write(self, staying: Collection[str]) -> list[str]:
        """Raises if writing them would lose a file without permission."""
        folder, output, present = self._folder, self.output, self._folder.files()
        small_files = output.small_files
        is_new = len(staying) < len(output.plan.shards)
        differing = [self._file_name] if is_new else []
        differing += [name for name in small_files if name not in present or not output.is_in(folder, name)]
        # With a new checkpoint the JSON is always rewritten, as its record names the old one's source.
        names = [self._file_name, *small_files] if is_new else differing
        for name in set(names).intersection(folder.subfolders()):
            raise InputError(
                f"{locations.child(folder.name, name)} is a folder, where a file is to be written. "
                "Choose another OUTPUT"
            )
        output.refuse_to_lose_inputs(folder, set(names).intersection(present))
        lost = [name for name in differing if name in present]
        if lost and not output.overwrite:
            raise InputError(
                f"{folder.name} already holds another {some_of(lost)}. Choose another OUTPUT, or pass "
                "--overwrite to replace it"
            )
        return names

    def publish(self, staying: Mapping[str, File], receipts: Receipts) -> bool:
        folder, names = self._folder, self._names_to_write(staying)
        small_files = [name for name in names if name != self._file_name]
        is_new = self._file_name in names
        parts = self._shard_paths([shard.name for shard in self.output.plan.shards]) if is_new else []
        for name in small_files:
            folder.write(self._staged_path(name), self.output.small_files[name])
        self._check_lock()
        # The old small files go first, so that they never describe the new checkpoint.
        for name in set(small_files).intersection(folder.files()):
            folder.remove(name)
        folder.sync()
        if is_new:
            self._put_in_place(parts)
            folder.sync()
        for name in small_files:
            folder.move(self._staged_path(name), name)
        folder.sync()
        self._tidy()
        return bool(names)

    def _put_in_place(self, parts: Sequence[str]) -> None:
        self._folder.join(parts, self._file_name, self._tasks_at_once())


class _Stretch(OutputFile):
    """One shard's part of the staged file."""

    def __init__(self, writer: _StretchWriter, shard: Shard) -> None:
        self._writer, self._shard, self.start = writer, shard, shard.start
        self.path = locations.child(writer.folder.location, writer.whole_path)
        self.disk = DiskFile(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        if os.fstat(self.disk.descriptor).st_size != writer.whole_size:
            self.disk.reserve(writer.whole_size)

    def finish(self) -> None:
        self.disk.sync()
        self._writer.folder.write(self._writer.path_of(self._shard), b"")


@dataclass
class _StretchWriter(JournalWriter):
    whole_path: str
    whole_size: int

    def create(self, shard: Shard) -> OutputFile:
        return _Stretch(self, shard)


class _FileOnDisk(_SingleFile):
    """A disk cannot join files without copying them, so there the shards share one file from the start."""

    def __init__(self, folder: WritableFolder, file_name: str, output: Output) -> None:
        super().__init__(folder, file_name, output)
        self._whole = self._staged_path(_WHOLE)
        self.writer = _StretchWriter(folder, self._path, self._stamp, self._whole, output.plan.size)

    def staged(self) -> list[Found]:
        if self._files(self._path).get(self._whole) != self.output.plan.size:
            return []
        marks, file = self._staged_shards(), self._folder.open(self._whole)
        return [
            Found(shard, file, shard.start, marks[shard.name].has_current_stamp)
            for shard in self.output.plan.shards
            if shard.name in marks
        ]

    def _paths_to_keep(self, keeping: Collection[str]) -> list[str]:
        return [*self._shard_paths(keeping), self._whole] if keeping else []

    def clear(self, keeping: Collection[str]) -> int:
        discarded = super().clear(keeping)
        if keeping:
            # Writing a file syncs its folder. Without that, a power cut could bring back a removed mark
            # after its stretch has been overwritten from another source.
            self._folder.write(f"{self._path}/{CLEARED}", b"")
        return discarded

    def room_needed(self, shards: Sequence[Shard], keeping: Collection[str]) -> int:
        """A staged file that is kept already has room for every shard."""
        return super().room_needed([] if keeping else shards, keeping)

    def _put_in_place(self, parts: Sequence[str]) -> None:
        self._folder.move(self._whole, self._file_name)
