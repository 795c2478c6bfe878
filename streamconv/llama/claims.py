"""What one source says about the model, held against the tensors' shapes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamconv.llama.tensors import Sizes

HEAD_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim")


@dataclass(frozen=True)
class Claim:
    origin: str
    values: Mapping[str, Any]


def shape_settings(sizes: Sizes) -> dict[str, int]:
    return {
        "vocab_size": sizes.vocab,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.ffn,
        "num_hidden_layers": sizes.layers,
    }


def head_settings(values: Mapping[str, Any], sizes: Sizes) -> dict[str, int]:
    """Any one of the three head settings fixes the others. Raises ValueError if they do not fit."""
    given = {key: values[key] for key in HEAD_KEYS if key in values}
    if not given:
        return {}
    widths = {"num_attention_heads": sizes.query, "num_key_value_heads": sizes.key}
    first, count = next(iter(given.items()))
    head_dim = widths[first] // count if first in widths else count
    # Rotary embedding needs an even head size.
    if head_dim and head_dim % 2 == 0 and sizes.key % head_dim == 0:
        derived = {key: width // head_dim for key, width in widths.items()} | {"head_dim": head_dim}
        if given.items() <= derived.items():
            return derived
    stated = ", ".join(f"{key} {value}" for key, value in given.items())
    raise ValueError(f"it has {stated}, but wq and wk are {sizes.query} and {sizes.key} wide")


def contradiction(values: Mapping[str, Any], sizes: Sizes) -> str | None:
    for key, actual in shape_settings(sizes).items():
        if values.get(key, actual) != actual:
            return f"it has {key} {values[key]}, but the tensors have {actual}"
    try:
        head_settings(values, sizes)
    except ValueError as error:
        return str(error)
    return None
