"""Reading from the Hugging Face Hub.

huggingface_hub gives the endpoint and the token. Its client is not used: that has no time-out, and can be
set up only for the whole process.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from huggingface_hub import constants, get_token
from yarl import URL

from streamconv.basics.errors import SourceChangedError, StorageError, UsageError
from streamconv.basics.version import __version__
from streamconv.storage.remote.failures import Refusal
from streamconv.storage.remote.objects import Stat
from streamconv.storage.remote.retries import call
from streamconv.storage.remote.web import Address, HttpObject, Reply, exchange

MAIN = "main"

_URL = re.compile(
    r"hf://(?:(model|dataset|space)s/)?(\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?"
)
_OTHER_KINDS = ("buckets", "collections", "kernels", "papers", "models", "datasets", "spaces")


def hub_token() -> str | None:
    return None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()


def hub_url(link: str) -> URL:
    """`link` is a path on the Hub, or a URL that the Hub gave. A mirror passes those on as they are."""
    path = link.removeprefix("https://huggingface.co")
    return URL(constants.ENDPOINT.rstrip("/") + path if path.startswith("/") else link, encoded=True)


async def _hub_address(link: str) -> Address:
    url, headers = hub_url(link), {"User-Agent": f"streamconv/{__version__}"}
    token = await asyncio.to_thread(hub_token)  # It may be renewed.
    if token and url.origin() == hub_url("/").origin():
        headers["Authorization"] = f"Bearer {token}"
    return url, headers


async def ask_hub(
    method: str, link: str, body: object = None, headers: Mapping[str, str] | None = None
) -> Reply:
    return await exchange(method, await _hub_address(link), body, headers)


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
    def _name(self) -> str:
        return self.repository if self.kind == "model" else f"{self.kind}s/{self.repository}"

    @property
    def _quoted_revision(self) -> str:
        return quote(self.revision or MAIN, safe="")

    @property
    def url(self) -> str:
        revision = f"@{self._quoted_revision}" if self.revision else ""
        return f"hf://{self._name}{revision}/{self.path}".rstrip("/")

    @property
    def download_link(self) -> str:
        return f"/{self._name}/resolve/{self._quoted_revision}/{quote(self.path)}"

    def api_link(self, action: str) -> str:
        return f"/api/{self.kind}s/{self.repository}/{action}/{self._quoted_revision}"

    def describe(self) -> dict[str, Any]:
        return dict(call(self.url, partial(ask_hub, "GET", self.api_link("revision"))).json())

    def commit(self) -> str:
        """The one that the revision names now."""
        return str(self.describe()["sha"])

    def listed(self, action: str) -> Iterator[dict[str, Any]]:
        """Every entry of a listing, page by page."""
        link: str | None = f"{self.api_link(action)}/{quote(self.path, safe='')}".rstrip("/")
        while link:
            page = call(self.url, partial(ask_hub, "GET", link))
            yield from page.json()
            link = page.next_page


class HubObject(HttpObject):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._path = HubPath.parse(location)
        self._stat: Stat | None = None

    async def _address(self, pinned: Stat | None) -> Address:
        return await _hub_address(self._path.download_link)

    async def stat(self) -> Stat:
        """Asks once. From then on the address names a commit, so later pushes change nothing."""
        if not self._path.path:
            raise Refusal(404, {}, "")  # The repository itself is no file.
        if not self._stat:
            reply = await self._resolve("HEAD", None)
            headers = reply.headers
            size = headers.get("X-Linked-Size") or (reply.status == 200 and headers.get("Content-Length"))
            etag = headers.get("X-Linked-Etag", headers.get("ETag", "")).removeprefix("W/").strip('"')
            if not (size and etag):
                raise StorageError(
                    f"the server for {self.location} does not answer as the Hugging Face Hub does; "
                    "check HF_ENDPOINT"
                )
            self._path = self._path._replace(revision=headers.get("X-Repo-Commit", self._path.revision))
            if reply.status == 200:  # The Hub serves this file itself, and must be asked for that commit.
                self._target = None
            # A mirror may have ETags of its own, and we cannot compute a Xet hash.
            is_checksum = len(etag) in (40, 64) and etag != headers.get("X-Xet-Hash")
            self._stat = Stat(int(size), etag, ("hub", etag) if is_checksum else None)
        return self._stat

    async def _get_range(self, start: int, end: int, pinned: Stat | None) -> object:
        if await self.stat() != pinned:  # An executor's worker opens the file again.
            raise SourceChangedError.of(self.location)
        return await super()._get_range(start, end, pinned)

    def entries(self) -> dict[str, int | None]:
        return {
            entry["path"].rpartition("/")[2]: entry["size"] if entry["type"] == "file" else None
            for entry in self._path.listed("tree")
        }

    def frozen(self) -> str:
        return self._path.url if self._stat else self._path._replace(revision=self._path.commit()).url
