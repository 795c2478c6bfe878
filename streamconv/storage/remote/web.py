"""Requests and ranges over plain HTTP, which GCS and the Hub use too."""

from __future__ import annotations

import json
import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple
from urllib.parse import quote_plus

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from streamconv.basics.errors import InputError, SourceChangedError, StorageError
from streamconv.basics.sizes import KIB, MIB
from streamconv.storage.remote.certificates import ca_bundle, tls_context
from streamconv.storage.remote.failures import Refusal, reason_in
from streamconv.storage.remote.objects import CONTENT_RANGE, RemoteObject, Stat

# A reply of no stated length is counted up to here, which is enough for any file that is read whole.
_LONGEST_UNSIZED = 64 * MIB
_LONGEST_REFUSAL = 8 * KIB
_SECRET_PARAMETER = re.compile("sig|token|credential|key|secret|upload_?id", re.IGNORECASE)
_SUCCESSES = (200, 201, 204, 206)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10

Address = tuple[URL, dict[str, str]]  # With the headers that authorize a request to it.


class Reply(NamedTuple):
    host: str
    headers: Mapping[str, str]
    body: bytes
    next_page: str | None

    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError:
            raise StorageError(
                f"{self.host} did not answer in JSON, as the service would. Check the endpoint and the proxy"
            ) from None


async def request(
    method: str, address: Address, headers: Mapping[str, str], follow: bool, body: object = None
) -> Any:
    """The reply is open, and its body is not yet read."""
    url, credentials = address
    # aiohttp refuses to add a login from .netrc to a request that has a token. Its switch for .netrc
    # also turns proxies off, so those are then looked up here.
    has_token, proxy = any(name.lower() == "authorization" for name in credentials), None
    if has_token:
        with suppress(LookupError):
            found, login = aiohttp.helpers.get_env_proxy_for_url(url)
            proxy = found.with_user(login.login).with_password(login.password) if login else found
    client = {
        "timeout": aiohttp.ClientTimeout(total=None),  # with_retries keeps the time.
        "trust_env": not has_token,
        "auto_decompress": False,
        "requote_redirect_url": False,  # That would break a signature.
    }
    session = await HTTPFileSystem(client_kwargs=client, encoded=True).set_session()
    headers = {"Accept-Encoding": "identity", **credentials, **headers}
    tls = tls_context(bundle) if (bundle := ca_bundle()) else True
    reply = await session.request(
        method, url, headers=headers, data=body, allow_redirects=follow, proxy=proxy, ssl=tls
    )
    if reply.status not in (*_SUCCESSES, *_REDIRECTS):
        async with reply:
            text = b""
            while len(text) < _LONGEST_REFUSAL and (chunk := await reply.content.read(_LONGEST_REFUSAL)):
                text += chunk
        raise Refusal(reply.status, reply.headers, reason_in(reply.headers, text), _secrets_in(address))
    return reply


def _secrets_in(address: Address) -> list[str]:
    """What a refusal must not repeat to the user's logs."""
    url, credentials = address
    signed = [value for key, value in url.query.items() if _SECRET_PARAMETER.search(key)]
    tokens = [
        value.rpartition(" ")[2] for name, value in credentials.items() if name.lower() == "authorization"
    ]
    return [secret for secret in (*signed, *map(quote_plus, signed), *tokens, url.password) if secret]


async def exchange(
    method: str, address: Address, body: object = None, headers: Mapping[str, str] | None = None
) -> Reply:
    """A request whose reply is short. A body that is a dict is sent as JSON."""
    if isinstance(body, dict):
        body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **(headers or {})}
    async with await request(method, address, headers or {}, follow=method != "PUT", body=body) as reply:
        if reply.status in _REDIRECTS:
            raise Refusal(reply.status, reply.headers, "")
        content = await reply.read()
        next_page = reply.links.get("next", {}).get("url")
        return Reply(str(reply.url.host), reply.headers, content, next_page and str(next_page))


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
        raise StorageError(f"{self.location} redirects more than {_MOST_REDIRECTS} times; check the URL")

    async def _get(self, headers: Mapping[str, str], pinned: Stat | None) -> Any:
        if self._target:
            try:
                return await request("GET", self._target, headers, follow=True)
            except Refusal as refusal:
                if refusal.status not in (400, 401, 403, 404, 410):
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
            raise StorageError(
                f"{self.location} is served compressed, so it cannot be read in parts. Turn off the server's "
                "compression for it, or download it"
            )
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
        except Refusal as refusal:
            if refusal.status == 416:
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
            date = parsedate_tz(reply.headers.get("Last-Modified"))
            return Stat(size, _version(reply), modified=float(mktime_tz(date)) if date else None)

    def entries(self) -> dict[str, int | None]:
        raise InputError(f"{self.location} is a web folder, which cannot be listed; give the file's own URL")
