"""Text to ids, with the tokenizer that a model folder holds."""

from __future__ import annotations

from importlib.util import find_spec
from typing import NamedTuple

from streamconv.errors import InputError
from streamconv.storage import locations, read_if_present
from streamconv.tokenizer import MAX_TOKENIZER_BYTES
from streamconv.tokenizer.files import SPM_MODEL, TOKENIZER_JSON
from streamconv.tokenizer.spm_model import MAX_MODEL_BYTES, load_processor, parse_spm_model


class Tokenized(NamedTuple):
    """Plain data, so that the tokenizer can go. Llama 3's takes 150 MiB."""

    ids: list[int]  # Without BOS.
    pieces: list[str]  # The whole vocabulary, by id.


def with_sentencepiece(folder: str, text: str) -> Tokenized | None:
    content = read_if_present(locations.child(folder, SPM_MODEL), MAX_MODEL_BYTES, "a sentencepiece model")
    if content is None:
        return None
    pieces = [piece.text for piece in parse_spm_model(content, SPM_MODEL).pieces]
    return Tokenized(load_processor(content, SPM_MODEL).encode(text), pieces)


def with_tokenizer_json(folder: str, text: str) -> Tokenized | None:
    """None also if the tokenizers package is missing."""
    if not find_spec("tokenizers"):
        return None
    content = read_if_present(locations.child(folder, TOKENIZER_JSON), MAX_TOKENIZER_BYTES, "a tokenizer")
    if content is None:
        return None
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(content)
    except ValueError as error:
        raise InputError(f"{TOKENIZER_JSON} is damaged: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    pieces = [tokenizer.id_to_token(id) or "" for id in range(tokenizer.get_vocab_size())]
    return Tokenized(tokenizer.encode(text, add_special_tokens=False).ids, pieces)
