"""The model sizes that the trainers know by name. A preset is used only when the user names it."""

from __future__ import annotations

from streamconv.basics.errors import InputError, UsageError
from streamconv.families import FAMILIES, Family
from streamconv.families.matching import Weights
from streamconv.families.train_script import Values
from streamconv.settings.checks import contradiction
from streamconv.settings.facts import DERIVED_HEAD_KEYS, Fact, Rank, as_typed, facts_of, family_named


def preset_facts(name: str, family: Family | None) -> list[Fact]:
    """A name such as `7b` leaves the family open, as several have one."""
    origin = f"--preset {name}"
    model_type = next((each.model_type for each in FAMILIES if name.startswith(each.model_type)), None)
    facts = family_named(model_type, Rank.PRESET, origin, "preset")
    if family is None:
        return facts
    values = family.training.presets.get(name.removeprefix(family.training.preset_prefix))
    if not values:
        names = ", ".join(family.training.preset_prefix + own for own in family.training.presets)
        raise InputError(f"{origin} is not one of {family.title}'s: {names}")
    return facts + facts_of(values, Rank.PRESET, origin, "preset")


def preset_name(typed: str) -> str:
    name = typed.strip().lower().replace("-", "_").replace(".", "")
    full_names = dict.fromkeys(
        family.training.preset_prefix + own for family in FAMILIES for own in family.training.presets
    )
    if name not in full_names and not any(name in family.training.presets for family in FAMILIES):
        raise UsageError(f"there is no preset {typed!r}; choose from {', '.join(full_names)}")
    return name


def _matching(weights: Weights) -> dict[str, Values]:
    """Those with every one of the shapes, each under its first name."""
    family, matching = weights.family, dict[str, Values]()
    if weights.stack_axis is not None:  # Only LWM stacks its layers, and no preset describes LWM.
        return {}
    for name, values in family.training.presets.items():
        if not contradiction(family, values, weights.sizes) and values not in matching.values():
            matching[family.training.preset_prefix + name] = values
    return matching


def suggestion(weights: Weights) -> str:
    family = weights.family
    evident = (*family.settings_in_shapes(weights.sizes), *DERIVED_HEAD_KEYS)
    offers = []
    for name, values in _matching(weights).items():
        told = (f"{family.config_name(key)} {as_typed(values[key])}" for key in values if key not in evident)
        offers.append(f"--preset {name} would set {', '.join(told)}")
    return f"If you know it to be such a model: {'; '.join(offers)}" if offers else ""
