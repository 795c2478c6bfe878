"""What an output was made from. It gets published, so it has no time, path or secret.

A folder has it as streamconv.json. A checkpoint has a shorter one within the JSON beside it.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from streamconv.basics.dtypes import DType
from streamconv.basics.errors import InputError
from streamconv.basics.version import __version__
from streamconv.formats import hf_folder
from streamconv.settings.facts import FROM_ROPE_LAYOUT, FROM_SET, Decision, Setting
from streamconv.settings.options import DTYPES, CheckedOptions
from streamconv.sources.parts import Parts

RECORD = "streamconv.json"
FORMAT_VERSION = 1

# The format fixes these two origins. Of the others it fixes only that they name the option that gave the
# value, if any, since `verify` goes by that.
_TYPED_ORIGINS = (FROM_SET.label, FROM_ROPE_LAYOUT.label)
_UNRECORDED_OPTIONS = ("settings", "max_memory", "rope_layout")


@dataclass(frozen=True)
class Record:
    source: dict[str, Any]  # Its name, size and step.
    base: dict[str, Any] | None
    model_type: str
    settings: dict[str, Setting]
    options: dict[str, Any]
    sha256: dict[str, str]  # Of each small file but the index and the record itself.
    streamconv_version: str = __version__

    @property
    def dtype(self) -> DType | None:
        return DTYPES.get(str(self.options.get("dtype")))

    @property
    def typed_settings(self) -> dict[str, Setting]:
        return {key: setting for key, setting in self.settings.items() if setting.origin in _TYPED_ORIGINS}

    def document(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def brief(self) -> dict[str, Any]:
        """For a checkpoint's JSON, which holds every setting's value already."""
        return replace(self, settings=self.typed_settings).document()

    def says_the_same(self, content: bytes) -> bool:
        """Whether another record vouches for the same files. Its origins and its version may differ."""
        try:
            other = parse_record(json.loads(content))
        except (ValueError, RecursionError, InputError):
            return False
        has_same_files = other.sha256.items() <= self.sha256.items()  # Earlier releases list fewer files.
        return has_same_files and (other.source, other.base) == (self.source, self.base)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def shown_settings(parts: Parts, decisions: Mapping[str, Decision]) -> dict[str, Setting]:
    """Under their names in config.json."""
    name_of = parts.terms.weights.family.config_name
    return {name_of(key): Setting(value, origin.label) for key, (value, origin) in decisions.items()}


def make_record(
    parts: Parts,
    decisions: Mapping[str, Decision],
    options: CheckedOptions,
    dtype: DType | None,
    small_files: Mapping[str, bytes],
) -> Record:
    source, base = parts.source, parts.base if parts.terms.adds_base else None
    # Of most options it says only that they were given, as their values are paths.
    given = {name: True for name, value in vars(options).items() if value and name not in _UNRECORDED_OPTIONS}
    named = {"dtype": next(name for name in DTYPES if DTYPES[name] is dtype), "preset": options.preset}
    return Record(
        source={"name": source.published_name, "size": source.size, "step": parts.step},
        base={"name": base.published_name, "size": base.size} if base else None,
        model_type=parts.terms.weights.family.model_type,
        settings=shown_settings(parts, decisions),
        options={name: value for name, value in sorted((given | named).items()) if value},
        sha256={
            name: digest(content) for name, content in sorted(small_files.items()) if name != hf_folder.INDEX
        },
    )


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
        raise InputError(f"{RECORD} does not have the fields of a record that streamconv wrote") from None
    if not all(name.isprintable() and {"", ".."}.isdisjoint(name.split("/")) for name in record.sha256):
        raise InputError(f"{RECORD} names a file outside its folder")
    return record
