"""The settings that a user can give, under their names in config.json, and their valid values."""

from __future__ import annotations

import difflib
import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from streamconv.llama.tensors import CAUSAL_LM, HEADS, REWARD_MODEL

_LARGEST_COUNT = 2**31 - 1
_LARGEST_FLOAT32 = 3.4e38


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, str)):
        raise ValueError("a number")
    try:
        return float(value)
    except (ValueError, OverflowError):
        raise ValueError("a number") from None


def _positive(value: Any) -> float:
    if not 0 < _number(value) < _LARGEST_FLOAT32:
        raise ValueError("a positive, finite number")
    return _number(value)


def _count(value: Any, least: int = 1) -> int:
    number = _number(value)
    if not (least <= number <= _LARGEST_COUNT and number.is_integer()):
        raise ValueError(f"a whole number from {least} to {_LARGEST_COUNT}")
    return int(number)


def _flag(value: Any) -> bool:
    word = str(value).strip().lower() if isinstance(value, (int, str)) else None
    if word not in ("true", "1", "yes", "false", "0", "no"):
        raise ValueError("true or false")
    return word in ("true", "1", "yes")


def _token(value: Any) -> int | None:
    return None if value is None else _count(value, least=0)


def _tokens(value: Any) -> int | list[int] | None:
    return [_count(item, least=0) for item in value] if value and isinstance(value, list) else _token(value)


def _padding_token(value: Any) -> int | None:
    return None if value in (-1, "-1") else _token(value)  # Early LLaMA configs wrote -1 for "none".


def _architectures(value: Any) -> list[str]:
    name = value[0] if isinstance(value, list) and len(value) == 1 else value
    for known in HEADS:
        if isinstance(name, str) and name.lower() == known.lower():
            return [known]
    raise ValueError(f"{CAUSAL_LM} or {REWARD_MODEL}")


_SCALING_FIELDS: dict[str, dict[str, Callable[[Any], Any]]] = {
    "linear": {"factor": _positive},
    "dynamic": {"factor": _positive},
    "llama3": {
        "factor": _positive,
        "low_freq_factor": _positive,
        "high_freq_factor": _positive,
        "original_max_position_embeddings": _count,
    },
}


def _rope_scaling(value: Any) -> dict[str, Any] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ValueError("null or a JSON object")
    fields = dict(value)
    kind = fields.pop("rope_type", fields.pop("type", "default"))
    if kind == "default" and not fields:
        return None
    if not isinstance(kind, str) or kind not in _SCALING_FIELDS:
        raise ValueError(f"of a rope_type among {', '.join(_SCALING_FIELDS)}")
    if set(fields) != set(_SCALING_FIELDS[kind]):
        raise ValueError(f"an object with exactly rope_type, {', '.join(_SCALING_FIELDS[kind])}")
    checked = {name: check(fields[name]) for name, check in _SCALING_FIELDS[kind].items()}
    if kind == "llama3" and checked["high_freq_factor"] <= checked["low_freq_factor"]:
        raise ValueError("an object whose high_freq_factor is above its low_freq_factor")
    # Releases of transformers that predate llama3 scaling know only the key "type".
    return {"rope_type" if kind == "llama3" else "type": kind, **checked}


def _only(supported: object) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        is_scalar = isinstance(value, (int, str, type(None)))
        if not is_scalar or str(value).strip().lower() != str(supported).lower():
            raise ValueError(f"{json.dumps(supported)}, as in every LLaMA")
        return supported

    return check


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "architectures": _architectures,
    "vocab_size": _count,
    "hidden_size": _count,
    "intermediate_size": _count,
    "num_hidden_layers": _count,
    "num_attention_heads": _count,
    "num_key_value_heads": _count,
    "head_dim": _count,
    "max_position_embeddings": _count,
    "rms_norm_eps": _positive,
    "rope_theta": _positive,
    "rope_scaling": _rope_scaling,
    "tie_word_embeddings": _flag,
    "bos_token_id": _token,
    "eos_token_id": _tokens,
    "pad_token_id": _padding_token,
    "model_type": _only("llama"),
    "hidden_act": _only("silu"),
    "attention_bias": _only(False),
    "mlp_bias": _only(False),
    "rope_interleaved": _only(False),
    "sliding_window": _only(None),
}
# In these, null asks for the usual value.
_NULL_MEANS_UNSET = ("architectures", "num_key_value_heads", "head_dim")

# Published configs carry these, and none changes what the weights compute.
_IRRELEVANT = frozenset(
    """_name_or_path _attn_implementation_autoset attention_dropout dtype id2label initializer_range
    is_llama_config label2id num_labels pretraining_tp problem_type torch_dtype transformers.js_config
    transformers_version unsloth_version use_cache""".split()  # noqa: SIM905
)


def check_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Raises ValueError, naming the key, for an unknown key or a bad value."""
    checked: dict[str, Any] = {}
    for typed_key, value in given.items():
        key = typed_key.strip().lower()
        if key not in _CHECKS:
            raise ValueError(f"unknown setting {typed_key[:80]!r}; {_suggestion(key)}")
        if value is None and key in _NULL_MEANS_UNSET:
            continue
        try:
            accepted = _CHECKS[key](value)
        except ValueError as requirement:
            raise ValueError(f"{key} is {reprlib.repr(value)}, but must be {requirement}") from None
        if checked.setdefault(key, accepted) != accepted:
            raise ValueError(f"{key} is given twice, with different values")
    return checked


def _suggestion(key: str) -> str:
    if key in ("dtype", "torch_dtype"):
        return "use --dtype"
    close = difflib.get_close_matches(key[:80], _CHECKS, n=1)
    return f"did you mean {close[0]}?" if close else f"the settings are {', '.join(_CHECKS)}"


def check_config_file(document: Mapping[str, Any], ignore_unknown: bool = False) -> dict[str, Any]:
    """The settings in a config.json from transformers 4 or 5."""
    given = {key: value for key, value in document.items() if key.strip().lower() not in _IRRELEVANT}
    if ignore_unknown:
        given = {key: value for key, value in given.items() if key in (*_CHECKS, "rope_parameters")}
    rope = given.pop("rope_parameters", None)
    checked = check_settings(given)
    if rope is not None:
        if not isinstance(rope, dict):
            raise ValueError("rope_parameters must be a JSON object")
        scaling = dict(rope)
        theta = {"rope_theta": scaling.pop("rope_theta")} if "rope_theta" in scaling else {}
        for key, value in check_settings({**theta, "rope_scaling": scaling}).items():
            if checked.get(key) not in (None, value):
                raise ValueError(f"{key} and rope_parameters disagree")
            checked[key] = value
    return checked
