"""A branch of a repository on the Hub. Uploaded shards stay unseen until one commit names them all."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from streamconv.engine.execute import Receipts, ShardWriter
from streamconv.errors import InputError, NotFoundError, StorageError, safe_text, some_of
from streamconv.formats.json_file import MAX_JSON_BYTES
from streamconv.output.card import README, is_unedited_card, model_card
from streamconv.output.destination import Destination, Found, Output
from streamconv.output.proof import PROOF_FILE, holds_proof, proof_of
from streamconv.output.rules import ADAPTER, kind_of, plan_changes, shards_in_place
from streamconv.plan import Shard
from streamconv.record import RECORD, parse_record
from streamconv.storage import File, OutputFile, open_folder
from streamconv.storage.interfaces import LEAST_UPLOAD_MEMORY
from streamconv.storage.remote.hub_branch import Branch
from streamconv.storage.temporary import UploadedWhenFinished


@dataclass
class _HubWriter(ShardWriter):
    branch: Branch
    uploads = True
    write_memory = LEAST_UPLOAD_MEMORY

    @property
    def work_folder(self) -> str:
        return tempfile.gettempdir()

    def create(self, shard: Shard) -> OutputFile:
        return UploadedWhenFinished(shard.size, partial(self.branch.upload, shard.name))


class HubDestination(Destination):
    """It needs no journal: the Hub knows each file by its SHA-256, and is not sent one that it has."""

    def __init__(self, location: str, output: Output) -> None:
        super().__init__(output)
        self.name = safe_text(location)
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
        return shards_in_place(self._folder, self.output)

    def refuse_losses(self, staying: Collection[str]) -> None:
        plan_changes(self._folder, self.output, staying)

    def publish(self, staying: Mapping[str, File], receipts: Receipts) -> bool:
        changes = plan_changes(self._folder, self.output, staying)
        uploads: dict[str, Any] = receipts
        # On the Hub a shard's version is its SHA-256, so the proof can be part of the same commit.
        versions = {name: file.version for name, file in staying.items()}
        versions |= {name: upload.id for name, upload in uploads.items()}
        proof = proof_of(self.output, versions)
        new_proof = {PROOF_FILE: proof} if proof and not holds_proof(self._folder, proof) else {}
        if not changes.to_write:
            if new_proof:
                with suppress(StorageError):  # The model is there, and the next repeat merely compares it.
                    self._branch.commit([], new_proof, [], self._parent)
            return False

        written = {name: self.output.small_files[name] for name in changes.to_write} | self._new_card()
        removed = sorted(changes.to_remove.difference(written, uploads))
        commit = self._branch.commit(list(uploads.values()), written | new_proof, removed, self._parent)
        self._check_commit(commit, written)
        return True

    def _new_card(self) -> dict[str, bytes]:
        """Empty if the branch has a README that somebody else wrote or edited."""
        is_adapter = kind_of(self.output) is ADAPTER
        has_readme = any(name.lower() == README.lower() for name in self._folder.files())
        if has_readme and not self._readme_is_ours(is_adapter):
            return {}
        return {README: model_card(parse_record(json.loads(self.output.small_files[RECORD])), is_adapter)}

    def _readme_is_ours(self, is_adapter: bool) -> bool:
        with suppress(NotFoundError, InputError, ValueError, RecursionError):  # There is no usable record.
            readme = self._folder.open(README).read_whole(MAX_JSON_BYTES, "a model card")
            record = self._folder.open(RECORD).read_whole(MAX_JSON_BYTES, "a record")
            return is_unedited_card(readme, parse_record(json.loads(record)), is_adapter)
        return False

    def _check_commit(self, commit: str, small_files: Mapping[str, bytes]) -> None:
        found = open_folder(self._branch.url_at(commit)).files()
        sizes = {shard.name: shard.size for shard in self.output.plan.shards}
        sizes |= {name: len(content) for name, content in small_files.items()}
        missing = [name for name, size in sizes.items() if found.get(name) != size]
        if missing:
            raise StorageError(
                f"the commit to {self.name} lacks {some_of(missing)}. The Hub leaves out files that the "
                "repository's .gitignore names; take them out of it, and run this command again"
            )
