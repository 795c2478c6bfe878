"""What a run needs from the place that it writes to."""

from __future__ import annotations

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

from streamconv.engine.execute import Receipts, ShardWriter
from streamconv.errors import InputError, NotFoundError
from streamconv.plan import Plan, Shard, files_of
from streamconv.storage import File, Folder, locations
from streamconv.version import build_id


@dataclass(frozen=True)
class Output:
    """Everything that a run is to write."""

    plan: Plan
    small_files: Mapping[str, bytes]
    overwrite: bool
    allow_nonfinite: bool
    inputs: Collection[str]  # The locations of every file that the run was given.
    sources: Collection[File]  # Every file whose bytes or headers the weights rest on.
    # For a small file that may differ and still say the same: a test of the content that is already there.
    equivalents: Mapping[str, Callable[[bytes], bool]] = field(default_factory=dict)

    def fingerprint(self) -> str:
        """Equal for two runs that would make the same shards of the same source."""
        digest = hashlib.sha256(repr((build_id(), self.allow_nonfinite)).encode())
        for shard in self.plan.shards:
            digest.update(repr((shard.name, shard.layout.literals, shard.tensors)).encode())
        return digest.hexdigest()[:32]

    def stamp(self) -> str:
        """Equal for two runs only if nobody has touched the source in between."""
        files = [*self.sources, *files_of(self.plan.tensors)]
        versions = [(locations.canonical(file.location), file.version or os.urandom(16)) for file in files]
        return hashlib.sha256(repr(versions).encode()).hexdigest()[:16]

    def is_in(self, folder: Folder, name: str) -> bool:
        """Whether the folder's small file of this name is the one that we would write."""
        content, equivalent = self.small_files[name], self.equivalents.get(name)
        with suppress(NotFoundError, InputError):  # A dangling link, or no plain file.
            file = folder.open(name)
            if equivalent and file.size < 4 * len(content):
                return equivalent(file.read_whole(file.size, name))
            step = 2**20
            return file.size == len(content) and all(
                file.read(start, step) == content[start : start + step] for start in range(0, file.size, step)
            )
        return False

    def refuse_to_lose_inputs(self, folder: Folder, names: Collection[str]) -> None:
        for name in sorted(names):
            if any(
                locations.is_same_file(locations.child(folder.location, name), given) for given in self.inputs
            ):
                raise InputError(
                    f"writing to {folder.name} would destroy the input {name}; move that elsewhere and "
                    "give it from there, or choose another OUTPUT"
                )


@dataclass(frozen=True)
class Found:
    """A shard that some run wrote. Its name and size never prove that it holds what this run would write."""

    shard: Shard
    file: File
    start: int = 0
    is_proven: bool = False  # We staged it from this very version of the source.


class Destination(ABC):
    name: str
    writer: ShardWriter

    def __init__(self, output: Output) -> None:
        self.output = output

    @abstractmethod
    def claimed(self) -> AbstractContextManager[None]:
        """Everything else happens within this."""

    @abstractmethod
    def published(self) -> list[Found]:
        """The shards in OUTPUT that may be ours, and could stay."""

    @abstractmethod
    def refuse_losses(self, staying: Collection[str]) -> None:
        """Raise if publishing would lose anything unasked, when these of the published shards stay."""

    def staged(self) -> list[Found]:
        return []

    def room_needed(self, shards: Sequence[Shard], keeping: Collection[str]) -> int:
        """The disk space that writing these takes for good, less what `clear` will free."""
        return 0

    def clear(self, keeping: Collection[str]) -> int:
        """Remove unfinished work but for these staged shards. Returns how many shards of other runs went."""
        return 0

    @abstractmethod
    def publish(self, staying: Collection[str], receipts: Receipts) -> bool:
        """Returns whether OUTPUT needed any change."""
