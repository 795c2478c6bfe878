"""Reading from the Hugging Face Hub. huggingface_hub says where a file is, and its ranges are plain HTTP."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

import requests
from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from streamconv.basics.errors import NotFoundError, SourceChangedError, StorageError, UsageError
from streamconv.basics.workers import abandonable
from streamconv.storage.remote.objects import Stat, Write
from streamconv.storage.remote.retries import call
from streamconv.storage.remote.web import WebObject

T = TypeVar("T")

# huggingface_hub has no time-out, except for a whole process. The Hub may work on a commit for a minute.
ANSWER_SECONDS = 120.0
_URL = re.compile(
    r"hf://(?:(model|dataset|space)s/)?(\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?"
)
_OTHER_KINDS = ("buckets", "collections", "kernels", "papers", "models", "datasets", "spaces")


class HubPath(NamedTuple):
    kind: str
    repository: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, location: str) -> HubPath:
        match = _URL.fullmatch(location)
        if not match or match[2].partition("/")[0] in _OTHER_KINDS:
            raise UsageError(
                f"{location} is not a kind of hf:// URL that streamconv knows. Write "
                "hf://OWNER/REPO[@REVISION][/PATH], with datasets/ or spaces/ before OWNER for those"
            )
        return cls(match[1] or "model", match[2], match[3] and unquote(match[3]), (match[4] or "").strip("/"))

    @property
    def url(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://{kind}{self.repository}{revision}/{self.path}".rstrip("/")

    @property
    def named(self) -> dict[str, Any]:
        """The arguments by which huggingface_hub knows this revision."""
        return {"repo_id": self.repository, "repo_type": self.kind, "revision": self.revision}

    def ask(self, request: Callable[..., T], **options: object) -> T:
        """Call a method of HfApi about this revision."""
        return call(self.url, partial(abandonable, partial(request, **self.named | options), ANSWER_SECONDS))


def _with_token(request: Any) -> Any:
    request.headers.update(build_hf_headers())
    return request


class HubObject(WebObject):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._path = HubPath.parse(location)
        self._stat: Stat | None = None
        self._signed_url: str | None = None  # The Hub limits requests to itself, so its CDN's URL is reused.

    def _on_the_hub(self) -> str:
        return hf_hub_url(**self._path.named, filename=self._path.path)

    def stat(self) -> Stat:
        """From the first answer on the address names a commit, so later pushes change nothing."""
        if not self._path.path:
            raise NotFoundError(f"{self.location} is a repository, where a file is needed")
        if self._stat:
            return self._stat
        found = get_hf_file_metadata(self._on_the_hub())
        if found.size is None or not found.etag:
            raise StorageError(f"{self.location} is not served as the Hub would; check HF_ENDPOINT")
        self._path = self._path._replace(revision=found.commit_hash or self._path.revision)
        self._signed_url = None if found.location.startswith(f"{constants.ENDPOINT}/") else found.location
        self._stat = stat = Stat(found.size, found.etag)
        return stat

    def download(self, span: range, pinned: Stat, write: Write) -> None:
        if self.stat() != pinned:  # An executor's worker opens the file again.
            raise SourceChangedError.of(self.location)
        if signed_url := self._signed_url:
            with suppress(requests.HTTPError), self._get(signed_url, span) as reply:
                return self._receive(reply, span, pinned, write)
            self._stat = None  # The signature may have expired, so the next request asks for another.
        with self._get(self._on_the_hub(), span, _with_token) as reply:
            return self._receive(reply, span, pinned, write)

    def entries(self) -> dict[str, int | None]:
        tree = HfApi().list_repo_tree(**self._path.named, path_in_repo=self._path.path or None)
        listed = abandonable(lambda: list(tree), ANSWER_SECONDS)
        return {entry.path.rpartition("/")[2]: getattr(entry, "size", None) for entry in listed}

    def frozen(self) -> str:
        commit = self._path.revision if self._stat else self._path.ask(HfApi().repo_info).sha
        return self._path._replace(revision=commit).url
