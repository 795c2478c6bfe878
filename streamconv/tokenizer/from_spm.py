"""Hugging Face tokenizer files that give exactly a sentencepiece BPE model's ids, after BOS."""

from __future__ import annotations

import io
import json
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace as with_changes
from itertools import islice
from typing import Any

import numpy as np

from streamconv.errors import InputError
from streamconv.memory import Budget
from streamconv.sizes import MIB
from streamconv.tokenizer.normalizer import SPACE, normalizer_steps
from streamconv.tokenizer.patterns import replace, replace_matches
from streamconv.tokenizer.spm_model import Kind, SpmModel
from streamconv.tokenizer.symbols import symbol_steps

# transformers 5's LlamaTokenizer would discard the normalizer in tokenizer.json.
TOKENIZER_CLASS = "PreTrainedTokenizerFast"
MAX_MERGES_BYTES = 24 * MIB  # Gemma's 580,000 merges take 7 MB.

_PLAIN_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}

Added = dict[int, dict[str, Any]]


def convert(
    model: SpmModel, stated: Mapping[str, Any], added: Added, name: str, budget: Budget
) -> tuple[bytes, dict[str, Any], Added]:
    """tokenizer.json, its config and its added tokens.

    `stated` and `added` are from a config beside the model.
    """
    if stated.get("add_prefix_space") is False:
        model = with_changes(model, dummy_prefix=False)
    try:
        _refuse_inexact(model)
        added = _added_tokens(model, added, is_legacy=stated.get("legacy") is not False)
        config = _config(model, stated, added)
        return _tokenizer_json(model, config, added, budget), config, added
    except ValueError as reason:
        raise InputError(
            f"{name} cannot be written as a tokenizer.json that gives exactly its ids: {reason}. Convert "
            "without a tokenizer and use sentencepiece itself, or give a Hugging Face tokenizer"
        ) from None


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


def _added_tokens(model: SpmModel, stated: Added, is_legacy: bool) -> Added:
    own = (Kind.UNKNOWN, Kind.CONTROL)
    added = {
        id: {"content": model.pieces[id], **_PLAIN_TOKEN, "special": True}
        for id, kind in enumerate(model.kinds)
        if kind in own
    }
    following = len(model.pieces)
    for id, token in sorted(stated.items()):
        if id > following or (id < len(model.pieces) and token["content"] != model.pieces[id]):
            raise ValueError(f"its added token {token['content'][:80]!r} cannot have the id {id}")
        following += id == following
        # sentencepiece itself keeps a user's symbol whole, and as an added token it would start a new text.
        if id not in added and (
            token.get("special") or id >= len(model.pieces) or model.kinds[id] != Kind.USER_DEFINED
        ):
            flags = {flag: bool(token.get(flag)) for flag in _PLAIN_TOKEN if flag != "normalized"}
            added[id] = {"content": token["content"], **_PLAIN_TOKEN, **flags}
    # The normalizer has to see the tokens to leave out the prefix after one. It need not where it collapses
    # spaces anyway, and with a character map it would take look-alikes for them.
    if model.dummy_prefix and not (is_legacy and (model.remove_extra_whitespace or model.charsmap)):
        for token in added.values():
            token["normalized"] = not (token["lstrip"] or token["rstrip"])
    return dict(sorted(added.items()))


def _config(model: SpmModel, stated: Mapping[str, Any], added: Added) -> dict[str, Any]:
    ids = {"bos_token": model.bos, "eos_token": model.eos, "pad_token": model.pad}
    config = {
        "tokenizer_class": TOKENIZER_CLASS,
        **{role: model.pieces[id] for role, id in ids.items() if id is not None},
        "unk_token": model.texts(Kind.UNKNOWN)[0],
        "add_bos_token": model.bos is not None,
        "add_eos_token": False,
        "legacy": True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    # The prefix is built into tokenizer.json, and with this key transformers 4 would change it.
    config |= {
        key: value for key, value in stated.items() if key not in ("tokenizer_class", "add_prefix_space")
    }
    config |= {} if model.dummy_prefix else {"add_prefix_space": False}
    return {
        "bos_token": None,
        "eos_token": None,
        **config,
        "added_tokens_decoder": {str(id): token for id, token in added.items()},
    }


def post_processor(config: Mapping[str, Any], ids: Mapping[str, int]) -> dict[str, Any]:
    """What a config's add_bos_token and add_eos_token ask for."""

    def wanted(role: str, usually: bool) -> list[str]:
        token = config.get(role) if config.get(f"add_{role}", usually) else None
        return [token["content"] if isinstance(token, dict) else token] if token else []

    before, after = wanted("bos_token", True), wanted("eos_token", False)

    def sequence(name: str, type_id: int) -> list[dict[str, Any]]:
        first, last = (
            [{"SpecialToken": {"id": text, "type_id": type_id}} for text in side] for side in (before, after)
        )
        return [*first, {"Sequence": {"id": name, "type_id": type_id}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": sequence("A", 0),
        "pair": sequence("A", 0) + sequence("B", 1),
        "special_tokens": {
            text: {"id": text, "ids": [ids[text]], "tokens": [text]} for text in before + after
        },
    }


def _merges(model: SpmModel, budget: Budget) -> tuple[Iterator[str], int]:
    """sentencepiece joins any two neighbours that make a piece, best score first. Also gives their size."""
    normal, size = set(model.texts(Kind.NORMAL)), 0
    ids, cuts, lengths = array("i"), array("h"), array("h")
    for id, text in enumerate(model.pieces):
        for cut in range(1, len(text)) if text in normal else ():
            if text[:cut] in normal and text[cut:] in normal:
                ids.append(id)
                cuts.append(cut)
                lengths.append(len(text))
                size += len(text.encode()) + 5
        if size > MAX_MERGES_BYTES:
            raise ValueError(f"its merges would be over the limit of {MAX_MERGES_BYTES // MIB} MiB")
        if id % 16_384 == 16_383:
            budget.require(2 * MIB, "this tokenizer's merges")
    budget.require(32 * len(ids), "this tokenizer's merges")
    order = np.lexsort((-np.asarray(lengths), -np.asarray(cuts), -np.asarray(model.scores)[np.asarray(ids)]))
    return (f"{model.pieces[ids[at]][: cuts[at]]} {model.pieces[ids[at]][cuts[at] :]}" for at in order), size


def _write_items(out: io.BytesIO, items: Iterable[Any], kind: type) -> None:
    """Into an open JSON object or array, a batch at a time."""
    waiting, separator = iter(items), b""
    while batch := kind(islice(waiting, 2000)):
        out.write(separator + json.dumps(batch, ensure_ascii=False)[1:-1].encode())
        separator = b", "


def _tokenizer_json(model: SpmModel, config: Mapping[str, Any], added: Added, budget: Budget) -> bytes:
    seen_tokens = [token["content"] for token in added.values() if token["normalized"]]
    splitters = symbol_steps(model)
    decoders = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if model.remove_extra_whitespace:
        decoders.append(replace_matches(r"\A +", ""))
    elif model.dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if model.charsmap:
        budget.require(4 * MIB, "this tokenizer's normalizer")
    outline: dict[str, Any] = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": id, **token} for id, token in added.items()],
        "normalizer": {
            "type": "Sequence",
            "normalizers": normalizer_steps(model, seen_tokens, config["legacy"] is not False),
        },
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters} if splitters else None,
        "post_processor": post_processor(config, {token["content"]: id for id, token in added.items()}),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": model.texts(Kind.UNKNOWN)[0],
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": True,
            "byte_fallback": model.byte_fallback,
            "ignore_merges": bool(model.texts(Kind.USER_DEFINED)),
            "vocab": {},
        },
    }
    merges, size = _merges(model, budget)
    budget.require(3 * (size + 2 * model.file_size) // 2, "this tokenizer's merges")
    out = io.BytesIO()
    out.write(json.dumps(outline, ensure_ascii=False).encode().removesuffix(b"}}}"))
    _write_items(out, ((text, id) for id, text in enumerate(model.pieces)), dict)
    out.write(b'}, "merges": [')
    _write_items(out, merges, list)
    out.write(b"]}}")
    return out.getvalue()
