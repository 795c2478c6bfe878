"""What metadata.pkl says about a model, in the dialects of EasyLM 2023, EasyLM 2024, Tulu and LWM."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from streamconv.errors import InputError, safe_text
from streamconv.llama.families import family_called, unsupported
from streamconv.llama.presets import LLAMA31
from streamconv.llama.settings import check_settings

# Upstream's 2024 model trains with this whatever its config says; the 2023 model has no other.
EASYLM_THETA = 10_000.0

# The fields of EasyLM's config that describe the model. transformers has the same names for them.
MODEL_FIELDS = (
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
_SAME_NAME = (*MODEL_FIELDS, "rope_scaling", "hidden_act")
_RENAMED = {"max_sequence_length": "max_position_embeddings", "theta": "rope_theta"}
_CLASS_DEFAULT_BOS_EOS = (0, 1)


@dataclass(frozen=True)
class Metadata:
    name: str
    step: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    rope_layout: str | None = None
    stack_axis: object = None
    theta_in_doubt: bool = False


def interpret_metadata(document: object, name: str) -> Metadata:
    """Only `llama_config` is trusted: in 2023, `flags` and `variant` held 7B's defaults."""
    name = safe_text(name)  # It is reported as the origin of settings, and may be a signed URL.
    if document is None:
        return Metadata(name)
    if not isinstance(document, dict):
        raise InputError(f"{name} is not EasyLM's metadata; pass --no-metadata to ignore it")
    step = document["step"] if isinstance(document.get("step"), int) else None
    if "llama_config" not in document:
        for key in document:
            if key.endswith("_config"):
                raise _other_family(key.removesuffix("_config"), f"{name} has {key[:80]}")
        return Metadata(name, step)
    config = document["llama_config"]
    if not isinstance(config, dict):
        raise InputError(f"{name} has a llama_config that cannot be read; pass --no-metadata to ignore it")
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type.lower() not in ("", "llama"):
        raise _other_family(model_type, f"{name} has the model_type {model_type[:80]}")

    given: dict[str, Any] = {"rope_theta": EASYLM_THETA, "rope_scaling": None}
    given |= {ours: config[theirs] for theirs, ours in _RENAMED.items() if config.get(theirs) is not None}
    given |= {key: config[key] for key in _SAME_NAME if config.get(key) is not None}
    if config.get("use_scaled_rope"):
        given |= LLAMA31
    is_2024 = "base_model" in config
    if not is_2024 and "tie_word_embeddings" in config:  # In 2024 it says True for untied models.
        given["tie_word_embeddings"] = config["tie_word_embeddings"]
    if (config.get("bos_token_id"), config.get("eos_token_id")) != _CLASS_DEFAULT_BOS_EOS:
        given |= {key: config[key] for key in ("bos_token_id", "eos_token_id") if config.get(key) is not None}
    try:
        settings = check_settings(given)
    except ValueError as error:
        raise InputError(f"{name}: {error}. Pass --no-metadata to ignore the file") from None
    return Metadata(
        name,
        step,
        settings,
        rope_layout="half" if config.get("use_hf_rotary_emb") else "interleaved",
        stack_axis=config.get("param_scan_axis"),
        theta_in_doubt=is_2024 and settings["rope_theta"] != EASYLM_THETA,
    )


def _other_family(model_type: str, evidence: str) -> InputError:
    return unsupported(family_called(model_type), f"{evidence} (if it is another run's, pass --no-metadata)")
