"""One checkpoint file, with small files beside it.

In a bucket its shards are objects, which the service joins. On a disk they are stretches of one staged
file, and an empty file in the journal marks each that is durable.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from streamconv.engine.execute import Receipts
from streamconv.errors import InputError, UsageError, safe_text, some_of
from streamconv.output.destination import Destination, Found, Output
from streamconv.output.folder import JournalDestination, JournalWriter
from streamconv.output.journal import STAGING
from streamconv.plan import Shard
from streamconv.storage import OutputFile, WritableFolder, locations, open_writable_folder
from streamconv.storage.disk import DiskFile

_WHOLE = "whole"


def file_destination(location: str, output: Output) -> Destination:
    name = locations.base_name(location)
    if location.endswith("/") or name in (".", "..") or location.partition("://")[2] == name:
        raise UsageError(
            f"{location} is a folder; give the name of the checkpoint to write, such as model.easylm"
        )
    folder = open_writable_folder(locations.parent(location))
    destination = (_Joined if folder.is_remote else _InOnePiece)(folder, name, output)
    destination.name = safe_text(location)
    return destination


class _Joined(JournalDestination):
    def __init__(self, folder: WritableFolder, file_name: str, output: Output) -> None:
        super().__init__(folder, f"{STAGING}-{file_name}", output)
        self._file_name = file_name

    def _is_published_name(self, name: str) -> bool:
        return name == self._file_name

    def published(self) -> list[Found]:
        if self.output.overwrite or self._folder.files().get(self._file_name) != self.output.plan.size:
            return []
        file = self._folder.open(self._file_name)
        return [Found(shard, file, shard.start) for shard in self.output.plan.shards]

    def _to_replace(self, staying: Collection[str]) -> list[str]:
        present, output = self._folder.files(), self.output
        small = [
            name for name in output.small_files if name not in present or not output.is_in(self._folder, name)
        ]
        return small if len(staying) == len(output.plan.shards) else [self._file_name, *small]

    def refuse_losses(self, staying: Collection[str]) -> None:
        names, present, subfolders = (
            self._to_replace(staying),
            self._folder.files(),
            self._folder.subfolders(),
        )
        for name in set(names).intersection(subfolders):
            raise InputError(
                f"{locations.child(self._folder.name, name)} is a folder, where a file is to be written"
            )
        lost = [name for name in names if name in present]
        self.output.refuse_to_lose_inputs(self._folder, lost)
        if lost and not self.output.overwrite:
            raise InputError(
                f"{self._folder.name} already holds another {some_of(lost)}; pass --overwrite to replace it"
            )

    def publish(self, staying: Collection[str], receipts: Receipts) -> bool:
        """The old small files go first, so that they never describe the new checkpoint."""
        self.refuse_losses(staying)
        folder, names = self._folder, self._to_replace(staying)
        small = [name for name in names if name != self._file_name]
        parts = (
            self._paths([shard.name for shard in self.output.plan.shards]) if self._file_name in names else []
        )
        for name in small:
            folder.write(self._journal.path_of(name), self.output.small_files[name])
        self._journal.check_lock()
        for name in set(small).intersection(folder.files()):
            folder.remove(name)
        folder.sync()
        if parts:
            self._put_in_place(parts)
            folder.sync()
        for name in small:
            folder.move(self._journal.path_of(name), name)
        folder.sync()
        self._journal.tidy()
        return bool(names)

    def _put_in_place(self, parts: Sequence[str]) -> None:
        self._folder.join(parts, self._file_name)


class _Stretch(OutputFile):
    def __init__(self, writer: _StretchWriter, shard: Shard) -> None:
        self._writer, self._shard, self.start = writer, shard, shard.start
        self.path = locations.child(writer.work_folder, f"{_WHOLE}.ready")
        self.disk = DiskFile(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        if os.fstat(self.disk.descriptor).st_size != writer.size:
            self.disk.reserve(writer.size)

    def finish(self) -> None:
        self.disk.sync()
        self._writer.folder.write(self._writer.path_of(self._shard), b"")


@dataclass
class _StretchWriter(JournalWriter):
    size: int

    def create(self, shard: Shard) -> OutputFile:
        return _Stretch(self, shard)


class _InOnePiece(_Joined):
    def __init__(self, folder: WritableFolder, file_name: str, output: Output) -> None:
        super().__init__(folder, file_name, output)
        self.writer = _StretchWriter(folder, self._journal.path, self._journal.stamp, output.plan.size)
        self._whole = self._journal.path_of(_WHOLE)

    def staged(self) -> list[Found]:
        if self._journal.files().get(f"{_WHOLE}.ready") != self.output.plan.size:
            return []
        marks, file = self._journal.shards(), self._folder.open(self._whole)
        return [
            Found(shard, file, shard.start, marks[shard.name][2])
            for shard in self.output.plan.shards
            if shard.name in marks
        ]

    def _paths_to_keep(self, keeping: Collection[str]) -> list[str]:
        return [*self._paths(keeping), self._whole] if keeping else []

    def room_needed(self, shards: Sequence[Shard], keeping: Collection[str]) -> int:
        """The staged file has all its room from the start."""
        return super().room_needed([] if keeping else shards, keeping)

    def _put_in_place(self, parts: Sequence[str]) -> None:
        self._folder.move(self._whole, self._file_name)
