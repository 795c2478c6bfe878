"""A range server whose next replies can be told to go wrong. It also answers as the Hub does."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

COMMIT = "c0ffee" * 6 + "abcd"


class Request(NamedTuple):
    path: str
    start: int
    end: int
    headers: dict


class _Handler(BaseHTTPRequestHandler):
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
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(wanted[1]), int(wanted[2]) + 1) if wanted else (0, 0)
        request = Request(self.path, start, end, dict(self.headers))
        self.server.requests.append(request)
        path = unquote(self.path.partition("?")[0])
        if path.startswith(("/api/", "/org/")):
            self._as_the_hub(path)
        else:
            self._serve(self.server.files.get(path[1:]), start, end, self.server.fault(request))

    do_HEAD = do_GET

    def _serve(self, content, start, end, fault):
        if isinstance(fault, int) or content is None:
            self._reply(fault or 404, b"refused", {"Retry-After": "0"})
            return
        headers = {} if fault == "no etag" else {"ETag": f'"{hashlib.md5(content).hexdigest()}"'}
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

    def _as_the_hub(self, path):
        files = self.server.files
        resolve = re.fullmatch(r"/org/model/resolve/\w+/(.+)", path)
        if resolve and resolve[1] in files:
            content = files[resolve[1]]
            headers = {"X-Linked-Etag": hashlib.md5(content).hexdigest(), "X-Linked-Size": len(content)}
            headers |= {"X-Repo-Commit": COMMIT, "Location": f"{self.server.cdn.url}/{resolve[1]}?sig=SECRET"}
            self._reply(302, headers=headers)
        elif resolve:
            self._reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()
            ]
            self._reply(200, json.dumps(tree).encode())
        else:
            self._reply(200, json.dumps({"id": "org/model", "sha": COMMIT}).encode())


@contextlib.contextmanager
def faulty_server(files):
    """Set `fault` to a function from a Request to None, a status, or one of the words in `_serve`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.requests, server.fault = files, [], lambda _: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
