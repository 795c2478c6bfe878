"""As much of the Hugging Face Hub as huggingface_hub and we ask for, with a CDN at another address.

`fault` may also give a status with the Hub's reason, as a pair, or one of these words:

    "stall"       the request is never read
    "flip"        its body arrives damaged
    "late"        the request takes effect, but its reply is a 504
"""

import base64
import contextlib
import functools
import hashlib
import json
import os
import re
from urllib.parse import parse_qsl, unquote

from tests.support.faulty_server import Discarded, Handler, faulty_server, joined

TOKEN, READ_ONLY_TOKEN = "hf_write", "hf_read"
_PAGE = 5  # Entries in one page of a listing.


class Repository:
    def __init__(self, private, algorithm="sha1"):
        self.private, self.algorithm, self.commits, self.branches = private, algorithm, {}, {}
        self.large_mode, self.used_bytes, self.messages = "lfs", 0, {}
        self.commit("main", {".gitattributes": b"*.safetensors filter=lfs"})

    def commit(self, branch, files):
        self.branches[branch] = hashlib.new(self.algorithm, b"%d" % len(self.commits)).hexdigest()
        self.commits[self.branches[branch]] = files
        return self.branches[branch]

    def files(self, revision="main"):
        return self.commits.get(self.branches.get(revision, revision))

    def git_id(self, content):
        return hashlib.new(self.algorithm, b"blob %d\0%b" % (len(content), content)).hexdigest()


def holding(hub, files, algorithm="sha1"):
    repository = hub.repositories["org/model"] = Repository(private=False, algorithm=algorithm)
    repository.commit("main", files)
    return repository


def is_large(name):
    return name.endswith((".safetensors", ".model", "params"))


@functools.lru_cache(128)
def sha256_of(content):
    return content.sha256 if isinstance(content, Discarded) else hashlib.sha256(content).hexdigest()


class _Hub(Handler):
    def _json(self, document, status=200, headers=()):
        self._reply(504 if self.fault == "late" else status, json.dumps(document).encode(), headers)

    def _refuse(self, status, reason, headers=()):
        self._json({"error": reason}, status, {"X-Error-Message": reason, **dict(headers)})

    def _missing(self, kind):
        self._refuse(404, f"{kind} not found", {"X-Error-Code": f"{kind}NotFound"})

    def _listing(self, entries):
        start = int(self.query.get("cursor", 0))
        link = f'<{self.server.url}{self.path.partition("?")[0]}?cursor={start + _PAGE}>; rel="next"'
        self._json(entries[start : start + _PAGE], headers={"Link": link} if entries[start + _PAGE :] else {})

    def _put(self, path):
        """The Hub's storage, which is S3 behind signed URLs."""
        _, _, oid, *number = path.split("/")
        if "Authorization" in self.headers:
            return self._reply(400, b"<Error><Code>InvalidArgument</Code></Error>")
        self.server.uploads.append(path)
        etag = f'"{len(self.body)}"'
        if number:
            self.server.parts[oid, int(number[0]), etag] = self.body
        else:
            self._store(oid, self.body)
        return self._reply(200, headers={"ETag": etag})

    def _xet(self, path):
        """Xet's storage, which here keeps nothing and has seen no block before."""
        if self.command == "POST" and path.startswith(("/v1/xorbs/", "/v1/shards")):
            return self._json({"was_inserted": True, "result": 1})
        return self._missing("Page")

    def _xet_write_token(self, _):
        self._json({"casUrl": self.server.xet_url, "exp": 2**32, "accessToken": "xet"})

    def _store(self, oid, content):
        """Like the Hub, it takes the client's word for the SHA-256."""
        if isinstance(content, Discarded):
            content.sha256 = oid
        self.server.cdn.files[oid] = content if isinstance(content, Discarded) else self.server.keep(content)

    def _route(self):
        hub, (path, _, query) = self.server, self.path.partition("?")
        fault = self.fault = hub.fault(self._note_request())
        self.query, self.body = dict(parse_qsl(query)), self._receive(fault)
        if isinstance(fault, tuple):
            return self._refuse(*fault)
        if fault and isinstance(fault, int):
            return self._reply(fault, b"{}", {"RateLimit": '"resolvers";r=0;t=1'} if fault == 429 else {})
        if self.command == "PUT":
            return self._put(path)
        if path.startswith(("/v1/", "/v2/")):
            return self._xet(path)
        if path == "/api/complete_multipart":
            asked = json.loads(self.body)
            if asked["oid"] in hub.cdn.files:
                return self._refuse(400, "The specified upload does not exist")
            keys = [(asked["oid"], part["partNumber"], part["etag"]) for part in asked["parts"]]
            self._store(asked["oid"], joined([hub.parts[key] for key in keys]))
            return self._json({})
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._refuse(403, "This token has no write access")
        if path == "/api/verify":
            asked = json.loads(self.body)
            is_whole = len(hub.cdn.files.get(asked["oid"], "")) == asked["size"]
            return self._json({}) if is_whole else self._missing("Object")
        if path == "/api/validate-yaml":
            return self._json({})
        if path == "/api/repos/create":
            asked = json.loads(self.body)
            name = f"{asked['organization']}/{asked['name']}"
            if name in hub.repositories:
                return self._json({"error": "You already created this repo", "url": f"{hub.url}/{name}"}, 409)
            hub.repositories[name] = Repository(asked.get("private") or asked.get("visibility") == "private")
            return self._json({"url": f"{hub.url}/{name}"})
        if path.count("/") == 2 and path.startswith("/api/"):
            return self._missing("Page")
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
        return getattr(self, f"_{action or 'revision'}".replace("-", "_"))(unquote(file))

    do_GET = do_HEAD = do_POST = do_PUT = _route

    @property
    def _sha(self):
        return self.repository.branches.get(self.revision, self.revision)

    def _revision(self, _):
        facts = {"private": self.repository.private, "usedStorage": self.repository.used_bytes}
        siblings = [{"rfilename": name} for name in self.files]
        self._json({"id": "org/model", "sha": self._sha, "siblings": siblings, **facts})

    def _commits(self, _):
        facts = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": ""}
        history = list(self.repository.commits)
        history = history[history.index(self._sha) :: -1]
        self._listing(
            [{"id": sha, "message": self.repository.messages.get(sha, ""), **facts} for sha in history]
        )

    def _branch(self, _):
        if self.files is not None:
            return self._refuse(409, "Reference already exists")
        self.repository.branches[self.revision] = json.loads(self.body)["startingPoint"]
        return self._json({})

    def _tree(self, folder):
        entries = []
        for name, data in self.files.items():
            entry = {"type": "file", "path": name, "size": len(data)}
            if is_large(name):  # Its own oid is that of the pointer to it.
                large = {"oid": sha256_of(data), "size": len(data), "pointerSize": 130}
                entries.append(entry | {"oid": self.repository.git_id(large["oid"].encode()), "lfs": large})
            else:
                entries.append(entry | {"oid": self.repository.git_id(data)})
        self._missing("Entry") if folder else self._listing(entries)

    def _resolve(self, name):
        content, headers = self.files.get(name), {"X-Repo-Commit": self._sha}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if content is None:
            self._missing("Entry")
        elif is_large(name):
            oid = sha256_of(content)
            self.server.cdn.files[oid] = content
            location = f"{self.server.cdn.url}/{oid}?sig=SECRET&for={wanted[0] if wanted else 'any'}"
            if self.repository.large_mode == "xet":  # Such a repository knows no SHA-256.
                oid = headers["X-Xet-Hash"] = oid[::-1]
                headers["X-Xet-Refresh-Route"] = f"{self.server.url}/api/unused"
            self._reply(
                302,
                headers=headers | {"X-Linked-Etag": oid, "X-Linked-Size": len(content), "Location": location},
            )
        elif wanted:
            self._serve(content, int(wanted[1]), int(wanted[2]) + 1, None)
        else:
            self._reply(200, content, headers | {"ETag": self.repository.git_id(content)})

    def _preupload(self, _):
        names = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {name: self.repository.large_mode if is_large(name) else "regular" for name in names}
        ignored = json.loads(self.body).get("gitIgnore", self.files.get(".gitignore", b"").decode()).split()
        answers = [
            {"path": name, "uploadMode": modes[name], "shouldIgnore": name in ignored} for name in names
        ]
        return self._json({"files": answers})

    def _info(self, _):
        hub, objects = self.server, json.loads(self.body)["objects"]
        for asked in objects:
            if asked["oid"] in hub.cdn.files:
                continue
            place, count = f"{hub.url}/upload/{asked['oid']}", -(-asked["size"] // hub.part_bytes)
            upload = {"href": f"{place}?X-Amz-Signature=SECRET"}
            if count > 1:
                links = {f"{n:05}": f"{place}/{n}?X-Amz-Signature=SECRET" for n in range(1, count + 1)}
                header = {"chunk_size": str(hub.part_bytes), **links}
                upload = {"href": f"{hub.url}/api/complete_multipart?signature=SECRET", "header": header}
            asked["actions"] = {"upload": upload, "verify": {"href": f"{hub.url}/api/verify"}}
        self._json({"transfer": "basic", "objects": objects})

    def _commit(self, _):
        files = dict(self.files)
        self.server.commits_sent.append(self.body)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", self._sha) != self._sha:
                return self._refuse(412, "A commit has happened since. Please refresh and try again.")
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif (
                kind != "header"
            ):  # What came through Xet is not kept here, so its description stands for it.
                files[value["path"]] = (
                    self.server.cdn.files.get(value.get("oid")) or json.dumps(value).encode()
                )
        sha = self.repository.commit(self.revision, files)
        self.repository.messages[sha] = json.loads(self.body.splitlines()[0])["value"]["description"]
        return self._json({"commitUrl": f"{self.server.url}/org/model/commit/{sha}", "commitOid": sha})


@contextlib.contextmanager
def mock_hub():
    with faulty_server({}, _Hub) as hub, faulty_server({}) as hub.cdn:
        hub.repositories, hub.uploads, hub.keep = {}, [], bytes
        hub.parts, hub.part_bytes, hub.commits_sent = {}, 16_000_000, []
        hub.xet_url = hub.url
        yield hub


def hub_environment(hub, home, token=TOKEN):
    """For a process that is to see the mock, and nothing of the user's own account."""
    own = {"HF_ENDPOINT": hub.url, "HF_TOKEN": token, "HF_HOME": str(home), "NETRC": str(home / "netrc")}
    own |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_XET_TELEMETRY_ENABLED": "0"}
    return {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | own
