"""Gathering every file that transformers would read for a tokenizer."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from streamconv.basics.errors import InputError, StorageError, some_of
from streamconv.basics.memory import Budget, BudgetError
from streamconv.basics.sizes import KIB, MIB
from streamconv.formats.hf_folder import CONFIG, GENERATION_CONFIG
from streamconv.formats.json_file import MAX_JSON_BYTES, memory_to_parse, parse_object, read_object
from streamconv.formats.signatures import bad_download
from streamconv.storage import File, is_folder, locations, open_file, open_folder, open_if_present
from streamconv.tokenizer import memory_needs
from streamconv.tokenizer.spm_model import MAX_MODEL_BYTES, is_tiktoken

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
# Mistral's sentencepiece models. Its own code reads the version from the name.
_VERSIONED_MODELS = tuple(f"{SPM_MODEL}.{version}" for version in ("v1", "v2", "v3", "v7", "v7m1"))
_META_PARAMS = "params.json"

VOCABULARY_FILES = frozenset((SPM_MODEL, *_VERSIONED_MODELS, TOKENIZER_JSON, VOCAB))
_DOCUMENTS = (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS, TEMPLATE_JSON)
TOKENIZER_FILES = VOCABULARY_FILES | {*_DOCUMENTS, MERGES, TEMPLATE, TEKKEN}
_MODELS = (SPM_MODEL, *_VERSIONED_MODELS)
_LIMITS = {
    **dict.fromkeys(_MODELS, MAX_MODEL_BYTES),
    **dict.fromkeys((TOKENIZER_JSON, VOCAB, MERGES, TEKKEN), MAX_TOKENIZER_BYTES),
}
_LIKE_A_VOCABULARY = re.compile(r"(?i)(tokenizer|piece).*\.model|tekken.*\.json|vocab\.txt|tiktoken")
_LIKE_A_TOKENIZERS_FILE = re.compile(rf"{_LIKE_A_VOCABULARY.pattern}|tokeniz|vocab|merges|template")


class UnsupportedTokenizerError(InputError):
    """The tokenizer is not damaged, but it is of a kind that streamconv cannot convert."""


def folder_beside(checkpoint: str) -> str:
    """Where `to-easylm` puts a tokenizer for this checkpoint."""
    return f"{checkpoint}.tokenizer"


def has_tokenizer(names: Collection[str]) -> bool:
    """Whether a folder with these files holds a tokenizer, even one of a kind that is not supported."""
    return any(name in VOCABULARY_FILES or _LIKE_A_VOCABULARY.search(name) for name in names)


@dataclass
class TokenizerFolder:
    name: str
    budget: Budget
    contents: dict[str, bytes] = field(default_factory=dict)  # Without byte-order marks and named templates.
    as_stored: dict[str, bytes] = field(default_factory=dict)  # By path within the folder.
    named_templates: dict[str, str] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)  # The location of each file that was read.
    # Of the model beside the tokenizer, if there is one.
    model_config: dict[str, Any] = field(default_factory=dict)
    meta_params: dict[str, Any] = field(default_factory=dict)
    listed_ends: list[int] = field(default_factory=list)  # The eos_token_id in its configs.
    notes: list[str] = field(default_factory=list)
    for_trainers: bool = False  # Whether transformers 4.41 is the release that matters.

    @property
    def is_for_transformers(self) -> bool:
        """Whether AutoTokenizer would try to load it, so that it has a behaviour there which we must keep."""
        return TOKENIZER_CONFIG in self.contents or bool(self.model_config)

    @contextmanager
    def faults_reported(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            reason = (
                error if type(error) is ValueError else "a token or an option in it is missing or malformed"
            )
            raise InputError(
                f"{self.name} is not a sound Hugging Face tokenizer: {reason}. Download or save it again"
            ) from None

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
    found = TokenizerFolder(location, budget)
    files, others = _open_folder(location) if is_folder(location) else _open_one_file(location)
    if VOCABULARY_FILES.isdisjoint(files) and has_tokenizer([*files, *others]):
        kind = "in Mistral's own Tekken format" if TEKKEN in files else f"in {some_of(others)}"
        raise UnsupportedTokenizerError(
            f"the tokenizer {location} is {kind}, which streamconv cannot convert. Give --tokenizer the "
            f"Hugging Face folder of the same model, which has a {TOKENIZER_JSON}, or a sentencepiece model"
        )
    if others:
        found.notes.append(
            f"the tokenizer {location} comes without {some_of(others)}, which streamconv does not know"
        )

    generation_config, found.model_config, found.meta_params = (
        read_object(files.pop(name), budget) if name in files else {}
        for name in (GENERATION_CONFIG, CONFIG, _META_PARAMS)
    )
    for ends in (generation_config.get("eos_token_id"), found.model_config.get("eos_token_id")):
        found.listed_ends += [id for id in (ends if isinstance(ends, list) else [ends]) if type(id) is int]
    found.as_stored = read_files(files, budget)
    for name, stored in found.as_stored.items():
        found.inputs.append(files[name].location)
        content = without_mark(stored)
        if name in TOKENIZER_FILES:
            found.contents[name] = content
        else:
            found.named_templates[locations.base_name(name).removesuffix(".jinja")] = content.decode()

    versioned = [name for name in _VERSIONED_MODELS if name in files]
    if versioned and SPM_MODEL not in files and TOKENIZER_JSON not in files:
        if len(versioned) > 1:
            raise InputError(f"{location} holds {some_of(versioned)}. Give --tokenizer the one that is right")
        found.contents[SPM_MODEL] = found.contents[versioned[0]]
    return found


def _open_one_file(location: str) -> tuple[dict[str, File], list[str]]:
    file, name, parent = open_file(location), locations.base_name(location), locations.parent(location)
    if name == TOKENIZER_JSON and not _has_unreachable_neighbours(location):
        return _open_folder(parent)
    if name.lower().endswith(".json"):
        return {TEKKEN if name.lower() == TEKKEN else TOKENIZER_JSON: file}, []
    if is_tiktoken_file(file) and not _has_unreachable_neighbours(location):
        params = open_if_present(locations.child(parent, _META_PARAMS))  # It tells Llama 3 from 3.1.
        return {SPM_MODEL: file} | ({_META_PARAMS: params} if params else {}), []
    return {SPM_MODEL: file}, []


def is_tiktoken_file(file: File) -> bool:
    try:
        return is_tiktoken(file.read(0, 64))
    except InputError:  # A bucket stores it with gzip, so it can only be read whole.
        return is_tiktoken(file.read_whole(MAX_MODEL_BYTES, f"a {SPM_MODEL}"))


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


def _open_folder(location: str) -> tuple[dict[str, File], list[str]]:
    """The files that we read, by their paths within it, and the names of others that may be a tokenizer's."""
    wanted = [*sorted(TOKENIZER_FILES), GENERATION_CONFIG, CONFIG, _META_PARAMS]
    if locations.is_web(location):  # A web server lists no files, so ask for each.
        answers = {name: open_if_present(locations.child(location, name)) for name in wanted}
        return {name: file for name, file in answers.items() if file}, []

    folder = open_folder(location)
    listed = list(folder.files())  # A link to nowhere is listed, so that it fails to open and is reported.
    if TEMPLATE_FOLDER in folder.subfolders():
        templates = [f"{TEMPLATE_FOLDER}/{name}" for name in sorted(folder.files(TEMPLATE_FOLDER))]
        listed += templates
        wanted += [path for path in templates if path.endswith(".jinja")]
    others = sorted(path for path in listed if path not in wanted and _LIKE_A_TOKENIZERS_FILE.search(path))
    return {path: folder.open(path) for path in wanted if path in listed}, others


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
    if name in _MODELS:
        return content
    try:  # In parts, since the whole text could take four times the file's size.
        with io.TextIOWrapper(io.BytesIO(content), encoding="utf-8") as text:
            while text.read(64 * KIB):
                pass
    except UnicodeDecodeError:
        raise InputError(f"{file.name} is not UTF-8 text; save it as UTF-8") from None
    return content


def without_mark(content: bytes) -> bytes:
    """Windows editors add a byte-order mark, and transformers fails on it."""
    return content.removeprefix(codecs.BOM_UTF8)
