"""One checkpoint file, with its JSON beside it, and perhaps a tokenizer in a subfolder.

Whenever anything changes, all the small files are written anew. The old ones go before the checkpoint is
replaced, and the new ones come after it, so that they never describe another checkpoint or mix.

In a bucket, or on a mount that is treated as one, its shards are files that are joined at the end. On a disk
they are stretches of one staged file, and an empty file in the journal marks each that is durable.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from posixpath import basename, dirname

from streamconv.basics.errors import InputError, UsageError, safe_text
from streamconv.engine.execute import Receipts
from streamconv.engine.plan import Shard
from streamconv.output.destination import Changes, Destination, Found, Output
from streamconv.output.journal import CLEARED, STAGING, JournalDestination, JournalWriter, shortened
from streamconv.output.rules import refuse_folders_in_the_way, refuse_losses
from streamconv.storage import File, OutputFile, WritableFolder, locations, open_writable_folder
from streamconv.storage.disk import DiskFile
from streamconv.tokenizer import TOKENIZER_FILES, VOCABULARY_FILES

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
    names = [part for path in (name, *output.small_files) for part in path.split("/")]
    excess = max(len(os.fsencode(each)) for each in names) - _LONGEST_FILE_NAME
    if excess > 0 and not folder.is_remote:
        raise UsageError(
            f"OUTPUT's name is too long for the files that are named after it, as a file name may have "
            f"{_LONGEST_FILE_NAME} bytes. Shorten it by {excess}"
        )
    destination = (_SingleFile if folder.uploads else _FileOnDisk)(folder, name, output)
    destination.name = safe_text(location)
    return destination


def _subfolders_of(paths: Collection[str]) -> set[str]:
    return set(map(dirname, paths)) - {""}


def _is_vocabulary(path: str) -> bool:
    return basename(path) in VOCABULARY_FILES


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

    def changes(self, staying: Collection[str]) -> Changes:
        folder, output, small_files = self._folder, self.output, self.output.small_files
        checkpoint = set() if staying else {self._file_name}
        refuse_folders_in_the_way(folder, [*checkpoint, *small_files])
        present = {*checkpoint, *small_files}.intersection(folder.files()) | self._old_tokenizer()
        differing = {name for name in small_files if name not in present or not output.is_in(folder, name)}
        lost = present.difference(small_files) | (differing & present)
        if not (checkpoint or differing or lost):
            return Changes(set(), [])
        if staying and (note := output.why_old_small_files_stay(folder)):
            return Changes(set(), [], note)
        output.refuse_to_lose_inputs(folder, present)
        refuse_losses(folder, output, staying, lost, "model")
        return Changes(present - checkpoint, list(small_files))

    def _old_tokenizer(self) -> set[str]:
        """The tokenizer's files in the subfolder that this conversion writes."""
        folder, small_files, paths = self._folder, self.output.small_files, set()
        for subfolder in _subfolders_of(small_files):
            if subfolder in folder.files() or os.path.islink(locations.child(folder.location, subfolder)):
                raise InputError(
                    f"{locations.child(folder.name, subfolder)} is a file or a link, where the tokenizer's "
                    "folder belongs. Move it away, or choose another OUTPUT"
                )
            new = {basename(path) for path in small_files if dirname(path) == subfolder}
            refuse_folders_in_the_way(folder, new, within=subfolder)
            names = (TOKENIZER_FILES | new).intersection(folder.files(subfolder))
            paths |= {f"{subfolder}/{name}" for name in names}
        return paths

    def publish(self, staying: Mapping[str, File], receipts: Receipts) -> bool:
        folder, changes = self._folder, self.changes(staying)
        parts = [] if staying else self._shard_paths([shard.name for shard in self.output.plan.shards])
        for name in changes.to_write:
            folder.write(self._staged_path(name), self.output.small_files[name])
        self._check_lock()
        # The vocabulary is removed first and written last, so that no half-replaced tokenizer loads. The JSON
        # is removed and written after everything else, since it vouches for the rest.
        for name in sorted(changes.to_remove, key=lambda name: (not dirname(name), not _is_vocabulary(name))):
            folder.remove(name)
            folder.sync()
        if parts:
            self._put_in_place(parts)
            folder.sync()
        for subfolder in _subfolders_of(changes.to_write):
            folder.make_subfolder(subfolder)
        for name in sorted(changes.to_write, key=lambda name: (not dirname(name), _is_vocabulary(name))):
            folder.move(self._staged_path(name), name)
            folder.sync()
        self._tidy()
        return bool(changes.to_write)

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
            Found(shard, file, shard.start, marks[shard.name].is_proven)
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
