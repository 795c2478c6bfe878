"""Text to ids, with the tokenizer that a model folder holds."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any, NamedTuple

from streamconv.errors import InputError
from streamconv.formats.signatures import bad_download
from streamconv.memory import Budget
from streamconv.storage import locations, open_if_present
from streamconv.tokenizer.folder import MAX_TOKENIZER_BYTES, SPM_MODEL, TIKTOKEN, TOKENIZER_JSON
from streamconv.tokenizer.spm_model import MAX_MODEL_BYTES, load_processor
from streamconv.tokenizer.vocabulary import read_tokenizer_json

# What the libraries take for each byte of a tokenizer, for each merge or token in it, and for each character.
_SPM_GROWTH, _BYTES_PER_ITEM, _BYTES_PER_CHARACTER = 20, 300, 500


class Tokenized(NamedTuple):
    """Plain data, so that the tokenizer can go. Llama 3's takes 150 MiB."""

    ids: list[int]  # Without BOS.
    pieces: list[str]  # The whole vocabulary, by id.


def with_sentencepiece(folder: str, text: str, budget: Budget) -> Tokenized | None:
    file = open_if_present(locations.child(folder, SPM_MODEL))
    if file is None:
        return None
    file.refuse_over(MAX_MODEL_BYTES, "a sentencepiece model")
    budget.require(_SPM_GROWTH * file.size + _BYTES_PER_CHARACTER * len(text), "tokenizing this text")
    content = file.read_whole(MAX_MODEL_BYTES, "a sentencepiece model")
    if TIKTOKEN.match(content):
        return None
    if bad_download(content):
        raise InputError(f"{file.name} is {bad_download(content)}")
    processor = load_processor(content, file.name)
    return Tokenized(
        processor.encode(text), [processor.id_to_piece(id) for id in range(processor.get_piece_size())]
    )


def with_tokenizer_json(folder: str, text: str, budget: Budget) -> Tokenized | None:
    """None also if the tokenizers package is missing."""
    file = open_if_present(locations.child(folder, TOKENIZER_JSON)) if find_spec("tokenizers") else None
    if file is None:
        return None
    import tokenizers

    file.refuse_over(MAX_TOKENIZER_BYTES, "a tokenizer")
    budget.require(2 * file.size, f"reading {file.name}")
    content = file.read_whole(MAX_TOKENIZER_BYTES, "a tokenizer")
    try:
        found = read_tokenizer_json(content, file.name, budget)
        ids = found.ids | {token["content"]: token["id"] for token in found.outline.get("added_tokens") or ()}
        pieces = {id: piece for piece, id in ids.items()}
        items = sum(items.count for items in found.long_lists.values())
        content = found.with_outline(found.outline | {"truncation": None, "padding": None})
        del found, ids
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file.name} is damaged: {error}") from None
    budget.require(
        2 * len(content) + _BYTES_PER_ITEM * items + _BYTES_PER_CHARACTER * len(text), f"loading {file.name}"
    )
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(content.decode())
        encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
        encoded = [int(id) for id in encoder.encode(text, add_special_tokens=False).ids]
    except Exception as error:  # The library raises plain Exceptions.
        raise InputError(f"{file.name} is damaged: {str(error)[:200]}") from None
    return Tokenized(encoded, [pieces.get(id, "") for id in range(len(pieces))])
