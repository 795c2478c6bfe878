"""What tokenizer_config.json and its older companions say, read as transformers reads them.

These functions raise LookupError, TypeError or AttributeError where a value has the wrong form.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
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
USUAL_TOKENS = {
    "bos_token": ("<|begin_of_text|>", "<bos>", "<s>", "<|endoftext|>"),
    "eos_token": ("<|end_of_text|>", "<eos>", "</s>", "<|endoftext|>"),
    "unk_token": ("<unk>",),
}

# The class that uses tokenizer.json just as it is, in transformers 4 and 5.
GENERIC_CLASS = "PreTrainedTokenizerFast"
GENERIC_OPTIONS = {
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}
# transformers 5 rebuilds LlamaTokenizer from the vocabulary alone, and ignores the rest of tokenizer.json.
# The earliest folders spell it LLaMATokenizer, which no release knows.
LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast", "LLaMATokenizer")
# Other names for the generic class: that of transformers 5, and those of OLMo's own package.
_OLMO_CLASSES = ("OLMoTokenizer", "OLMoTokenizerFast")
GENERIC_ALIASES = ("TokenizersBackend", *_OLMO_CLASSES)


def text_of(token: Any) -> str | None:
    """A config gives a token as its text, or as an object with flags."""
    text = token["content"] if isinstance(token, dict) else token
    if text is not None and not isinstance(text, str):
        raise TypeError
    return text


def stated_config(found: TokenizerFolder) -> TokenizerConfig:
    config, special_tokens = found.document(TOKENIZER_CONFIG), found.document(SPECIAL_TOKENS_MAP)
    # OLMo's tokenizer names code of its own too, but that code adds nothing to the generic class.
    needs_own_code = config.get("auto_map") and config.get("tokenizer_class") not in _OLMO_CLASSES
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
    return with_roles_as_text(config | special_tokens)


def with_roles_as_text(config: TokenizerConfig) -> TokenizerConfig:
    return config | {role: text_of(config[role]) for role in ROLES if role in config}


def without_blank_roles(config: TokenizerConfig) -> TokenizerConfig:
    """EasyLM's own script writes "" for BOS, EOS and the unknown token."""
    return {key: value for key, value in config.items() if key not in ROLES or text_of(value) != ""}


def for_transformers_4(config: TokenizerConfig) -> TokenizerConfig:
    """transformers 5 saves a list where 4 expects an object. Both read the list under its older key."""
    extra = config.get("extra_special_tokens")
    if not isinstance(extra, list):
        return config
    others = {key: value for key, value in config.items() if key != "extra_special_tokens"}
    return others | {"additional_special_tokens": [*(config.get("additional_special_tokens") or ()), *extra]}


def stated_added_tokens(found: TokenizerFolder, config: TokenizerConfig) -> AddedTokens:
    if "added_tokens_decoder" in config:
        return checked({int(id): dict(token) for id, token in config["added_tokens_decoder"].items()})
    return checked({id: {"content": text} for text, id in found.document(ADDED_TOKENS).items()})


def checked(added: AddedTokens) -> AddedTokens:
    if not all(type(id) is int and id >= 0 and text_of(token) for id, token in added.items()):
        raise TypeError
    return added


def ids_of(added: AddedTokens) -> dict[str, int]:
    return {token["content"]: id for id, token in added.items()}


def named_tokens(config: TokenizerConfig) -> list[str]:
    """Every token that the config calls special."""
    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    tokens = [*(config.get(role) for role in ROLES), *(extra.values() if isinstance(extra, dict) else extra)]
    return [text for text in map(text_of, tokens) if text]


def usual_roles(known: Collection[str]) -> dict[str, str]:
    present = {role: [text for text in texts if text in known] for role, texts in USUAL_TOKENS.items()}
    return {role: texts[0] for role, texts in present.items() if texts}


def with_named_tokens(added: AddedTokens, config: TokenizerConfig, vocabulary: Vocabulary) -> AddedTokens:
    """Mark the tokens that the config names as special, and append any that are new, as transformers does."""
    added, known = dict(added), vocabulary.ids | ids_of(added)
    next_id = max(vocabulary.size, max(added, default=0) + 1)
    for text in named_tokens(config):
        if text not in known:
            if text in (text_of(config.get("bos_token")), text_of(config.get("eos_token"))):
                raise ValueError(f"its vocabulary lacks {text[:80]!r}, which it names as BOS or EOS")
            known[text], next_id = next_id, next_id + 1
        added[known[text]] = {**added.get(known[text], {}), "content": text, "special": True}
    return added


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
