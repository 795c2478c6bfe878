"""Settle every setting from the shapes and from what each source claims, or say what is open."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from streamconv.errors import InputError, Remedy, SettingError
from streamconv.families.family import Lack, Model, Question
from streamconv.families.rules import LM_HEAD
from streamconv.settings import presets
from streamconv.settings.claims import (
    FROM_SHAPES,
    HEAD_KEYS,
    TOKEN_KEYS,
    Claim,
    Setting,
    config_name,
    contradiction,
    head_settings,
    without_unlikely_tokens,
)
from streamconv.weights.matching import Weights

DERIVED = "follows from"


@dataclass(frozen=True)
class Evidence:
    """Each source's claims, those that count for most first."""

    overrides: Sequence[Claim] = ()  # --set.
    run: Sequence[Claim] = ()  # The metadata.
    base: Sequence[Claim] = ()  # --config, or a base model's own config.
    preset: str | None = None
    recalled: Sequence[Claim] = ()  # What a folder that is being verified says of itself.
    questions: Mapping[str, Question] = field(default_factory=dict)
    # Settings whose default is in doubt for this checkpoint, and why no source gives them.
    also_open: Sequence[str] = ()
    why_open: str = "no metadata, --config or --preset says"
    if_run_misfits: str = ". It seems to be from another model; pass --no-metadata to ignore it"


@dataclass(frozen=True)
class Resolved:
    model: Model
    settings: dict[str, Setting]  # Under the names of the family's fields.


class OpenHeadCountError(SettingError):
    """Among the open settings is the one that trained weights can hint at."""


def _open_settings(weights: Weights, keys: Sequence[str], why: str) -> SettingError:
    names = [config_name(weights.family, key) for key in keys]
    blanks = {name: "N" if key in HEAD_KEYS else "VALUE" for key, name in zip(keys, names, strict=True)}
    hints = ("Or give the base model's config.json with --config", presets.suggestion(weights))
    return (OpenHeadCountError if "num_attention_heads" in keys else SettingError)(
        f"the shapes cannot show {', '.join(names)}, and {why}",
        Remedy(blanks),
        hint=". ".join(filter(None, hints)),
    )


def settled(weights: Weights, settings: dict[str, Setting]) -> Resolved:
    _check_token_ids(settings, weights.sizes.vocab)
    return Resolved(weights.family(**{key: setting.value for key, setting in settings.items()}), settings)


def resolve_settings(weights: Weights, evidence: Evidence) -> Resolved:
    family, sizes = weights.family, weights.sizes
    specs = family.specs()
    overrides = [_fitted(claim, weights) for claim in evidence.overrides]
    overridden = {key for claim in overrides for key in claim.values}
    overridden.update(HEAD_KEYS if overridden.intersection(HEAD_KEYS) else ())
    run = [
        without_unlikely_tokens(family, sizes.vocab, _fitted(claim, weights, evidence.if_run_misfits))
        for claim in evidence.run
    ]
    base = [_fitted_base(claim.without(overridden), weights) for claim in evidence.base]
    recalled = [_fitted(claim.without(overridden), weights) for claim in evidence.recalled]
    preset = [_preset_claim(weights, evidence.preset, overridden)] if evidence.preset else []
    fixed = Claim(f"fixed in {family.title}'s trainer", family.fixed)

    answers = [
        _answer(key, asked, recalled) for key, asked in evidence.questions.items() if key not in overridden
    ]
    run = [*answers, *run]
    _refuse_disputes(weights, [claim.without(overridden) for claim in run], base)
    defaults = {key: spec.default for key, spec in specs.items() if not isinstance(spec.default, Lack)}
    doubted = {*evidence.also_open, *_disputed_by_presets(weights)}
    default = Claim("default", {**defaults, **family.usual_tokens(sizes.vocab)}).without(doubted)

    settings = {key: Setting(value, FROM_SHAPES) for key, value in family.settings_in_shapes(sizes).items()}
    settings |= _head_settings([*overrides, *run, *base, *preset, *recalled], weights)
    for key, spec in specs.items():
        if key in TOKEN_KEYS:  # A base lists all its end tokens, where a run knows one.
            order = [*overrides, *base, *recalled, *run]
        elif spec.changes_logits:
            order = [*overrides, *run, *base, *preset, *recalled, fixed]
        else:
            order = [*overrides, *run, fixed, *base, *preset, *recalled]
        found = _first([*order, default], key)
        if found and key not in (*settings, "architectures", "tie_word_embeddings"):
            settings[key] = found
    still_open = [
        key for key, spec in specs.items() if spec.changes_logits and key not in (*settings, *HEAD_KEYS[1:])
    ]
    if still_open:
        raise _open_settings(weights, still_open, evidence.why_open)
    settings["architectures"] = _architecture(weights, overrides, recalled)
    head = family.heads()[settings["architectures"].value[0]]
    settings["tie_word_embeddings"] = (
        _tying(weights, [*overrides, *run], [*base, *recalled])
        if head == LM_HEAD
        else Setting(False, FROM_SHAPES)
    )
    return settled(weights, settings)


def _first(claims: Sequence[Claim], key: str) -> Setting | None:
    return next((Setting(claim.values[key], claim.origin) for claim in claims if key in claim.values), None)


def _fitted(claim: Claim, weights: Weights, advice: str = "") -> Claim:
    reason = contradiction(weights.family, claim.values, weights.sizes)
    if reason:
        raise InputError(f"{claim.origin} does not fit these weights: {reason}{advice}")
    return claim


def _fitted_base(claim: Claim, weights: Weights) -> Claim:
    """Training may have added tokens to the base's, and put another head on it."""
    vocab = weights.sizes.vocab
    claim = claim.without(
        ["architectures", *["vocab_size"] * (claim.values.get("vocab_size", vocab) <= vocab)]
    )
    if (claim.values.get("pad_token_id") or 0) >= vocab:  # Some name a token that was never given a row.
        claim = claim.without(["pad_token_id"])
    return without_unlikely_tokens(weights.family, vocab, _fitted(claim, weights))


def _preset_claim(weights: Weights, name: str, overridden: set[str]) -> Claim:
    # EasyLM's flags name a preset and then override its sizes one by one.
    claim = Claim(f"--preset {name}", presets.preset_values(weights.family, name)).without(
        {"vocab_size", *overridden}
    )
    return _fitted(claim, weights, f". {presets.suggestion(weights) or 'Use --config or --set'}")


def _answer(key: str, question: Question, recalled: Sequence[Claim]) -> Claim:
    answer = _first(recalled, key)
    if answer and any(json.loads(remedy.settings[key]) == answer.value for remedy in question.remedies):
        return Claim(answer.origin, {key: answer.value})
    raise SettingError(question.problem, *question.remedies, hint=question.hint)


def _head_settings(claims: Sequence[Claim], weights: Weights) -> dict[str, Setting]:
    for claim in claims:
        given = [config_name(weights.family, key) for key in HEAD_KEYS if key in claim.values]
        if given:
            return {
                key: Setting(value, claim.origin if key in claim.values else f"{DERIVED} {given[0]}")
                for key, value in head_settings(claim.values, weights.sizes).items()
            }
    return {}


def _refuse_disputes(weights: Weights, run: Sequence[Claim], base: Sequence[Claim]) -> None:
    family = weights.family
    sides = [
        {key: _first(claims, key) for key in family.specs()} | _head_settings(claims, weights)
        for claims in (run, base)
    ]
    disputes = {
        config_name(family, key): (ours, theirs)
        for key, spec in family.specs().items()
        if spec.changes_logits and key not in HEAD_KEYS[1:]
        for ours, theirs in [(sides[0][key], sides[1][key])]
        if ours and theirs and ours.value != theirs.value
    }
    if disputes:
        told = (
            f"{name} is {typed(ours.value)} ({ours.origin}) or {typed(theirs.value)} ({theirs.origin})"
            for name, (ours, theirs) in disputes.items()
        )
        raise SettingError(
            f"the run and its base model disagree: {'; '.join(told)}",
            Remedy({name: typed(pair[0].value) for name, pair in disputes.items()}, "for the run's"),
            Remedy({name: typed(pair[1].value) for name, pair in disputes.items()}, "for the base's"),
        )


def typed(value: object) -> str:
    """As it would follow `--set KEY=` in a shell."""
    text = f"{value:.10g}" if isinstance(value, float) else json.dumps(value, separators=(",", ":"))
    return f"'{text}'" if isinstance(value, Mapping) else text.strip('"')


def _disputed_by_presets(weights: Weights) -> set[str]:
    """Llama 3 and 3.1 have the same shapes, so for those no scaling is no safe default."""
    matching, specs = list(presets.matching_presets(weights).values()), weights.family.specs()
    return {
        key
        for values in matching
        for key in values
        if specs[key].changes_logits and values[key] != matching[0].get(key)
    }


def _check_token_ids(settings: Mapping[str, Setting], vocab: int) -> None:
    for key in TOKEN_KEYS:
        setting = settings.get(key)
        if setting and setting.value is not None:
            largest = max(setting.value) if isinstance(setting.value, list) else setting.value
            if largest >= vocab:
                raise SettingError(
                    f"{key} {largest} ({setting.origin}) is outside the vocabulary of {vocab}",
                    Remedy({key: "N"}),
                )


def _architecture(weights: Weights, overrides: Sequence[Claim], recalled: Sequence[Claim]) -> Setting:
    heads = weights.family.heads()
    present = [name for name, role in heads.items() if weights.has(role)] or [next(iter(heads))]
    claimed = _first([*overrides, *recalled], "architectures")
    if claimed:
        chosen = [name for name in heads if name.lower().endswith(claimed.value[0].lower())]
        if len(chosen) != 1 or chosen[0] not in present:
            needed = [
                rule.easylm for rule in weights.family.rules if chosen and rule.role == heads[chosen[0]]
            ]
            lacks = f"the checkpoint has no {needed[0]}; " if needed else ""
            raise InputError(
                f"{claimed.origin} asks for a {claimed.value[0]}, but {lacks}it is a {present[0]}"
            )
        if len(present) > 1:
            return Setting(chosen, claimed.origin)
    if len(present) > 1:
        raise SettingError(
            "the checkpoint has both lm_head and a score head",
            *(Remedy({"architectures": name}) for name in present),
        )
    return Setting(present, FROM_SHAPES)


def _tying(weights: Weights, of_this_model: Sequence[Claim], of_its_base: Sequence[Claim]) -> Setting:
    key = "tie_word_embeddings"
    if weights.has(LM_HEAD):
        claimed = _first(of_this_model, key)
        if claimed and claimed.value:
            raise SettingError(
                f"{claimed.origin} says that the embeddings are tied, but the checkpoint has its own "
                "lm_head/kernel",
                Remedy({key: "false"}, "to keep that head"),
            )
        return Setting(False, FROM_SHAPES)
    claimed = _first([*of_this_model, *of_its_base], key)
    if claimed is None and weights.family.tied_unless_stored:
        return Setting(True, FROM_SHAPES)
    if claimed and claimed.value:
        return claimed
    raise SettingError(
        "the checkpoint is missing lm_head/kernel. It may be cut short between two records; if so, fetch "
        "it again",
        Remedy({key: "true"}, "if the model was trained with tied embeddings"),
    )
