"""A folder for a model or an adapter, on a disk or in a bucket.

Its files cannot change all at once, so they change in an order in which no mixture ever loads:

    1. the old entry point goes, such as the index, and then the old weights
    2. the small files come, such as config.json
    3. the shards come
    4. the record comes
    5. the new entry point comes

Some servers ignore the index and load every *.safetensors beside config.json. That is why all old
weights go before any new file comes, even those whose names will be taken over.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from streamconv.engine.execute import Receipts
from streamconv.output.destination import Changes, Found, Output
from streamconv.output.journal import STAGING, JournalDestination
from streamconv.output.proof import PROOF_FILE, holds_proof, keep_proof, proof_of
from streamconv.output.rules import kind_of, plan_changes, shards_in_place
from streamconv.storage import File, WritableFolder


class FolderDestination(JournalDestination):
    def __init__(self, folder: WritableFolder, output: Output) -> None:
        super().__init__(folder, STAGING, output)
        self._kind = kind_of(output)

    def _publishes(self, name: str) -> bool:
        return self._kind.is_weight_file(name)

    def published(self) -> list[Found]:
        return shards_in_place(self._folder, self.output)

    def changes(self, staying: Collection[str]) -> Changes:
        return plan_changes(self._folder, self.output, staying)

    def publish(self, staying: Mapping[str, File], receipts: Receipts) -> bool:
        changes = self.changes(staying)
        versions = {name: file.version for name, file in staying.items()}
        if changes.to_write:
            new_shards = [shard.name for shard in self.output.plan.shards if shard.name not in staying]
            versions |= self._replace_files(changes, new_shards)
        proof = proof_of(self.output, versions)
        if proof and (changes.to_write or not holds_proof(self._folder, proof)):
            keep_proof(self._folder, proof, self._staged_path(PROOF_FILE))
        self._tidy()
        return bool(changes.to_write)

    def _replace_files(self, changes: Changes, shards: list[str]) -> dict[str, str | None]:
        """Returns the version of each shard that was put in place."""
        folder, record, last_file = self._folder, self.output.record_file, self._kind.last_file
        small_files = [name for name in changes.to_write if name not in (record, last_file)]
        staged = dict(zip(shards, self._shard_paths(shards), strict=True))
        if not folder.is_remote:  # In a bucket a small file appears in one step anyway.
            for name in changes.to_write:
                staged[name] = self._staged_path(name)
                folder.write(staged[name], self.output.small_files[name])

        def put_in_place(name: str) -> str | None:
            self._check_lock()
            if name not in staged:
                folder.write(name, self.output.small_files[name])
            elif folder.is_remote:  # A bucket can only copy. Deleting the staged file can wait until the end.
                folder.join([staged[name]], name)
            else:
                folder.move(staged[name], name)
            return folder.open(name).version if name in shards else None

        if changes.to_remove:
            self._check_lock()
        self._remove(changes.to_remove)
        versions: dict[str, str | None] = {}
        for names in (small_files, shards, [record], [last_file]):
            versions |= zip(names, self._for_each(put_in_place, names), strict=True)
            folder.sync()
        return versions

    def _remove(self, names: set[str]) -> None:
        folder, entry_points = self._folder, self._kind.entry_points
        # Backwards: were the entry point that loaders prefer removed first, they would load the next one.
        for name in reversed(entry_points):
            if name in names:
                folder.remove(name)
                folder.sync()
        self._for_each(folder.remove, names.difference(entry_points))
        folder.sync()
