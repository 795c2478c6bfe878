"""Which family a checkpoint is of, from its names and from what its files and its user say."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from streamconv.errors import InputError, Remedy, SettingError
from streamconv.families import FAMILIES, Family
from streamconv.settings.claims import Setting
from streamconv.views import StoredArray
from streamconv.weights.matching import EASYLM, Weights, fit_names, match_weights

_UNSUPPORTED_NAMES = ((r"^roberta/", "roberta"), (r"(^|/)decoder/(layers|embed_)", "opt"))
_TITLES = {"opt": "OPT", "roberta": "RoBERTa"} | {family.model_type: family.title for family in FAMILIES}


def families_called(model_type: str, evidence: str) -> list[Family]:
    found = [family for family in FAMILIES if family.model_type == model_type]
    if not found:
        known = ", ".join(dict.fromkeys(family.title for family in FAMILIES))
        raise InputError(
            f"this seems to be {_TITLES.get(model_type, model_type[:80])}: {evidence}. streamconv "
            f"converts only {known}"
        )
    return found


def refuse_unsupported(names: Collection[str]) -> None:
    for pattern, model_type in _UNSUPPORTED_NAMES:
        for name in names:
            if re.search(pattern, name):
                families_called(model_type, f"it has the weight {name}")


def vision_weights(names: Collection[str]) -> list[str]:
    return [name for name in names if any(name in family.vision_weights for family in FAMILIES)]


def recognize(
    arrays: Mapping[str, StoredArray], source: str, stated: Sequence[Setting], stated_axis: object = None
) -> Weights:
    """`stated` holds each model_type that was given, the one that counts first."""
    fits = [fit_names(family, EASYLM, arrays, source) for family in FAMILIES]
    exact = [fit.family for fit in fits if not fit.unknown and not fit.missing]
    if not stated and fits[0].layers == 1 and fits[0].missing and not fits[0].unknown:
        # Cut within its first layer, a file may look like a whole model of a family with fewer weights.
        exact = []
    candidates = list(FAMILIES)
    if stated:
        model_type, origin = stated[0].value, stated[0].origin
        hint = "" if origin.startswith("--") else " (if that is another run's, pass --no-metadata)"
        candidates = families_called(model_type, f"{origin} has the model_type {model_type[:80]}{hint}")
        if exact and not set(exact).intersection(candidates):
            raise InputError(
                f"{origin} describes {candidates[0].title}, but {source} has the weights of "
                f"{exact[0].title}{hint}"
            )
    fitting = [family for family in exact if family in candidates]
    if not fitting:  # Matching the nearest family says what is wrong.
        fitting = [
            min((fit for fit in fits if fit.family in candidates), key=lambda fit: len(fit.unknown)).family
        ]
    weights = match_weights(fitting[0], EASYLM, arrays, source, stated_axis)
    for other in fitting[1:]:
        sign = other.sign_in_shapes(weights.sizes)
        if sign:
            raise SettingError(
                f"{source} has {fitting[0].title}'s names, but may be {other.title}: it has {sign}",
                *(Remedy({"model_type": family.model_type}) for family in (fitting[0], other)),
            )
    return weights
