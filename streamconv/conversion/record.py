"""What an output was made from. It gets published, so it has no time, path or secret.

A folder has it as streamconv.json. A checkpoint has a shorter one within the JSON beside it.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from streamconv.basics.dtypes import DType
from streamconv.basics.errors import InputError
from streamconv.basics.version import __version__
from streamconv.families import Family
from streamconv.formats import hf_folder
from streamconv.settings.facts import TOKEN_KEYS, Settings
from streamconv.settings.options import DTYPES
from streamconv.sources.inputs import Inputs
from streamconv.weights.recipe import Recipe

RECORD = "streamconv.json"
FORMAT_VERSION = 1

_TYPED_OPTIONS = ("settings", "rope_layout")
_UNRECORDED_OPTIONS = ("settings", "max_memory", "rope_layout")


@dataclass(frozen=True)
class Setting:
    """A decided setting as results and records show it."""

    value: Any
    origin: str


@dataclass(frozen=True)
class Record:
    source: dict[str, Any]  # Its name, size and step.
    base: dict[str, Any] | None
    model_type: str
    settings: dict[str, Setting]
    options: dict[str, Any]
    sha256: dict[str, str]  # Of each small file but the index and the record itself.
    from_options: dict[str, str]  # For each setting that an option gave, that option.
    streamconv_version: str = __version__

    @property
    def dtype(self) -> DType | None:
        return DTYPES.get(str(self.options.get("dtype")))

    @property
    def typed_settings(self) -> dict[str, Setting]:
        return {
            key: each for key, each in self.settings.items() if self.from_options.get(key) in _TYPED_OPTIONS
        }

    def document(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def brief(self) -> dict[str, Any]:
        """For a checkpoint's JSON, which holds every setting's value already."""
        return replace(self, settings=self.typed_settings).document()

    def has_options_of(self, other: Record) -> bool:
        return (self.options, self.typed_settings.keys()) == (other.options, other.typed_settings.keys())


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def shown_settings(settings: Settings, family: Family) -> dict[str, Setting]:
    """Under their names in config.json."""
    return {family.config_name(key): Setting(fact.value, fact.origin) for key, fact in settings.items()}


def make_record(
    inputs: Inputs,
    recipe: Recipe,
    settings: Settings,
    dtype: DType | None,
    small_files: Mapping[str, bytes],
) -> Record:
    (source, *bases), options, family = inputs.with_weights_in(recipe), inputs.options, recipe.weights.family
    # Of most options it says only that they were given, as their values are paths.
    given = {name: True for name, value in vars(options).items() if value and name not in _UNRECORDED_OPTIONS}
    named = {"dtype": next(name for name in DTYPES if DTYPES[name] is dtype), "preset": options.preset}
    return Record(
        source={"name": source.published_name, "size": source.size, "step": source.step},
        base={"name": bases[0].published_name, "size": bases[0].size} if bases else None,
        model_type=family.model_type,
        settings=shown_settings(settings, family),
        options={name: value for name, value in sorted((given | named).items()) if value},
        sha256={
            name: digest(content) for name, content in sorted(small_files.items()) if name != hf_folder.INDEX
        },
        from_options={family.config_name(key): fact.option for key, fact in settings.items() if fact.option},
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
            _from_options(document),
            str(document["streamconv_version"]),
        )
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(f"{RECORD} does not have the fields of a record that streamconv wrote") from None
    if not all(name.isprintable() and {"", ".."}.isdisjoint(name.split("/")) for name in record.sha256):
        raise InputError(f"{RECORD} names a file outside its folder")
    return record


def _from_options(document: Any) -> dict[str, str]:
    """Records before 0.5.0 lack that key, and name the option in each setting's origin."""
    if "from_options" in document:
        return {key: str(option) for key, option in document["from_options"].items()}
    found = {}
    for key, entry in document["settings"].items():
        if named := re.search(r"(?:^| )--([a-z-]+)|^(tokenizer)$", entry["origin"]):
            found[key] = "settings" if named[1] == "set" else (named[1] or named[2]).replace("-", "_")
    # The brief record of a checkpoint listed only what was typed, though a base model may have given these.
    if len(found) == len(document["settings"]):
        for option in sorted({"base", "config"}.intersection(document["options"])):
            found = dict.fromkeys(TOKEN_KEYS, option) | found
    return found
