"""A mock of S3, for the rules and faults that SeaweedFS cannot show. The one of GCS builds on it.

Both keep their objects in `files`, under "BUCKET/KEY". On S3, a bucket's name says whose rules it follows:

    NAME--ZONE--x-s3   a directory bucket: sessions, no Content-MD5, ETags that are no MD5, unsorted listings
    r2...              Cloudflare R2: one checksum for a body, and all parts but the last of one size

`fault` may give a status, a status with a code and a message, or one of these words:

    "stall"   the request is never read
    "flip"    its body arrives damaged
    "drop"    a download stops halfway
    "late"    the request takes effect, but the connection drops before the reply
"""

import base64
import contextlib
import functools
import hashlib
import itertools
import re
import zlib
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

import pytest

from tests.support.faulty_server import Discarded, Handler, faulty_server, joined

DIRECTORY_BUCKET = "models--use1-az4--x-s3"
_LEAST_PART = 5 * 2**20
_PAGE = 5  # Entries in one page of a listing.
_numbers = itertools.count(1)


def in_base64(digest):
    return base64.b64encode(digest).decode()


@functools.lru_cache(64)
def _md5(content):
    return hashlib.md5(content).digest()


def _xml(**fields):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


class Refused(Exception):
    """A status, a code and a message."""


class Bucket(Handler):
    def _route(self):
        self.asked = self._note_request()
        self.fault = self.server.fault(self.asked)
        path, _, query = self.path.partition("?")
        self.query = dict(parse_qsl(query, keep_blank_values=True))
        self.body = self._receive(self.fault)
        try:
            if self.fault and isinstance(self.fault, (int, tuple)):
                raise Refused(*(self.fault if isinstance(self.fault, tuple) else (self.fault, "", "")))
            self._answer(path)
        except Refused as refusal:
            self._refuse(*refusal.args)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _route

    def _reply(self, *arguments, **options):
        if self.fault == "late":
            raise ConnectionError
        super()._reply(*arguments, **options)

    def _content(self, name):
        if name not in self.server.files:
            raise Refused(404, "NoSuchKey", "The specified key does not exist.")
        return self.server.files[name]

    def _send_object(self, content, etag=None):
        if self.asked.end:
            self._serve(content, self.asked.start, self.asked.end, self.fault == "drop" and "drop", etag)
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


class _S3(Bucket):
    def _refuse(self, status, code, message):
        self._document("Error", _xml(Code=code, Message=message), status)

    def _document(self, root, content, status=200):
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
        is_md5 = not (self.is_directory or isinstance(content, Discarded)) and len(content) <= min(
            self.server.largest_kept, 2**23
        )
        return (
            f'"{_md5(content).hex()}"'
            if is_md5
            else f'"{hash(content) % 2**128:032x}{"-2" * (not self.is_directory)}"'
        )

    def _list(self):
        if self.is_directory and self.query["prefix"][-1:] not in ("", "/"):
            raise Refused(400, "InvalidArgument", "Prefixes must end in a delimiter.")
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
            raise Refused(501, "NotImplemented", "This functionality is not supported for directory buckets.")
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
            raise Refused(404, "NoSuchUpload", "The specified upload does not exist.")
        return self.server.uploads[self.query["uploadId"]]

    def _keep(self, content, etag, crc32):
        if "uploadId" in self.query:
            if bool(crc32) != self._upload()["has_crc32"]:
                raise Refused(400, "InvalidRequest", "Checksum Type mismatch occurred")
            self._upload()["parts"][self.query["partNumber"]] = content, etag, crc32
        elif self.headers.get("If-None-Match") and self.name in self.server.files:
            raise Refused(412, "PreconditionFailed", "At least one of the pre-conditions did not hold")
        else:
            self.server.files[self.name] = content

    def _put(self):
        md5, crc32 = self.headers.get("Content-MD5"), self.headers.get("x-amz-checksum-crc32")
        if md5 and self.is_directory:
            raise Refused(501, "NotImplemented", "This functionality is not supported for directory buckets.")
        if md5 and crc32 and self.is_r2:
            raise Refused(400, "InvalidRequest", "You can only specify one non-default checksum at a time.")
        if not isinstance(self.body, Discarded) and crc32 not in (None, self._crc32(self.body)):
            raise Refused(400, "BadDigest", "The checksum you specified did not match what we received.")
        etag = self._etag(self.body)
        if self.is_r2 and "uploadId" in self.query:
            etag = f'"{in_base64(etag.encode())}"'
        self._keep(self.body, etag, crc32)
        self._reply(200, headers={"ETag": etag} | ({"x-amz-checksum-crc32": crc32} if crc32 else {}))

    def _crc32(self, content):
        return in_base64(zlib.crc32(b"" if isinstance(content, Discarded) else content).to_bytes(4, "big"))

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
                raise Refused(400, "InvalidPart", "One or more of the specified parts could not be found.")
            contents.append(content)
        *sizes, last = map(len, contents)
        if min(sizes, default=_LEAST_PART) < _LEAST_PART:
            raise Refused(
                400, "EntityTooSmall", "Your proposed upload is smaller than the minimum allowed size"
            )
        if self.is_r2 and sizes and (len(set(sizes)) > 1 or last > sizes[0]):
            raise Refused(400, "InvalidPart", "All non-trailing parts must have the same length.")
        content = self.server.files[self.name] = joined(contents)
        del self.server.uploads[self.query["uploadId"]]
        self._document("CompleteMultipartUploadResult", _xml(ETag=self._etag(content)))


@contextlib.contextmanager
def mock_s3(certificate=None):
    with faulty_server({}, _S3, certificate) as server:
        server.uploads = {}
        yield server


@contextlib.contextmanager
def client_settings(environment):
    """Point the clients of this process, and of its children, at other servers."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield
