"""Writing to a branch on the Hub. Large files are uploaded unseen, and one commit then names them all."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants
from huggingface_hub.utils import build_hf_headers

from streamconv.basics import progress
from streamconv.basics.errors import NotFoundError, StorageError, UsageError
from streamconv.basics.version import __version__
from streamconv.basics.workers import abandonable
from streamconv.storage.connections import PIECE_BYTES, Connections
from streamconv.storage.interfaces import File
from streamconv.storage.reader import FileReader
from streamconv.storage.remote.hub import HubPath
from streamconv.storage.remote.retries import call

STALL_SECONDS = 900.0  # For an upload that reads no further. Xet sends much after it has read the last byte.


def uses_xet() -> bool:
    return not constants.HF_HUB_DISABLE_XET and find_spec("hf_xet") is not None


def _preupload(**arguments: Any) -> None:
    """With no rules in place of the repository's .gitignore, which would drop our files from the commit."""
    HfApi().preupload_lfs_files(**arguments, gitignore_content="#")


class Branch:
    def __init__(self, location: str) -> None:
        path = HubPath.parse(location)
        if path.kind != "model" or path.path:
            raise UsageError(f"cannot write to {location}; on the Hub, OUTPUT is hf://OWNER/REPO[@BRANCH]")
        if constants.HF_HUB_OFFLINE:
            raise StorageError(f"to write to {location}, unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE")
        if "authorization" not in call(location, build_hf_headers):
            raise StorageError(
                f"writing to {location} needs a token with write access. Set HF_TOKEN or run "
                "`hf auth login`, and leave HF_HUB_DISABLE_IMPLICIT_TOKEN unset"
            )
        self.tip = path._replace(revision=path.revision or "main")

    def prepare(self, shard_name: str) -> Any:
        """Make the repository and the branch if need be, and return the Hub's description of the branch."""
        api, main = HfApi(), self.tip._replace(revision="main")
        try:
            main.ask(api.repo_info)
        except NotFoundError:
            main.ask(lambda repo_id, **_: api.create_repo(repo_id, private=True, exist_ok=True))
        # An empty file is never sent, but asking about it is refused wherever the upload of a shard would be.
        main.ask(_preupload, additions=[CommitOperationAdd(shard_name, b"")])
        with suppress(NotFoundError):
            return self.tip.ask(api.repo_info)
        *_, first = main.ask(api.list_repo_commits)  # So that the branch does not show main's model.
        self.tip.ask(api.create_branch, branch=self.tip.revision, revision=first.commit_id, exist_ok=True)
        return self.tip.ask(api.repo_info)

    def upload(self, name: str, file: File, connections: Connections) -> CommitOperationAdd:
        def send(body: Any) -> CommitOperationAdd:
            addition = CommitOperationAdd(name, body)
            _preupload(**self.tip.named, additions=[addition])
            if addition.path_or_fileobj is body:  # It is so small that the Hub wants it within the commit.
                addition.path_or_fileobj = file.read(0, file.size)
            return addition

        def attempt() -> CommitOperationAdd:
            body = FileReader(file, PIECE_BYTES)
            return abandonable(partial(send, body), STALL_SECONDS, body.tell)

        (addition,) = connections.run([partial(call, f"{self.tip.url}/{name}", attempt)])
        progress.watcher.uploaded(file.size)
        return addition

    def commit(self, uploads: Iterable[Any], small: dict[str, bytes], gone: list[str], parent: str) -> None:
        api, mark = HfApi(), f"Attempt {uuid.uuid4().hex}"
        additions = [CommitOperationAdd(name, content) for name, content in small.items()]
        self.tip.ask(_preupload, additions=additions)
        try:
            self.tip.ask(
                api.create_commit,
                operations=[*uploads, *additions, *(CommitOperationDelete(name) for name in gone)],
                commit_message=f"Convert with streamconv {__version__}",
                commit_description=mark,
                parent_commit=parent,
            )
        except StorageError:
            # A commit can time out and still land. The next attempt is then refused, as its parent is old.
            newest = self.tip.ask(api.list_repo_commits)[0]
            if newest.commit_id == parent:
                raise
            if mark not in newest.message:
                raise StorageError(
                    f"somebody else made another commit to {self.tip.url} while this command was working. "
                    "Their commit is untouched. Run the same command again",
                    retry=True,
                ) from None
