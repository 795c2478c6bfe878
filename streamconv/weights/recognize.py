"""Which family a model is of, from its weights' names and the model_type that was decided."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from streamconv.basics.errors import InputError, Remedy, SettingError
from streamconv.families import FAMILIES, Family, families_of_type
from streamconv.families.matching import EASYLM, HF, Naming, Weights, fit_names, match_weights
from streamconv.formats.tensor_file import as_in_pytorch
from streamconv.formats.views import StoredArray
from streamconv.settings.asking import if_of_another_run, unsupported
from streamconv.settings.facts import Fact

_UNSUPPORTED_NAMES = {"roberta": r"^roberta/", "opt": r"(^|/)decoder/(layers|embed_)"}


def _refuse_unsupported(names: Collection[str]) -> None:
    for model_type, pattern in _UNSUPPORTED_NAMES.items():
        for name in names:
            if re.search(pattern, name):
                raise unsupported(model_type, f"it has the weight {name}")


def vision_weights(names: Collection[str]) -> list[str]:
    return [name for name in names if any(name in family.anatomy.vision for family in FAMILIES)]


def _families_with_names(names: Collection[str], source: str) -> list[Family]:
    """Those whose names a checkpoint has, all of them and no others."""
    fits = (fit_names(family, EASYLM, names, source) for family in FAMILIES)
    return [fit.family for fit in fits if not fit.unknown and not fit.missing]


def _are_shared_flax_names(names: Collection[str]) -> bool:
    return any(name.startswith("model/embed_tokens/") for name in names)


def recognize(
    arrays: Mapping[str, StoredArray],
    naming: Naming,
    source: str,
    model_type: Fact | None,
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
            f"{model_type.origin} describes {candidates[0].title}, but {source} has the weights of "
            f"{exact[0].title}{if_of_another_run(model_type)}"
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
