"""The keys of a config that are none of our settings. Each is carried over, known to be idle, or asked about.

transformers ignores a key that it does not know, so a model's own config.json keeps it. But a key of a
trainer may be a fork's own mathematics, and passing over it would give a model that loads and is worse.
"""

from __future__ import annotations

import re
import reprlib
from collections.abc import Collection, Sequence
from typing import Any

from streamconv.basics.errors import InputError
from streamconv.families.train_script import Values
from streamconv.settings.claims import Claim, every_setting_name
from streamconv.settings.foreign_keys import HARMLESS_VALUES
from streamconv.settings.generation import GENERATION_KEYS

# Trainers' names for our settings, and what we write anew.
_REPLACED = """
    max_sequence_length theta use_hf_rotary_emb use_scaled_rope pos_interpolation orig_sequence_length
    attention_dim n_rep hidden_activation rope_parameters layer_types auto_map dtype torch_dtype
    transformers_version tokenizer_class streamconv
"""
# These only steer training, or say how the weights are stored, which the weights themselves show.
_OF_TRAINERS = re.compile(
    r"(remat|scan|flash|fcm|lora)_.*|gradient_checkpointing.*|.*_chunk_size|use_flash_attention|enable_lora"
    r"|mesh_dim|base_model|param_scan_axis|n_real_tokens|float32_logits|attention_type|causal|sample_mode"
    r"|vision_vocab_size|tie_vision_embeddings"
)
# What transformers' own classes add to a trainer's config. It does not change the logits.
_OF_TRANSFORMERS = re.compile(
    r"_.*|.*(dropout|pdrop)|initializer_range|use_cache|pretraining_tp|return_dict|id2label|label2id"
    r"|output_(attentions|hidden_states)|torchscript|use_bfloat16|tf_legacy_loss|chunk_size_feed_forward"
    r"|is_decoder|finetuning_task|prefix|sep_token_id|task_specific_params|problem_type|num_labels"
    r"|summary_.*|rotary|is_llama_config|transformers\.js_config"
)


def carried_keys(config: Values) -> dict[str, Any]:
    """Those that go into the new config.json as they are. A key that starts with _ may hold a path."""
    used = {*every_setting_name(), *GENERATION_KEYS, *_REPLACED.split()}
    return {
        key: value
        for key, value in config.items()
        if key.strip().lower() not in used and not key.startswith("_") and not _OF_TRAINERS.fullmatch(key)
    }


def is_off(value: object) -> bool:
    return not value or str(value).lower() == "none"


def unknown_keys(config: Values) -> dict[str, Any]:
    """Those of a trainer's config that are switched on, and of which we know nothing."""
    return {
        key: value
        for key, value in carried_keys(config).items()
        if not (is_off(value) or _OF_TRANSFORMERS.fullmatch(key) or value == HARMLESS_VALUES.get(key))
    }


def unknown_in(claims: Sequence[Claim], brought_in: Sequence[Values]) -> dict[str, tuple[Any, str]]:
    """The value and the file of each unknown key, less those that a run took from a config of its base."""
    return {
        key: (value, claim.origin.label)
        for claim in claims
        for key, value in claim.unknown.items()
        if all(config.get(key) != value for config in brought_in)
    }


def refuse_unknown(unknown: dict[str, tuple[Any, str]], ignored: Collection[str]) -> None:
    asked = {key[:80]: found for key, found in unknown.items() if key.lower() not in ignored}
    if asked:
        told = ", ".join(f"{key} = {reprlib.repr(value)} ({file})" for key, (value, file) in asked.items())
        flags = " ".join(f"--ignore-key {key}" for key in asked)
        raise InputError(
            f"streamconv does not know {told}. A key may switch on other mathematics, which the converted "
            f"model would lack. If it only steers training, pass {flags}"
        )
