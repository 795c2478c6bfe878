"""What a conversion is to write, and what it needs from the place that it writes to."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from streamconv.basics.errors import InputError, NotFoundError, StorageError
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import KIB, MIB
from streamconv.engine.execute import Receipts, ShardWriter
from streamconv.engine.plan import Plan, Shard
from streamconv.storage import File, Folder, locations

_MAX_RECORD_BYTES = 256 * KIB


@dataclass(frozen=True)
class Output:
    """Everything that a conversion is to write."""

    plan: Plan
    small_files: Mapping[str, bytes]
    overwrite: bool  # Whether files that are in OUTPUT may be changed or removed.
    allow_nonfinite: bool
    inputs: Collection[str]  # The locations of the files that the user gave, which must not be lost.
    sources: Collection[File]  # Every file whose bytes or headers the weights rest on.
    record_file: str  # The small file that holds the record.
    says_the_same: Callable[[bytes], bool]  # Whether other content of that file will do, as it may be older.
    # From the content of that file, the other release that ran this very command, if one did.
    other_release: Callable[[bytes], str | None]

    def why_old_small_files_stay(self, folder: Folder) -> str | None:
        """Why the small files beside these weights stay although ours differ. None if they do not.

        A job that repeats itself must not start to fail because a new release writes a file differently.
        """
        with suppress(NotFoundError, InputError):  # There is no usable record.
            record = folder.open(self.record_file).read_whole(_MAX_RECORD_BYTES, "a record")
            if not self.overwrite and (release := self.other_release(record)):
                return (
                    f"streamconv {release} wrote OUTPUT with these options. Its weights match SOURCE, and "
                    "its small files are left as they are; --overwrite renews them"
                )
        return None

    def is_in(self, folder: Folder, name: str) -> bool:
        """Whether the folder's small file of this name is the one that we would write."""
        content = self.small_files[name]
        with suppress(NotFoundError, InputError):  # A dangling link, or something that is not a plain file.
            file = folder.open(name)
            if name == self.record_file:
                return self.says_the_same(file.read_whole(_MAX_RECORD_BYTES, "a record"))
            return file.size == len(content) and all(
                file.read(start, MIB) == content[start : start + MIB] for start in range(0, file.size, MIB)
            )
        return False

    def refuse_to_lose_inputs(self, folder: Folder, names: Collection[str]) -> None:
        """Raise if one of these files in `folder` is an input."""
        inputs = defaultdict(list)  # Grouped, since a thousand shards may meet a thousand inputs.
        for location in {*self.inputs, *(file.location for file in self.sources)}:
            inputs[_identity(location)].append(location)
        for name in sorted(names):
            location = locations.child(folder.location, name)
            if any(locations.is_same_file(location, given) for given in inputs[_identity(location)]):
                raise InputError(
                    f"writing OUTPUT would destroy the input {name} in {folder.name}. Choose another OUTPUT, "
                    "or move that file elsewhere and give it from there"
                )


def _identity(location: str) -> object:
    """Equal for any two names of one file."""
    with suppress(OSError):
        status = os.stat(location)
        return status.st_dev, status.st_ino
    return locations.canonical(location)


class Changes(NamedTuple):
    """What publishing does to OUTPUT. Both are empty if it already holds this conversion."""

    to_remove: set[str]  # Before anything new comes.
    to_write: list[str]  # Small files.
    note: str | None = None


@dataclass(frozen=True)
class Found:
    """A shard that was written earlier. Its name and size alone never show that its content is right."""

    shard: Shard
    file: File
    start: int = 0  # Where in the file it begins.
    is_proven: bool = False  # Whether it may be kept without being read; see proof.py.


class Destination(ABC):
    """A place to write to. `writing.write` calls these methods in the order in which they stand here.

    A shard is staged while it waits out of sight, and published once it is in OUTPUT. `staying` names the
    published shards that are right, and `keeping` the staged ones. The rest have to be written.
    """

    name: str
    writer: ShardWriter
    why_unwritable: StorageError | None = None  # Set by `claimed`. OUTPUT may be finished all the same.
    is_one_file = False  # Its published shards then stay all together, or not at all.

    def __init__(self, output: Output) -> None:
        self.output = output

    @abstractmethod
    def claimed(self, budget: Budget) -> AbstractContextManager[None]:
        """Keeps a second command from writing to the same place. The other methods are called within it."""

    @abstractmethod
    def published(self) -> list[Found]:
        """The shards in OUTPUT that can stay there if their content is right."""

    @abstractmethod
    def changes(self, staying: Collection[str]) -> Changes:
        """Given that these shards stay. Raises if that would lose a file without permission."""

    def staged(self) -> list[Found]:
        """The shards that an earlier attempt finished and did not publish."""
        return []

    def room_needed(self, shards: Sequence[Shard], keeping: Collection[str]) -> int:
        """The local disk space that these shards will take once published, less what `clear` will free."""
        return 0

    def clear(self, keeping: Collection[str]) -> int:
        """Remove all staged work but these shards. Returns how many shards of other conversions went."""
        return 0

    def notes(self, missing: Sequence[Shard]) -> list[str]:
        """What the user should know before these shards are written."""
        return []

    @abstractmethod
    def publish(self, staying: Mapping[str, File], receipts: Receipts) -> bool:
        """Put the new files beside the shards that stay. Returns whether OUTPUT needed any change."""
