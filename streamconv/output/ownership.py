"""Which small files in OUTPUT are ours: streamconv wrote them, and nobody has edited them since.

The record that is in OUTPUT has a checksum of each. The JSON beside a checkpoint holds the record itself,
so its checksum is that of its other keys.

A tokenizer that the user put into OUTPUT stays there, and gets checksums too, for `verify`. It may be their
only copy, so the record also lists such files as borrowed, and they never become ours.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from streamconv.basics.errors import InputError, NotFoundError
from streamconv.basics.sizes import KIB, MIB
from streamconv.conversion.record import digest, parse_record
from streamconv.formats.json_file import serialize
from streamconv.settings.hf_config import RECORD_KEY
from streamconv.storage import Folder

BORROWED = "borrowed"
_MAX_RECORD_BYTES = 256 * KIB


def split_record(content: bytes) -> tuple[dict[str, Any], Any]:
    """Split a checkpoint's JSON into settings and record. For a folder's record, both are the whole file."""
    document = dict(json.loads(content))
    return document, document.pop(RECORD_KEY, document)


class Ownership:
    def __init__(self, folder: Folder, record_file: str) -> None:
        self._folder, self._record_file = folder, record_file
        self.checksums: dict[str, str] = {}  # Of the files that streamconv wrote, by name.
        # Without a record that can be read, nothing is ours.
        with suppress(NotFoundError, InputError, ValueError, TypeError, RecursionError):
            content = folder.open(record_file).read_whole(_MAX_RECORD_BYTES, "a record")
            self._settings, record = split_record(content)
            checksums, borrowed = parse_record(record).sha256, record.get(BORROWED, ())
            self.checksums = {name: checksums[name] for name in checksums if name not in borrowed}

    def not_ours(self, names: Collection[str]) -> set[str]:
        return {name for name in names if not (name in self.checksums and self._is_unedited(name))}

    def _is_unedited(self, name: str) -> bool:
        if name == self._record_file:
            return digest(serialize(self._settings)) == self.checksums[name]
        with suppress(NotFoundError, InputError):  # A dangling link, or something that is not a plain file.
            file, checksum = self._folder.open(name), hashlib.sha256()
            for start in range(0, file.size, MIB):
                checksum.update(file.read(start, MIB))
            return checksum.hexdigest() == self.checksums[name]
        return False
