"""Decide every setting from the shapes and the claims, or say what the user has to settle."""

from __future__ import annotations

from collections.abc import Sequence

from streamconv.basics.errors import InputError, Remedy, SettingError
from streamconv.families import Family
from streamconv.families.family import NoDefault
from streamconv.families.matching import Weights
from streamconv.families.rules import LM_HEAD
from streamconv.settings import presets
from streamconv.settings.checks import contradiction, head_settings
from streamconv.settings.decide import admitted, must_agree, ranked
from streamconv.settings.facts import (
    ARCHITECTURES,
    DERIVED_HEAD_KEYS,
    FROM_SHAPES,
    HEAD_KEYS,
    TIED,
    Claim,
    Decision,
    Doubt,
    Origin,
    Party,
    as_typed,
)
from streamconv.settings.output_head import decide_architecture, decide_tying

Decisions = dict[str, Decision]  # Under the names of the family's fields.

_DEFAULT = Origin(Party.DEFAULT, "default")
_HEAD_COUNT = HEAD_KEYS[0]


def prepare_claims(weights: Weights, claims: Sequence[Claim]) -> list[Claim]:
    """Hold each claim against the shapes, drop what does not apply to these weights, and add the defaults."""
    prepared = []
    for claim in admitted(claims, weights):
        _refuse_misfit(claim, weights)
        prepared += [claim, *_derived_head_settings(claim, weights)]
    return [*prepared, *_defaults(weights)]


def _refuse_misfit(claim: Claim, weights: Weights) -> None:
    reason = contradiction(weights.family, claim.values, weights.sizes)
    if reason is None:
        return
    error = InputError(f"{claim.origin.label} does not fit these weights: {reason}")
    if claim.origin.party is Party.PRESET:
        error.add(presets.suggestion(weights) or "Use --config or --set")
    elif claim.origin.is_metadata:
        error.add("It seems to be from another model; pass --no-metadata to ignore it")
    raise error


def _derived_head_settings(claim: Claim, weights: Weights) -> list[Claim]:
    derived = head_settings(weights.family, claim.values, weights.sizes)
    stated = [weights.family.config_name(key) for key in derived if key in claim.values]
    if not stated:
        return []
    return [Claim(Origin(claim.origin.party, f"follows from {stated[0]}"), derived).without(claim.values)]


def _defaults(weights: Weights) -> list[Claim]:
    family, sizes, scripts = weights.family, weights.sizes, weights.family.training.scripts
    # A value that is the usual default anyway is shown as that.
    fixed_by_all = {
        key: value
        for key, value in (scripts[0].fixes if scripts else {}).items()
        if all(script.fixes.get(key) == value and key not in script.reads for script in scripts)
        and family.specs()[key].default != value
    }
    usual = {
        key: spec.default for key, spec in family.specs().items() if not isinstance(spec.default, NoDefault)
    }
    unsafe = {key: Doubt(reason) for key, reason in family.unsafe_defaults(sizes).items()}
    return [
        Claim(Origin(Party.DEFAULT, f"fixed in {family.title}'s trainer"), fixed_by_all),
        Claim(_DEFAULT, {**usual, **family.defaults_for(sizes), **unsafe}),
    ]


def decide_settings(weights: Weights, claims: Sequence[Claim], hint_at_heads: str = "") -> Decisions:
    """`claims` are prepared. `hint_at_heads` is what to tell the user if the head count is open."""
    family = weights.family
    shapes = family.settings_in_shapes(weights.sizes)
    decisions = {key: Decision(value, FROM_SHAPES) for key, value in shapes.items()}
    disputes: dict[str, tuple[Decision, Decision]] = {}
    unsettled: dict[str, Doubt | None] = {}
    for key, spec in family.specs().items():
        if key in (*shapes, ARCHITECTURES, TIED):
            continue
        opinions = ranked(claims, key)
        winner = opinions[0] if opinions else None
        if winner is None or isinstance(winner.value, Doubt):
            if winner or spec.default is not NoDefault.LEFT_OUT:
                unsettled[key] = winner.value if winner else None
            continue
        decisions[key] = winner
        if spec.shapes_logits and (dissent := _dissent(winner, opinions)):
            disputes[key] = winner, dissent
    for key in DERIVED_HEAD_KEYS:
        disputes.pop(key, None)
        unsettled.pop(key, None)
    if disputes:
        raise _dispute_error(family, disputes)
    if unsettled:
        raise _unsettled_error(weights, unsettled, hint_at_heads)

    decisions[ARCHITECTURES] = decide_architecture(weights, claims)
    is_language_model = family.heads()[decisions[ARCHITECTURES].value[0]] == LM_HEAD
    decisions[TIED] = decide_tying(weights, claims) if is_language_model else Decision(False, FROM_SHAPES)
    return decisions


def _dissent(winner: Decision, opinions: Sequence[Decision]) -> Decision | None:
    bound = (other for other in opinions if must_agree(winner, other))
    return next(
        (other for other in bound if other.value != winner.value and not isinstance(other.value, Doubt)), None
    )


def _dispute_error(family: Family, disputes: dict[str, tuple[Decision, Decision]]) -> SettingError:
    named = {family.config_name(key): sides for key, sides in disputes.items()}
    told = "; ".join(
        f"{name} is " + " or ".join(f"{as_typed(side.value)} ({side.origin.label})" for side in sides)
        for name, sides in named.items()
    )
    return SettingError(
        f"the files disagree about the model: {told}",
        Remedy({name: as_typed(own.value) for name, (own, _) in named.items()}, "to keep what SOURCE says"),
        Remedy({name: as_typed(other.value) for name, (_, other) in named.items()}, "for the other"),
    )


def _unsettled_error(
    weights: Weights, unsettled: dict[str, Doubt | None], hint_at_heads: str
) -> SettingError:
    family = weights.family
    for key, doubt in unsettled.items():
        if doubt and doubt.candidates:
            return SettingError(doubt.reason, *doubt.remedies(family.config_name(key)), hint=doubt.hint)
    blanks = {family.config_name(key): "N" if key == _HEAD_COUNT else "VALUE" for key in unsettled}
    reasons = dict.fromkeys(doubt.reason for doubt in unsettled.values() if doubt)
    hints = (
        "Or give the model that it was trained from with --base, or its config.json with --config",
        hint_at_heads if _HEAD_COUNT in unsettled else "",
        presets.suggestion(weights),
    )
    return SettingError(
        ". ".join(
            [f"nothing states this model's {', '.join(blanks)}, which the shapes cannot show", *reasons]
        ),
        Remedy(blanks),
        hint=". ".join(filter(None, hints)),
    )
