"""streamconv.json: what a folder was made from. It gets published, so it has no time, path or secret."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

from streamconv.errors import InputError
from streamconv.formats import json_file
from streamconv.settings.claims import Setting
from streamconv.version import __version__

RECORD = "streamconv.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    source: dict[str, Any]  # Its name, size and step.
    base: dict[str, Any] | None
    model_type: str
    settings: dict[str, Setting]
    options: dict[str, Any]
    sha256: dict[str, str]  # Of the small files that the source alone cannot give.
    streamconv_version: str = __version__

    def content(self) -> bytes:
        return json_file.serialize({"format_version": FORMAT_VERSION, **asdict(self)})

    def says_the_same(self, content: bytes) -> bool:
        """Whether another record is of the same source.

        The files beside it show whether the result is the same.
        """
        try:
            other = parse_record(json.loads(content))
        except (ValueError, RecursionError, InputError):
            return False
        return (other.source, other.base) == (self.source, self.base)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def parse_record(document: Any) -> Record:
    try:
        if document["format_version"] > FORMAT_VERSION:
            raise InputError(f"{RECORD} is from a later streamconv; upgrade to read it")
        record = Record(
            dict(document["source"]),
            document["base"] and dict(document["base"]),
            str(document["model_type"]),
            {
                key: Setting(entry["value"], str(entry["origin"]))
                for key, entry in document["settings"].items()
            },
            dict(document["options"]),
            dict(document["sha256"]),
            str(document["streamconv_version"]),
        )
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(f"{RECORD} is damaged") from None
    if not all(name.isprintable() and "/" not in name for name in record.sha256):
        raise InputError(f"{RECORD} names a file outside its folder")
    return record
