"""Text to ids, with the tokenizer that a model folder holds."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any, NamedTuple

from streamconv.basics.errors import InputError, UsageError
from streamconv.basics.memory import Budget
from streamconv.storage import locations, open_if_present
from streamconv.tokenizer import memory_needs
from streamconv.tokenizer.folder import SPM_MODEL, TOKENIZER_JSON, read_files
from streamconv.tokenizer.spm_model import is_tiktoken, load_processor
from streamconv.tokenizer.tokenizer_json import TokenizerJson


class Tokenized(NamedTuple):
    """Plain data, so that the tokenizer can be freed. Llama 3's takes over 150 MiB."""

    ids: list[int]  # Without BOS.
    pieces: list[str]  # The whole vocabulary, by id.


def with_sentencepiece(folder: str, text: str, budget: Budget) -> Tokenized | None:
    """None if the folder has no sentencepiece model."""
    file = open_if_present(locations.child(folder, SPM_MODEL))
    if file is None or is_tiktoken(file.read(0, 64)):
        return None
    content = read_files({SPM_MODEL: file}, budget)[SPM_MODEL]
    budget.require(memory_needs.to_tokenize_with_sentencepiece(content, text), f"tokenizing with {file.name}")
    processor = load_processor(content, file.name)
    pieces = [processor.id_to_piece(id) for id in range(processor.get_piece_size())]
    return Tokenized(processor.encode(text), pieces)


def with_tokenizer_json(folder: str, text: str, budget: Budget) -> Tokenized | None:
    """None if the folder has no tokenizer.json."""
    file = open_if_present(locations.child(folder, TOKENIZER_JSON))
    if file is None:
        return None
    if not find_spec("tokenizers"):
        raise UsageError(
            f"reading a text with {file.name} needs the extra streamconv[text]. In a clone of streamconv, "
            "run: pip install '.[text]'. Or give token ids with --ids"
        )
    import tokenizers

    try:
        found = TokenizerJson(read_files({TOKENIZER_JSON: file}, budget)[TOKENIZER_JSON])
        needed = memory_needs.to_tokenize_with_library(found, text, tokenizers.__version__.startswith("0."))
        budget.require(needed, f"tokenizing with {file.name}")
        outline = found.read_outline(file.name, budget)
        pieces = _pieces_by_id(found, outline)
        document = found.with_outline(outline | {"truncation": None, "padding": None}).decode()
        del found  # The estimate counts on the file's bytes being freed.
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file.name} is damaged: {error}") from None
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(document)
        encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
        ids = [int(id) for id in encoder.encode(text, add_special_tokens=False).ids]
    except Exception as error:  # The library raises plain Exceptions.
        raise InputError(f"the tokenizers library cannot use {file.name}: {str(error)[:200]}") from None
    return Tokenized(ids, pieces)


def _pieces_by_id(file: TokenizerJson, outline: dict[str, Any]) -> list[str]:
    pieces = {id: piece for piece, id in file.read_ids().items()}
    pieces.update((token["id"], token["content"]) for token in outline.get("added_tokens") or ())
    return [pieces.get(id, "") for id in range(len(pieces))]
