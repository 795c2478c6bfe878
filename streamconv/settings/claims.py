"""What one source says about a model's settings, checked, and held against the tensors' shapes."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from streamconv.families import FAMILIES, Family
from streamconv.families.family import Values
from streamconv.families.rules import Sizes
from streamconv.families.values import Check, one_of

HEAD_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim")
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
FROM_SHAPES = "tensor shapes"
# In these, null asks for the usual value.
_NULL_MEANS_UNSET = ("architectures", "num_key_value_heads", "head_dim")


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str


@dataclass(frozen=True)
class Claim:
    origin: str
    values: Values

    def without(self, keys: Collection[str]) -> Claim:
        return Claim(self.origin, {key: value for key, value in self.values.items() if key not in keys})


def config_name(family: Family, key: str) -> str:
    return family.config_names.get(key) or key


def checks_of(family: Family) -> dict[str, tuple[str, Check]]:
    """Each name that may be typed, with the setting that it means and the check of its value."""
    checks = {key: (key, one_of(value)) for key, value in family.constants.items()}
    checks["model_type"] = "model_type", one_of(family.model_type)
    for key, spec in family.specs().items():
        checks[key] = checks[config_name(family, key)] = key, spec.check
    return checks


def unknown_setting(typed: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(typed[:80], known, n=1)
    advice = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
    return f"unknown setting {typed[:80]!r}; {'use --dtype' if typed in ('dtype', 'torch_dtype') else advice}"


def every_setting_name() -> list[str]:
    return list({name: None for family in FAMILIES for name in checks_of(family)})


def check_settings(family: Family, given: Values) -> dict[str, Any]:
    """Raises ValueError, naming the key, for an unknown key or a bad value."""
    checks, checked = checks_of(family), dict[str, Any]()
    for typed, value in given.items():
        if typed not in checks:
            raise ValueError(f"{family.title} has no setting {typed}; it has {', '.join(checks)}")
        key, check = checks[typed]
        if value is None and key in _NULL_MEANS_UNSET:
            continue
        try:
            accepted = check(value)
        except ValueError as rule:
            raise ValueError(
                f"{typed} is {reprlib.repr(value)}, but for {family.title} must be {rule}"
            ) from None
        if checked.setdefault(key, accepted) != accepted:
            raise ValueError(f"{key} is given twice, with different values")
    return {key: value for key, value in checked.items() if key in family.specs()}


def without_unlikely_tokens(family: Family, vocab: int, claim: Claim) -> Claim:
    pair = claim.values.get("bos_token_id"), claim.values.get("eos_token_id")
    return claim.without(TOKEN_KEYS[:2]) if pair in family.unlikely_tokens(vocab) else claim


def head_settings(values: Values, sizes: Sizes) -> dict[str, int]:
    """Any one of the three head settings fixes the others. Raises ValueError if they do not fit."""
    given = {key: values[key] for key in HEAD_KEYS if key in values}
    if not given:
        return {}
    widths = {"num_attention_heads": sizes.query_width, "num_key_value_heads": sizes.kv_width}
    first, count = next(iter(given.items()))
    head_dim = widths[first] // count if first in widths else count
    # Rotary embedding needs an even head size.
    if head_dim and head_dim % 2 == 0 and sizes.kv_width % head_dim == 0:
        derived = {key: width // head_dim for key, width in widths.items()} | {"head_dim": head_dim}
        if given.items() <= derived.items():
            return derived
    stated = ", ".join(f"{key} {value}" for key, value in given.items())
    raise ValueError(
        f"it has {stated}, but the queries are {sizes.query_width} wide and the keys {sizes.kv_width}"
    )


def contradiction(family: Family, values: Values, sizes: Sizes) -> str | None:
    for key, actual in family.settings_in_shapes(sizes).items():
        if values.get(key, actual) != actual:
            return f"it has {key} {values[key]}, but the tensors have {actual}"
    try:
        head_settings(values, sizes)
    except ValueError as error:
        return str(error)
    return None
