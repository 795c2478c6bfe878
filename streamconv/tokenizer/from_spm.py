"""Hugging Face tokenizer files that give exactly a sentencepiece BPE model's ids, after BOS."""

from __future__ import annotations

import dataclasses
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamconv.basics.memory import Budget
from streamconv.basics.sizes import MIB
from streamconv.tokenizer.classes import GENERIC, GENERIC_OPTIONS
from streamconv.tokenizer.config import AddedTokens, TokenizerConfig, ids_of, post_processor
from streamconv.tokenizer.folder import UnsupportedTokenizerError
from streamconv.tokenizer.normalizer import SPACE, decoder, normalizer_steps
from streamconv.tokenizer.spm_model import Kind, SpmModel
from streamconv.tokenizer.symbols import symbol_steps
from streamconv.tokenizer.tokenizer_json import PLAIN_TOKEN, new_file

MAX_MERGES_BYTES = 24 * MIB  # Gemma's 580,000 merges take 7 MB.
_MOST_MERGES_PER_PIECE, _MOST_MERGES_BEYOND = 8, 100_000  # Real models have about two for each piece.
_BYTES_TO_SORT = 16  # For each merge.


def convert(
    model: SpmModel, stated: TokenizerConfig, added: AddedTokens, name: str, budget: Budget
) -> tuple[bytes, TokenizerConfig, AddedTokens]:
    """Gives tokenizer.json, its config and its added tokens. `stated` and `added` are the folder's own."""
    if stated.get("add_prefix_space") is False:
        model = dataclasses.replace(model, dummy_prefix=False)
    try:
        _refuse_inexact(model)
        added = _added_tokens(model, added, stated)
        config = _config(model, stated, added)
        return _tokenizer_json(model, config, added, budget), config, added
    except ValueError as reason:
        raise UnsupportedTokenizerError(
            f"{name} cannot be written as a tokenizer.json that gives exactly its ids: {reason}. Give a "
            "Hugging Face tokenizer if the model has one. Otherwise convert without a tokenizer, and "
            "tokenize with sentencepiece itself"
        ) from None


def symbols_for_llama_cpp(model: SpmModel) -> dict[str, int]:
    """The added_tokens.json without which llama.cpp never gives a user's symbol, such as [INST], its id.

    transformers ignores that file, as our config lists the added tokens. llama.cpp finds single characters by
    itself, and would take the mark for a space literally.
    """
    return {
        text: id
        for id, text in enumerate(model.pieces)
        if model.kinds[id] == Kind.USER_DEFINED and len(text) > 1 and SPACE not in text
    }


def _refuse_inexact(model: SpmModel) -> None:
    reasons = {
        f"it is a {model.algorithm} model, not BPE": model.algorithm != "BPE",
        "it puts whitespace after words": model.whitespace_as_suffix,
        "it does not escape whitespace": not model.escape_whitespace,
        "it has a denormalizer": model.has_denormalizer,
        "it has pieces marked as unused": bool(model.texts(Kind.UNUSED)),
        "a piece holds a plain space": any(
            " " in text for text in model.texts(Kind.USER_DEFINED, Kind.NORMAL)
        ),
    }
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(reason)


def _added_tokens(model: SpmModel, stated: AddedTokens, config: TokenizerConfig) -> AddedTokens:
    added = {
        id: {"content": model.pieces[id], **PLAIN_TOKEN, "special": True}
        for id, kind in enumerate(model.kinds)
        if kind in (Kind.UNKNOWN, Kind.CONTROL)
    }
    next_id = len(model.pieces)  # Tokens beyond the pieces must follow them without a gap.
    for id, token in sorted(stated.items()):
        if id > next_id or (id < len(model.pieces) and token["content"] != model.pieces[id]):
            raise ValueError(f"its added token {token['content'][:80]!r} cannot have the id {id}")
        if id == next_id:
            next_id += 1
        # sentencepiece itself keeps a user's symbol whole, and as an added token it would start a new text.
        if id not in added and (
            token.get("special") or id >= len(model.pieces) or model.kinds[id] != Kind.USER_DEFINED
        ):
            flags = {flag: bool(token.get(flag)) for flag in PLAIN_TOKEN if flag != "normalized"}
            added[id] = {"content": token["content"], **PLAIN_TOKEN, **flags}
    # The library puts the dummy prefix, a space, before each stretch of text between added tokens. That
    # would double a space after a token. The normalizer can prevent it only for tokens that are marked
    # "normalized", and need not if it collapses spaces anyway.
    is_legacy = config.get("legacy") is not False  # Then a new text, with a prefix, follows each token.
    if model.dummy_prefix and not (is_legacy and model.remove_extra_whitespace):
        for token in added.values():
            is_split = token["special"] and config.get("split_special_tokens")
            token["normalized"] = not (token["lstrip"] or token["rstrip"] or is_split)
    return dict(sorted(added.items()))


def _config(model: SpmModel, stated: TokenizerConfig, added: AddedTokens) -> dict[str, Any]:
    ids = {"bos_token": model.bos, "eos_token": model.eos, "pad_token": model.pad}
    config = {
        "tokenizer_class": GENERIC,
        **{role: model.pieces[id] for role, id in ids.items() if id is not None},
        "unk_token": model.texts(Kind.UNKNOWN)[0],
        "add_bos_token": model.bos is not None,
        "add_eos_token": False,
        "legacy": True,
        **GENERIC_OPTIONS,
    }
    # The prefix is built into tokenizer.json, and with this key transformers 4 would change it.
    config |= {
        key: value for key, value in stated.items() if key not in ("tokenizer_class", "add_prefix_space")
    }
    if not model.dummy_prefix:
        config["add_prefix_space"] = False
    return {
        "bos_token": None,
        "eos_token": None,
        **config,
        "added_tokens_decoder": {str(id): token for id, token in added.items()},
    }


def _merges(model: SpmModel) -> Iterator[tuple[int, int]]:
    """sentencepiece joins any two neighbours that make a piece. Gives the piece's id, and where they meet."""
    normal = set(model.texts(Kind.NORMAL))
    for id, text in enumerate(model.pieces):
        if text in normal:
            for cut in range(1, len(text)):
                if text[:cut] in normal and text[cut:] in normal:
                    yield id, cut


def _ranked_merges(model: SpmModel, budget: Budget) -> Iterator[str]:
    """In the order in which sentencepiece tries them, best score first."""
    ids, cuts, lengths, size = array("i"), array("h"), array("h"), 0
    most = _MOST_MERGES_PER_PIECE * len(model.pieces) + _MOST_MERGES_BEYOND
    for id, cut in _merges(model):
        ids.append(id)
        cuts.append(cut)
        lengths.append(len(model.pieces[id]))
        size += len(model.pieces[id].encode()) + len('" ", ')
        if size > MAX_MERGES_BYTES or len(ids) > most:
            raise ValueError(
                f"its merges would be over the limit of {most:,}, or {MAX_MERGES_BYTES // MIB} MiB"
            )
    # The estimate that was made before the model was read covers this, unless it has unusually many merges.
    budget.require(_BYTES_TO_SORT * len(ids) + 5 * (size + model.file_size) // 4, "this tokenizer's merges")
    order = np.lexsort((-np.asarray(lengths), -np.asarray(cuts), -np.asarray(model.scores)[np.asarray(ids)]))
    return (f"{model.pieces[ids[at]][: cuts[at]]} {model.pieces[ids[at]][cuts[at] :]}" for at in order)


def _tokenizer_json(model: SpmModel, config: TokenizerConfig, added: AddedTokens, budget: Budget) -> bytes:
    normalized_tokens = [token["content"] for token in added.values() if token["normalized"]]
    splitters = symbol_steps(model)
    outline: dict[str, Any] = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": id, **token} for id, token in added.items()],
        "normalizer": {
            "type": "Sequence",
            "normalizers": normalizer_steps(model, normalized_tokens, config["legacy"] is not False),
        },
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters} if splitters else None,
        "post_processor": post_processor(config, ids_of(added)),
        "decoder": decoder(model.dummy_prefix, model.remove_extra_whitespace),
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": model.texts(Kind.UNKNOWN)[0],
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": True,
            "byte_fallback": model.byte_fallback,
            "ignore_merges": bool(model.texts(Kind.USER_DEFINED)),
        },
    }
    return new_file(
        outline, ((text, id) for id, text in enumerate(model.pieces)), _ranked_merges(model, budget)
    )
