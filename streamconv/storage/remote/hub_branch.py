"""Writing to a branch on the Hugging Face Hub.

A large file is sent to Git LFS, which knows it by its SHA-256 and shows it to nobody. One commit then names
all the large files, and carries the small ones itself.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from huggingface_hub import constants

from streamconv.basics import progress
from streamconv.basics.arrays import split
from streamconv.basics.errors import NotFoundError, StorageError, UsageError
from streamconv.basics.version import __version__
from streamconv.storage.connections import Connections
from streamconv.storage.interfaces import File
from streamconv.storage.reader import FileReader
from streamconv.storage.remote import retries
from streamconv.storage.remote.failures import Corrupted, Refusal, explain
from streamconv.storage.remote.file import git_id
from streamconv.storage.remote.hub import MAIN, HubPath, ask_hub, hub_token, hub_url
from streamconv.storage.remote.parts import Part, in_base64, md5_in_etag
from streamconv.storage.remote.retries import call, in_parallel
from streamconv.storage.remote.web import exchange
from streamconv.storage.temporary import MemoryFile

_LFS_HEADERS = dict.fromkeys(("Accept", "Content-Type"), "application/vnd.git-lfs+json")
_SAMPLE_BYTES = 512  # From which the Hub tells text from binary data.
_DESCRIBED_AT_ONCE = 256
_CONFLICT = 409


class Addition(NamedTuple):
    """A file that is ready to be committed."""

    name: str
    id: str  # As the Hub lists it: the SHA-256 of a large file, or the git id of a small one.
    operation: dict[str, Any]


class Announced(NamedTuple):
    """A file that we mean to send."""

    name: str
    size: int
    start: bytes  # Its first bytes, or all of them.


class Head(NamedTuple):
    commit: str
    is_private: bool
    used_bytes: int  # By the whole repository, with its other branches and its history.


def announced(small: Mapping[str, bytes]) -> list[Announced]:
    return [Announced(name, len(content), content) for name, content in small.items()]


@dataclass(frozen=True)
class Branch:
    repository: str
    name: str

    @classmethod
    def at(cls, location: str) -> Branch:
        path = HubPath.parse(location)
        if path.kind != "model" or path.path:
            raise UsageError(f"cannot write to {location}; on the Hub, OUTPUT is hf://OWNER/REPO[@BRANCH]")
        if constants.HF_HUB_OFFLINE:
            raise StorageError(f"to write to {location}, unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE")
        if not hub_token():
            raise StorageError(
                f"writing to {location} needs a token with write access. Set HF_TOKEN or run "
                "`hf auth login`, and leave HF_HUB_DISABLE_IMPLICIT_TOKEN unset"
            )
        return cls(path.repository, path.revision or MAIN)

    def _at(self, revision: str) -> HubPath:
        return HubPath("model", self.repository, revision, "")

    def url_at(self, revision: str) -> str:
        return self._at(revision).url

    @property
    def _tip(self) -> HubPath:
        return self._at(self.name)

    def prepare(self, files: Sequence[Announced]) -> Head:
        """Make the repository and the branch if need be, and raise unless they will take these files."""
        try:
            found = self._tip.describe()
        except NotFoundError:
            self._create()
            found = self._tip.describe()
        self._wanted_in_lfs(files)  # This sends nothing, and needs the same permission as a commit.
        return Head(found["sha"], bool(found.get("private")), found.get("usedStorage") or 0)

    def _create(self) -> None:
        async def create(link: str, description: dict[str, Any]) -> None:
            try:
                await ask_hub("POST", link, description)
            except Refusal as refusal:
                if refusal.status != _CONFLICT:  # It exists, perhaps from an attempt whose reply was lost.
                    raise

        try:
            self._at(MAIN).commit()
        except NotFoundError:
            owner, _, name = self.repository.partition("/")
            description = {"name": name, "organization": owner, "private": True}
            call(self._tip.url, partial(create, "/api/repos/create", description))
        if self.name != MAIN:
            # From the first commit, so that the new branch does not show main's model.
            *_, first = self._at(MAIN).listed("commits")
            call(self._tip.url, partial(create, self._tip.api_link("branch"), {"startingPoint": first["id"]}))

    def _wanted_in_lfs(self, files: Sequence[Announced]) -> set[str]:
        """The names of those that a commit may not carry itself."""
        described = [
            {"path": file.name, "size": file.size, "sample": in_base64(file.start[:_SAMPLE_BYTES])}
            for file in files
        ]
        answers = []
        for span in split(len(files), _DESCRIBED_AT_ONCE):
            # We do not support Xet, but say so to hear at once if a repository takes nothing else.
            asked = {"files": described[span.start : span.stop], "supportsXetUploadMode": True}
            request = partial(ask_hub, "POST", self._tip.api_link("preupload"), asked)
            answers += call(self._tip.url, request).json()["files"]
        for answer in answers:
            name, mode = answer["path"], answer.get("uploadMode")
            if answer.get("shouldIgnore"):
                raise StorageError(
                    f"{self._tip.url} will not take {name}, which its .gitignore excludes; remove that rule"
                )
            if mode not in ("lfs", "regular"):
                raise StorageError(
                    f'{self._tip.url} takes {name} only in the upload mode "{mode}", and streamconv uploads '
                    "only with Git LFS. Convert to a folder, and send that with `hf upload`"
                )
        return {answer["path"] for answer in answers if answer["uploadMode"] == "lfs"}

    def upload(self, name: str, file: File, connections: Connections) -> Addition:
        """Send a file to LFS, unless the Hub has it. Weights always go this way, as a commit is in memory."""
        sha256 = Part(file).digest("sha256").hex()
        self._store(f"{self._tip.url}/{name}", file, sha256, connections)
        large = {"path": name, "algo": "sha256", "oid": sha256, "size": file.size}
        return Addition(name, sha256, {"key": "lfsFile", "value": large})

    def add_small(self, small: Mapping[str, bytes], parent: str) -> list[Addition]:
        """Each goes to LFS or into the commit, as the Hub wants it."""
        additions, in_lfs = [], self._wanted_in_lfs(announced(small))
        for name, content in small.items():
            if name in in_lfs and content:
                additions.append(self.upload(name, MemoryFile.of(content), Connections(1)))
            else:
                value = {"path": name, "encoding": "base64", "content": in_base64(content)}
                additions.append(
                    Addition(name, git_id(content, len(parent)), {"key": "file", "value": value})
                )
        return additions

    def _lfs_actions(self, label: str, identity: dict[str, Any]) -> dict[str, Any]:
        """What Git LFS's batch API wants done to store this file. Nothing, if it has the file."""
        batch = {
            "operation": "upload",
            "transfers": ["basic", "multipart"],
            "objects": [identity],
            "hash_algo": "sha256",
            "ref": {"name": self.name},
        }
        link = f"/{self.repository}.git/info/lfs/objects/batch"
        (answer,) = call(label, partial(ask_hub, "POST", link, batch, _LFS_HEADERS)).json()["objects"]
        if "error" in answer:
            raise explain(Refusal(answer["error"]["code"], {}, answer["error"]["message"]), label)
        return answer.get("actions") or {}

    def _store(self, label: str, file: File, sha256: str, connections: Connections) -> None:
        identity = {"oid": sha256, "size": file.size}
        actions = self._lfs_actions(label, identity)
        if not actions:
            progress.watcher.uploaded(file.size)
            return
        # With parts, the "header" holds their size and a signed URL for each, and "href" completes them.
        link, header = actions["upload"]["href"], actions["upload"].get("header") or {}
        if "chunk_size" in header:
            listed = {"oid": sha256, "parts": _send_parts(label, header, file, connections)}
            complete = partial(exchange, "POST", (hub_url(link), {}), listed, _LFS_HEADERS)
            try:
                call(label, complete, silence=retries.COPY_SILENCE_SECONDS)
            except StorageError:
                if self._lfs_actions(label, identity):  # Otherwise an attempt worked, and its reply was lost.
                    raise
        else:
            with connections.take_one():
                _send(label, link, Part(file))
        if "verify" in actions:
            call(label, partial(ask_hub, "POST", actions["verify"]["href"], identity))

    def _files_at(self, commit: str) -> dict[str, str]:
        """Their ids, by name. Not .gitattributes, to which the Hub itself adds the names of large files."""
        entries = (entry for entry in self._at(commit).listed("tree") if entry["path"] != ".gitattributes")
        return {entry["path"]: (entry.get("lfs") or entry)["oid"] for entry in entries}

    def commit(self, additions: Sequence[Addition], removed: Sequence[str], parent: str) -> str:
        """Returns the commit at which the branch has these files."""
        before = self._files_at(parent)
        wanted = {name: id for name, id in before.items() if name not in removed}
        wanted |= {addition.name: addition.id for addition in additions}
        if wanted == before:
            return parent
        header = {"summary": f"Convert with streamconv {__version__}", "parentCommit": parent}
        operations = [
            {"key": "header", "value": header},
            *(addition.operation for addition in additions),
            *({"key": "deletedFile", "value": {"path": name}} for name in removed),
        ]
        try:
            return self._send_commit(b"".join(json.dumps(each).encode() + b"\n" for each in operations))
        except StorageError:
            # A commit can time out and still land. The next attempt is then refused, as its parent is old.
            head = parent
            with suppress(StorageError):
                head = self._tip.commit()
            if head == parent:
                raise
        if self._files_at(head) != wanted:
            raise StorageError(
                f"somebody else made another commit to {self._tip.url} while this command was working. "
                "Their commit is untouched, and the branch does not hold exactly this conversion. Run the "
                "same command again",
                retry=True,
            )
        return head

    def _send_commit(self, lines: bytes) -> str:
        headers = {"Content-Type": "application/x-ndjson"}

        async def attempt() -> str:
            try:
                reply = await ask_hub("POST", self._tip.api_link("commit"), lines, headers)
            except Refusal as refusal:
                if refusal.status == _CONFLICT:  # That may be our own last attempt.
                    raise ConnectionError(0, "another commit is in progress") from None
                raise
            return str(reply.json()["commitOid"])

        # The Hub itself works on a commit for a minute before it says that it has timed out.
        return call(self._tip.url, attempt, silence=4 * retries.SILENCE_SECONDS)


def _send_parts(
    label: str, header: Mapping[str, str], file: File, connections: Connections
) -> list[dict[str, Any]]:
    links = {int(number): link for number, link in header.items() if number.isdecimal()}
    spans = enumerate(split(file.size, int(header["chunk_size"])), 1)
    sends = [partial(_send, label, links[number], Part(file, span)) for number, span in spans]
    etags = enumerate(in_parallel(sends, connections), 1)
    return [{"partNumber": number, "etag": etag} for number, etag in etags]


def _send(label: str, signed_link: str, part: Part) -> str:
    """Returns the part's ETag. The Hub's storage is S3, which refuses a body that has another MD5."""
    md5 = part.digest("md5")
    headers = {"Content-Length": str(part.size), "Content-MD5": in_base64(md5)}

    async def request(body: FileReader) -> str:
        reply = await exchange("PUT", (hub_url(signed_link), {}), body, headers)
        etag, encryption = reply.headers.get("ETag", ""), reply.headers.get("X-Amz-Server-Side-Encryption")
        if md5_in_etag(etag, encryption) not in (None, md5.hex()):  # A mirror's storage may check nothing.
            raise Corrupted
        return etag

    return part.send(label, request)
