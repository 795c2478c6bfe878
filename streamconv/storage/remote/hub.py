"""Reading from the Hugging Face Hub."""

from __future__ import annotations

import asyncio
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from huggingface_hub import HfApi, hf_hub_url
from huggingface_hub.utils import build_hf_headers
from yarl import URL

from streamconv.errors import SourceChangedError, StorageError, UsageError
from streamconv.storage.remote.objects import Stat
from streamconv.storage.remote.web import Address, HttpObject

_URL = re.compile(
    r"hf://(?:(model|dataset|space)s/)?(\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?"
)
_OTHER_KINDS = ("buckets", "collections", "kernels", "papers", "models", "datasets", "spaces")
# The ETag is the SHA-256 of a large file, and the git id of a small one.
_CHECKSUMS = {64: "sha256", 40: "git"}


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


class HubObject(HttpObject):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._path = HubPath.parse(location)
        self._stat: Stat | None = None

    async def _address(self, pinned: Stat | None) -> Address:
        kind, repository, revision, path = self._path
        url = hf_hub_url(repository, path, repo_type=kind, revision=revision)
        return URL(url, encoded=True), build_hf_headers(library_name="streamconv")

    async def stat(self) -> Stat:
        """Asks once. From then on the address names a commit, so later pushes change nothing."""
        if not self._path.path:
            raise FileNotFoundError
        if not self._stat:
            reply = await self._resolve("HEAD", None)
            headers = reply.headers
            size = headers.get("X-Linked-Size") or (reply.status == 200 and headers.get("Content-Length"))
            etag = headers.get("X-Linked-Etag", headers.get("ETag", "")).removeprefix("W/").strip('"')
            if not (size and etag):
                raise StorageError(
                    f"{self.location}: the server does not answer as the Hugging Face Hub does"
                )
            self._path = self._path._replace(revision=headers.get("X-Repo-Commit", self._path.revision))
            if reply.status == 200:  # The Hub serves this file itself, and must be asked for that commit.
                self._target = None
            kind = _CHECKSUMS.get(len(etag))
            self._stat = Stat(int(size), etag, (kind, etag) if kind else None)
        return self._stat

    async def _get_range(self, start: int, end: int, pinned: Stat | None) -> object:
        if await self.stat() != pinned:  # An executor's worker opens the file again.
            raise SourceChangedError.of(self.location)
        return await super()._get_range(start, end, pinned)

    async def entries(self) -> dict[str, int | None]:
        kind, repository, revision, path = self._path
        tree = HfApi().list_repo_tree(repository, path or None, revision=revision, repo_type=kind)
        found = await asyncio.to_thread(list, tree)
        return {entry.path.rpartition("/")[2]: getattr(entry, "size", None) for entry in found}

    async def frozen(self) -> str:
        kind, repository, revision, _ = self._path
        info = await asyncio.to_thread(HfApi().repo_info, repository, revision=revision, repo_type=kind)
        return self._path._replace(revision=info.sha).url
