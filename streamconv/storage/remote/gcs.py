"""Google Cloud Storage, through its JSON API."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import json
from collections.abc import Sequence
from functools import reduce
from typing import Any

import fsspec.config

# Not the package's default class, which opens gRPC channels to ask for each bucket's type.
from gcsfs.core import GCSFileSystem
from yarl import URL

from streamconv.arrays import split
from streamconv.storage.interfaces import File
from streamconv.storage.remote import objects
from streamconv.storage.remote.failures import Corrupted
from streamconv.storage.remote.objects import PART_BYTES, BucketObject, Stat, read_part
from streamconv.storage.remote.web import Address, HttpObject

_MOST_COMPONENTS = 32
_CRC32C_POLYNOMIAL = 0x82F63B78


def _multiply(left: int, right: int) -> int:
    """Two polynomials modulo CRC-32C's, each with its constant term in the top bit."""
    product = 0
    for bit in reversed(range(32)):
        product ^= right * (left >> bit & 1)
        right = right >> 1 ^ _CRC32C_POLYNOMIAL * (right & 1)
    return product


def _crc32c_after(crc: int, following: dict[str, Any]) -> int:
    """Extend a checksum over one more object. A composed object has no other checksum."""
    power, length = 1 << 23, following["size"]  # x^8, the shift for one byte.
    while length:
        crc = _multiply(power, crc) if length & 1 else crc
        power, length = _multiply(power, power), length >> 1
    return crc ^ int.from_bytes(base64.b64decode(following["crc32c"]), "big")


class GcsObject(HttpObject, BucketObject):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        # gcsfs would wait for ever. Its limit is on a whole request, which may carry a part.
        own = {**fsspec.config.conf.get("gcs", {}), **fsspec.config.conf.get("gs", {})}
        timeout = own.get("requests_timeout", 2 * objects.SILENCE_SECONDS)
        self.filesystem = GCSFileSystem(use_listings_cache=False, requests_timeout=timeout)

    async def stat(self) -> Stat:
        info = await self.filesystem._info(self.location)
        if info["type"] != "file":
            raise FileNotFoundError
        checksum = ("md5", base64.b64decode(info["md5Hash"]).hex()) if info.get("md5Hash") else None
        return Stat(info["size"], str(info["generation"]), checksum, info.get("contentEncoding") == "gzip")

    async def _address(self, pinned: Stat | None) -> Address:
        assert pinned is not None
        headers: dict[str, str] = {}
        await asyncio.to_thread(self.filesystem.credentials.apply, headers)  # It may refresh the token.
        url = f"{self.filesystem.url(self.location).partition('&')[0]}&generation={pinned.version}"
        return URL(url, encoded=True), headers

    async def upload(self, file: File) -> None:
        call, (bucket, key, _) = self.filesystem._call, self.filesystem.split_path(self.location)
        kind = "application/octet-stream"
        started, _ = await call(
            "POST",
            f"{self.filesystem._location}/upload/storage/v1/b/{bucket}/o",
            uploadType="resumable",
            json={"name": key},
            headers={"X-Upload-Content-Type": kind},
        )
        md5, reply = hashlib.md5(usedforsecurity=False), b"{}"
        for part in split(file.size, PART_BYTES) or [range(0)]:
            body = read_part(file, part)
            await asyncio.to_thread(md5.update, body)
            span = f"{part.start}-{part.stop - 1}" if part else "*"
            headers = {"Content-Type": kind, "Content-Range": f"bytes {span}/{file.size}"}
            if part.stop == file.size:  # With this, the service makes no object of damaged bytes.
                headers["X-Goog-Hash"] = f"md5={base64.b64encode(md5.digest()).decode()}"
            try:
                received, reply = await call("PUT", started["Location"], headers=headers, data=body)
            except Exception as error:
                if "md5" in str(error).lower():
                    raise Corrupted from None
                raise
            if part.stop < file.size and received.get("Range") != f"bytes=0-{part.stop - 1}":
                raise Corrupted
        made = json.loads(reply)
        await self._expect((int(made["size"]), base64.b64decode(made["md5Hash"])), (file.size, md5.digest()))

    async def join(self, parts: Sequence[str]) -> None:
        filesystem = self.filesystem
        infos = [await filesystem._info(part) for part in parts]
        if len(parts) == 1:
            await filesystem._cp_file(parts[0], self.location)
        else:
            left, heads = list(parts), list[str]()
            while len(left) > _MOST_COMPONENTS:
                heads.append(f"{parts[0]}.{len(heads):016x}")
                await filesystem._merge(heads[-1], left[:_MOST_COMPONENTS])
                left[:_MOST_COMPONENTS] = heads[-1:]
            await filesystem._merge(self.location, left)
        made = await filesystem._info(self.location)
        expected = sum(info["size"] for info in infos), reduce(_crc32c_after, infos, 0)
        await self._expect((made["size"], _crc32c_after(0, made)), expected)

    async def _expect(self, found: object, expected: object) -> None:
        if found != expected:
            await self.filesystem._rm_file(self.location)
            raise Corrupted
