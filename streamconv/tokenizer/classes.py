"""What a tokenizer's class in transformers adds to its files.

A class may name special tokens that the config does not, and LLaMA's class does more:

- Release 4 uses tokenizer.json as it is, but for BOS and EOS. Release 5 replaces its steps, and so drops
  NFKC, for example. We name the generic class instead, under which both keep them.
- If the config has add_prefix_space, release 4 builds everything anew from tokenizer.model. With that file,
  the folder is copied. Without it only 5 loads the folder, and the generic class gets the steps that 5 uses.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from streamconv.tokenizer.config import (
    OLMO_CLASSES,
    TokenizerConfig,
    for_transformers_4,
    post_processor,
    usual_roles,
)
from streamconv.tokenizer.folder import SPM_MODEL, TokenizerFolder
from streamconv.tokenizer.normalizer import SPACE, decoder
from streamconv.tokenizer.spm_model import is_tiktoken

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


def with_default_tokens(config: TokenizerConfig, model_config: Mapping[str, Any]) -> TokenizerConfig:
    return DEFAULT_TOKENS.get(class_of(config, model_config), {}) | config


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
    elif name == LLAMA and not is_rebuilt_by_both(config, found):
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


def _names_llamas_class(config: TokenizerConfig, found: TokenizerFolder) -> bool:
    """Where only the model's type implies it, release 5 takes the generic class."""
    stated = config.get("tokenizer_class") or found.model_config.get("tokenizer_class")
    return stated in (LLAMA, f"{LLAMA}Fast")


def is_rebuilt_by_both(config: TokenizerConfig, found: TokenizerFolder) -> bool:
    has_prefix = config.get("add_prefix_space")
    if has_prefix is None or (found.for_trainers and not has_prefix):  # 4.41 would add the prefix regardless.
        return False
    has_model = SPM_MODEL in found.contents and not is_tiktoken(found.contents[SPM_MODEL])
    return has_model and _names_llamas_class(config, found)


def llama_steps(
    config: TokenizerConfig, outline: dict[str, Any], ids: dict[str, int], found: TokenizerFolder
) -> dict[str, Any]:
    """What must change in a tokenizer.json when the generic class takes the place of LLaMA's."""
    has_prefix = config.get("add_prefix_space")
    if has_prefix is None:
        is_stated = "add_bos_token" in config or "add_eos_token" in config
        return {"post_processor": post_processor(config, ids)} if is_stated else {}
    # Release 5 takes the generic class for a Mistral too, and for a vocabulary of bytes, such as DeepSeek's.
    is_of_bytes = "'ByteLevel'" in str([outline.get("pre_tokenizer"), outline.get("decoder")])
    if (
        is_of_bytes
        or found.model_config.get("model_type") == "mistral"
        or not _names_llamas_class(config, found)
    ):
        return {}
    scheme = ("always" if config.get("legacy") else "first") if has_prefix else "never"
    return {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": SPACE,
            "prepend_scheme": scheme,
            "split": False,
        },
        "decoder": decoder(has_prefix),
        "model": outline["model"]
        | {"unk_token": None, "fuse_unk": True, "byte_fallback": True, "ignore_merges": False},
    }
