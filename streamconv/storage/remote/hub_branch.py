"""Writing to a branch on the Hugging Face Hub, through huggingface_hub's public calls."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from streamconv.errors import NotFoundError, StorageError, UsageError
from streamconv.sizes import MIB
from streamconv.storage.interfaces import File
from streamconv.storage.reader import FileReader
from streamconv.storage.remote.failures import status_of
from streamconv.storage.remote.hub import HubPath
from streamconv.storage.remote.retries import call
from streamconv.version import __version__

T = TypeVar("T")

_MAIN = "main"
_LARGEST_IN_A_COMMIT = 10 * MIB  # The Hub stores anything larger apart from git.
_READ_BYTES = 2 * MIB


@contextmanager
def _plain_uploads() -> Iterator[None]:
    """Uploads by Xet take memory that we cannot bound, and the library's progress bars would print."""
    without_xet, without_bars = constants.HF_HUB_DISABLE_XET, are_progress_bars_disabled()
    constants.HF_HUB_DISABLE_XET = True
    if not without_bars:
        disable_progress_bars()
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = without_xet
        if not without_bars:
            enable_progress_bars()


def require_token(location: str) -> None:
    if not get_token():
        raise StorageError(
            f"writing to {location} needs a token with write access; set HF_TOKEN or run `hf auth login`"
        )


@dataclass(frozen=True)
class Branch:
    repository: str
    name: str

    @classmethod
    def at(cls, location: str) -> Branch:
        path = HubPath.parse(location)
        if path.kind != "model" or path.path:
            raise UsageError(f"cannot write to {location}; on the Hub, OUTPUT is hf://OWNER/REPO[@BRANCH]")
        require_token(location)
        return cls(path.repository, path.revision or _MAIN)

    def url_at(self, revision: str) -> str:
        return HubPath("model", self.repository, revision, "").url

    def _call(self, request: Callable[..., T], *arguments: Any, **options: Any) -> T:
        return call(self.url_at(self.name), lambda: asyncio.to_thread(request, *arguments, **options))

    def prepare(self) -> str:
        """Make the repository and the branch if need be, try our permission, and return the newest commit."""
        api = HfApi()
        if not self._call(api.repo_exists, self.repository):
            self._call(api.create_repo, self.repository, private=True, exist_ok=True)
        try:
            head = self._call(api.repo_info, self.repository, revision=self.name).sha
        except NotFoundError:
            # From the first commit, so that the new branch does not show main's model.
            head = self._call(api.list_repo_commits, self.repository)[-1].commit_id
            self._call(api.create_branch, self.repository, branch=self.name, revision=head, exist_ok=True)
        # Asking how a file would be stored sends nothing, and needs the same permission as a commit.
        self._preupload(lambda: CommitOperationAdd("config.json", b"{}"))
        return str(head)

    def _preupload(self, describe: Callable[[], CommitOperationAdd]) -> CommitOperationAdd:
        def attempt() -> CommitOperationAdd:
            addition = describe()
            try:
                HfApi().preupload_lfs_files(self.repository, [addition], revision=self.name, num_threads=1)
            except RuntimeError as error:  # The library wraps a failed upload, which hides whether to retry.
                raise (error.__cause__ or error) from None
            return addition

        with _plain_uploads():
            return self._call(attempt)

    def upload(self, name: str, file: File) -> CommitOperationAdd:
        """Send a file's bytes, unless the Hub has them. The result is small, and is for `commit`."""
        addition = self._preupload(lambda: CommitOperationAdd(name, FileReader(file, _READ_BYTES)))  # type: ignore[arg-type]
        if addition.path_or_fileobj == b"":  # The library drops the content once it is uploaded.
            return addition
        if file.size > _LARGEST_IN_A_COMMIT:
            raise StorageError(
                f"{self.url_at(self.name)} did not take {name}; does its .gitignore exclude it?"
            )
        return CommitOperationAdd(name, file.read(0, file.size))

    def commit(
        self, uploaded: Sequence[Any], small: Mapping[str, bytes], removed: Sequence[str], parent: str
    ) -> str:
        operations = [
            *uploaded,
            *(CommitOperationAdd(name, content) for name, content in small.items()),
            *(CommitOperationDelete(name, is_folder=False) for name in removed),
        ]
        message = f"Convert with streamconv {__version__}"
        create = partial(HfApi().create_commit, self.repository, operations, commit_message=message)

        def attempt() -> str:
            try:
                return str(create(revision=self.name, parent_commit=parent, num_threads=1).oid)
            except Exception as error:
                if status_of(error) in (409, 412):
                    raise StorageError(
                        f"{self.url_at(self.name)} got another commit during this run; run this again",
                        retry=True,
                    ) from None
                raise

        with _plain_uploads():
            return self._call(attempt)
