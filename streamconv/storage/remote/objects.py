"""Each back end's way to name one version of an object and to stream a range of it.

fsspec's own readers hold whole replies in memory, read ahead, and accept a server that ignores
Range. So fsspec gives the sessions, credentials and addresses, and the ranges are asked for here.
"""

from __future__ import annotations

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from streamconv.errors import SourceChangedError, StorageError
from streamconv.sizes import KIB, MIB
from streamconv.storage.locations import scheme_of
from streamconv.storage.remote.failures import BadStatus
from streamconv.storage.remote.filesystems import filesystem_for, web_filesystem

_READ_SIZE = 256 * KIB
# A reply of no stated length is counted up to here, which is enough for any file that is read whole.
_LONGEST_UNSIZED = 32 * MIB
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class Stat(NamedTuple):
    size: int
    version: str | None


class RemoteObject(ABC):
    def __init__(self, location: str) -> None:
        self._location = location
        self._filesystem = filesystem_for(location)

    @abstractmethod
    async def stat(self) -> Stat: ...

    @abstractmethod
    def stream(self, start: int, end: int, pinned: Stat) -> AsyncGenerator[bytes, None]:
        """Bytes from `start` on, of the pinned version. They may stop before `end`, or run past it."""

    def _ignores_range(self) -> StorageError:
        return StorageError(
            f"the server of {self._location} ignores Range requests, so the file cannot be read in parts. "
            "Serve it from one that supports them, such as nginx or a bucket, or download it"
        )

    def _check_range(self, content_range: str | None, start: int, pinned: Stat) -> None:
        match = _CONTENT_RANGE.fullmatch(content_range or "")
        if match and int(match[2]) != pinned.size:
            raise SourceChangedError.of(self._location)
        if (int(match[1]) if match else 0) != start:
            raise self._ignores_range()


class _S3Object(RemoteObject):
    def _request(self, method: str, **parameters: str) -> Any:
        bucket, key, version = self._filesystem.split_path(self._location)
        if not key:
            raise FileNotFoundError
        chosen = {"VersionId": version} if version else {}
        return self._filesystem._call_s3(method, Bucket=bucket, Key=key, **chosen, **parameters)

    async def stat(self) -> Stat:
        head = await self._request("head_object")
        return Stat(head["ContentLength"], head.get("ETag"))

    async def stream(self, start: int, end: int, pinned: Stat) -> AsyncGenerator[bytes, None]:
        condition = {"IfMatch": pinned.version} if pinned.version else {}
        reply = await self._request("get_object", Range=f"bytes={start}-{end - 1}", **condition)
        try:
            if reply.get("ETag") != pinned.version:
                raise SourceChangedError.of(self._location)
            self._check_range(reply.get("ContentRange"), start, pinned)
            while chunk := await reply["Body"].read(_READ_SIZE):
                yield chunk
        finally:
            reply["Body"].close()


class _HttpObject(RemoteObject):
    """An object that is fetched from a URL, whoever gives the URL."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._web = web_filesystem()
        # The Hub redirects to a CDN, and limits requests to itself, so the CDN's address is reused.
        self._redirected: Any = None

    @abstractmethod
    async def _address(self, pinned: Stat) -> tuple[str, dict[str, str]]: ...

    def _check_version(self, reply: Any, pinned: Stat) -> None:
        """For an address that does not itself name the version."""

    async def _get(self, url: Any, headers: dict[str, str], start: int, end: int) -> Any:
        session = await self._web.set_session()
        headers = {**headers, "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        reply = await session.get(self._web.encode_url(str(url)), headers=headers)
        if reply.status not in (200, 206):
            reply.close()
            raise BadStatus(reply.status, reply.headers.get("Retry-After", ""))
        if reply.headers.get("Content-Encoding", "identity") != "identity":
            reply.close()
            raise StorageError(f"{self._location} is served compressed, so it cannot be read in parts")
        return reply

    async def _get_range(self, start: int, end: int, pinned: Stat) -> Any:
        if self._redirected:
            try:
                return await self._get(self._redirected, {}, start, end)
            except BadStatus:
                self._redirected = None  # Its signature may have expired.
        reply = await self._get(*await self._address(pinned), start, end)
        if reply.history and reply.url.origin() != reply.history[0].url.origin():
            self._redirected = reply.url
        return reply

    async def stream(self, start: int, end: int, pinned: Stat) -> AsyncGenerator[bytes, None]:
        async with await self._get_range(start, end, pinned) as reply:
            self._check_version(reply, pinned)
            self._check_range(
                reply.headers.get("Content-Range") if reply.status == 206 else None, start, pinned
            )
            async for chunk in reply.content.iter_any():
                yield chunk


class _WebObject(_HttpObject):
    async def _address(self, pinned: Stat) -> tuple[str, dict[str, str]]:
        return self._location, {}

    @staticmethod
    def _version(reply: Any) -> str | None:
        version: str | None = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
        return version

    def _check_version(self, reply: Any, pinned: Stat) -> None:
        if self._version(reply) != pinned.version:
            raise SourceChangedError.of(self._location)

    async def stat(self) -> Stat:
        try:  # Not HEAD: a URL is signed for one method.
            reply = await self._get(*await self._address(Stat(0, None)), 0, 1)
        except BadStatus as refusal:
            if refusal.code == 416:
                return Stat(0, None)
            raise
        async with reply:
            match = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if reply.status == 206 and not match:
                raise self._ignores_range()
            size = int(match[2]) if match else reply.content_length
            if size is None:
                size = 0
                async for chunk in reply.content.iter_any():
                    size += len(chunk)
                    if size > _LONGEST_UNSIZED:
                        raise self._ignores_range()
            return Stat(size, self._version(reply))


class _GcsObject(_HttpObject):
    async def stat(self) -> Stat:
        info = await self._filesystem._info(self._location)
        if info["type"] != "file":
            raise FileNotFoundError
        return Stat(info["size"], str(info["generation"]))

    async def _address(self, pinned: Stat) -> tuple[str, dict[str, str]]:
        headers: dict[str, str] = {}
        await asyncio.to_thread(self._filesystem.credentials.apply, headers)  # It may refresh the token.
        return (
            f"{self._filesystem.url(self._location).partition('&')[0]}&generation={pinned.version}",
            headers,
        )


class _HubObject(_HttpObject):
    _url: str | None = None  # Names a commit, so later pushes change nothing.

    def _stat(self) -> Stat:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        path = self._filesystem.resolve_path(self._location)
        if not path.path_in_repo:
            raise FileNotFoundError

        def url(revision: str | None) -> str:
            return hf_hub_url(path.repo_id, path.path_in_repo, repo_type=path.repo_type, revision=revision)

        found = get_hf_file_metadata(self._url or url(path.revision))
        if found.size is None or found.commit_hash is None:
            raise StorageError(f"{self._location}: the server does not answer as the Hugging Face Hub does")
        self._url = url(found.commit_hash)
        return Stat(found.size, found.etag)

    async def stat(self) -> Stat:
        return await asyncio.to_thread(self._stat)

    async def _address(self, pinned: Stat) -> tuple[str, dict[str, str]]:
        from huggingface_hub.utils import build_hf_headers

        assert self._url is not None
        return self._url, build_hf_headers(library_name="streamconv")


_KINDS: dict[str | None, type[RemoteObject]] = {
    "http": _WebObject,
    "https": _WebObject,
    "s3": _S3Object,
    "gs": _GcsObject,
    "gcs": _GcsObject,
    "hf": _HubObject,
}


def remote_object(location: str) -> RemoteObject:
    return _KINDS[scheme_of(location)](location)
