"""Whether a setting has a known name and a possible value, and fits the weights' shapes."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Collection
from typing import Any

from streamconv.families import FAMILIES, Family
from streamconv.families.rules import Sizes
from streamconv.families.train_script import Values
from streamconv.families.values import Check, one_of
from streamconv.settings.facts import HEAD_KEYS

_LARGEST_HEAD = 512  # Of the sizes that we suggest.
# In these, null asks for the usual value.
_NULL_MEANS_UNSET = ("architectures", "num_key_value_heads", "head_dim")


def checks_of(family: Family) -> dict[str, tuple[str, Check]]:
    """Each name that may be typed, with the setting that it means and the check of its value."""
    checks = {key: (key, one_of(value)) for key, value in family.config_keys.constants.items()}
    checks["model_type"] = "model_type", one_of(family.model_type)
    for key, spec in family.specs().items():
        checks[key] = checks[family.config_name(key)] = key, spec.check
    return checks


def unknown_setting(typed: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(typed[:80], known, n=1)
    advice = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
    return f"unknown setting {typed[:80]!r}; {'use --dtype' if typed in ('dtype', 'torch_dtype') else advice}"


def every_setting_name() -> list[str]:
    return list(dict.fromkeys(name for family in FAMILIES for name in checks_of(family)))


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


def check_constants(family: Family, config: Values) -> None:
    check_settings(
        family, {key: config[key] for key in family.config_keys.constants if config.get(key) is not None}
    )


def head_settings(values: Values, sizes: Sizes) -> dict[str, int]:
    """Any one of the three head settings fixes the others. Raises ValueError if they do not fit."""
    given = {key: values[key] for key in HEAD_KEYS if isinstance(values.get(key), int)}
    if not given:
        return {}
    widths = {"num_attention_heads": sizes.query_width, "num_key_value_heads": sizes.kv_width}
    first, count = next(iter(given.items()))
    head_dim = widths[first] // count if first in widths else count
    # A rotary embedding turns pairs of values, so a head's size is even.
    possible = [size for size in range(2, sizes.kv_width + 1, 2) if sizes.kv_width % size == 0]
    if head_dim in possible:
        derived = {key: width // head_dim for key, width in widths.items()} | {"head_dim": head_dim}
        if given.items() <= derived.items():
            return derived
    stated = ", ".join(f"{key} {value}" for key, value in given.items())
    counts = sorted(sizes.query_width // size for size in possible if size <= _LARGEST_HEAD)
    raise ValueError(
        f"it has {stated}, which does not cut queries of width {sizes.query_width} and keys of width "
        f"{sizes.kv_width} into heads of one even size. "
        f"The head counts that do are {counts}"
    )


def contradiction(family: Family, values: Values, sizes: Sizes) -> str | None:
    """How these values contradict the weights' shapes, if they do."""
    for key, actual in family.settings_in_shapes(sizes).items():
        if isinstance(values.get(key), int) and values[key] != actual:
            return f"it has {family.config_name(key)} {values[key]}, but the tensors have {actual}"
    try:
        head_settings(values, sizes)
    except ValueError as error:
        return str(error)
    return None
