"""A model folder on a disk or in a bucket."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from streamconv.engine.execute import Receipts, ShardWriter
from streamconv.errors import StorageError
from streamconv.formats.hf_folder import ENTRY_POINTS, INDEX, is_weight_file
from streamconv.output.destination import Destination, Found, Output
from streamconv.output.journal import STAGING, Journal
from streamconv.output.rules import files_to_change, shards_in_place
from streamconv.plan import Shard
from streamconv.storage import OutputFile, WritableFolder, locations


@dataclass
class JournalWriter(ShardWriter):
    """Writes each shard as a file of a journal."""

    folder: WritableFolder
    path: str
    stamp: str

    def __post_init__(self) -> None:
        self.uploads, self.write_memory = self.folder.is_remote, self.folder.write_memory

    @property
    def work_folder(self) -> str:
        return tempfile.gettempdir() if self.uploads else locations.child(self.folder.location, self.path)

    def path_of(self, shard: Shard) -> str:
        return f"{self.path}/{shard.name}.{self.stamp}.ready"

    def create(self, shard: Shard) -> OutputFile:
        return self.folder.create(self.path_of(shard), shard.size)


class JournalDestination(Destination):
    """What a folder and a single file have in common."""

    def __init__(self, folder: WritableFolder, root: str, output: Output) -> None:
        super().__init__(output)
        self.name, self._folder, self._root = folder.name, folder, root
        self._journal = Journal(folder, root, output)
        self.writer = JournalWriter(folder, self._journal.path, self._journal.stamp)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self._journal.locked():
            yield

    def staged(self) -> list[Found]:
        shards = self._journal.shards()
        return [
            Found(shard, self._folder.open(shards[shard.name][0]), is_proven=shards[shard.name][2])
            for shard in self.output.plan.shards
            if shard.name in shards and shards[shard.name][1] == shard.size
        ]

    def _paths(self, names: Collection[str]) -> list[str]:
        shards = self._journal.shards()
        vanished = [name for name in names if name not in shards]
        if vanished:
            raise StorageError(
                f"{vanished[0]} has vanished from {self._folder.name}/{self._root}; run this again",
                retry=True,
            )
        return [shards[name][0] for name in names]

    def _paths_to_keep(self, keeping: Collection[str]) -> list[str]:
        return self._paths(keeping)

    def room_needed(self, shards: Sequence[Shard], keeping: Collection[str]) -> int:
        if self._folder.is_remote:
            return 0
        needed = sum(shard.size for shard in shards) + sum(map(len, self.output.small_files.values()))
        return needed - self._journal.bytes_to_free(self._paths_to_keep(keeping))

    def clear(self, keeping: Collection[str]) -> int:
        self._journal.check_lock()
        self._folder.abort_uploads(
            lambda path: path.startswith(f"{self._root}/") or self._is_published_name(path)
        )
        return self._journal.clear(self._paths_to_keep(keeping))

    def _is_published_name(self, name: str) -> bool:
        return is_weight_file(name)


class FolderDestination(JournalDestination):
    def __init__(self, folder: WritableFolder, output: Output) -> None:
        super().__init__(folder, STAGING, output)

    def _was_publishing(self) -> bool:
        """The index is the last file to leave the journal."""
        return f"{INDEX}.ready" in self._journal.files()

    def _paths_to_keep(self, keeping: Collection[str]) -> list[str]:
        return (
            [*self._paths(keeping), self._journal.path_of(INDEX)]
            if self._was_publishing()
            else self._paths(keeping)
        )

    def published(self) -> list[Found]:
        may_stay = not self.output.overwrite or self._was_publishing()
        return shards_in_place(self._folder, self.output) if may_stay else []

    def refuse_losses(self, staying: Collection[str]) -> None:
        files_to_change(self._folder, self.output, staying)

    def publish(self, staying: Collection[str], receipts: Receipts) -> bool:
        """No old weight meets the new config, and no new weight meets the old one. The index is last."""
        folder, journal = self._folder, self._journal
        names = [shard.name for shard in self.output.plan.shards if shard.name not in staying]
        shards = dict(zip(names, self._paths(names), strict=True))
        doomed, to_write = files_to_change(folder, self.output, staying)
        if not (shards or to_write or doomed - {INDEX}):
            journal.tidy()
            return False
        if self.output.overwrite:  # Even a record that says the same may be from another version.
            to_write += [name for name in self.output.equivalents if name not in to_write]
        small = {name: journal.path_of(name) for name in to_write if name != INDEX}
        index = {INDEX: journal.path_of(INDEX)}
        for name, path in (small | index).items():
            folder.write(path, self.output.small_files[name])
        journal.check_lock()
        # Least preferred first: removing the one that loaders pick would expose another model behind it.
        for name in reversed(ENTRY_POINTS):
            if name in doomed:
                folder.remove(name)
                folder.sync()
        for name in doomed.difference(ENTRY_POINTS):
            folder.remove(name)
        folder.sync()
        for files in (small, shards, index):
            for name, path in files.items():
                journal.check_lock()
                folder.move(path, name)
            folder.sync()
        journal.tidy()
        return True
