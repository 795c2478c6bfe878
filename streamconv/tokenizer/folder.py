"""Gathering every file that transformers would read for a tokenizer."""

from __future__ import annotations

import codecs
import io
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from streamconv.basics.errors import InputError, StorageError
from streamconv.basics.memory import Budget, BudgetError
from streamconv.basics.sizes import KIB, MIB
from streamconv.formats.hf_folder import CONFIG, GENERATION_CONFIG
from streamconv.formats.json_file import MAX_JSON_BYTES, memory_to_parse, parse_object, read_object
from streamconv.formats.signatures import bad_download
from streamconv.storage import File, is_folder, locations, open_file, open_folder, open_if_present
from streamconv.tokenizer import memory_needs
from streamconv.tokenizer.spm_model import MAX_MODEL_BYTES

MAX_TOKENIZER_BYTES = 64 * MIB  # Gemma's tokenizer.json is 17 to 34 MB.

SPM_MODEL = "tokenizer.model"
TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
VOCAB, MERGES = "vocab.json", "merges.txt"
TEMPLATE, TEMPLATE_JSON = "chat_template.jinja", "chat_template.json"
TEMPLATE_FOLDER = "additional_chat_templates"
TEKKEN = "tekken.json"

VOCABULARY_FILES = frozenset((SPM_MODEL, TOKENIZER_JSON, VOCAB))
_DOCUMENTS = (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS, TEMPLATE_JSON)
TOKENIZER_FILES = VOCABULARY_FILES | {*_DOCUMENTS, MERGES, TEMPLATE}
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
    inputs: list[str] = field(default_factory=list)  # The location of each file that was read.
    # The eos_token_id and the vocab_size in the configs of the model beside the tokenizer, if there is one.
    listed_ends: list[int] = field(default_factory=list)
    rows_of_own_model: object = None

    def describe(self, name: str) -> str:
        """One of its files, for a message."""
        is_the_file_itself = len(self.inputs) == 1 and self.inputs[0] == self.name
        return self.name if is_the_file_itself else f"{name} of {self.name}"

    def document(self, name: str) -> dict[str, Any]:
        content = self.contents.get(name)
        return {} if content is None else parse_object(content, self.describe(name), self.budget)

    def require_memory(self, for_vocabulary: int) -> None:
        """Ask for all the memory at once, so that a refusal names a budget that is enough."""
        documents = (self.contents[name] for name in _DOCUMENTS if name in self.contents)
        needed = for_vocabulary + sum(map(memory_to_parse, documents))
        self.budget.require(needed, f"converting the tokenizer {self.name}")


def gather(location: str, budget: Budget) -> TokenizerFolder:
    """From a folder, or from one file. A file named tokenizer.json brings its neighbours."""
    name = locations.base_name(location)
    if is_folder(location):
        files = _open_folder(location)
    else:
        file = open_file(location)
        if name == TOKENIZER_JSON and not _has_unreachable_neighbours(location):
            files = _open_folder(locations.parent(location))
        elif name.lower() == TEKKEN:
            files = {TEKKEN: file}
        else:
            files = {TOKENIZER_JSON if name.lower().endswith(".json") else SPM_MODEL: file}
    if TEKKEN in files:
        raise UnsupportedTokenizerError(
            f"{files[TEKKEN].name} is in Mistral's own Tekken format, which streamconv cannot convert. Give "
            f"--tokenizer the Hugging Face folder of the same model, which has a {TOKENIZER_JSON}"
        )

    found = TokenizerFolder(location, budget)
    for name in (GENERATION_CONFIG, CONFIG):
        config = read_object(files.pop(name), budget) if name in files else {}
        ends = config.get("eos_token_id")
        found.listed_ends += [id for id in (ends if isinstance(ends, list) else [ends]) if type(id) is int]
        if name == CONFIG:
            found.rows_of_own_model = config.get("vocab_size")
    for name, content in read_files(files, budget).items():
        found.inputs.append(files[name].location)
        if name in TOKENIZER_FILES:
            found.contents[name] = content
        else:
            found.named_templates[locations.base_name(name).removesuffix(".jinja")] = content.decode()
    return found


def _has_unreachable_neighbours(location: str) -> bool:
    """The signature in a signed URL is good for that one file, and the server refuses any other."""
    if not (locations.is_web(location) and "?" in location):
        return False
    try:
        open_if_present(locations.child(locations.parent(location), TOKENIZER_CONFIG))
    except StorageError as error:
        if error.retry:
            raise
        return True
    return False


def _open_folder(location: str) -> dict[str, File]:
    """By their paths within it. tekken.json is among them only if there is no other vocabulary."""
    wanted = [*sorted(TOKENIZER_FILES), GENERATION_CONFIG, CONFIG]
    if locations.is_web(location):  # A web server lists no files, so ask for each.
        answers = {name: open_if_present(locations.child(location, name)) for name in wanted}
        if not any(answers[name] for name in VOCABULARY_FILES):
            answers[TEKKEN] = open_if_present(locations.child(location, TEKKEN))
        return {name: file for name, file in answers.items() if file}

    folder = open_folder(location)
    listed = folder.files()  # A link to nowhere is listed, so that it fails to open and is reported.
    if VOCABULARY_FILES.isdisjoint(listed):
        wanted.append(TEKKEN)
    paths = [name for name in wanted if name in listed]
    if TEMPLATE_FOLDER in folder.subfolders():
        templates = sorted(name for name in folder.files(TEMPLATE_FOLDER) if name.endswith(".jinja"))
        paths += [f"{TEMPLATE_FOLDER}/{name}" for name in templates]
    return {path: folder.open(path) for path in paths}


def read_files(files: dict[str, File], budget: Budget) -> dict[str, bytes]:
    """The keys of `files` are the names that they would have in a folder, such as tokenizer.model."""
    for name, file in files.items():
        file.refuse_over(_LIMITS.get(name, MAX_JSON_BYTES), f"a {name}")
    needed = memory_needs.to_read(files.values())
    if needed > MIB:
        try:
            budget.require(needed, "reading the tokenizer's files")
        except BudgetError:
            # Ask again for more, so that the refusal names a budget that is enough for the next step too.
            budget.require(needed + memory_needs.FOR_AN_ORDINARY_TOKENIZER, "the tokenizer")
    return {name: _read(file, name) for name, file in files.items()}


def _read(file: File, name: str) -> bytes:
    # Not its size as the limit: a file that a bucket stores with gzip unpacks to more.
    content = file.read_whole(_LIMITS.get(name, MAX_JSON_BYTES), f"a {name}")
    is_free_text = name == MERGES or name.endswith(".jinja")  # It may be empty, or start like a web page.
    kind = bad_download(content)
    if kind and not (is_free_text and content.lstrip()[:1] in (b"", b"<")):
        raise InputError(f"{file.name} is {kind}")
    if name == SPM_MODEL:
        return content
    try:  # In parts, since the whole text could take four times the file's size.
        with io.TextIOWrapper(io.BytesIO(content), encoding="utf-8") as text:
            while text.read(64 * KIB):
                pass
    except UnicodeDecodeError:
        raise InputError(f"{file.name} is not UTF-8 text; save it as UTF-8") from None
    return content.removeprefix(codecs.BOM_UTF8)  # Windows editors add it, and transformers fails on it.
