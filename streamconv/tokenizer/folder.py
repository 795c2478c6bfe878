"""Gathering every file that transformers would read for a tokenizer."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from streamconv.errors import InputError, StorageError
from streamconv.formats.hf_folder import CONFIG, GENERATION_CONFIG
from streamconv.formats.json_file import MAX_JSON_BYTES, parse_object, read_object
from streamconv.formats.signatures import bad_download
from streamconv.memory import Budget
from streamconv.sizes import MIB
from streamconv.storage import File, is_folder, locations, open_file, open_folder, open_if_present
from streamconv.tokenizer.spm_model import MAX_MODEL_BYTES

MAX_TOKENIZER_BYTES = 64 * MIB  # Gemma's tokenizer.json is 17 to 34 MB.

SPM_MODEL = "tokenizer.model"
TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
VOCAB, MERGES = "vocab.json", "merges.txt"
TEMPLATE, TEMPLATE_JSON = "chat_template.jinja", "chat_template.json"
TEKKEN = "tekken.json"
TEMPLATE_FOLDER = "additional_chat_templates"
TIKTOKEN = re.compile(rb"[A-Za-z0-9+/]+=* 0\r?\n")  # How Llama 3's tokenizer.model opens.

VOCABULARY_FILES = frozenset((SPM_MODEL, TOKENIZER_JSON, VOCAB))
TOKENIZER_FILES = VOCABULARY_FILES | {
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS_MAP,
    ADDED_TOKENS,
    MERGES,
    TEMPLATE,
    TEMPLATE_JSON,
}
_LIMITS = {SPM_MODEL: MAX_MODEL_BYTES} | dict.fromkeys((TOKENIZER_JSON, VOCAB, MERGES), MAX_TOKENIZER_BYTES)


class UnsupportedTokenizerError(InputError):
    """The tokenizer is not damaged, but it is of a kind that streamconv cannot convert."""


def has_tokenizer(names: Collection[str]) -> bool:
    """Whether a folder with these files holds a tokenizer, even one of a kind that is not supported."""
    return any(name in names for name in (*VOCABULARY_FILES, TEKKEN))


@dataclass
class TokenizerFolder:
    name: str
    budget: Budget
    contents: dict[str, bytes] = field(default_factory=dict)
    named_templates: dict[str, str] = field(default_factory=dict)
    end_tokens: list[object] = field(default_factory=list)  # The eos_token_id of each config beside it.
    inputs: list[str] = field(default_factory=list)

    def document(self, name: str) -> dict[str, Any]:
        content = self.contents.get(name)
        return {} if content is None else parse_object(content, f"{name} of {self.name}", self.budget)

    def read(self, file: File, name: str) -> bytes:
        limit = _LIMITS.get(name, MAX_JSON_BYTES)
        file.refuse_over(limit, f"a {name}")
        if file.size > MIB:
            self.budget.require(2 * file.size, f"reading {file.name}")
        content = file.read_whole(limit, f"a {name}")
        kind = bad_download(content)
        if kind and not (name in (MERGES, TEMPLATE) and content.lstrip()[:1] in (b"", b"<")):
            raise InputError(f"{file.name} is {kind}")
        self.inputs.append(file.location)
        return content if name == SPM_MODEL else self._as_utf8(content, file.name)

    def _as_utf8(self, content: bytes, name: str) -> bytes:
        """transformers fails on the byte-order mark that Windows editors add."""
        encoding = json.detect_encoding(content)
        if encoding == "utf-8" and len(content) > MAX_JSON_BYTES:
            return content  # It is decoded piece by piece later.
        if len(content) > MIB:
            self.budget.require(6 * len(content), f"reading {name}")
        try:
            return content.decode(encoding).encode()
        except UnicodeError:
            raise InputError(f"{name} is not text; save it as UTF-8") from None


def gather(location: str, budget: Budget) -> TokenizerFolder:
    found = TokenizerFolder(location, budget)
    name = locations.base_name(location)
    if is_folder(location):
        _gather_folder(found, location)
        return found
    file = open_file(location)
    # A signature in a URL is good for that one file, and the server would refuse its neighbours.
    if name == TOKENIZER_JSON and not (
        locations.is_web(location) and "?" in location and _is_alone(location)
    ):
        _gather_folder(found, locations.parent(location))
    else:
        kind = TOKENIZER_JSON if name.lower().endswith(".json") else SPM_MODEL
        found.contents[kind] = found.read(file, kind)
    return found


def _is_alone(location: str) -> bool:
    try:
        open_if_present(locations.child(locations.parent(location), TOKENIZER_CONFIG))
    except StorageError as error:
        if error.retry:
            raise
        return True
    return False


def _gather_folder(found: TokenizerFolder, location: str) -> None:
    folder = None if locations.is_web(location) else open_folder(location)
    listed = folder.files() if folder else None

    def open_named(name: str) -> File | None:
        if folder and listed is not None:  # A link to nowhere is listed, and must not pass for no file.
            return folder.open(name) if name in listed else None
        return open_if_present(locations.child(location, name))

    for name in sorted(TOKENIZER_FILES):
        file = open_named(name)
        if file:
            found.contents[name] = found.read(file, name)
    for name in (
        sorted(folder.files(TEMPLATE_FOLDER)) if folder and TEMPLATE_FOLDER in folder.subfolders() else ()
    ):
        if folder and name.endswith(".jinja"):
            content = found.read(folder.open(f"{TEMPLATE_FOLDER}/{name}"), TEMPLATE)
            found.named_templates[name.removesuffix(".jinja")] = content.decode()
    for file in filter(None, map(open_named, (GENERATION_CONFIG, CONFIG))):
        found.end_tokens.append(read_object(file, found.budget).get("eos_token_id"))
