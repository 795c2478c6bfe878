"""Mocks of S3 and GCS, for the rules and faults that SeaweedFS and the GCS emulator cannot show.

Both keep their objects in `files`, under "BUCKET/KEY". On S3, a bucket's name says whose rules it follows:

    NAME--ZONE--x-s3   a directory bucket: sessions, no Content-MD5, ETags that are no MD5, unsorted listings
    r2...              Cloudflare R2: one checksum for a body, and all parts but the last of one size

`fault` may give a status, a status with a code and a message, or one of these words:

    "stall"   the request is never read
    "flip"    its body arrives damaged
    "late"    the request takes effect, but the connection drops before the reply
    "bad record", "bad record halfway"   TLS is damaged, before the reply or within a download
    "no marker"   a page of an S3 listing does not say where the next one starts
"""

import base64
import contextlib
import functools
import hashlib
import itertools
import json
import math
import re
import zlib
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

import fsspec.config
import google_crc32c
import pytest
from gcsfs.core import GCSFileSystem
from google.oauth2.credentials import Credentials
from s3fs import S3FileSystem

from tests.support.faulty_server import Discarded, Handler, faulty_server, joined

DIRECTORY_BUCKET = "models--use1-az4--x-s3"
_LEAST_PART = 5 * 2**20
_PAGE = 5  # Entries in one page of a listing.
_numbers = itertools.count(1)


def _in_base64(digest):
    return base64.b64encode(digest).decode()


@functools.lru_cache(64)
def _md5(content):
    return content.md5 if isinstance(content, Discarded) else hashlib.md5(content).digest()


@functools.lru_cache(64)
def _crc32c(content):
    return google_crc32c.value(content).to_bytes(4, "big")


def _xml(**fields):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


class _Refused(Exception):
    """A status, a code and a message."""


class _Bucket(Handler):
    def _route(self):
        self.asked = self._note_request()
        self.fault = self.server.fault(self.asked)
        path, _, query = self.path.partition("?")
        self.query, self.body = dict(parse_qsl(query, keep_blank_values=True)), self._receive(self.fault)
        try:
            if self.fault and isinstance(self.fault, (int, tuple)):
                raise _Refused(*(self.fault if isinstance(self.fault, tuple) else (self.fault, "", "")))
            self._answer(path)
        except _Refused as refusal:
            self._refuse(*refusal.args)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _route

    def _reply(self, *arguments, **options):
        if self.fault == "late":
            raise ConnectionError
        super()._reply(*arguments, **options)

    def _content(self, name):
        if name not in self.server.files:
            raise _Refused(404, "NoSuchKey", "The specified key does not exist.")
        return self.server.files[name]

    def _send_object(self, content, etag=None):
        if self.asked.end:
            fault = self.fault if self.fault == "bad record halfway" else None
            self._serve(content, self.asked.start, self.asked.end, fault, etag)
        else:
            self._reply(200, content, {"ETag": etag, "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"})

    def _page(self, bucket, token, backwards=False):
        """The keys of files, and of folders with their slash, and the token for the next page."""
        prefix, start = self.query.get("prefix", ""), int(token or 0)
        keys = (
            name.partition("/")[2]
            for name in list(self.server.files)
            if name.startswith(f"{bucket}/{prefix}")
        )
        found = sorted(
            {prefix + "".join(key[len(prefix) :].partition("/")[:2]) for key in keys}, reverse=backwards
        )
        return found[start : start + _PAGE], start + _PAGE if found[start + _PAGE :] else None


class _S3(_Bucket):
    def _refuse(self, status, code, message):
        self._document("Error", _xml(Code=code, Message=message), status)

    def _document(self, root, content, status=200):
        if self.fault == "no marker":
            content = re.sub(r"<(Next\w+)>[^<]*</\1>", "", content)
        self._reply(status, f"<{root}>{content}</{root}>".encode())

    def _answer(self, path):
        self.name = unquote(path[1:])
        self.bucket, _, key = self.name.partition("/")
        self.is_directory, self.is_r2 = self.bucket.endswith("--x-s3"), self.bucket.startswith("r2")
        if "session" in self.query:
            keys = _xml(
                SessionToken="s", SecretAccessKey="s", AccessKeyId="s", Expiration="2100-01-01T00:00:00Z"
            )
            self._document("CreateSessionResult", f"<Credentials>{keys}</Credentials>")
        elif not key:
            self._list_uploads() if "uploads" in self.query else self._list()
        elif self.command in ("GET", "HEAD"):
            self._send_object(self._content(self.name), self._etag(self._content(self.name)))
        elif self.command == "DELETE":
            if "uploadId" in self.query:
                self._upload()
                del self.server.uploads[self.query["uploadId"]]
            else:
                self.server.files.pop(self.name, None)
            self._reply(204)
        elif self.command == "PUT":
            self._copy() if "x-amz-copy-source" in self.headers else self._put()
        else:
            self._start() if "uploads" in self.query else self._complete()

    def _etag(self, content):
        is_md5 = not self.is_directory and len(content) <= min(self.server.largest_kept, 2**23)
        return (
            f'"{_md5(content).hex()}"'
            if is_md5
            else f'"{hash(content) % 2**128:032x}{"-2" * (not self.is_directory)}"'
        )

    def _list(self):
        if self.is_directory and self.query["prefix"][-1:] not in ("", "/"):
            raise _Refused(400, "InvalidArgument", "Prefixes must end in a delimiter.")
        keys, token = self._page(
            self.bucket, self.query.get("continuation-token"), backwards=self.is_directory
        )
        sizes = {key: len(self.server.files[f"{self.bucket}/{key}"]) for key in keys if not key.endswith("/")}
        entries = [f"<Contents>{_xml(Key=quote(key), Size=size)}</Contents>" for key, size in sizes.items()]
        entries += [
            f"<CommonPrefixes>{_xml(Prefix=quote(key))}</CommonPrefixes>" for key in keys if key not in sizes
        ]
        more = _xml(IsTruncated="true", NextContinuationToken=token) if token else ""
        self._document("ListBucketResult", _xml(EncodingType="url") + "".join(entries) + more)

    def _list_uploads(self):
        if self.is_directory and "upload-id-marker" in self.query:
            raise _Refused(
                501, "NotImplemented", "This functionality is not supported for directory buckets."
            )
        found = sorted(
            (key, number)
            for number, upload in self.server.uploads.items()
            if (key := upload["name"].removeprefix(f"{self.bucket}/")).startswith(self.query["prefix"])
            and key > self.query.get("key-marker", "")
        )
        content = "".join(
            f"<Upload>{_xml(Key=key, UploadId=number)}</Upload>" for key, number in found[:_PAGE]
        )
        if found[_PAGE:]:
            content += _xml(IsTruncated="true", NextKeyMarker=found[_PAGE - 1][0])
            content += "" if self.is_directory else _xml(NextUploadIdMarker=found[_PAGE - 1][1])
        self._document("ListMultipartUploadsResult", content)

    def _upload(self):
        if self.query["uploadId"] not in self.server.uploads:
            raise _Refused(404, "NoSuchUpload", "The specified upload does not exist.")
        return self.server.uploads[self.query["uploadId"]]

    def _keep(self, content, etag, crc32):
        if "uploadId" in self.query:
            if self.is_directory and bool(crc32) != self._upload()["has_crc32"]:
                raise _Refused(400, "InvalidRequest", "Checksum Type mismatch occurred")
            self._upload()["parts"][self.query["partNumber"]] = content, etag, crc32
        elif self.headers.get("If-None-Match") and self.name in self.server.files:
            raise _Refused(412, "PreconditionFailed", "At least one of the pre-conditions did not hold")
        else:
            self.server.files[self.name] = content

    def _put(self):
        md5, crc32 = self.headers.get("Content-MD5"), self.headers.get("x-amz-checksum-crc32")
        if md5 and self.is_directory:
            raise _Refused(
                501, "NotImplemented", "This functionality is not supported for directory buckets."
            )
        if md5 and crc32 and self.is_r2:
            raise _Refused(400, "InvalidRequest", "You can only specify one non-default checksum at a time.")
        if isinstance(self.body, Discarded):
            self.body.md5 = base64.b64decode(md5 or "")
        elif md5 not in (None, _in_base64(_md5(self.body))) or crc32 not in (None, self._crc32(self.body)):
            raise _Refused(400, "BadDigest", "The checksum you specified did not match what we received.")
        etag = self._etag(self.body)
        if self.is_r2 and "uploadId" in self.query:
            etag = f'"{_in_base64(etag.encode())}"'
        self._keep(self.body, etag, crc32)
        self._reply(200, headers={"ETag": etag} | ({"x-amz-checksum-crc32": crc32} if crc32 else {}))

    def _crc32(self, content):
        return _in_base64(zlib.crc32(content).to_bytes(4, "big"))

    def _copy(self):
        content = self._content(unquote(self.headers["x-amz-copy-source"]).lstrip("/"))
        if "x-amz-copy-source-range" in self.headers:
            first, last = map(int, re.findall(r"\d+", self.headers["x-amz-copy-source-range"]))
            content = (
                Discarded(last + 1 - first) if isinstance(content, Discarded) else content[first : last + 1]
            )
        is_part = "uploadId" in self.query
        crc32 = self._crc32(content) if is_part and self._upload()["has_crc32"] else None
        etag = f'"{next(_numbers)}"' if is_part else self._etag(content)
        self._keep(content, etag, crc32)
        result = _xml(ETag=etag) + (_xml(ChecksumCRC32=crc32) if crc32 else "")
        self._document("CopyPartResult" if is_part else "CopyObjectResult", result)

    def _start(self):
        number, has_crc32 = str(next(_numbers)), self.headers.get("x-amz-checksum-algorithm") == "CRC32"
        self.server.uploads[number] = {"name": self.name, "parts": {}, "has_crc32": has_crc32}
        self._document("InitiateMultipartUploadResult", _xml(UploadId=number))

    def _complete(self):
        upload, contents = self._upload(), []
        for part in re.findall(r"<Part>(.*?)</Part>", self.body.decode()):
            listed = dict(re.findall(r"<(\w+)>([^<]*)", part))
            content, etag, crc32 = upload["parts"][listed["PartNumber"]]
            if listed["ETag"] != etag or (upload["has_crc32"] and listed.get("ChecksumCRC32") != crc32):
                raise _Refused(400, "InvalidPart", "One or more of the specified parts could not be found.")
            contents.append(content)
        *sizes, last = map(len, contents)
        if min(sizes, default=_LEAST_PART) < _LEAST_PART:
            raise _Refused(
                400, "EntityTooSmall", "Your proposed upload is smaller than the minimum allowed size"
            )
        if self.is_r2 and sizes and (len(set(sizes)) > 1 or last > sizes[0]):
            raise _Refused(400, "InvalidPart", "All non-trailing parts must have the same length.")
        content = self.server.files[self.name] = joined(contents)
        del self.server.uploads[self.query["uploadId"]]
        self._document("CompleteMultipartUploadResult", _xml(ETag=self._etag(content)))


class _Gcs(_Bucket):
    def _json(self, document, status=200, headers=()):
        self._reply(status, json.dumps(document).encode(), headers)

    def _refuse(self, status, code, message):
        self._json({"error": {"code": status, "message": message}}, status)

    def _resource(self, name):
        content = self._content(name)
        is_cheap = len(content) <= self.server.largest_kept or hasattr(content, "md5")
        return {
            "name": name.partition("/")[2],
            "size": str(len(content)),
            "generation": str(abs(hash(content))),
            "timeCreated": "2026-01-01T00:00:00.000Z",
            "crc32c": _in_base64(_crc32c(content) if self.server.largest_kept == math.inf else bytes(4)),
        } | ({"md5Hash": _in_base64(_md5(content))} if is_cheap and name not in self.server.composed else {})

    def _make(self, name, content, is_composed=False):
        self.server.files[name] = content
        (self.server.composed.add if is_composed else self.server.composed.discard)(name)
        return self._resource(name)

    def _answer(self, path):
        if self.headers.get("Authorization", "").removeprefix("Bearer ") in self.server.rejected_tokens:
            raise _Refused(401, "", "Invalid Credentials")
        api, bucket, key, action, target = re.fullmatch(
            r"(/upload|/download)?/storage/v1/b/([^/]+)/o/?([^/]*)/?(compose|rewriteTo)?(?:/b/[^/]+/o/(.*))?",
            path,
        ).groups()
        name = f"{bucket}/{unquote(key)}"
        if api == "/upload":
            self._upload(bucket, path)
        elif api == "/download":
            if self.query.get("generation") not in (None, self._resource(name)["generation"]):
                raise _Refused(404, "", "No such object")
            self._send_object(self._content(name))
        elif action == "compose":
            sources = json.loads(self.body)["sourceObjects"]
            if len(sources) > 32:
                raise _Refused(400, "", "The number of source components provided exceeds the maximum (32)")
            content = joined([self._content(f"{bucket}/{source['name']}") for source in sources])
            self._json(self._make(name, content, is_composed=True))
        elif action and "rewriteToken" not in self.query:  # A copy may take several requests.
            self._json({"done": False, "rewriteToken": "halfway"})
        elif action:
            made = self._make(
                f"{bucket}/{unquote(target)}", self._content(name), name in self.server.composed
            )
            self._json({"done": True, "resource": made})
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

    def _upload(self, bucket, path):
        if self.query["uploadType"] == "resumable" and self.command == "POST":
            query = (
                f"uploadType=resumable&name={quote(json.loads(self.body)['name'])}&upload_id={next(_numbers)}"
            )
            return self._json({}, headers={"Location": f"{self.server.url}{path}?{query}"})
        name, md5 = f"{bucket}/{self.query['name']}", self.headers.get("X-Goog-Hash", "").removeprefix("md5=")
        if isinstance(self.body, Discarded):
            self.body.md5 = base64.b64decode(md5)
        if md5 and md5 != _in_base64(_md5(self.body)):
            raise _Refused(400, "", f'Provided MD5 hash "{md5}" doesn\'t match calculated MD5 hash.')
        if self.query.get("ifGenerationMatch") == "0" and name in self.server.files:
            raise _Refused(412, "", "At least one of the pre-conditions you specified did not hold.")
        return self._json(self._make(name, self.body))


class _Tokens(Handler):
    """Google's token service. `fault` may give a status with an OAuth error."""

    def do_POST(self):
        fault = self.server.fault(self._note_request())
        self._receive(fault)
        token = {"access_token": f"token-{len(self.server.requests)}", "expires_in": 3600}
        status, document = (fault[0], {"error": fault[1]}) if fault else (200, token)
        self._reply(status, json.dumps(document).encode())


@contextlib.contextmanager
def mock_google_login(certificate=None):
    """Within `client_settings`, makes this process get its tokens for GCS from the server that it yields."""
    with faulty_server({}, _Tokens, certificate) as server, pytest.MonkeyPatch.context() as patch:
        # No file of credentials would do: google-auth ignores the address in a user's.
        login = Credentials(None, "refresh", token_uri=server.url, client_id="id", client_secret="secret")
        patch.setitem(fsspec.config.conf["gcs"], "token", login)
        GCSFileSystem.clear_instance_cache()
        yield server
    GCSFileSystem.clear_instance_cache()


@contextlib.contextmanager
def mock_s3(certificate=None):
    with faulty_server({}, _S3, certificate) as server:
        server.uploads = {}
        yield server


@contextlib.contextmanager
def mock_gcs(certificate=None):
    with faulty_server({}, _Gcs, certificate) as server:
        server.composed, server.rejected_tokens = set(), set()
        yield server


@contextlib.contextmanager
def client_settings(environment):
    """Point the clients of this process, and of its children, at other servers."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        settings = {}
        fsspec.config.set_conf_env(settings, environment)
        for protocol, values in settings.items():
            patch.setitem(fsspec.config.conf, protocol, values)
        S3FileSystem.clear_instance_cache()
        GCSFileSystem.clear_instance_cache()
        yield
