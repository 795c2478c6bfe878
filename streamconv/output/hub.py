"""A branch of a repository on the Hub. Uploaded shards stay unseen until one commit names them all."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

from huggingface_hub import CommitOperationAdd, constants

from streamconv.basics import progress, system
from streamconv.basics.errors import InputError, NotFoundError, StorageError, safe_text
from streamconv.basics.memory import Budget, BudgetError
from streamconv.basics.sizes import MIB
from streamconv.conversion.record import RECORD, parse_record
from streamconv.engine.execute import Receipts, ShardWriter
from streamconv.engine.plan import Shard
from streamconv.engine.schedule import make_schedule
from streamconv.formats.json_file import MAX_JSON_BYTES
from streamconv.output.card import README, model_card
from streamconv.output.destination import Changes, Destination, Found, Output
from streamconv.output.proof import PROOF_FILE, holds_proof, proof_of
from streamconv.output.rules import ADAPTER, kind_of, plan_changes, shards_in_place
from streamconv.storage import File, OutputFile
from streamconv.storage.connections import CONNECTION_MEMORY, UPLOADS_AT_ONCE
from streamconv.storage.remote.file import RemoteFile
from streamconv.storage.remote.folder import RemoteFolder
from streamconv.storage.remote.hub_branch import Branch, uses_xet
from streamconv.storage.temporary import UploadedWhenFinished

_FREE_PRIVATE_GB = 100  # For all the repositories of a user or an organization that does not pay.
# For each shard that Xet is sending over this many connections, each of which holds a block of 64 MiB.
_XET_MEMORY, _XET_CONNECTIONS = 320 * MIB, 2
_MOST_XET_SHARDS = 6  # At once, if a quarter of the free memory holds them and the conversion.


class _FolderOnTheHub(RemoteFolder):
    def open(self, path: str) -> File:
        """Never a cached copy, since a proof vouches for what the Hub itself holds."""
        return RemoteFile(self._url(path))


@dataclass
class _HubWriter(ShardWriter):
    branch: Branch
    uploads = True
    write_memory = UPLOADS_AT_ONCE * CONNECTION_MEMORY
    uploads_at_once = 8  # Git LFS sends a file over one connection.
    is_remote = True

    @property
    def work_folder(self) -> str:
        return tempfile.gettempdir()

    def create(self, shard: Shard) -> OutputFile:
        progress.watcher.will_upload(shard.size)
        return UploadedWhenFinished(shard.size, partial(self.branch.upload, shard.name))


class HubDestination(Destination):
    """It needs no journal: the Hub knows each file by its SHA-256, and is not sent one that it has."""

    def __init__(self, location: str, output: Output) -> None:
        super().__init__(output)
        self.name = safe_text(location)
        self._branch = Branch(location)
        self.writer = _HubWriter(self._branch)

    @contextmanager
    def claimed(self, budget: Budget) -> Iterator[None]:
        """There is no lock. The commit names its parent, and fails if another has come between."""
        too_small_for_xet = self._choose_protocol(budget)
        try:
            self._head = self._branch.prepare(self.output.plan.shards[0].name)
        except StorageError as error:
            if too_small_for_xet and "Xet" in str(error):
                too_small_for_xet.add(f"{self.name} takes uploads only through Xet, which needs that much")
                raise too_small_for_xet from None
            raise
        self._parent = self._head.sha
        self._folder = _FolderOnTheHub(self._branch.tip._replace(revision=self._parent).url)
        self._folder.name = self.name
        with progress.watcher.writing_remotely():
            yield

    def _choose_protocol(self, budget: Budget) -> BudgetError | None:
        """Xet wherever huggingface_hub would use it. Returns the refusal, if the budget rules it out.

        Xet is turned off and set up only for a whole process, so we do neither under a Python caller.
        """
        if not uses_xet():
            return None
        budget.allow_up_to(_XET_MEMORY * (_MOST_XET_SHARDS + 1), "transfers")
        count = (
            _MOST_XET_SHARDS if budget.allowed >= _XET_MEMORY * (_MOST_XET_SHARDS + 1) else UPLOADS_AT_ONCE
        )
        try:
            make_schedule(self.output.plan.shards, budget, count * _XET_MEMORY, 1, True)
        except BudgetError as refusal:
            if not system.process_is_ours:
                refusal.add(
                    "Uploads through Xet take most of that. With HF_HUB_DISABLE_XET=1 they use Git LFS"
                )
                raise
            constants.HF_HUB_DISABLE_XET = True
            return refusal
        self.writer.least_connections, self.writer.write_memory = count, count * _XET_MEMORY
        if system.process_is_ours and budget.is_capped:  # By itself it adds connections while that helps.
            os.environ.setdefault("HF_XET_FIXED_UPLOAD_CONCURRENCY", str(_XET_CONNECTIONS))
        return None

    def published(self) -> list[Found]:
        return shards_in_place(self._folder, self.output)

    def changes(self, staying: Collection[str]) -> Changes:
        return plan_changes(self._folder, self.output, staying)

    def notes(self, missing: Sequence[Shard]) -> list[str]:
        used = getattr(self._head, "used_storage", None) or 0  # Older releases of the client leave it out.
        gigabytes = (used + sum(shard.size for shard in missing)) / 1e9
        if not (missing and self._head.private and gigabytes > _FREE_PRIVATE_GB):
            return []
        return [
            f"{self.name} is private and will hold {gigabytes:.1f} GB, but a free account may keep only "
            f"{_FREE_PRIVATE_GB} GB in private, and the Hub may refuse only after the upload. Without a paid "
            "plan, publish the model instead: make the repository public in its settings on the Hub"
        ]

    def publish(self, staying: Mapping[str, File], receipts: Receipts) -> bool:
        changes = plan_changes(self._folder, self.output, staying)
        uploads = cast("dict[str, CommitOperationAdd]", receipts)
        # On the Hub a shard's version is its checksum, so the proof can be part of the same commit.
        versions = {name: file.version for name, file in staying.items()}
        versions |= {name: upload.upload_info.sha256.hex() for name, upload in uploads.items()}
        new_proof = self._new_proof(versions)
        if changes.to_write:
            written = {name: self.output.small_files[name] for name in changes.to_write} | self._new_card()
            removed = sorted(changes.to_remove.difference(written, uploads))
            self._branch.commit(list(uploads.values()), written | new_proof, removed, self._parent)
        elif new_proof:
            with suppress(StorageError):  # The model is there, and the next repeat merely compares it.
                self._branch.commit([], new_proof, [], self._parent)
        return bool(changes.to_write)

    def _new_proof(self, shard_versions: Mapping[str, str | None]) -> dict[str, bytes]:
        """Empty if the branch has it already, or if there is none."""
        proof = proof_of(self.output, shard_versions)
        if proof and not (PROOF_FILE in self._folder.files() and holds_proof(self._folder, proof)):
            return {PROOF_FILE: proof}
        return {}

    def _new_card(self) -> dict[str, bytes]:
        """Even --overwrite leaves a README that somebody else wrote or edited."""
        is_adapter = kind_of(self.output) is ADAPTER
        has_readme = any(name.lower() == README.lower() for name in self._folder.files())
        if has_readme and not (self.output.overwrite and self._readme_is_ours(is_adapter)):
            return {}
        return {README: model_card(parse_record(json.loads(self.output.small_files[RECORD])), is_adapter)}

    def _readme_is_ours(self, is_adapter: bool) -> bool:
        with suppress(NotFoundError, InputError, ValueError, RecursionError):  # There is no usable record.
            readme = self._folder.open(README).read_whole(MAX_JSON_BYTES, "a model card")
            record = self._folder.open(RECORD).read_whole(MAX_JSON_BYTES, "a record")
            return readme == model_card(parse_record(json.loads(record)), is_adapter)
        return False
