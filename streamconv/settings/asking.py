"""What to tell the user when a setting is still in doubt."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from streamconv.basics.errors import InputError, Remedy, SettingError
from streamconv.families import FAMILIES, Family, families_of_type
from streamconv.families.family import Model
from streamconv.families.matching import Weights
from streamconv.settings import presets
from streamconv.settings.facts import (
    ARCHITECTURES,
    DERIVED_HEAD_KEYS,
    HEAD_COUNT,
    Doubt,
    Fact,
    Rank,
    Settings,
    as_typed,
)


def about(doubts: Mapping[str, Doubt]) -> SettingError:
    """For doubts with candidates, by their names in config.json. Those that are alike are asked at once."""
    first = next(iter(doubts.values()))
    cases = [when for _, when in first.candidates]
    alike = {name: each for name, each in doubts.items() if [when for _, when in each.candidates] == cases}
    remedies = (
        Remedy({name: _spelled(name, doubt.candidates[number][0]) for name, doubt in alike.items()}, when)
        for number, when in enumerate(cases)
    )
    return SettingError("; ".join(doubt.reason for doubt in alike.values()), *remedies, hint=first.hint)


def _spelled(name: str, value: Any) -> str:
    return as_typed(value[0] if name == ARCHITECTURES else value)


def settled_model(
    settings: Settings, weights: Weights, hint_at_heads: Callable[[], str] = lambda: ""
) -> Model:
    """Raises if a setting is in doubt. `hint_at_heads` gives what the weights show of the head count."""
    family = weights.family
    doubts = {
        family.config_name(key): fact.value
        for key, fact in settings.items()
        if isinstance(fact.value, Doubt) and key not in DERIVED_HEAD_KEYS
    }
    if choices := {name: doubt for name, doubt in doubts.items() if doubt.candidates}:
        raise about(choices)
    if doubts:
        head_count = family.config_name(HEAD_COUNT)
        problem = f"nothing states this model's {', '.join(doubts)}, which the shapes cannot show"
        hints = (
            "Or give the model that it was trained from with --base, or its config.json with --config",
            hint_at_heads() if head_count in doubts else "",
            presets.suggestion(weights),
        )
        raise SettingError(
            ". ".join(filter(None, dict.fromkeys([problem, *(doubt.reason for doubt in doubts.values())]))),
            Remedy({name: "N" if name == head_count else "VALUE" for name in doubts}),
            hint=". ".join(filter(None, hints)),
        )
    return family(**{key: settings[key].value for key in family.specs() if key in settings})


def family_of(named: Fact) -> Family:
    """Refuses a model_type that we do not convert."""
    if families := families_of_type(named.value):
        return families[0]
    raise unsupported(named.value[:80], f"{named.origin} says so{if_of_another_run(named)}")


def if_of_another_run(fact: Fact) -> str:
    return " (if that is another run's, pass --no-metadata)" if fact.rank is Rank.RUN else ""


def unsupported(model_type: str, evidence: str) -> InputError:
    known = ", ".join(dict.fromkeys(family.title for family in FAMILIES))
    title = {"opt": "OPT", "roberta": "RoBERTa"}.get(model_type, model_type)
    return InputError(f"this seems to be {title}: {evidence}. streamconv converts only {known}")
