"""What a tokenizer's class in transformers adds to its files.

A class may name special tokens that the config does not, and LLaMA's class builds its own steps. Where we
replace a class, all that must be written into the files, or the tokenizer would behave differently.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from streamconv.tokenizer.config import OLMO_CLASSES, TokenizerConfig, for_transformers_4, usual_roles
from streamconv.tokenizer.folder import TokenizerFolder
from streamconv.tokenizer.normalizer import SPACE, decoder
from streamconv.tokenizer.patterns import replace

# The class that uses tokenizer.json just as it is, in transformers 4 and 5.
GENERIC = "PreTrainedTokenizerFast"
GENERIC_OPTIONS = {
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}
LLAMA, GPT2 = "LlamaTokenizer", "GPT2Tokenizer"
_CODE_LLAMA, _GEMMA, _NEOX = "CodeLlamaTokenizer", "GemmaTokenizer", "GPTNeoXTokenizer"
# These add nothing of their own to the ids of a sentencepiece model.
OF_SENTENCEPIECE = (GENERIC, LLAMA, _CODE_LLAMA, _GEMMA)

# Names that transformers 4 cannot load: those of the earliest folders, of OLMo's package and of release 5.
OTHER_NAMES = {
    "LLaMATokenizer": LLAMA,
    **dict.fromkeys((*OLMO_CLASSES, "TokenizersBackend", "PreTrainedTokenizer"), GENERIC),
}
_OF_MODEL_TYPE = {"llama": LLAMA, "mistral": LLAMA, "gemma": _GEMMA, "gptj": GPT2, "olmo": _NEOX}

_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GPT2_TOKENS = dict.fromkeys(_LLAMA_TOKENS, "<|endoftext|>")
_INFILLING = {"prefix_token": "PRE", "middle_token": "MID", "suffix_token": "SUF", "eot_token": "EOT"}
# The classes that we know, with the tokens that each names in some release unless the config names others.
DEFAULT_TOKENS: dict[str | None, dict[str, str]] = {
    GENERIC: {},
    LLAMA: _LLAMA_TOKENS,
    _CODE_LLAMA: _LLAMA_TOKENS | {role: f"{SPACE}<{name}>" for role, name in _INFILLING.items()},
    _GEMMA: {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    GPT2: _GPT2_TOKENS,
    _NEOX: _GPT2_TOKENS | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}


def class_of(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str | None:
    """The class that transformers would choose, under the name that this module has for it."""
    stated = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if not stated:
        return _OF_MODEL_TYPE.get(model_config.get("model_type", ""))
    return GENERIC if stated == GENERIC else OTHER_NAMES.get(stated, str(stated.removesuffix("Fast")))


def with_default_tokens(config: TokenizerConfig) -> TokenizerConfig:
    return DEFAULT_TOKENS.get(class_of(config, {}), {}) | config


def config_under(
    name: str | None, config: TokenizerConfig, ids: dict[str, int], found: TokenizerFolder
) -> TokenizerConfig:
    """Replace a class that some release cannot load, or loads wrongly, and write out what it implied."""
    defaults = {role: text for role, text in DEFAULT_TOKENS.get(name, {}).items() if role not in config}
    lacking = {role: text for role, text in defaults.items() if text not in ids}
    # The class would add each as a new token, which was never trained and may have no row.
    usual = usual_roles(ids)
    config = for_transformers_4(config) | {role: usual.get(role) for role in lacking}
    found.notes += [
        f"the tokenizer lacks {text}, which {name} would add. Its {role} is now {config[role] or 'unset'}"
        for role, text in lacking.items()
    ]
    if name is None:
        defaults = usual
    elif name == LLAMA:
        found.notes.append(
            f"the tokenizer's class is now {GENERIC}, under which transformers 4 and 5 give the same ids. "
            f"Under {name} they may differ, as for a text that starts with a space"
        )
    elif config.get("tokenizer_class") not in OTHER_NAMES:
        if name not in DEFAULT_TOKENS:
            found.notes.append(
                f"streamconv does not know the tokenizer's class, {name[:80]}. It has not checked the tokens "
                "that this class adds by itself, or that transformers 4.41 loads it"
            )
        return config | {"tokenizer_class": config.get("tokenizer_class") or name}
    kept = {key: value for key, value in config.items() if key != "auto_map"}
    return {**defaults, **GENERIC_OPTIONS, **kept, "tokenizer_class": GENERIC}


def llama_prefix_steps(config: Mapping[str, Any], outline: Mapping[str, Any]) -> dict[str, Any]:
    """The steps with which LLaMA's class replaces those of a tokenizer.json, given add_prefix_space."""
    has_prefix, legacy = config.get("add_prefix_space"), config.get("legacy")
    if has_prefix is None or SPACE not in str(outline.get("decoder")):  # DeepSeek's has bytes, not pieces.
        return {}
    steps = {"normalizer": None, "pre_tokenizer": None, "decoder": decoder(has_prefix)}
    # Unless legacy is false, release 4 builds a normalizer and 5 a pre-tokenizer. Then the file decides.
    if legacy is not False and not outline.get("pre_tokenizer"):
        prefix = [{"type": "Prepend", "prepend": SPACE}] if has_prefix else []
        return steps | {"normalizer": {"type": "Sequence", "normalizers": [*prefix, replace(" ", SPACE)]}}
    scheme = ("always" if legacy else "first") if has_prefix else "never"
    splitter = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    return steps | {"pre_tokenizer": splitter}
