"""As much of the Hugging Face Hub as huggingface_hub and we ask for, with a CDN at another address."""

import base64
import contextlib
import hashlib
import json
import os
import re
from urllib.parse import unquote

from tests.support.faulty_server import Handler, Request, faulty_server

TOKEN, READ_ONLY_TOKEN = "hf_write", "hf_read"


class Repository:
    def __init__(self, private):
        self.private, self.commits, self.branches = private, {}, {}
        self.commit("main", {".gitattributes": b"*.safetensors filter=lfs"})

    def commit(self, branch, files):
        self.branches[branch] = f"{len(self.commits):040x}"
        self.commits[self.branches[branch]] = files
        return self.branches[branch]

    def files(self, revision="main"):
        return self.commits.get(self.branches.get(revision, revision))


def is_large(name):
    return name.endswith((".safetensors", ".model", "params"))


class _Hub(Handler):
    def _json(self, document, status=200):
        self._reply(status, json.dumps(document).encode())

    def _missing(self, kind):
        self._reply(404, b"{}", {"X-Error-Code": f"{kind}NotFound"})

    def _route(self):
        hub, path = self.server, self.path.partition("?")[0]
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.path, 0, len(self.body), dict(self.headers))
        hub.requests.append(request)
        fault = hub.fault(request)
        if fault:
            return self._reply(fault, b"{}", {"RateLimit": '"resolvers";r=0;t=1'} if fault == 429 else {})
        if self.command == "PUT":
            hub.uploads.append(path)
            hub.cdn.files[hashlib.sha256(self.body).hexdigest()] = hub.keep(self.body)
            return self._reply(200)
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._json({"error": "no write access"}, 403)
        if path == "/api/validate-yaml":
            return self._json({})
        if path == "/api/repos/create":
            asked = json.loads(self.body)
            name = f"{asked['organization']}/{asked['name']}"
            hub.repositories[name] = Repository(asked.get("private") or asked.get("visibility") == "private")
            return self._json({"url": f"{hub.url}/{name}"})
        name, action, rest = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)/?(.*))?", path
        ).groups()
        self.repository = hub.repositories.get(name)
        if not self.repository:
            return self._missing("Repo")
        revision, _, file = (rest or "main").partition("/")
        self.revision = unquote(revision)
        self.files = self.repository.files(self.revision)
        if self.files is None and action not in ("branch", "info"):
            return self._missing("Revision")
        return getattr(self, f"_{action or 'revision'}")(unquote(file))

    do_GET = do_HEAD = do_POST = do_PUT = _route

    @property
    def _sha(self):
        return self.repository.branches.get(self.revision, self.revision)

    def _revision(self, _):
        self._json({"id": "org/model", "sha": self._sha})

    def _commits(self, _):
        facts = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
        self._json([{"id": sha, **facts} for sha in reversed(self.repository.commits)])

    def _branch(self, _):
        self.repository.branches[self.revision] = json.loads(self.body)["startingPoint"]
        self._json({})

    def _tree(self, folder):
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in self.files.items()
        ]
        self._missing("Entry") if folder else self._json(entries)

    def _resolve(self, name):
        content, headers = self.files.get(name), {"X-Repo-Commit": self._sha}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if content is None:
            self._missing("Entry")
        elif is_large(name):
            oid = hashlib.sha256(content).hexdigest()
            self.server.cdn.files[oid] = content
            location = f"{self.server.cdn.url}/{oid}?sig=SECRET&for={wanted[0] if wanted else 'any'}"
            self._reply(
                302,
                headers=headers | {"X-Linked-Etag": oid, "X-Linked-Size": len(content), "Location": location},
            )
        elif wanted:
            self._serve(content, int(wanted[1]), int(wanted[2]) + 1, None)
        else:
            self._reply(
                200,
                content,
                headers | {"ETag": hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()},
            )

    def _preupload(self, _):
        names = [file["path"] for file in json.loads(self.body)["files"]]
        modes = [
            {"path": name, "uploadMode": "lfs" if is_large(name) else "regular", "shouldIgnore": False}
            for name in names
        ]
        self._json({"files": modes})

    def _info(self, _):
        objects = json.loads(self.body)["objects"]
        for asked in objects:
            if asked["oid"] not in self.server.cdn.files:
                asked["actions"] = {"upload": {"href": f"{self.server.url}/upload/{asked['oid']}"}}
        self._json({"transfer": "basic", "objects": objects})

    def _commit(self, _):
        files = dict(self.files)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", self._sha) != self._sha:
                return self._json({"error": "a commit has happened since"}, 412)
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                is_inline = kind == "file"
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if is_inline else self.server.cdn.files[value["oid"]]
                )
        sha = self.repository.commit(self.revision, files)
        return self._json({"commitUrl": f"{self.server.url}/org/model/commit/{sha}", "commitOid": sha})


@contextlib.contextmanager
def mock_hub():
    with faulty_server({}, _Hub) as hub, faulty_server({}) as hub.cdn:
        hub.repositories, hub.uploads, hub.keep = {}, [], bytes
        yield hub


def hub_environment(hub, home, token=TOKEN):
    """For a process that is to see the mock, and nothing of the user's own account."""
    own = {"HF_ENDPOINT": hub.url, "HF_TOKEN": token, "HF_HOME": str(home), "NETRC": str(home / "netrc")}
    return {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | own
