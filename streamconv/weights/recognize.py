"""Which family a model is of, from its weights' names and from what its files and its user say."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from streamconv.basics.errors import InputError, Remedy, SettingError
from streamconv.families import FAMILIES, Family, families_of_type
from streamconv.families.matching import EASYLM, HF, Naming, Weights, fit_names, match_weights
from streamconv.formats.tensor_file import as_in_pytorch
from streamconv.formats.views import StoredArray
from streamconv.settings.decide import is_chosen, must_agree, ranked
from streamconv.settings.facts import Claim, Claimant, Decision, Origin, Party

FROM_NAMES = Origin(Party.SHAPES, "tensor names")

_UNSUPPORTED_NAMES = {"RoBERTa": r"^roberta/", "OPT": r"(^|/)decoder/(layers|embed_)"}


def _unsupported(title: str, evidence: str) -> InputError:
    known = ", ".join(dict.fromkeys(family.title for family in FAMILIES))
    return InputError(f"this seems to be {title}: {evidence}. streamconv converts only {known}")


def families_called(model_type: str, evidence: str) -> list[Family]:
    found = families_of_type(model_type)
    if not found:
        titles = {title.lower(): title for title in _UNSUPPORTED_NAMES}
        raise _unsupported(titles.get(model_type, model_type[:80]), evidence)
    return found


def _refuse_unsupported(names: Collection[str]) -> None:
    for title, pattern in _UNSUPPORTED_NAMES.items():
        for name in names:
            if re.search(pattern, name):
                raise _unsupported(title, f"it has the weight {name}")


def vision_weights(names: Collection[str]) -> list[str]:
    return [name for name in names if any(name in family.anatomy.vision for family in FAMILIES)]


def _other_run(origin: Origin) -> str:
    return " (if that is another run's, pass --no-metadata)" if origin.is_metadata else ""


def _is_trained_as(family: Family, other: Family) -> bool:
    return other.model_type in (family.model_type, *(script.model_type for script in family.training.scripts))


def decide_model_type(claimants: Sequence[Claimant]) -> Decision | None:
    """Where two name related families, the more special one counts: a LLaMA trainer can train a Mistral."""
    claims = [Claim(each.origin, {"model_type": each.model_type}) for each in claimants if each.model_type]
    opinions = ranked(claims, "model_type")
    if not opinions or is_chosen(opinions[0]):
        return opinions[0] if opinions else None

    def family_of(opinion: Decision) -> Family:
        evidence = f"{opinion.origin.label} says so{_other_run(opinion.origin)}"
        return families_called(opinion.value, evidence)[0]

    decided = opinions[0]
    for other in opinions[1:]:
        if _is_trained_as(family_of(decided), family_of(other)):
            continue
        if _is_trained_as(family_of(other), family_of(decided)):
            decided = other
        elif must_agree(decided, other):
            told = " or ".join(f"{side.value} ({side.origin.label})" for side in (decided, other))
            remedies = (Remedy({"model_type": side.value}) for side in (decided, other))
            raise SettingError(f"the files disagree about the model: model_type is {told}", *remedies)
    family_of(decided)  # Refuses a family that we do not convert.
    return decided


def _families_with_names(names: Collection[str], source: str) -> list[Family]:
    """Those whose names a checkpoint has, all of them and no others."""
    fits = (fit_names(family, EASYLM, names, source) for family in FAMILIES)
    return [fit.family for fit in fits if not fit.unknown and not fit.missing]


def _are_shared_flax_names(names: Collection[str]) -> bool:
    return any(name.startswith("model/embed_tokens/") for name in names)


def first_family_with_names(weights: Weights) -> Family | None:
    """The family that a checkpoint with these weights is taken for when nothing says otherwise."""
    names = {weight.name for weight in weights.stored.values()}
    return None if _are_shared_flax_names(names) else next(iter(_families_with_names(names, "")), None)


def recognize(
    arrays: Mapping[str, StoredArray],
    naming: Naming,
    source: str,
    model_type: Decision | None,
    scan_axis: object = None,
) -> Weights:
    """`scan_axis` is the metadata's `param_scan_axis`."""
    candidates = families_of_type(model_type.value if model_type else None)
    if naming is not EASYLM:  # A folder always names its family.
        return match_weights(candidates[0], naming, arrays, source)

    if _are_shared_flax_names(arrays):
        if model_type is None:
            raise SettingError(
                f"{source} has the names of transformers' Flax classes, which several families share",
                *(Remedy({"model_type": name}) for name in ("llama", "mistral", "gemma")),
                hint="Or give the model's config.json with --config",
            )
        if all(fit_names(family, naming, arrays, source).unknown for family in candidates):
            return match_weights(candidates[0], HF, as_in_pytorch(arrays), source)

    fits = [fit_names(family, naming, arrays, source) for family in candidates]
    exact = _families_with_names(arrays, source)
    if model_type is None and any(fit.layers == 1 and fit.missing and not fit.unknown for fit in fits):
        # Cut within its first layer, a file may look like a whole model of a family with fewer weights.
        exact = []
    fitting = [family for family in exact if family in candidates]
    if model_type and exact and not fitting:
        raise InputError(
            f"{model_type.origin.label} describes {candidates[0].title}, but {source} has the weights of "
            f"{exact[0].title}{_other_run(model_type.origin)}"
        )
    if not fitting:
        nearest = min(fits, key=lambda fit: len(fit.unknown))
        if len(nearest.unknown) > len(arrays) / 2:
            _refuse_unsupported(arrays)
        fitting = [nearest.family]  # Matching it says what is wrong.
    weights = match_weights(fitting[0], naming, arrays, source, scan_axis)
    for other in fitting[1:]:
        reason = other.why_shapes_suggest_it(weights.sizes)
        if reason:
            raise SettingError(
                f"{source} has {fitting[0].title}'s names, but may be {other.title}: it has {reason}",
                *(Remedy({"model_type": family.model_type}) for family in (fitting[0], other)),
            )
    return weights
