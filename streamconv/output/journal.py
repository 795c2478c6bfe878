"""The hidden folder in which shards wait, on a disk or in a bucket.

    ROOT/lock
    ROOT/FINGERPRINT/NAME.STAMP.ready            a whole, durable shard
    ROOT/FINGERPRINT/NAME.ready                  a small file, once publishing has begun

These names are the whole journal. The fingerprint covers the plan and the code, so a conversion sees only
work that it would have done in the same way. The stamp is that of the source's version: under another
stamp a shard may still be right, and is compared with the source before it is kept. proof.py makes both.

No name ends in .safetensors, since some servers load every such file that they can find.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from streamconv.basics.errors import StorageError, os_errors_reported
from streamconv.basics.memory import Budget, BudgetError
from streamconv.basics.workers import Workers
from streamconv.engine.execute import ShardWriter
from streamconv.engine.plan import Shard
from streamconv.output import proof
from streamconv.output.destination import Destination, Found, Output
from streamconv.storage import OutputFile, WritableFolder, locations, temporary
from streamconv.storage.connections import CONNECTION_MEMORY, COPY_CONNECTIONS

T = TypeVar("T")

STAGING = ".streamconv-partial"
CLEARED = "cleared"  # An empty file that single_file.py writes.

_FINGERPRINT = re.compile(r"[0-9a-f]{32}")
_SHARD = re.compile(r"(?P<name>.+)\.(?P<stamp>[0-9a-f]{16})\.ready")
# A file with any other name was put there by somebody else, and is left alone. 0.4.0 wrote .checked files.
_OURS = re.compile(rf"(.+\.ready|{CLEARED})(\.[0-9a-f]{{16,32}}|\.checked)?|{temporary.PREFIX}.*")
_LONGEST_NAME_PART = 200  # Bytes. A file system allows 255, and we add up to 42.
_MOST_TASKS_AT_ONCE = 16  # Copies and removals in a bucket.


def shortened(name: str) -> str:
    """The name, or a digest of it if it cannot be part of a longer one."""
    encoded = os.fsencode(name)
    fits = len(encoded) <= _LONGEST_NAME_PART and "/" not in name
    return name if fits else hashlib.sha256(encoded).hexdigest()


class StagedShard(NamedTuple):
    path: str
    size: int
    is_proven: bool  # It has the source's current stamp.


@dataclass
class JournalWriter(ShardWriter):
    """Writes each shard as a file of the journal."""

    folder: WritableFolder
    path: str
    stamp: str

    def __post_init__(self) -> None:
        self.uploads, self.write_memory = self.folder.uploads, self.folder.write_memory
        self.is_remote = self.folder.is_remote

    @property
    def work_folder(self) -> str:
        return tempfile.gettempdir() if self.uploads else locations.child(self.folder.location, self.path)

    def path_of(self, shard: Shard) -> str:
        return f"{self.path}/{shard.name}.{self.stamp}.ready"

    def create(self, shard: Shard) -> OutputFile:
        return self.folder.create(self.path_of(shard), shard.size)


class JournalDestination(Destination):
    """A destination whose shards wait in a journal: a folder, or a single file."""

    def __init__(self, folder: WritableFolder, root: str, output: Output) -> None:
        super().__init__(output)
        self.name, self._folder, self._root = folder.name, folder, root
        self._path = f"{root}/{proof.fingerprint(output)}"
        # If the source's version proves nothing, the stamp is one that no later attempt will have.
        self._stamp = proof.stamp(output) or os.urandom(8).hex()
        self._check_lock: Callable[[], None] = lambda: None
        self.writer = JournalWriter(folder, self._path, self._stamp)

    @contextmanager
    def claimed(self, budget: Budget) -> Iterator[None]:
        self._budget = budget
        with ExitStack() as stack:
            try:
                with os_errors_reported(self.name):
                    self._check_lock = stack.enter_context(self._folder.lock(self._root))
            except StorageError as error:
                if error.retry:
                    raise
                self.why_unwritable = error
            else:
                stack.callback(self._folder.remove_if_empty, self._path)
                self.output.refuse_to_lose_inputs(self._folder, self._files_of_all_conversions())
                self._folder.make_subfolder(self._path)
            yield

    def staged(self) -> list[Found]:
        staged = self._staged_shards()
        return [
            Found(shard, self._folder.open(found.path), is_proven=found.is_proven)
            for shard in self.output.plan.shards
            if (found := staged.get(shard.name)) and found.size == shard.size
        ]

    def room_needed(self, shards: Sequence[Shard], keeping: Collection[str]) -> int:
        if self._folder.uploads:
            return 0
        needed = sum(shard.size for shard in shards) + sum(map(len, self.output.small_files.values()))
        return needed - sum(self._files_other_than(self._paths_to_keep(keeping)).values())

    def clear(self, keeping: Collection[str]) -> int:
        self._check_lock()
        self._folder.abort_uploads(lambda path: path.startswith(f"{self._root}/") or self._publishes(path))
        removed = self._remove_all_but(self._paths_to_keep(keeping))
        return sum(bool(_SHARD.fullmatch(path)) and not path.startswith(self._path) for path in removed)

    @abstractmethod
    def _publishes(self, name: str) -> bool:
        """Whether weights are published under this name, so that an unfinished upload to it is ours."""

    def _paths_to_keep(self, keeping: Collection[str]) -> list[str]:
        return self._shard_paths(keeping)

    def _staged_path(self, name: str) -> str:
        return f"{self._path}/{shortened(name)}.ready"

    def _files(self, subfolder: str) -> dict[str, int]:
        """The paths and sizes of our files there."""
        sizes = self._folder.files(subfolder)
        return {f"{subfolder}/{name}": size for name, size in sizes.items() if _OURS.fullmatch(name)}

    def _subfolders(self) -> list[str]:
        """One for each conversion that has left work here."""
        names = self._folder.subfolders(self._root)
        return [f"{self._root}/{name}" for name in names if _FINGERPRINT.fullmatch(name)]

    def _files_of_all_conversions(self) -> dict[str, int]:
        return {path: size for folder in self._subfolders() for path, size in self._files(folder).items()}

    def _files_other_than(self, paths: Collection[str]) -> dict[str, int]:
        return {path: size for path, size in self._files_of_all_conversions().items() if path not in paths}

    def _staged_shards(self) -> dict[str, StagedShard]:
        """By name. Where a shard is there under several stamps, the current one wins."""
        shards: dict[str, StagedShard] = {}
        for path, size in self._files(self._path).items():
            match = _SHARD.fullmatch(path.rpartition("/")[2])
            if match and (match["stamp"] == self._stamp or match["name"] not in shards):
                shards[match["name"]] = StagedShard(path, size, match["stamp"] == self._stamp)
        return shards

    def _shard_paths(self, names: Collection[str]) -> list[str]:
        staged = self._staged_shards() if names else {}
        for name in names:
            if name not in staged:
                raise StorageError(
                    f"the finished shard {name} was removed from {self._folder.name}/{self._root} before "
                    "it could be published; run this command again",
                    retry=True,
                )
        return [staged[name].path for name in names]

    def _remove_all_but(self, paths: Collection[str]) -> list[str]:
        subfolders = self._subfolders()
        unwanted = [path for subfolder in subfolders for path in self._files(subfolder) if path not in paths]
        self._for_each(self._folder.remove, unwanted)
        for subfolder in subfolders:
            if subfolder != self._path:
                self._folder.remove_if_empty(subfolder)
        return unwanted

    def _for_each(self, action: Callable[[str], T], names: Collection[str]) -> list[T]:
        """In a bucket, where each request takes a while, many run at once."""
        if not self._folder.is_remote or len(names) < 2:
            return list(map(action, names))
        with Workers() as workers:
            return list(workers.pool(self._tasks_at_once()).map(action, names))

    def _tasks_at_once(self) -> int:
        """As many as the budget now has room for, if each is as costly as a copy within the bucket."""
        try:
            affordable = self._budget.spare(0) // (COPY_CONNECTIONS * CONNECTION_MEMORY)
        except BudgetError:  # Whether the budget is too small was settled before any work.
            return 1
        return min(max(affordable, 1), _MOST_TASKS_AT_ONCE)

    def _tidy(self) -> None:
        with suppress(OSError, StorageError):  # OUTPUT is complete, so this is no reason to fail.
            self._check_lock()
            self._remove_all_but(())
