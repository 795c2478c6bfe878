"""A range server whose next replies can be told to go wrong. The mocks of the services build on it."""

import contextlib
import itertools
import math
import os
import re
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

_STEP = 2**18
_DAMAGED_TLS_RECORD = b"\x17\x03\x03\x00\x20" + bytes(32)


class Request(NamedTuple):
    path: str
    start: int
    end: int
    headers: dict
    method: str = "GET"


class Link(NamedTuple):
    """What a distant service is like."""

    bytes_a_second: float  # For each connection.
    seconds_a_request: float


class Discarded:
    """Stands for uploaded bytes of which a server kept only the count."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


def joined(parts):
    is_discarded = any(isinstance(part, Discarded) for part in parts)
    return Discarded(sum(map(len, parts))) if is_discarded else b"".join(parts)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def _paced(self, length):
        """The steps in which a body moves, each once the link would have carried it."""
        link, started = self.server.link, time.monotonic()
        for start in range(0, length, _STEP):
            end = min(start + _STEP, length)
            if link:
                time.sleep(max(started + end / link.bytes_a_second - time.monotonic(), 0))
            yield start, end

    def _send_damaged_record(self):
        os.write(self.connection.fileno(), _DAMAGED_TLS_RECORD)
        raise ConnectionError

    def _receive(self, fault):
        """The request's body. The fault "stall" leaves it unread, and "flip" damages it."""
        if fault == "stall":
            self.server.stopping.wait()
            raise ConnectionError
        length = int(self.headers.get("Content-Length", 0))
        if length > self.server.largest_kept:
            return Discarded(sum(self._discard(end - start) for start, end in self._paced(length)))
        body = b"".join(self.rfile.read(end - start) for start, end in self._paced(length))
        if len(body) < length:
            raise ConnectionError
        return body[:-1] + bytes([body[-1] ^ 1]) if fault == "flip" and body else body

    def _discard(self, count):
        return len(self.rfile.read(count))

    def _reply(self, status, body=b"", headers=(), length=None):
        if self.server.link:
            time.sleep(self.server.link.seconds_a_request)
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body) if length is None else length,
            **dict(headers),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            for start, end in self._paced(len(body)):
                self.wfile.write(memoryview(body)[start:end])

    def _note_request(self):
        """Returns the request, with the range that it asks for."""
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(wanted[1]), int(wanted[2] or 2**62) + 1) if wanted else (0, 0)
        self.server.requests.append(
            request := Request(self.path, start, end, dict(self.headers), self.command)
        )
        return request

    def do_GET(self):
        request = self._note_request()
        content = self.server.files.get(unquote(self.path.partition("?")[0])[1:])
        self._serve(content, request.start, request.end, self.server.fault(request))

    do_HEAD = do_GET

    def _serve(self, content, start, end, fault, etag=None):
        if (fault and isinstance(fault, int)) or content is None:
            self._reply(fault if fault and isinstance(fault, int) else 404, b"refused", {"Retry-After": "0"})
            return
        if fault == "bad record":
            self._send_damaged_record()
        headers = {} if fault == "no etag" else {"ETag": etag or f'"{hash(content) % 2**128:032x}"'}
        if fault == "weak etag":
            headers["ETag"] = f"W/{headers['ETag']}"
        if fault == "expired":
            self._reply(400, b"<Error><Code>ExpiredToken</Code></Error>")
            return
        if fault == "ignore range" or not end:
            self._reply(200, content, headers)
            return
        if fault == "hang":
            self.server.stopping.wait(3)
        end = min(end, len(content), start + 1000 if fault == "short range" else end)
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        sent = {"drop": (end - start) // 2, "drop at once": 0}.get(fault, end - start)
        self._reply(206, memoryview(content)[start : start + sent], headers, length=end - start)
        self.close_connection = sent < end - start


class LoginProxy(Handler):
    """A proxy that accepts no login."""

    def do_GET(self):
        self._note_request()
        self._reply(407, headers={"Proxy-Authenticate": "Basic", "Connection": "close"})

    do_CONNECT = do_HEAD = do_POST = do_GET


def new_certificate(folder):
    """A file with a key and a certificate for this machine, which is its own authority."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=tests"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    certificate.write_text(certificate.read_text() + key.read_text())
    return certificate


def first(count, is_meant, fault):
    """A fault for the first so many of some requests."""
    seen = itertools.count()
    return lambda request: fault if is_meant(request) and next(seen) < count else None


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # Clients open many connections at once.


@contextlib.contextmanager
def faulty_server(files, handler=Handler, certificate=None):
    """Set `fault` to a function from a Request to None, a status, or one of the words in `_serve`.

    `link` slows the server down, and uploads of over `largest_kept` bytes are taken on trust and discarded.
    """
    with _Server(("127.0.0.1", 0), handler) as server:
        server.files, server.requests, server.fault = files, [], lambda _: None
        server.link, server.largest_kept, server.stopping = None, math.inf, threading.Event()
        server.url = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
