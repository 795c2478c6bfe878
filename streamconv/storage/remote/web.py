"""Ranges over plain HTTP, through requests. The Hub's files are fetched in this way too."""

from __future__ import annotations

from email.utils import mktime_tz, parsedate_tz
from typing import Any

import requests

from streamconv.basics.errors import InputError, SourceChangedError, StorageError
from streamconv.storage.connections import MOST_KEPT_OPEN, PIECE_BYTES
from streamconv.storage.remote.objects import CONTENT_RANGE, RemoteObject, Stat, Write, shared_client

SILENCE_SECONDS = 30.0


def _new_session() -> Any:
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=MOST_KEPT_OPEN))
    return session


def _version(reply: Any) -> Any:
    """A cache may weaken an ETag on the way, which says nothing about the content."""
    return reply.headers.get("ETag", "").removeprefix("W/") or reply.headers.get("Last-Modified")


class WebObject(RemoteObject):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._session = shared_client(location, _new_session)

    def _get(self, url: str, span: range, login: Any = None) -> Any:
        headers = {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
        reply = self._session.get(url, headers=headers, auth=login, stream=True, timeout=SILENCE_SECONDS)
        reply.raise_for_status()
        if (encoding := reply.headers.get("Content-Encoding")) in ("gzip", "deflate", "br", "zstd"):
            raise StorageError(
                f"{self.location} is served with {encoding} encoding, so it cannot be read in parts. Serve "
                "it without compression, or download it"
            )
        return reply

    def stat(self) -> Stat:
        try:  # Not HEAD: a URL is signed for one method.
            reply = self._get(self.location, range(1))
        except requests.HTTPError as error:
            if error.response is not None and error.response.status_code == 416:  # It is empty.
                return Stat(0, None)
            raise
        with reply:
            match = CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if match:
                reply.raw.drain_conn()
            elif reply.status_code == 206 or "Content-Length" not in reply.headers:
                raise self._ignores_range()
        # A server may ignore Range for a small file, or send a login page, which is named once it is read.
        size = int(match[2] if match else reply.headers["Content-Length"])
        date = parsedate_tz(reply.headers.get("Last-Modified"))
        return Stat(size, _version(reply), modified=float(mktime_tz(date)) if date else None)

    def download(self, span: range, pinned: Stat, write: Write) -> None:
        with self._get(self.location, span) as reply:
            if _version(reply) != pinned.version:
                raise SourceChangedError.of(self.location)
            self._receive(reply, span, pinned, write)

    def _receive(self, reply: Any, span: range, pinned: Stat, write: Write) -> None:
        self._check_range(
            reply.headers.get("Content-Range") if reply.status_code == 206 else "", span, pinned
        )
        left = len(span)
        for piece in reply.iter_content(PIECE_BYTES):
            write(piece[:left])
            if (left := left - len(piece)) < 0:
                break

    def entries(self) -> dict[str, int | None]:
        raise InputError(f"{self.location} is a web folder, which cannot be listed; give the file's own URL")
