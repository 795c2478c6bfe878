"""A mock of Google Cloud Storage and of its token service. buckets.py describes its objects and faults."""

import contextlib
import itertools
import json
import re
from urllib.parse import unquote

import google.auth
import google_crc32c
import pytest
from google.oauth2.credentials import Credentials

from tests.support.buckets import Bucket, Refused, in_base64
from tests.support.faulty_server import Discarded, Handler, faulty_server, joined

_numbers = itertools.count(1)


class _Gcs(Bucket):
    def _json(self, document, status=200, headers=()):
        self._reply(status, json.dumps(document).encode(), headers)

    def _refuse(self, status, code, message):
        self._json({"error": {"code": status, "message": message}}, status)

    def _resource(self, name):
        content = self._content(name)
        return {
            "name": name.partition("/")[2],
            "size": str(len(content)),
            "generation": str(abs(hash(content))),
            "timeCreated": "2026-01-01T00:00:00.000Z",
        }

    def _route(self):
        if re.match(r"/storage/v1/b/[^/]+$", self.path.partition("?")[0]):
            self.fault = None  # The client asks about the bucket in the background, for its traces.
            return self._refuse(403, "", "")
        return super()._route()

    do_GET = _route

    def _answer(self, path):
        api, bucket, key, composes = re.fullmatch(
            r"(/upload|/download)?/storage/v1/b/([^/]+)/o/?([^/]*)(/compose)?", path
        ).groups()
        name = f"{bucket}/{unquote(key)}"
        if api == "/upload":
            self._go_on() if self.command == "PUT" else self._start(bucket, path)
        elif api == "/download":
            if self.query.get("generation") not in (None, self._resource(name)["generation"]):
                raise Refused(404, "", "No such object")
            self._send_object(self._content(name))
        elif composes:
            sources = json.loads(self.body)["sourceObjects"]
            if len(sources) > 32:
                raise Refused(400, "", "The number of source components provided exceeds the maximum (32)")
            self.server.files[name] = joined([self._content(f"{bucket}/{each['name']}") for each in sources])
            self._json(self._resource(name))
        elif self.command == "DELETE":
            self._content(name)
            del self.server.files[name]
            self._reply(204)
        elif key:
            self._json(self._resource(name))
        else:
            keys, token = self._page(bucket, self.query.get("pageToken"))
            items = [self._resource(f"{bucket}/{key}") for key in keys if not key.endswith("/")]
            folders = [key for key in keys if key.endswith("/")]
            self._json(
                {"items": items, "prefixes": folders} | ({"nextPageToken": str(token)} if token else {})
            )

    def _start(self, bucket, path):
        if self.query["uploadType"] == "resumable":
            number = str(next(_numbers))
            name = f"{bucket}/{json.loads(self.body)['name']}"
            self.server.uploads[number] = name, [], google_crc32c.Checksum()
            return self._json({}, headers={"Location": f"{self.server.url}{path}?upload_id={number}"})
        boundary = self.body.partition(b"\r\n")[0]
        described, content = (part.partition(b"\r\n\r\n")[2][:-2] for part in self.body.split(boundary)[1:3])
        name, crc = (
            f"{bucket}/{json.loads(described)['name']}",
            in_base64(google_crc32c.Checksum(content).digest()),
        )
        if json.loads(described)["crc32c"] != crc:
            raise Refused(400, "", "Provided CRC32C doesn't match calculated CRC32C.")
        if self.query.get("ifGenerationMatch") == "0" and name in self.server.files:
            raise Refused(412, "", "At least one of the pre-conditions you specified did not hold.")
        self.server.files[name] = content
        return self._json(self._resource(name))

    def _discard(self, count):
        """The client wants the true checksum even of bytes that are not kept."""
        self.server.uploads[self.query["upload_id"]][2].update(data := self.rfile.read(count))
        return len(data)

    def _go_on(self):
        name, chunks, crc = self.server.uploads[self.query["upload_id"]]
        chunks.append(self.body)
        crc.update(b"" if isinstance(self.body, Discarded) else self.body)
        if self.headers["Content-Range"].endswith("/*"):
            return self._reply(308, headers={"Range": f"bytes=0-{sum(map(len, chunks)) - 1}"})
        self.server.files[name] = joined(chunks)
        del self.server.uploads[self.query["upload_id"]]
        return self._json(self._resource(name) | {"crc32c": in_base64(crc.digest())})


class _Tokens(Handler):
    """Google's token service. `fault` may give a status with an OAuth error."""

    def do_POST(self):
        fault = self.server.fault(self._note_request())
        self._receive(fault)
        token = {"access_token": f"token-{len(self.server.requests)}", "expires_in": 3600}
        status, document = (fault[0], {"error": fault[1]}) if fault else (200, token)
        self._reply(status, json.dumps(document).encode())


@contextlib.contextmanager
def mock_google_login(gcs):
    """Makes this process get its tokens for that mock of GCS from the server that it yields."""
    with faulty_server({}, _Tokens) as server, pytest.MonkeyPatch.context() as patch:
        # No file of credentials would do: google-auth ignores the address in a user's.
        server.login = Credentials(
            None, "refresh", token_uri=server.url, client_id="id", client_secret="secret"
        )
        patch.setattr(google.auth, "default", lambda _: (server.login, None))
        patch.setenv("API_ENDPOINT_OVERRIDE", gcs.url)
        patch.delenv("STORAGE_EMULATOR_HOST")
        yield server


@contextlib.contextmanager
def mock_gcs(certificate=None):
    with faulty_server({}, _Gcs, certificate) as server:
        server.uploads = {}
        yield server
