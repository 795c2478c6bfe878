"""The model sizes that the trainers know by name. A preset is used only when the user names it."""

from __future__ import annotations

import json

from streamconv.errors import InputError, UsageError
from streamconv.families import FAMILIES, Family
from streamconv.families.family import Values
from streamconv.settings.claims import config_name, contradiction
from streamconv.weights.matching import Weights


def _full_name(family: Family, name: str) -> str:
    """Each trainer has its own `7b`. LLaMA's keeps the short name."""
    return name if family is FAMILIES[0] else f"{family.model_type}_{name}"


def preset_name(typed: str) -> str:
    name = typed.strip().lower().replace("-", "_").replace(".", "")
    full = {_full_name(family, own): None for family in FAMILIES for own in family.presets}
    if name not in full and not any(name in family.presets for family in FAMILIES):
        raise UsageError(f"there is no preset {typed!r}; choose from {', '.join(full)}")
    return name


def model_type_in(name: str) -> str | None:
    return next((family.model_type for family in FAMILIES if name.startswith(family.model_type)), None)


def preset_values(family: Family, name: str) -> Values:
    found = family.presets.get(name) or family.presets.get(name.removeprefix(f"{family.model_type}_"))
    if not found:
        names = ", ".join(_full_name(family, own) for own in family.presets)
        raise InputError(f"--preset {name} is not one of {family.title}'s, which are {names}")
    return found


def matching_presets(weights: Weights) -> dict[str, Values]:
    """Those with every one of the shapes. No preset describes LWM, which is what stacks its layers."""
    matching: dict[str, Values] = {}
    for name, values in weights.family.presets.items():
        if (
            weights.stack_axis is None
            and not contradiction(weights.family, values, weights.sizes)
            and values not in matching.values()
        ):
            matching[_full_name(weights.family, name)] = values
    return matching


def suggestion(weights: Weights) -> str:
    family = weights.family
    keys = [key for key, spec in family.specs().items() if spec.changes_logits and not key.endswith("_size")]
    keys = [key for key in keys if key not in ("num_hidden_layers", "num_key_value_heads", "head_dim")]
    offers = [
        f"--preset {name} would set "
        + ", ".join(
            f"{config_name(family, key)} {json.dumps(values[key])}"
            for key in (*keys, "max_position_embeddings")
            if key in values
        )
        for name, values in matching_presets(weights).items()
    ]
    return f"If you know it to be such a model: {'; '.join(offers)}" if offers else ""
