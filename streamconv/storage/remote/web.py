"""Ranges over plain HTTP, which GCS and the Hub use too."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from typing import Any

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from streamconv.errors import InputError, SourceChangedError, StorageError
from streamconv.sizes import MIB
from streamconv.storage.remote import objects
from streamconv.storage.remote.failures import BadStatus
from streamconv.storage.remote.objects import CONTENT_RANGE, RemoteObject, Stat

# A reply of no stated length is counted up to here, which is enough for any file that is read whole.
_LONGEST_UNSIZED = 64 * MIB
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10

Address = tuple[URL, dict[str, str]]  # With the headers that authorize a request to it.


async def request(method: str, address: Address, headers: Mapping[str, str], follow: bool) -> Any:
    url, credentials = address
    # aiohttp refuses to add a login from .netrc to a request that has a token. Its switch for .netrc
    # also turns proxies off, so those are then looked up here.
    has_token, proxy = any(name.lower() == "authorization" for name in credentials), None
    if has_token:
        with suppress(LookupError):
            found, login = aiohttp.helpers.get_env_proxy_for_url(url)
            proxy = found.with_user(login.login).with_password(login.password) if login else found
    # No limit on a whole reply, which may be long on a slow line. A signed URL must not be re-quoted.
    silence = objects.SILENCE_SECONDS
    client = {
        "timeout": aiohttp.ClientTimeout(total=None, sock_connect=silence, sock_read=silence),
        "trust_env": not has_token,
        "auto_decompress": False,
        "requote_redirect_url": False,
    }
    session = await HTTPFileSystem(client_kwargs=client, encoded=True).set_session()
    headers = {"Accept-Encoding": "identity", **credentials, **headers}
    reply = await session.request(method, url, headers=headers, allow_redirects=follow, proxy=proxy)
    if reply.status not in (200, 206, *_REDIRECTS):
        async with reply:
            raise BadStatus(reply.status, reply.headers, await reply.content.read(2048))
    return reply


class HttpObject(RemoteObject):
    """An object that is fetched from a URL, whoever gives the URL."""

    # Where its address redirects to. The Hub limits requests to itself, so its CDN's address is reused.
    _target: Address | None = None

    @abstractmethod
    async def _address(self, pinned: Stat | None) -> Address: ...

    def _check_version(self, reply: Any, pinned: Stat) -> None:
        """For an address that does not itself name the version."""

    async def _resolve(self, method: str, pinned: Stat | None) -> Any:
        """Follow redirects until they leave the server, and return the last reply, closed.

        No Range is sent, since a CDN's address would be signed for that range alone.
        """
        url, credentials = await self._address(pinned)
        for _ in range(_MOST_REDIRECTS):
            async with await request(method, (url, credentials), {}, follow=False) as reply:
                following = url.join(URL(reply.headers.get("Location", ""), encoded=True))
            if reply.status not in _REDIRECTS:
                self._target = url, credentials
                return reply
            if following.origin() != url.origin():
                self._target = following, {}
                return reply
            url = following
        raise StorageError(f"{self.location} redirects without end")

    async def _get(self, headers: Mapping[str, str], pinned: Stat | None) -> Any:
        if self._target:
            try:
                return await request("GET", self._target, headers, follow=True)
            except BadStatus as refusal:
                if refusal.code not in (400, 401, 403, 404, 410):
                    raise
                self._target = None  # Its signature may have expired.
        else:
            reply = await request("GET", await self._address(pinned), headers, follow=False)
            if reply.status not in _REDIRECTS:
                return reply
            reply.close()
        await self._resolve("GET", pinned)
        return await request("GET", self._target or await self._address(pinned), headers, follow=True)

    async def _get_range(self, start: int, end: int, pinned: Stat | None) -> Any:
        reply = await self._get({"Range": f"bytes={start}-{end - 1}"}, pinned)
        if reply.headers.get("Content-Encoding", "identity") != "identity":
            reply.close()
            raise StorageError(f"{self.location} is served compressed, so it cannot be read in parts")
        return reply

    async def stream(self, start: int, end: int, pinned: Stat) -> AsyncGenerator[bytes, None]:
        # A client that takes gzip gets the stored bytes. Others get them unpacked, whatever their Range.
        getting = self._get({"Accept-Encoding": "gzip"}, pinned) if pinned.gzipped else None
        async with await (getting or self._get_range(start, end, pinned)) as reply:
            self._check_version(reply, pinned)
            content_range = reply.headers.get("Content-Range") if reply.status == 206 else None
            self._check_range(content_range, start, pinned)
            async for chunk in reply.content.iter_any():
                yield chunk


def _version(reply: Any) -> str | None:
    """A cache may weaken an ETag on the way, which says nothing about the content."""
    version: str | None = reply.headers.get("ETag", "").removeprefix("W/") or reply.headers.get(
        "Last-Modified"
    )
    return version


class WebObject(HttpObject):
    async def _address(self, pinned: Stat | None) -> Address:
        return URL(self.location, encoded=True), {}

    def _check_version(self, reply: Any, pinned: Stat) -> None:
        if _version(reply) != pinned.version:
            raise SourceChangedError.of(self.location)

    async def stat(self) -> Stat:
        try:  # Not HEAD: a URL is signed for one method.
            reply = await self._get_range(0, 1, None)
        except BadStatus as refusal:
            if refusal.code == 416:
                return Stat(0, None)
            raise
        async with reply:
            match = CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if reply.status == 206 and not match:
                raise self._ignores_range()
            size = int(match[2]) if match else reply.content_length
            if size is None:
                size = 0
                async for chunk in reply.content.iter_any():
                    size += len(chunk)
                    if size > _LONGEST_UNSIZED:
                        raise self._ignores_range()
            return Stat(size, _version(reply))

    async def entries(self) -> dict[str, int | None]:
        raise InputError(f"{self.location} is a web folder, which cannot be listed; give the file's own URL")
