"""Google Cloud Storage, through its JSON API. gcsfs gives the endpoint and the credentials.

One upload cannot use several connections, so a large file is sent as several objects, which the service
then composes into one.
"""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial, reduce
from typing import Any
from urllib.parse import quote, urlencode

# Not the package's default class, which opens gRPC channels to ask for each bucket's type.
from gcsfs.core import GCSFileSystem
from yarl import URL

from streamconv.storage.connections import Connections
from streamconv.storage.interfaces import File
from streamconv.storage.reader import FileReader
from streamconv.storage.remote import retries
from streamconv.storage.remote.failures import Corrupted, Refusal
from streamconv.storage.remote.google_login import Login
from streamconv.storage.remote.objects import BucketObject, Stat, entries_under
from streamconv.storage.remote.parts import Part, equal_parts, in_base64
from streamconv.storage.remote.retries import call, in_parallel
from streamconv.storage.remote.web import Address, HttpObject, Reply, exchange

Resource = dict[str, Any]  # The service's description of an object.

_BINARY = "application/octet-stream"
_MOST_COMPONENTS = 32
_CRC32C_POLYNOMIAL = 0x82F63B78


def _size(resource: Resource) -> int:
    return int(resource.get("size", 0))  # Google's testbench leaves out a size of 0.


def _multiply(left: int, right: int) -> int:
    """Two polynomials modulo CRC-32C's, each with its constant term in the top bit."""
    product = 0
    for bit in reversed(range(32)):
        product ^= right * (left >> bit & 1)
        right = right >> 1 ^ _CRC32C_POLYNOMIAL * (right & 1)
    return product


def _crc32c_after(crc: int, following: Resource) -> int:
    """Extend a checksum over one more object. A composed object has no other checksum."""
    power, length = 1 << 23, _size(following)  # x^8, the shift for one byte.
    while length:
        crc = _multiply(power, crc) if length & 1 else crc
        power, length = _multiply(power, power), length >> 1
    return crc ^ int.from_bytes(base64.b64decode(following["crc32c"]), "big")


class GcsObject(HttpObject, BucketObject):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.filesystem = GCSFileSystem(use_listings_cache=False)
        self._login = Login(self.filesystem.credentials.credentials)
        self._bucket, self._key, _ = self.filesystem.split_path(location)
        self._objects = f"b/{self._bucket}/o"
        self._path = f"{self._objects}/{quote(self._key, safe='')}"

    def _url(self, path: str, api: str = "", **query: str) -> str:
        """Uploads and downloads each have an API of their own."""
        endpoint = self.filesystem.base.removesuffix("storage/v1/")
        return f"{endpoint}{api}storage/v1/{path}?{urlencode(query, quote_via=quote)}".rstrip("?")

    async def _authorized(self, url: str) -> Address:
        return URL(url, encoded=True), await self._login.headers()

    async def _ask(self, method: str, url: str, body: object = None, **headers: str) -> Reply:
        with self._login.retried_if_rejected():
            return await exchange(method, await self._authorized(url), body, headers)

    async def _get(self, headers: Mapping[str, str], pinned: Stat | None) -> Any:
        with self._login.retried_if_rejected():
            return await super()._get(headers, pinned)

    async def _describe(self) -> Resource:
        if not self._key:
            raise Refusal(404, {}, "")  # The bucket itself is no file.
        return dict((await self._ask("GET", self._url(self._path))).json())

    async def stat(self) -> Stat:
        found = await self._describe()
        checksum = ("md5", base64.b64decode(found["md5Hash"]).hex()) if found.get("md5Hash") else None
        gzipped = found.get("contentEncoding") == "gzip"
        # Not `updated`, which also changes with the object's labels. Python 3.10 does not know the Z.
        created = datetime.fromisoformat(found["timeCreated"].replace("Z", "+00:00")).timestamp()
        return Stat(_size(found), str(found["generation"]), checksum, gzipped, created)

    async def _address(self, pinned: Stat | None) -> Address:
        assert pinned is not None
        url = self._url(self._path, "download/", alt="media", generation=str(pinned.version))
        return await self._authorized(url)

    def entries(self) -> dict[str, int | None]:
        prefix = f"{self._key.rstrip('/')}/".lstrip("/")
        sizes: dict[str, int | None] = {}
        after: dict[str, str] = {}
        while True:
            url = self._url(self._objects, prefix=prefix, delimiter="/", **after)
            page = call(self.location, partial(self._ask, "GET", url)).json()
            sizes |= dict.fromkeys(page.get("prefixes", ()))
            sizes |= {item["name"]: _size(item) for item in page.get("items", ())}
            if not page.get("nextPageToken"):
                return entries_under(prefix, sizes)
            after = {"pageToken": page["nextPageToken"]}

    async def get(self) -> bytes:
        return (await self._ask("GET", self._url(self._path, "download/", alt="media"))).body

    async def put(self, content: bytes, only_if_absent: bool = False) -> None:
        condition = {"ifGenerationMatch": "0"} if only_if_absent else {}
        url = self._url(self._objects, "upload/", uploadType="media", name=self._key, **condition)
        await self._ask("POST", url, content)

    async def delete(self) -> None:
        await self._ask("DELETE", self._url(self._path))

    def _new_piece(self) -> GcsObject:
        """The name is random, since an executor may run two copies of one task at once.

        The journal knows such a name as ours, and removes what an interrupted upload has left.
        """
        return GcsObject(f"{self.location}.{os.urandom(8).hex()}")

    def upload(self, file: File, connections: Connections) -> None:
        spans = equal_parts(file.size, connections.count, _MOST_COMPONENTS)
        if len(spans) == 1:
            with connections.take_one():
                self._send(Part(file))
            return
        pieces = [self._new_piece() for _ in spans]
        sends = [partial(piece._send, Part(file, span)) for piece, span in zip(pieces, spans, strict=True)]
        self._compose(in_parallel(sends, connections))
        in_parallel([piece.remove for piece in pieces], connections)

    def _send(self, part: Part) -> Resource:
        md5 = in_base64(part.digest("md5"))
        span = f"0-{part.size - 1}" if part.size else "*"
        headers = {
            "Content-Length": str(part.size),
            "Content-Range": f"bytes {span}/{part.size}",
            "X-Goog-Hash": f"md5={md5}",  # With this, the service makes no object of damaged bytes.
        }

        async def request(body: FileReader) -> Resource:
            url = self._url(self._objects, "upload/", uploadType="resumable")
            # Some servers that speak this protocol check only this MD5, and ignore the header's.
            described = {"name": self._key, "contentType": _BINARY, "md5Hash": md5}
            started = await self._ask("POST", url, described)
            try:
                made: Resource = (await self._ask("PUT", started.headers["Location"], body, **headers)).json()
            except Refusal as refusal:
                # The service has lost this upload, and the next attempt starts another.
                refusal.may_pass |= refusal.status in (404, 410)
                raise
            if (_size(made), made["md5Hash"]) != (part.size, md5):
                await self.delete()
                raise Corrupted
            return made

        return part.send(self.location, request)

    def join(self, parts: Sequence[str], connections: Connections) -> None:
        sources = [GcsObject(part) for part in parts]
        left = in_parallel([partial(call, one.location, one._describe) for one in sources], connections)
        if len(sources) == 1:
            self._checked(self._copy(sources[0]), left)
            return
        while len(left) > _MOST_COMPONENTS:
            left[:_MOST_COMPONENTS] = [sources[0]._new_piece()._compose(left[:_MOST_COMPONENTS])]
        self._compose(left)

    def _have_service_work(self, url: str, body: Resource) -> Resource:
        request = partial(self._ask, "POST", url, body)
        return dict(call(self.location, request, silence=retries.COPY_SILENCE_SECONDS).json())

    def _copy(self, source: GcsObject) -> Resource:
        going_on: dict[str, str] = {}
        while True:
            reply = self._have_service_work(
                self._url(f"{source._path}/rewriteTo/{self._path}", **going_on), {}
            )
            if reply["done"]:
                return dict(reply["resource"])
            going_on = {"rewriteToken": reply["rewriteToken"]}

    def _compose(self, components: Sequence[Resource]) -> Resource:
        names = [{"name": component["name"]} for component in components]
        body = {"sourceObjects": names, "destination": {"contentType": _BINARY}}
        return self._checked(self._have_service_work(self._url(f"{self._path}/compose"), body), components)

    def _checked(self, made: Resource, components: Sequence[Resource]) -> Resource:
        expected = sum(_size(each) for each in components), reduce(_crc32c_after, components, 0)
        if (_size(made), _crc32c_after(0, made)) != expected:
            raise self._remove_as_damaged()
        return made
