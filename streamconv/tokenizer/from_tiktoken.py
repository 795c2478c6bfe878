"""Hugging Face tokenizer files that give exactly the ids of Meta's Llama 3 tokenizer, after BOS.

Meta's tokenizer.model is a tiktoken file, which has only a line for each token: its bytes in base64, and its
id. The pattern that splits a text into words, and the special tokens, are in Meta's code. Other models use
the format with other patterns, so we convert this one file and no other.

tiktoken joins any two neighbours that make a token, the lowest id first. Yet a token always forms from the
same two parts, those that are left when its own text is merged. So one merge for each token is exact.
"""

from __future__ import annotations

import base64
import hashlib
import io
from collections.abc import Iterator
from typing import Any

from streamconv.tokenizer.classes import GENERIC, GENERIC_OPTIONS
from streamconv.tokenizer.config import (
    AddedTokens,
    TokenizerConfig,
    ids_of,
    named_tokens,
    post_processor,
    usual_roles,
)
from streamconv.tokenizer.symbols import isolate, merged
from streamconv.tokenizer.tokenizer_json import PLAIN_TOKEN, new_file
from streamconv.tokenizer.vocabulary import Vocabulary

STOP_TOKENS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")  # Where Meta's own code stops generating.

_FIRST_SPECIAL_ID = 128_000
_SHA256 = "376b6b2d439b25f26ccbea38c2d14b15660d6ebc29efa1bd4931b2879034d987"
_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By their place among the 256 special tokens. The others are reserved, and numbered in order.
_NAMES_IN_3 = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
# As in the published folders. Meta's later code names two more, and so numbers the reserved ones otherwise.
_NAMES_SINCE_3_1 = {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}

# In a tokenizer.json each byte is a visible character. Those that are none in Latin-1 move up past it.
_INVISIBLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_VISIBLE = {byte: 0x100 + place for place, byte in enumerate(_INVISIBLE)}


def is_llama_3(content: bytes) -> bool:
    return hashlib.sha256(content.replace(b"\r\n", b"\n").rstrip()).hexdigest() == _SHA256


def special_tokens(is_first_release: bool) -> AddedTokens:
    names = _NAMES_IN_3 if is_first_release else _NAMES_IN_3 | _NAMES_SINCE_3_1
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    texts = (f"<|{names.get(place) or next(reserved)}|>" for place in range(256))
    return {id: {"content": text, "special": True} for id, text in enumerate(texts, _FIRST_SPECIAL_ID)}


def convert(
    content: bytes, added: AddedTokens, stated: TokenizerConfig
) -> tuple[bytes, TokenizerConfig, Vocabulary]:
    """Gives tokenizer.json, its config and its vocabulary. `stated` is the folder's own config."""
    special_ids = ids_of(added)
    if list(special_ids.values()) != list(range(_FIRST_SPECIAL_ID, _FIRST_SPECIAL_ID + len(added))):
        raise ValueError("its added tokens do not follow one another after Llama 3's")
    config = {**usual_roles(special_ids), **GENERIC_OPTIONS, **stated, "tokenizer_class": GENERIC}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    outline: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [{"id": id, **PLAIN_TOKEN, **token} for id, token in added.items()],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [isolate(_WORD), as_bytes]},
        "post_processor": post_processor(config, special_ids),
        "decoder": as_bytes,
        # tiktoken too looks a word up whole before it merges anything.
        "model": {"type": "BPE", "ignore_merges": True},
    }
    lines = (line.split() for line in io.BytesIO(content) if line.strip())
    ids = {base64.b64decode(token).decode("latin-1").translate(_VISIBLE): int(id) for token, id in lines}
    vocabulary = Vocabulary.of(ids.items(), {token["content"] for token in named_tokens(config)})
    return new_file(outline, ids.items(), _merges(ids)), config, vocabulary


def _merges(ids: dict[str, int]) -> Iterator[str]:
    for text in ids:
        parts = merged(text, ids, least_parts=2)
        if len(parts) == 2:
            yield " ".join(parts)
