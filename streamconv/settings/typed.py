"""The facts that the user has typed, with --set and --rope-layout."""

from __future__ import annotations

from streamconv.basics.errors import UsageError
from streamconv.families import FAMILIES, Family, families_of_type
from streamconv.settings.checks import check_settings
from streamconv.settings.facts import LAYOUT, MODEL_TYPE, OF_NO_FAMILY, Fact, Rank, facts_of, family_named
from streamconv.settings.options import CheckedOptions


def typed_facts(options: CheckedOptions, family: Family | None) -> list[Fact]:
    given = dict(options.settings)
    named = given.pop(MODEL_TYPE, None)
    model_type = None if named is None else str(named).strip().lower()
    if model_type is not None and not families_of_type(model_type):
        known = ", ".join(dict.fromkeys(each.model_type for each in FAMILIES))
        raise UsageError(f"model_type is {model_type[:80]!r}, but must be one of {known}")
    facts = family_named(model_type, Rank.USER, "--set", "settings")
    if family is None:
        return facts
    for key in given.keys() & OF_NO_FAMILY.keys():
        try:
            facts.append(Fact(key, OF_NO_FAMILY[key](given.pop(key)), Rank.USER, "--set", "settings"))
        except ValueError as rule:
            raise UsageError(f"{key} must be {rule}") from None
    layout = {LAYOUT: options.rope_layout} if options.rope_layout else {}
    try:
        return [
            *facts,
            *facts_of(check_settings(family, given), Rank.USER, "--set", "settings"),
            *facts_of(check_settings(family, layout), Rank.USER, "--rope-layout", "rope_layout"),
        ]
    except ValueError as error:
        raise UsageError(str(error)) from None
