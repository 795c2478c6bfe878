"""Google Cloud Storage, through google-cloud-storage.

One upload cannot use several connections, so a large file is sent as several objects, which the service
then composes into one. The client has checked each of them by then.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import google.auth
from google.api_core.exceptions import NotFound
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError
from google.cloud.storage import Client
from google.cloud.storage.retry import DEFAULT_RETRY

from streamconv.basics import progress
from streamconv.basics.sizes import MIB
from streamconv.storage.connections import CONNECTION_MEMORY, Connections
from streamconv.storage.interfaces import File
from streamconv.storage.reader import FileReader
from streamconv.storage.remote.objects import BucketObject, Stat, Write, shared_client

_MOST_COMPONENTS = 32
_CHUNK_BYTES = 2 * MIB  # An upload sends this much in each request.


def _log_in() -> tuple[Any, list[Any]]:
    """The credentials, and a list for the idle clients that share them."""
    if not os.environ.get("STORAGE_EMULATOR_HOST"):  # An emulator is sent no token.
        try:
            return google.auth.default(Client.SCOPE)[0], []
        except DefaultCredentialsError as error:
            if "credentials were not found" not in str(error):  # There are some, and they cannot be read.
                raise
    return AnonymousCredentials(), []  # type: ignore[no-untyped-call]


class GcsObject(BucketObject):
    upload_memory = CONNECTION_MEMORY + 2 * _CHUNK_BYTES  # The client holds a chunk and the one before it.

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._credentials, self._idle = shared_client(location, _log_in)
        self.is_anonymous = isinstance(self._credentials, AnonymousCredentials)

    @contextmanager
    def _blob(self, key: str = "", **options: object) -> Iterator[Any]:
        """A client keeps only ten connections open, so each thread borrows a client of its own."""
        try:
            client = self._idle.pop()
        except IndexError:
            client = Client(project=None, credentials=self._credentials)
        try:
            yield client.bucket(self._bucket).blob(key or self._key, **options)
        finally:
            self._idle.append(client)

    def stat(self) -> Stat:
        self._refuse_bucket_as_file()
        with self._blob() as blob:
            blob.reload()
        # Not `updated`, which also changes with the object's labels.
        return Stat(
            blob.size or 0,
            str(blob.generation),
            blob.time_created.timestamp(),
            blob.content_encoding == "gzip",
        )

    def download(self, span: range, pinned: Stat, write: Write) -> None:
        """In a single shot, since the client's other way takes 8 KiB at a time and is slow."""
        options = {"start": span[0], "end": span[-1], "checksum": None, "single_shot_download": True}
        with self._blob(generation=int(str(pinned.version))) as blob:
            blob.download_to_file(SimpleNamespace(write=write), raw_download=True, **options)

    def entries(self) -> dict[str, int | None]:
        with self._blob() as blob:
            listing = blob.bucket.list_blobs(prefix=self._prefix, delimiter="/")
            sizes = {each.name: each.size or 0 for each in listing}
        return self._by_name(dict.fromkeys(listing.prefixes) | sizes)

    def get(self) -> bytes:
        with self._blob() as blob:
            return bytes(blob.download_as_bytes(retry=None))

    def put(self, content: bytes, only_if_absent: bool = False) -> None:
        with self._blob() as blob:
            blob.upload_from_string(content, if_generation_match=0 if only_if_absent else None, retry=None)

    def delete(self, key: str = "") -> None:
        with self._blob(key) as blob, suppress(NotFound):
            blob.delete(retry=DEFAULT_RETRY if key else None)

    def upload(self, file: File, connections: Connections) -> None:
        spans = connections.equal_parts(file.size, min(connections.count, _MOST_COMPONENTS))
        pieces = {_new_piece(self._key): span for span in spans}
        connections.run([partial(self._send, key, file, span) for key, span in pieces.items()])
        self._compose(self._key, list(pieces))
        connections.run([partial(self.delete, key) for key in pieces])

    def _send(self, key: str, file: File, span: range) -> None:
        with self._blob(key, chunk_size=_CHUNK_BYTES) as blob, FileReader(file, 0, span) as body:
            blob.upload_from_file(body)  # Given its size, the client would read up to 8 MiB at once.
        progress.watcher.uploaded(len(span))

    def join(self, parts: Sequence[File], connections: Connections) -> None:
        keys = [part.location.split("/", 3)[3] for part in parts]
        while len(keys) > _MOST_COMPONENTS:
            self._compose(joined := _new_piece(parts[0].location.split("/", 3)[3]), keys[:_MOST_COMPONENTS])
            keys[:_MOST_COMPONENTS] = [joined]
        self._compose(self._key, keys)

    def _compose(self, key: str, components: Sequence[str]) -> None:
        with self._blob(key) as blob:
            blob.content_type = "application/octet-stream"
            blob.compose([blob.bucket.blob(each) for each in components], retry=DEFAULT_RETRY)


def _new_piece(key: str) -> str:
    """Random, as an executor may run two copies of a task. The journal removes those that are left."""
    return f"{key}.{os.urandom(8).hex()}"
