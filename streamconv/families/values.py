"""Checks of a setting's value, as people and programs spell it.

Each returns the value in its one proper form, or raises ValueError with what the value must be.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

Check = Callable[[Any], Any]

_LARGEST_COUNT = 2**31 - 1
_LARGEST_FLOAT32 = 3.4e38
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, str)):
        raise ValueError("a number")
    try:
        return float(value)
    except (ValueError, OverflowError):
        raise ValueError("a number") from None


def positive(value: Any) -> float:
    if not 0 < _number(value) < _LARGEST_FLOAT32:
        raise ValueError("a positive, finite number")
    return _number(value)


def share(value: Any) -> float:
    if not 0 <= _number(value) <= 1:
        raise ValueError("a number from 0 to 1")
    return _number(value)


def count(value: Any, least: int = 1) -> int:
    number = _number(value)
    if not (least <= number <= _LARGEST_COUNT and number.is_integer()):
        raise ValueError(f"a whole number from {least} to {_LARGEST_COUNT}")
    return int(number)


def flag(value: Any) -> bool:
    word = str(value).strip().lower() if isinstance(value, (int, str)) else None
    if word not in ("true", "1", "yes", "false", "0", "no"):
        raise ValueError("true or false")
    return word in ("true", "1", "yes")


def token(value: Any) -> int | None:
    return None if value is None else count(value, least=0)


def tokens(value: Any) -> int | list[int] | None:
    return [count(item, least=0) for item in value] if value and isinstance(value, list) else token(value)


def padding_token(value: Any) -> int | None:
    return None if value in (-1, "-1") else token(value)  # Early LLaMA configs wrote -1 for "none".


def _factors(value: Any) -> list[float]:
    if not isinstance(value, list):
        raise ValueError("an object whose short_factor and long_factor are lists")
    return [positive(factor) for factor in value]


_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# For each rope_type, the fields that it needs and those that it may have.
_SCALING_FIELDS = {
    "linear": (("factor",), ()),
    "dynamic": (("factor",), (_ORIGINAL_CONTEXT,)),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_CONTEXT), ()),
    "yarn": (
        ("factor",),
        (
            _ORIGINAL_CONTEXT,
            "attention_factor",
            "beta_fast",
            "beta_slow",
            "mscale",
            "mscale_all_dim",
            "truncate",
        ),
    ),
    "longrope": (("short_factor", "long_factor"), ("factor", _ORIGINAL_CONTEXT, "attention_factor")),
}
_SCALING_CHECKS: dict[str, Check] = {
    _ORIGINAL_CONTEXT: count,
    "truncate": flag,
    "mscale_all_dim": _number,
    "short_factor": _factors,
    "long_factor": _factors,
}


def rope_scaling(value: Any) -> dict[str, Any] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ValueError("null or a JSON object")
    # "finetuned" is only a note from some trainers.
    fields = {name: part for name, part in value.items() if name != "finetuned" and part is not None}
    kind = fields.pop("rope_type", fields.pop("type", "default"))
    if kind == "default" and not fields:
        return None
    if not isinstance(kind, str) or kind not in _SCALING_FIELDS:
        raise ValueError(f"of a rope_type among {', '.join(_SCALING_FIELDS)}")
    needed, others = _SCALING_FIELDS[kind]
    if not set(needed) <= fields.keys() <= {*needed, *others}:
        allowed = f"no other fields than {', '.join(others)}" if others else "no other fields"
        raise ValueError(f"an object with rope_type, {', '.join(needed)} and {allowed}")
    checked = {
        name: _SCALING_CHECKS.get(name, positive)(fields[name])
        for name in (*needed, *others)
        if name in fields
    }
    if kind == "llama3" and checked["high_freq_factor"] <= checked["low_freq_factor"]:
        raise ValueError("an object whose high_freq_factor is above its low_freq_factor")
    # Releases of transformers that have only the first two kinds know only the key "type".
    return {"type" if kind in ("linear", "dynamic") else "rope_type": kind, **checked}


def optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def holds_only(value: Any, item: str) -> bool:
    return isinstance(value, list) and bool(value) and all(each == item for each in value)


def one_of(*choices: object) -> Check:
    def check(value: Any) -> Any:
        if isinstance(value, (int, float, str, type(None))):
            word = str(value).strip().lower()
            for choice in choices:
                if value == choice or _SYNONYMS.get(word, word) == str(choice).lower():
                    return choice
        raise ValueError(" or ".join(map(json.dumps, choices)))

    return check


def class_names(value: Any) -> list[str]:
    name = value[0] if isinstance(value, list) and len(value) == 1 else value
    if not isinstance(name, str):
        raise ValueError("the name of one class of transformers")
    return [name.strip()]
