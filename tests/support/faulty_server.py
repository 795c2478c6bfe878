"""A range server whose next replies can be told to go wrong."""

import contextlib
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote


class Request(NamedTuple):
    path: str
    start: int
    end: int
    headers: dict


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def _reply(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body) if length is None else length,
            **dict(headers),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(wanted[1]), int(wanted[2]) + 1) if wanted else (0, 0)
        request = Request(self.path, start, end, dict(self.headers))
        self.server.requests.append(request)
        path = unquote(self.path.partition("?")[0])
        self._serve(self.server.files.get(path[1:]), start, end, self.server.fault(request))

    do_HEAD = do_GET

    def _serve(self, content, start, end, fault):
        if isinstance(fault, int) or content is None:
            self._reply(fault or 404, b"refused", {"Retry-After": "0"})
            return
        headers = {} if fault == "no etag" else {"ETag": f'"{hash(content)}"'}
        if fault == "flip":
            content = content[:-1] + bytes([content[-1] ^ 1])
        if fault == "weak etag":
            headers["ETag"] = f"W/{headers['ETag']}"
        if fault == "expired":
            self._reply(400, b"<Error><Code>ExpiredToken</Code></Error>")
            return
        if fault == "ignore range":
            self._reply(200, content, headers)
            return
        if fault == "hang":
            time.sleep(3)
        end = min(end, len(content), start + 1000 if fault == "short range" else end)
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        sent = {"drop": (end - start) // 2, "drop at once": 0}.get(fault, end - start)
        self._reply(206, content[start : start + sent], headers, length=end - start)
        self.close_connection = sent < end - start


@contextlib.contextmanager
def faulty_server(files, handler=Handler):
    """Set `fault` to a function from a Request to None, a status, or one of the words in `_serve`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.files, server.requests, server.fault = files, [], lambda _: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
