"""When a shard that is already there may be kept without being read.

Only when we know that it was made from the same, unchanged inputs with the same settings. A published
shard, which other programs can see, must also be unchanged itself. Three digests say so:

    fingerprint   the plan, which holds every setting that shapes a weight, and our own code
    stamp         the place and the version of every source file
    proof         those two, and the version of every published shard

A file's version is its size with its modification and change times on a disk, and its ETag, generation
or checksum elsewhere. A digest that differs settles nothing, as `chmod` alone gives a new version: the
shards are then compared with the source, every byte of them.

A staged shard has the fingerprint and the stamp in its path (see journal.py). The proof is kept with
the folder, so that a repeat on another machine finds it. It cannot go into streamconv.json, which is
the same wherever and whenever a model is converted. On a disk it is an extended attribute of the
folder, which leaves the folder's files the same too. Where there are no such attributes, as in a bucket
and on the Hub, it is a hidden file.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache

from streamconv.basics.errors import InputError, NotFoundError, StorageError
from streamconv.basics.version import build_id
from streamconv.output.destination import Output
from streamconv.storage import File, Folder, WritableFolder, locations
from streamconv.storage.local_folder import LocalFolder

PROOF_FILE = ".streamconv-proof"
_ATTRIBUTE = "user.streamconv.proof"
_CHECKSUM = re.compile(r"[0-9a-f]{32}")


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(repr(part).encode())
    return digest.hexdigest()


def fingerprint(output: Output) -> str:
    shards = (_digest([shard.name, shard.layout.literals, shard.tensors]) for shard in output.plan.shards)
    return _digest([build_id(), output.allow_nonfinite, *shards])[:32]


def _shows_every_change(file: File) -> bool:
    """On the web, only an ETag that is a checksum does, as a bucket's is.

    Most servers make theirs of the file's date and size, which another model may have too. nginx writes
    those two out, and Starlette hashes them.
    """
    if file.version is None or not locations.is_web(file.location):
        return file.version is not None
    of_date_and_size = hashlib.md5(f"{file.modified}-{file.size}".encode(), usedforsecurity=False).hexdigest()
    return bool(_CHECKSUM.search(file.version)) and of_date_and_size not in file.version


def stamp(output: Output) -> str | None:
    """None if a source could change and keep its version."""
    if not all(map(_shows_every_change, output.sources)):
        return None
    # Tensor by tensor too, since the fingerprint does not say which file a tensor is read from.
    files = [*output.sources, *(file for tensor in output.plan.tensors for file in tensor.files)]
    place = cache(locations.canonical)  # Without its query, so that a bucket's URL may be signed anew.
    return _digest((place(file.location), file.size, file.version) for file in files)[:16]


def proof_of(output: Output, shard_versions: Mapping[str, str | None]) -> bytes | None:
    """None unless every source and every shard has a version to rely on."""
    sources = stamp(output)
    versions = [shard_versions.get(shard.name) for shard in output.plan.shards]
    if sources is None or None in versions:
        return None
    return f"{_digest([fingerprint(output), sources, versions])}\n".encode()


def holds_proof(folder: Folder, proof: bytes) -> bool:
    if isinstance(folder, LocalFolder) and hasattr(os, "getxattr"):
        with suppress(OSError):
            if os.getxattr(folder.location, _ATTRIBUTE) == proof:
                return True
    with suppress(NotFoundError, InputError):
        return folder.open(PROOF_FILE).read_whole(len(proof), "a proof") == proof
    return False


def keep_proof(folder: WritableFolder, proof: bytes, staged_path: str) -> None:
    """A failure here is not reported: OUTPUT is complete, and the next repeat merely compares it."""
    if isinstance(folder, LocalFolder) and hasattr(os, "setxattr"):
        with suppress(OSError):
            os.setxattr(folder.location, _ATTRIBUTE, proof)
            return
    with suppress(OSError, StorageError):
        if folder.is_remote:
            folder.write(PROOF_FILE, proof)
        else:  # Staged first, so that a kill leaves no stray file in OUTPUT.
            folder.write(staged_path, proof)
            folder.move(staged_path, PROOF_FILE)
