"""The scripts that train a LLaMA."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from streamconv.families import values
from streamconv.families.rules import SCORE_HEAD
from streamconv.families.train_script import LOAD_CHECKPOINT, TrainScript, Values, keys_named_alike

EASYLM_THETA = 10_000.0
LLAMA31_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LLAMA31 = {"max_position_embeddings": 131_072, "rope_scaling": LLAMA31_SCALING}
# The fields of upstream's 2024 config that describe the model. transformers has the same names for them.
UPSTREAM_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "rms_norm_eps",
    "max_position_embeddings",
    "rope_theta",
)
PLAIN_ROPE = {"rope_theta": EASYLM_THETA, "rope_scaling": None, "rope_layout": "interleaved"}

_LOAD_CONFIG = "--load_llama_config=json::{config}"


def tulu_rope(config: Values, flags: Collection[str] = ()) -> Values:
    """The settings that Tulu's rotary keys stand for."""
    # Tulu gained these keys one by one. It has a flag for each key that it knows, and ignores the others.
    known = {
        key: config[key]
        for key in ("rope_theta", "use_hf_rotary_emb", "use_scaled_rope")
        if config.get(key) is not None and ("num_epochs" not in flags or f"llama.{key}" in flags)
    }
    settings: dict[str, Any] = {"rope_theta": known["rope_theta"]} if "rope_theta" in known else {}
    if "use_hf_rotary_emb" in known:
        settings["rope_layout"] = "half" if known["use_hf_rotary_emb"] else "interleaved"
    if "use_scaled_rope" in known:
        # Its code for the half layout has no scaling, so that flag switches this one off.
        is_scaled = known["use_scaled_rope"] and not known.get("use_hf_rotary_emb")
        settings |= LLAMA31 if is_scaled else {"rope_scaling": None}
    return settings


def interpolation(config: Values, flags: Collection[str] = ()) -> Values:
    """The scaling that ringattention's pos_interpolation stands for."""
    kind, original = config.get("pos_interpolation"), config.get("orig_sequence_length")
    if kind is None:
        return {}
    if kind == "standard":
        return {"rope_scaling": None}
    if kind not in ("linear", "yarn") or original is None:
        raise ValueError("pos_interpolation must be standard, or linear or yarn with an orig_sequence_length")
    try:
        factor = values.count(config.get("max_sequence_length")) / values.count(original)
    except ValueError as rule:
        raise ValueError(f"max_sequence_length and orig_sequence_length must each be {rule}") from None
    of_yarn = {"original_max_position_embeddings": original} if kind == "yarn" else {}
    return {"rope_scaling": None if factor == 1 else {"rope_type": kind, "factor": factor, **of_yarn}}


EASYLM_2023 = TrainScript(
    name="EasyLM 2023",
    model_type="llama",
    reads=keys_named_alike(
        "rms_norm_eps", "tie_word_embeddings", max_position_embeddings="max_sequence_length"
    ),
    fixes=PLAIN_ROPE,
    has_unknown_forks=True,
    module="EasyLM.models.llama.llama_train",
    flags=(LOAD_CHECKPOINT, _LOAD_CONFIG),
    tokenizer_flag="--tokenizer.vocab_file",
    needs_sentencepiece=True,
)
EASYLM_2024 = TrainScript(
    name="EasyLM 2024",
    model_type="llama",
    # Its config has a rope_theta and a tie_word_embeddings, but its model reads neither.
    reads=keys_named_alike("num_key_value_heads", "rms_norm_eps", "max_position_embeddings"),
    fixes=PLAIN_ROPE,
    marks=("base_model",),
    has_unknown_forks=True,
    module="EasyLM.models.llama.llama_train",
    flags=(LOAD_CHECKPOINT, *(f"--llama.{name}={{{name}}}" for name in UPSTREAM_FIELDS)),
    tokenizer_flag="--tokenizer",
)
ANTRA_TESS = replace(
    EASYLM_2024,
    name="antra-tess's fork",
    reads={**EASYLM_2024.reads, "rope_theta": "rope_theta"},
    marks=("lora_rank",),
    has_unknown_forks=False,
    advice="For LoRA, run llama_lora_train with base_params:: in place of params::, and a --llama.lora_rank",
)
TULU = TrainScript(
    name="Tulu",
    model_type="llama",
    reads={**EASYLM_2023.reads, "num_key_value_heads": "num_key_value_heads"},
    fixes=PLAIN_ROPE,
    decode=tulu_rope,
    marks=("num_epochs", "use_hf_rotary_emb", "use_scaled_rope"),
    module="EasyLM.models.llama.llama_train",
    flags=(LOAD_CHECKPOINT, _LOAD_CONFIG, "--num_epochs=1", "--tokenizer_pad_token_id={padding}"),
    tokenizer_flag="--tokenizer",
    needs_tokenizer_json=True,
)
TULU_REWARD = replace(
    TULU,
    head=SCORE_HEAD,
    module="EasyLM.models.llama.llama_train_rm",
    flags=(*TULU.flags, "--load_from_causal_lm=False"),
    advice="For PPO, run llama_train_ppo with --load_checkpoint_reward={checkpoint} and "
    "--load_llama_config_reward=json::{config}. It also needs the same two flags ending in _policy, "
    "and --use_tpu=True on any hardware",
)
LWM = TrainScript(
    name="LWM",
    model_type="llama",
    reads={**EASYLM_2023.reads, "rope_theta": "theta"},
    fixes=PLAIN_ROPE,
    marks=("modality", "param_scan_axis"),
    module="lwm.train",
    # It stacks its layers unless told otherwise, and overwrites what the JSON says of that.
    flags=(LOAD_CHECKPOINT, _LOAD_CONFIG, "--update_llama_config=dict(scan_layers=False)"),
    tokenizer_flag="--tokenizer",
)
RINGATTENTION = TrainScript(
    name="ringattention",
    model_type="llama",
    reads=LWM.reads,
    fixes=PLAIN_ROPE,
    decode=interpolation,
    marks=("pos_interpolation", "llama.pos_interpolation"),
)

SCRIPTS = (ANTRA_TESS, EASYLM_2024, RINGATTENTION, LWM, TULU, TULU_REWARD, EASYLM_2023)
