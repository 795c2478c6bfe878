"""Which stored weights add up to the model.

- A whole model stands alone. A --base is only checked to be its ancestor.
- A diff is added to --base.
- A LoRA adapter, from a trainer or from PEFT, adds the product of each pair of its factors to --base.
- Some LoRA runs hold their base's weights too, and so are whole models with an adapter.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from streamconv.basics.errors import InputError, some_of
from streamconv.families.matching import Weights
from streamconv.settings.facts import Claimant, Decision, Origin, Party
from streamconv.settings.metadata import Metadata
from streamconv.settings.options import CheckedOptions
from streamconv.sources.source import Arrays, Source
from streamconv.storage import locations
from streamconv.weights import diffs, lora, peft, recognize


@dataclass(frozen=True)
class Terms:
    weights: Weights  # The source's. For an adapter, they are its base's.
    diff_base: Weights | None = None  # The base's, if `weights` are a diff.
    factors: lora.Factors | None = None
    weights_are_from_base: bool = False  # True for an adapter that is merged into --base.
    adds_base: bool = False  # Whether the weights of --base go into the output.
    base_is_unconfirmed: bool = False  # Whether a diff's values could not show that this is their base.

    @property
    def trained(self) -> Weights:
        """Those whose values can show something. A diff's own say little, but its base has the same heads."""
        return self.diff_base or self.weights

    def with_layout_of_base(self, layout: str) -> Terms:
        if self.diff_base:
            return replace(self, diff_base=replace(self.diff_base, own_layout=layout))
        return (
            replace(self, weights=replace(self.weights, own_layout=layout))
            if self.weights_are_from_base
            else self
        )


def read_terms(
    source: Source,
    base: Source | None,
    metadata: Metadata | None,
    model_type: Decision | None,
    claimants: Sequence[Claimant],
    options: CheckedOptions,
) -> Terms:
    scan_axis = metadata and metadata.config.get("param_scan_axis")

    def weights_of(model: Source, arrays: Arrays, model_type: Decision | None) -> Weights:
        weights = recognize.recognize(arrays, model.naming, model.name, model_type, scan_axis)
        if model is base and not options.no_diff_check:
            diffs.require_whole_base(model.name, weights)
        return weights

    if base and base.is_adapter:
        raise InputError(
            f"the base {base.name} is an adapter. Give the adapter as SOURCE, and its model as --base"
        )
    arrays = _usable_arrays(source, options)
    factors = {name: array for name, array in arrays.items() if lora.is_factor(name)}
    own = {name: array for name, array in arrays.items() if name not in factors}
    if options.adapter and not factors:
        raise InputError(f"--adapter is for a LoRA run, and {source.name} is none; leave it out")

    if source.peft:
        if base is None:
            raise _lacks_base(source, metadata)
        of_base = weights_of(base, _usable_arrays(base, options), model_type)
        weights, matched = peft.match_adapter(arrays, source.peft, of_base, source.name)
        return Terms(weights, factors=matched, weights_are_from_base=True, adds_base=True)
    if own or not factors:
        terms = Terms(weights_of(source, own, model_type))
        if base:
            as_source = Decision(terms.weights.family.model_type, Origin(Party.SHAPES, "SOURCE"))
            of_base = weights_of(base, _usable_arrays(base, options), as_source)
            terms = _on_its_base(source, terms.weights, base, of_base, not options.no_diff_check)
        elif not options.no_diff_check:
            diffs.require_whole_model(source.name, terms.weights)
    elif base:
        weights = weights_of(base, _usable_arrays(base, options), model_type)
        terms = Terms(weights, weights_are_from_base=True, adds_base=not options.adapter)
    elif options.adapter:
        terms = Terms(lora.weights_without_values(source.name, model_type, claimants))
    else:
        raise _lacks_base(source, metadata)
    if factors:
        terms = replace(terms, factors=lora.match_factors(factors, terms.weights, source.name, metadata))
    return terms


def _usable_arrays(source: Source, options: CheckedOptions) -> Arrays:
    if source.catalog and source.catalog.damage:
        raise InputError(source.catalog.damage)
    vision = recognize.vision_weights(source.arrays)
    if vision and not options.text_only:
        raise InputError(
            f"{source.name} is a vision model: it has {some_of(vision)}, for which transformers has no "
            "class. To drop them and keep a model that is exact on text, pass --text-only"
        )
    return {name: array for name, array in source.arrays.items() if name not in vision}


def _on_its_base(source: Source, weights: Weights, base: Source, of_base: Weights, is_checked: bool) -> Terms:
    of_base = of_base.with_tied_weights() if base.is_tied else of_base
    both = source.name, weights, base.name, of_base
    diffs.require_same_shapes(*both)
    if not diffs.is_diff_over(*both, is_checked):
        return Terms(weights)
    diffs.require_every_weight(*both)
    is_unconfirmed = is_checked and not diffs.require_diff_of(*both)
    return Terms(weights, of_base, adds_base=True, base_is_unconfirmed=is_unconfirmed)


def _lacks_base(source: Source, metadata: Metadata | None) -> InputError:
    error = InputError(f"{source.name} is a LoRA adapter. Give the model that it was trained on with --base")
    if source.peft:
        if name := source.peft.base_name:
            error.add(f"Its config names {'hf://' * locations.looks_like_a_repository(name)}{name}")
        return error
    if metadata and metadata.base_location:
        error.add(f"Its metadata names {metadata.base_location}")
    error.add("Or write the adapter alone, for PEFT, with `streamconv convert --adapter`")
    return error
