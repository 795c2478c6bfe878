"""Models that EasyLM and its forks also save, and that would load as a broken LLaMA."""

from __future__ import annotations

import re
from collections.abc import Collection

from streamconv.errors import InputError

GEMMA_VOCAB = 256_000

_TELLTALE_NAMES = (
    (r"(?i)lora", "a LoRA adapter, to be merged into its base first"),
    (r"vision|/vte/|image", "a vision model"),
    (r"^roberta/", "RoBERTa"),
    (r"(^|/)decoder/(layers|embed_)", "OPT"),
    (r"/mlp/fc_in/|/attn/q_proj/", "GPT-J"),
    (r"^model/(layers|embed_tokens)/", "Gemma, or another with the Flax names of transformers"),
)
_SPELLINGS = {"gptj": "GPT-J", "opt": "OPT", "roberta": "RoBERTa", "olmo": "OLMo", "gemma": "Gemma"}


def unsupported(family: str, evidence: str) -> InputError:
    return InputError(f"this seems to be {family}: {evidence}. streamconv converts only LLaMA 1 to 3")


def family_called(model_type: str) -> str:
    return _SPELLINGS.get(model_type.lower(), model_type[:80])


def refuse_foreign_names(names: Collection[str]) -> None:
    for pattern, family in _TELLTALE_NAMES:
        for name in names:
            if re.search(pattern, name):
                raise unsupported(family, f"it has the weight {name}")
    # A LLaMA that is cut short shows a norm before its second layer.
    has_norms = any(re.search(r"norm/|ln_f/", name) for name in names)
    if "transformer/h/1/feed_forward/w3/kernel" in names and not has_norms:
        raise unsupported("OLMo", "it has LLaMA's matrices but no norm weights")
