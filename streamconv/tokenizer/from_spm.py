"""Hugging Face tokenizer files that give exactly a sentencepiece BPE model's ids, after BOS."""

from __future__ import annotations

from typing import Any

from streamconv.tokenizer.normalizer import SPACE, normalizer_steps
from streamconv.tokenizer.patterns import replace, replace_matches
from streamconv.tokenizer.spm_model import Kind, SpmModel
from streamconv.tokenizer.symbols import pre_tokenizer

# transformers 5's LlamaTokenizer would discard the normalizer in tokenizer.json.
TOKENIZER_CLASS = "PreTrainedTokenizerFast"


def _refuse_inexact(model: SpmModel) -> None:
    symbols = model.texts(Kind.USER_DEFINED)
    reasons = {
        f"it is a {model.algorithm} model, not BPE": model.algorithm != "BPE",
        "it puts whitespace after words": model.whitespace_as_suffix,
        "it does not escape whitespace": not model.escape_whitespace,
        "it has a denormalizer": model.has_denormalizer,
        "it has pieces marked as unused": bool(model.texts(Kind.UNUSED)),
        "a piece holds a plain space": any(" " in text for text in (*symbols, *model.texts(Kind.NORMAL))),
    }
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(reason)


def _merges(model: SpmModel) -> list[str]:
    """sentencepiece joins any two neighbours that make a piece, best score first."""
    normal = model.scores()
    splits = [
        (text, cut)
        for text in normal
        for cut in range(1, len(text))
        if text[:cut] in normal and text[cut:] in normal
    ]
    splits.sort(key=lambda split: (-normal[split[0]], -split[1], -len(split[0])))
    return [f"{text[:cut]} {text[cut:]}" for text, cut in splits]


def _special_tokens(model: SpmModel) -> dict[int, dict[str, Any]]:
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    special = (Kind.UNKNOWN, Kind.CONTROL)
    return {
        id: {"content": piece.text, **flags} for id, piece in enumerate(model.pieces) if piece.kind in special
    }


def _post_processor(model: SpmModel) -> dict[str, Any] | None:
    if model.bos is None:
        return None
    bos = model.pieces[model.bos].text

    def sequence(name: str, type_id: int) -> list[dict[str, Any]]:
        return [
            {"SpecialToken": {"id": bos, "type_id": type_id}},
            {"Sequence": {"id": name, "type_id": type_id}},
        ]

    return {
        "type": "TemplateProcessing",
        "single": sequence("A", 0),
        "pair": sequence("A", 0) + sequence("B", 1),
        "special_tokens": {bos: {"id": bos, "ids": [model.bos], "tokens": [bos]}},
    }


def tokenizer_document(model: SpmModel) -> dict[str, Any]:
    """tokenizer.json. Raises ValueError, with the reason, if it cannot be exact."""
    _refuse_inexact(model)
    symbols = model.texts(Kind.USER_DEFINED)
    decoders = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if model.remove_extra_whitespace:
        decoders.append(replace_matches(r"\A +", ""))
    elif model.dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": id, **token} for id, token in _special_tokens(model).items()],
        "normalizer": {"type": "Sequence", "normalizers": normalizer_steps(model)},
        "pre_tokenizer": pre_tokenizer(model) if symbols else None,
        "post_processor": _post_processor(model),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": model.texts(Kind.UNKNOWN)[0],
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": True,
            "byte_fallback": model.byte_fallback,
            "ignore_merges": bool(symbols),
            "vocab": {piece.text: id for id, piece in enumerate(model.pieces)},
            "merges": _merges(model),
        },
    }


def config_document(model: SpmModel) -> dict[str, Any]:
    """tokenizer_config.json, less `model_max_length`, which is the model's to say."""
    ids = {"bos_token": model.bos, "eos_token": model.eos, "pad_token": model.pad}
    return {
        "tokenizer_class": TOKENIZER_CLASS,
        **{role: model.pieces[id].text for role, id in ids.items() if id is not None},
        "unk_token": model.texts(Kind.UNKNOWN)[0],
        "add_bos_token": model.bos is not None,
        "add_eos_token": False,
        **({} if model.dummy_prefix else {"add_prefix_space": False}),
        "legacy": True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "added_tokens_decoder": {str(id): token for id, token in _special_tokens(model).items()},
    }
