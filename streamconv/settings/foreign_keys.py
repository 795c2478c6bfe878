"""Keys of a config.json that are no setting of its family, and yet would change what the model computes.

transformers acts on some of them in any model. The others belong to relatives of our families, whose
configs are sometimes passed off as LLaMA's. transformers ignores every other key.
tests/full/settings/test_config_keys.py holds this list against the keys that transformers reads.
"""

from __future__ import annotations

import reprlib
from typing import Any

from streamconv.families import Family
from streamconv.families.train_script import Values
from streamconv.families.values import holds_only
from streamconv.settings.checks import checks_of
from streamconv.settings.facts import CONTEXT

# Each key with the value that changes nothing. So does null.
HARMLESS_VALUES: dict[str, Any] = {
    "add_cross_attention": False,
    "alibi": False,
    "attention_bias": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "bias": False,
    "clip_qkv": None,
    "decoder": None,
    "default_rope_type": None,
    "default_theta": None,
    "dim_model_base": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "fusion_config": {},
    "generator": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "kv_sharing_modes": None,
    "logit_scale": 1,
    "logits_scaling": 1,
    "mlp_bias": False,
    "mtp_layer_types": None,
    "no_rope_layers": None,
    "num_experts": None,
    "num_kv_shared_layers": 0,
    "num_local_experts": None,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "pruned_heads": {},
    "qk_layernorm": False,
    "qkv_bias": False,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rope_ratio": 1,
    "rotary_pct": 1,
    "scale_depth": None,
    "scale_emb": 1,
    "text_config": None,
    "use_bidirectional_attention": False,
    "use_qk_norm": False,
}


def refuse_foreign_keys(family: Family, document: Values) -> None:
    """Raises ValueError, naming the key. No flag accepts these, as we know that they change the result."""
    known = checks_of(family)
    for key, value in document.items():
        if key in known or value is None:
            continue
        if key == "transformers_weights":
            raise ValueError(
                "transformers_weights makes transformers load another file than the usual ones. Remove the "
                "key, and keep only the weights that are meant, under their usual names"
            )
        if is_harmless(key, value, family, document) is False:
            raise ValueError(
                f"{key} is {reprlib.repr(value)}, which changes the computation in a way that {family.title} "
                "and its trainers cannot"
            )


def is_harmless(key: str, value: Any, family: Family, document: Values) -> bool | None:
    """None for a key that is not listed here."""
    if key == "sliding_window":
        return _is_window_idle(family, document)
    if key == "num_heads":
        return bool(value == document.get(family.config_name("num_attention_heads")))
    if key == "layer_types":
        if holds_only(value, "sliding_attention"):
            return "sliding_window" in family.specs() or _is_window_idle(family, document)
        return holds_only(value, "full_attention")
    return bool(value == HARMLESS_VALUES[key]) if key in HARMLESS_VALUES else None


def _is_window_idle(family: Family, document: Values) -> bool:
    window = document.get("sliding_window")
    context = document.get("max_sequence_length") or document.get(family.config_name(CONTEXT))
    is_off = document.get("use_sliding_window") is False or holds_only(
        document.get("layer_types"), "full_attention"
    )
    return is_off or (isinstance(window, int) and isinstance(context, int) and window >= context)
