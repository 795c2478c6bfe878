"""The keys of a config that are none of our settings. Each is carried over, known to be idle, or asked about.

transformers ignores a key that it does not know, so a model's own config.json keeps it. But a key of a
trainer may be a fork's own mathematics, and passing over it would give a model that loads and is worse.
"""

from __future__ import annotations

import difflib
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from streamconv.families import Family
from streamconv.families.train_script import Values
from streamconv.settings.checks import checks_of, every_setting_name
from streamconv.settings.facts import TOKEN_KEYS
from streamconv.settings.foreign_keys import is_harmless
from streamconv.settings.generation import GENERATION_KEYS
from streamconv.settings.questions import Question

# Trainers' own names for our settings.
TRAINERS_NAMES = (
    "max_sequence_length",
    "theta",
    "use_hf_rotary_emb",
    "use_scaled_rope",
    "pos_interpolation",
    "attention_dim",
    "hidden_activation",
    "rope_parameters",
    "layer_types",
)
_WRITTEN_ANEW = ("auto_map", "dtype", "torch_dtype", "transformers_version", "tokenizer_class", "streamconv")
# These only steer training, or say how the weights are stored, which the weights themselves show.
_OF_TRAINERS = re.compile(
    r"(remat|scan|flash|fcm)_.*|gradient_checkpointing.*|.*_chunk_size|use_flash_attention|enable_lora"
    r"|lora_(rank|alpha|attn|mlp|merge_weights)|mesh_dim|base_model|param_scan_axis|n_real_tokens|n_rep"
    r"|float32_logits|sample_mode|vision_vocab_size|tie_vision_embeddings|orig_sequence_length"
)
# What transformers' own classes add to a trainer's config. It does not change the logits.
_OF_TRANSFORMERS = re.compile(
    r"_.*|.*(dropout|pdrop)|initializer_range|use_cache|pretraining_tp|return_dict|id2label|label2id"
    r"|output_(attentions|hidden_states)|torchscript|use_bfloat16|tf_legacy_loss|chunk_size_feed_forward"
    r"|is_decoder|finetuning_task|prefix|sep_token_id|task_specific_params|problem_type|num_labels"
    r"|summary_.*|is_llama_config|transformers\.js_config|tie_encoder_decoder|model_type|architectures"
)
# Keys that change the mathematics, each with the values at which it does not.
_USUAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention_type": ("standard", "blockwise", "ring_standard", "ring_blockwise"),
    "causal": (True,),
    "lora_use_rslora": (False,),
    "rotary": (True,),
    "tied_embeddings": (False,),
    "use_biases": (False,),
    "use_hf_rotary_emb": (False,),
    "use_scaled_rope": (False,),
}
_MAY_BE_MATHEMATICS = (
    "streamconv does not use {}. A key may switch on other mathematics, which the converted model would "
    "lack. If it only steers training"
)


def carried_keys(config: Values) -> dict[str, Any]:
    """Those that go into the new config.json as they are. A key that starts with _ may hold a path."""
    used = {*every_setting_name(), *GENERATION_KEYS, *TRAINERS_NAMES, *_WRITTEN_ANEW}
    return {
        key: value
        for key, value in config.items()
        if key.strip().lower() not in used and not key.startswith("_") and not _OF_TRAINERS.fullmatch(key)
    }


def about_key(key: str, value: Any, file: str, worry: str = _MAY_BE_MATHEMATICS) -> Question:
    return Question(f"{key[:80]} = {reprlib.repr(value)} ({file})", worry, "ignore_key", key[:80])


def unread_trainer_keys(unread: Values, config: Values, family: Family, file: str) -> list[Question]:
    """`unread` is the part of a trainer's `config` that its reader has not used."""

    def is_idle(key: str, value: Any) -> bool:
        """False and 0 are values like any other: use_rope=False is no more harmless than use_alibi=True."""
        return bool(
            value in (None, "", "none", "None", [], {}, ())
            or key in (*GENERATION_KEYS, *_WRITTEN_ANEW)
            or _OF_TRAINERS.fullmatch(key)
            or _OF_TRANSFORMERS.fullmatch(key)
            or value in _USUAL_VALUES.get(key, ())
            or is_harmless(key, value, family, config)
        )

    return [
        about_key(key, value, file)._replace(found=(key, value))
        for key, value in unread.items()
        if not is_idle(key, value)
    ]


def suspicious_keys(config: Values, family: Family, file: str) -> Iterator[Question]:
    """Those of a config.json that would be wrong to carry over, and that may be wrong to leave out."""
    known = checks_of(family)
    for key, value in config.items():
        if key in known or key == "rope_parameters" or value is None:
            continue
        if key.startswith(("quantization", "compression")):
            worry = "{} says that the weights are quantized. If they are plain floats and the key is stale"
        elif key == "auto_map" and isinstance(value, dict) and any("AutoModel" in name for name in value):
            worry = f"{{}} names model code of its own. If the model is a plain {family.title} all the same"
        elif close := difflib.get_close_matches(key[:80], known.keys() - {*config, *TOKEN_KEYS}, 1, 0.9):
            worry = f"{{}} is no setting; did you mean {close[0]}? If not"
        else:
            continue
        yield about_key(key, value, file, worry)
