"""What tokenizer_config.json and its older companions say, read as transformers reads them.

These functions raise LookupError, TypeError or AttributeError where a value has the wrong form.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from streamconv.tokenizer.folder import (
    ADDED_TOKENS,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    TokenizerFolder,
    UnsupportedTokenizerError,
)
from streamconv.tokenizer.vocabulary import Vocabulary

TokenizerConfig = dict[str, Any]
AddedTokens = dict[int, dict[str, Any]]  # By id. Each has its "content", and flags such as "special".

# In the order in which transformers gives ids to those that the vocabulary lacks.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# For a config that leaves these roles to its class.
_USUAL_TOKENS = {
    "bos_token": ("<|begin_of_text|>", "<bos>", "<s>", "<|endoftext|>"),
    "eos_token": ("<|end_of_text|>", "<eos>", "</s>", "<|endoftext|>"),
    "unk_token": ("<unk>",),
}

OLMO_CLASSES = ("OLMoTokenizer", "OLMoTokenizerFast")

_LISTED, _EXTRA = "additional_special_tokens", "extra_special_tokens"
# With these keys, transformers 4 would pass over the tokenizer.json in the folder.
_OTHER_FILE_KEYS = ("tokenizer_file", "from_slow")


def text_of(token: Any) -> str | None:
    """A config gives a token as its text, or as an object with flags."""
    text = token["content"] if isinstance(token, dict) else token
    if text is not None and not isinstance(text, str):
        raise TypeError
    return text


def stated_config(found: TokenizerFolder) -> TokenizerConfig:
    config, special_tokens = found.document(TOKENIZER_CONFIG), found.document(SPECIAL_TOKENS_MAP)
    # OLMo's tokenizer names code of its own too, but that code adds nothing to the generic class.
    needs_own_code = config.get("auto_map") and config.get("tokenizer_class") not in OLMO_CLASSES
    if needs_own_code or config.get("fast_tokenizer_files"):
        raise UnsupportedTokenizerError(
            f"the tokenizer {found.name} depends on code or files that streamconv cannot check or copy: its "
            f"{TOKENIZER_CONFIG} has auto_map or fast_tokenizer_files. If the tokenizer works without that "
            "key, remove it. Otherwise convert without a tokenizer, and copy its files yourself"
        )
    length = config.get("model_max_length")
    if length is not None and not (isinstance(length, (int, float)) and length > 0):
        raise ValueError("its model_max_length must be a positive number, without quotes")
    # transformers reads the map of special tokens only if the config does not list the added tokens.
    if "added_tokens_decoder" in config:
        return config
    listed = [*(config.get(_LISTED) or ()), *map(_as_in_config, special_tokens.get(_LISTED) or ())]
    named = {key: token if key == _EXTRA else _as_in_config(token) for key, token in special_tokens.items()}
    return config | named | ({_LISTED: listed} if listed else {})


def _as_in_config(token: Any) -> Any:
    """A token with flags, from the map of special tokens."""
    return token | {"special": True, "__type": "AddedToken"} if isinstance(token, dict) else token


def without_blank_roles(config: TokenizerConfig) -> TokenizerConfig:
    """EasyLM's own script writes "" for BOS, EOS and the unknown token."""
    return {key: value for key, value in config.items() if key not in ROLES or text_of(value) != ""}


def for_transformers_4(config: TokenizerConfig) -> TokenizerConfig:
    """extra_special_tokens is a list in 5, an object in 4.57 and unknown to 4.41. All read its older key."""
    config = {key: value for key, value in config.items() if key not in _OTHER_FILE_KEYS}
    older = config.get(_LISTED) or ()
    if isinstance(config.get(_EXTRA), list):
        unlisted = config.pop(_EXTRA)
    else:
        listed = set(map(text_of, (*config.get("added_tokens_decoder", {}).values(), *older)))
        unlisted = [token for token in (config.get(_EXTRA) or {}).values() if text_of(token) not in listed]
    return also_special(config, unlisted)


def also_special(config: TokenizerConfig, tokens: Collection[Any]) -> TokenizerConfig:
    return config | {_LISTED: [*(config.get(_LISTED) or ()), *tokens]} if tokens else config


def stated_added_tokens(found: TokenizerFolder, config: TokenizerConfig) -> AddedTokens:
    if "added_tokens_decoder" in config:
        added = {int(id): dict(token) for id, token in config["added_tokens_decoder"].items()}
    else:
        added = {id: {"content": text} for text, id in found.document(ADDED_TOKENS).items()}
    if not all(type(id) is int and id >= 0 and text_of(token) for id, token in added.items()):
        raise TypeError
    return dict(sorted(added.items()))


def ids_of(added: AddedTokens) -> dict[str, int]:
    return {token["content"]: id for id, token in added.items()}


def named_tokens(config: TokenizerConfig) -> list[dict[str, Any]]:
    """Every token that the config calls special in some release, such as image_token in transformers 5."""
    extra = config.get(_EXTRA) or []
    # Code Llama's class splits a text at its fill_token, and never gives an id for it.
    others = (token for key, token in config.items() if key.endswith("_token") and key != "fill_token")
    tokens = [
        *(config.get(role) for role in ROLES),
        *(config.get(_LISTED) or ()),
        *(extra.values() if isinstance(extra, dict) else extra),
        *(token for token in others if isinstance(token, (str, dict))),
    ]
    return [{"content": text, "special": True} for text in map(text_of, tokens) if text]


def usual_roles(known: Collection[str]) -> dict[str, str]:
    present = {role: [text for text in texts if text in known] for role, texts in _USUAL_TOKENS.items()}
    return {role: texts[0] for role, texts in present.items() if texts}


def with_tokens(added: AddedTokens, tokens: Iterable[dict[str, Any]], vocabulary: Vocabulary) -> AddedTokens:
    """Add tokens as transformers does: a new one gets the next id, whichever id a file states for it."""
    added, known = dict(added), vocabulary.ids | ids_of(added)
    next_id = max(vocabulary.count, max(added, default=0) + 1)
    for token in tokens:
        text = text_of(token)
        if not text:
            raise TypeError
        if text not in known:
            known[text], next_id = next_id, next_id + 1
        added[known[text]] = added.get(known[text], {}) | token
    return added


def with_named_tokens(added: AddedTokens, config: TokenizerConfig, vocabulary: Vocabulary) -> AddedTokens:
    """Mark the tokens that the config names as special, and append any that are new."""
    for role in ("bos_token", "eos_token"):
        text = text_of(config.get(role))
        if text and text not in vocabulary.ids | ids_of(added):
            raise ValueError(f"its vocabulary lacks {text[:80]!r}, which it names as BOS or EOS")
    return with_tokens(added, named_tokens(config), vocabulary)


def padding_options(outline: dict[str, Any]) -> TokenizerConfig:
    """What transformers takes from the padding step of a tokenizer.json, unless the config says otherwise."""
    step = outline.get("padding")
    return {"pad_token": step["pad_token"], "padding_side": step["direction"].lower()} if step else {}


def post_processor(config: TokenizerConfig, ids: Mapping[str, int]) -> dict[str, Any]:
    """The step of a tokenizer.json that does what the config's add_bos_token and add_eos_token ask for."""
    bos = text_of(config.get("bos_token")) if config.get("add_bos_token", True) else None
    eos = text_of(config.get("eos_token")) if config.get("add_eos_token", False) else None

    def sequence(name: str, type_id: int) -> list[dict[str, Any]]:
        before = [{"SpecialToken": {"id": bos, "type_id": type_id}}] if bos else []
        after = [{"SpecialToken": {"id": eos, "type_id": type_id}}] if eos else []
        return [*before, {"Sequence": {"id": name, "type_id": type_id}}, *after]

    return {
        "type": "TemplateProcessing",
        "single": sequence("A", 0),
        "pair": sequence("A", 0) + sequence("B", 1),
        "special_tokens": {
            text: {"id": text, "ids": [ids[text]], "tokens": [text]} for text in (bos, eos) if text
        },
    }
