"""A Hugging Face tokenizer, whose files are carried over. We need only its size, BOS and EOS."""

from __future__ import annotations

import json
from typing import Any

from streamconv.errors import InputError
from streamconv.formats.json_file import parse_object
from streamconv.tokenizer import files
from streamconv.tokenizer.files import Tokenizer
from streamconv.tokenizer.from_spm import TOKENIZER_CLASS
from streamconv.tokenizer.spm_model import parse_spm_model

# For a tokenizer.json that comes without its config.
_USUAL_TOKENS = {"bos_token": ("<|begin_of_text|>", "<s>"), "eos_token": ("<|end_of_text|>", "</s>")}
_MODEL_TYPES = ("BPE", "Unigram", "WordPiece", "WordLevel")


def carry_over(contents: dict[str, bytes], name: str) -> Tokenizer:
    def document(file_name: str) -> dict[str, Any]:
        return parse_object(contents[file_name], f"{file_name} of {name}") if file_name in contents else {}

    config, special = document(files.TOKENIZER_CONFIG), document(files.SPECIAL_TOKENS_MAP)
    try:
        if files.TOKENIZER_JSON in contents:
            ids = _vocabulary(document(files.TOKENIZER_JSON))
        else:
            pieces = parse_spm_model(contents[files.SPM_MODEL], f"{files.SPM_MODEL} of {name}").pieces
            ids = {piece.text: id for id, piece in enumerate(pieces)}
        ids |= document(files.ADDED_TOKENS)
        ids |= {token["content"]: int(id) for id, token in config.get("added_tokens_decoder", {}).items()}
        size = max(_checked(ids).values()) + 1

        # transformers reads the map of special tokens only for configs that do not list added tokens.
        stated = {**special, **config} if "added_tokens_decoder" in config else {**config, **special}
        tokens = {}
        for role, usual in _USUAL_TOKENS.items():
            token = stated.get(role, next((text for text in usual if text in ids), None))
            tokens[role] = token["content"] if isinstance(token, dict) else token
        token_ids: dict[str, int | None] = {
            f"{role}_id": None if text is None else ids[text]
            for role, text in tokens.items()
            if text is not None or role in stated
        }
    except (LookupError, TypeError, AttributeError, ValueError):
        raise InputError(
            f"{name} is not a sound Hugging Face tokenizer: its model, or a special token that it "
            "names, is missing or malformed"
        ) from None
    if files.TOKENIZER_CONFIG not in contents:
        config = {
            "tokenizer_class": TOKENIZER_CLASS,
            **{role: text for role, text in tokens.items() if text is not None},
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
    return Tokenizer(
        name, size, token_ids, {key: _as_utf8(key, data) for key, data in contents.items()}, config
    )


def _vocabulary(document: dict[str, Any]) -> dict[str, int]:
    vocab = document["model"]["vocab"]
    if document["model"].get("type", "BPE") not in _MODEL_TYPES:
        raise ValueError
    if isinstance(vocab, list):  # A unigram model lists [piece, score].
        vocab = {piece: id for id, (piece, _) in enumerate(vocab)}
    added = {token["content"]: token["id"] for token in document.get("added_tokens") or ()}
    return {**_checked(vocab), **_checked(added)}


def _checked(ids: dict[str, Any]) -> dict[str, int]:
    if not all(type(id) is int and id >= 0 for id in ids.values()):
        raise ValueError
    return ids


def _as_utf8(file_name: str, content: bytes) -> bytes:
    """transformers fails on the byte-order mark that Windows editors add."""
    encoding = "utf-8" if file_name == files.SPM_MODEL else json.detect_encoding(content)
    try:
        return content if encoding == "utf-8" else content.decode(encoding).encode()
    except UnicodeError:
        raise InputError(f"the tokenizer's {file_name} is not text") from None
