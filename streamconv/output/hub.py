"""A branch of a repository on the Hub. Uploaded shards stay unseen until one commit names them all."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from streamconv.engine.execute import Receipts, ShardWriter
from streamconv.errors import StorageError, safe_text, some_of
from streamconv.output.destination import Destination, Found, Output
from streamconv.output.rules import files_to_change, shards_in_place
from streamconv.plan import Shard
from streamconv.sizes import MIB
from streamconv.storage import OutputFile, open_folder
from streamconv.storage.remote.hub_branch import Branch
from streamconv.storage.temporary import UploadedWhenFinished

_README = "README.md"


@dataclass
class _HubWriter(ShardWriter):
    branch: Branch
    uploads = True
    write_memory = 24 * MIB

    @property
    def work_folder(self) -> str:
        return tempfile.gettempdir()

    def create(self, shard: Shard) -> OutputFile:
        return UploadedWhenFinished(shard.size, partial(self.branch.upload, shard.name))


class HubDestination(Destination):
    """It needs no journal: the Hub knows each file by its SHA-256, and is not sent one that it has."""

    def __init__(self, location: str, output: Output, card: bytes) -> None:
        super().__init__(output)
        self.name, self._card = safe_text(location), card
        self._branch = Branch.at(location)
        self.writer = _HubWriter(self._branch)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """There is no lock. The commit names its parent, and fails if another has come between."""
        self._parent = self._branch.prepare()
        self._folder = open_folder(self._branch.url_at(self._parent))
        self._folder.name = self.name
        yield

    def published(self) -> list[Found]:
        return [] if self.output.overwrite else shards_in_place(self._folder, self.output)

    def refuse_losses(self, staying: Collection[str]) -> None:
        files_to_change(self._folder, self.output, staying)

    def publish(self, staying: Collection[str], receipts: Receipts) -> bool:
        stale, to_write = files_to_change(self._folder, self.output, staying)
        small_files = self.output.small_files
        removed = sorted(stale.difference(small_files, receipts))
        if not (receipts or removed or to_write):
            return False
        written = {name: small_files[name] for name in (small_files if self.output.overwrite else to_write)}
        card = (
            {}
            if any(name.lower() == _README.lower() for name in self._folder.files())
            else {_README: self._card}
        )
        commit = self._branch.commit(list(receipts.values()), written | card, removed, self._parent)

        found = open_folder(self._branch.url_at(commit)).files()
        sizes = {shard.name: shard.size for shard in self.output.plan.shards} | {
            name: len(data) for name, data in written.items()
        }
        wrong = [name for name, size in sizes.items() if found.get(name) != size]
        if wrong:
            raise StorageError(
                f"the commit to {self.name} lacks {some_of(wrong)}; does its .gitignore exclude them?"
            )
        return True
