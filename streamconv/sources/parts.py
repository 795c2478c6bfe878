"""Everything that a model is made of: the source, its base, and whoever has a say in its settings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from streamconv.basics.errors import IncompleteError, InputError, some_of
from streamconv.basics.memory import Budget
from streamconv.families.matching import Weights, match_weights
from streamconv.families.rules import SCORE_HEAD
from streamconv.formats import hf_folder
from streamconv.settings.claims import (
    FROM_ROPE_LAYOUT,
    FROM_SET,
    LAYOUT_OF_BASE,
    Claim,
    Claimant,
    Decision,
    Origin,
    Party,
)
from streamconv.settings.hf_config import read_config
from streamconv.settings.metadata import Metadata
from streamconv.settings.of_base import OfBase
from streamconv.settings.options import CheckedOptions
from streamconv.settings.precedence import ranked
from streamconv.settings.presets import Preset
from streamconv.settings.stated import StatedSettings
from streamconv.sources import saves
from streamconv.sources.finding import open_source
from streamconv.sources.runs import may_be_unfinished
from streamconv.sources.source import Arrays, Source, refuse_changed
from streamconv.storage import is_folder, locations, open_file
from streamconv.weights import diffs, lora, recognize
from streamconv.weights.rotary_pattern import RotaryPattern, read_rotary_pattern

FROM_CONFIG = Origin(Party.BASE, "--config")


@dataclass(frozen=True)
class Parts:
    source: Source
    base: Source | None
    described: Source | None  # The base, unless --config takes the place of its settings.
    metadata: Metadata | None
    step: int | None
    model_type: Decision
    weights: Weights  # The source's weights. For an adapter, they are its base's.
    diff_base: Weights | None  # The base's weights, if `weights` are a diff.
    base_is_unconfirmed: bool  # Whether the diff's values could not show that it is their base.
    factors: lora.Factors | None
    pattern: RotaryPattern | None
    claims: tuple[Claim, ...]
    config_files: tuple[str, ...]  # The locations of the metadata and --config.

    @property
    def sources(self) -> list[Source]:
        return [self.source, self.base] if self.base else [self.source]

    @property
    def trained_weights(self) -> Weights:
        """Those whose values can show something. A diff's own say little, but its base has the same heads."""
        return self.diff_base or self.weights


def read_parts(
    source: Source,
    options: CheckedOptions,
    budget: Budget,
    recalled: Sequence[Claimant] = (),
    base_describes: bool = True,
) -> Parts:
    """For `verify`, `recalled` is what OUTPUT says of itself, and `base_describes` is false if the
    conversion took the base model's settings from a --config.
    """
    with _naming_a_save_in_progress(source, budget):
        arrays = _usable_arrays(source, options)
        factors = {name: array for name, array in arrays.items() if lora.is_factor(name)}
        own = {name: array for name, array in arrays.items() if name not in factors}
        is_adapter = bool(factors) and not own

        metadata = _metadata(source, options)
        base = _base(source, options, budget, metadata, holds_factors=bool(factors), is_adapter=is_adapter)
        config = _config_location(options)
        described = base if base_describes and not config else None
        claimants = [*_claimants(source, base, bool(described), metadata, config, options, budget), *recalled]

        model_type = recognize.decide_model_type(claimants)
        scan_axis = metadata and metadata.config.get("param_scan_axis")
        diff_base, unconfirmed = None, False
        if not is_adapter:
            weights = recognize.recognize(own, source.naming, source.name, model_type, scan_axis)
            diff_base = _diff_base(source, weights, base, options, scan_axis)
            if base and diff_base and not options.no_diff_check:
                unconfirmed = not diffs.require_diff_of(source.name, weights, base.name, diff_base)
        elif base:
            weights = recognize.recognize(
                _usable_arrays(base, options), base.naming, base.name, model_type, scan_axis
            )
            if base.is_checkpoint and not options.no_diff_check:
                diffs.require_whole_base(base.name, weights)
        else:
            weights = lora.weights_without_values(source.name, model_type, claimants)
        matched = lora.match_factors(factors, weights, source.name, metadata) if factors else None

    budget.allow_for_layer(sum(each.view.size for (_, layer), each in weights.stored.items() if layer == 0))
    claims = []
    for claimant in claimants:
        if claimant is metadata and metadata.describes_only_the_policy and weights.has(SCORE_HEAD):
            claims.append(metadata.doubts_about_value_model(weights.family))
        else:
            claims += claimant.claims(weights.family)
    if layouts := ranked(claims, LAYOUT_OF_BASE):
        if diff_base:
            diff_base = replace(diff_base, own_layout=layouts[0].value)
        else:
            weights = replace(weights, own_layout=layouts[0].value)
    return Parts(
        source=source,
        base=base,
        described=described,
        metadata=metadata,
        step=saves.step_of(source.files[0], source.catalog.step, metadata) if source.catalog else None,
        model_type=model_type or Decision(weights.family.model_type, recognize.FROM_NAMES),
        weights=weights,
        diff_base=diff_base,
        base_is_unconfirmed=unconfirmed,
        factors=matched,
        pattern=read_rotary_pattern(diff_base or weights),
        claims=(*claims, matched.alpha) if matched else tuple(claims),
        config_files=tuple(filter(None, (options.metadata, config))),
    )


@contextmanager
def _naming_a_save_in_progress(source: Source, budget: Budget) -> Iterator[None]:
    """A file that is being written looks wrong in all sorts of ways. Name the real cause."""
    try:
        yield
    except InputError as error:
        refuse_changed(source.files)
        if isinstance(error, IncompleteError) and may_be_unfinished(source.location, budget):
            raise InputError(
                "the trainer may still be writing this checkpoint, its newest, so try again later. "
                f"For now, {error}",
                retry=True,
            ) from None
        raise


def _usable_arrays(source: Source, options: CheckedOptions) -> Arrays:
    if source.catalog and source.catalog.damage:
        raise (IncompleteError if source.catalog.is_cut_short else InputError)(source.catalog.damage)
    vision = recognize.vision_weights(source.arrays)
    if vision and not options.text_only:
        raise InputError(
            f"{source.name} is a vision model: it has {some_of(vision)}, for which transformers has no "
            "class. To drop them and keep a model that is exact on text, pass --text-only"
        )
    return {name: array for name, array in source.arrays.items() if name not in vision}


def _metadata(source: Source, options: CheckedOptions) -> Metadata | None:
    if options.metadata:
        return saves.load_metadata(options.metadata)
    # A checkpoint that `to-easylm` wrote into a run's folder is not one of that run's saves.
    is_ours = (
        source.config and source.config.model_type and not saves.TRAINER_NAME.fullmatch(source.published_name)
    )
    if options.no_metadata or is_ours or not source.is_checkpoint:
        return None
    return saves.find_metadata(source.location)


def _base(
    source: Source,
    options: CheckedOptions,
    budget: Budget,
    metadata: Metadata | None,
    *,
    holds_factors: bool,
    is_adapter: bool,
) -> Source | None:
    if options.adapter and not holds_factors:
        raise InputError(
            f"--adapter is for a LoRA run, and {source.name} holds no LoRA tensors; leave it out"
        )
    if options.base:
        if holds_factors and not is_adapter:
            raise InputError(f"{source.name} holds its base beside its LoRA tensors; leave out --base")
        return open_source(options.base, budget)
    if is_adapter and not options.adapter:
        named = metadata and metadata.base_location
        raise InputError(
            f"{source.name} is a LoRA adapter. Give the model that it was trained on with --base"
            + (
                f". Its metadata names {named}"
                if named
                else ": its EasyLM checkpoint, or its Hugging Face folder"
            )
            + ". Or write the adapter alone, for PEFT, with `streamconv convert --adapter`"
        )
    return None


def _config_location(options: CheckedOptions) -> str | None:
    if options.config and is_folder(options.config):
        return locations.child(options.config, hf_folder.CONFIG)
    return options.config


def _claimants(
    source: Source,
    base: Source | None,
    describes: bool,
    metadata: Metadata | None,
    config: str | None,
    options: CheckedOptions,
    budget: Budget,
) -> list[Claimant]:
    claimants: list[Claimant | None] = [
        StatedSettings(FROM_SET, options.settings),
        StatedSettings(FROM_ROPE_LAYOUT, {"rope_layout": options.rope_layout})
        if options.rope_layout
        else None,
        read_config(open_file(config), FROM_CONFIG, budget) if config else None,
        OfBase(base.config, describes) if base and base.config else None,
        metadata,
        source.config,
        Preset(options.preset) if options.preset else None,
    ]
    return [claimant for claimant in claimants if claimant]


def _diff_base(
    source: Source, weights: Weights, base: Source | None, options: CheckedOptions, scan_axis: object
) -> Weights | None:
    """The weights of a diff's base. Refuses a diff that has no --base."""
    if base is None:
        # A folder of differences becomes a faithful checkpoint of differences, so nothing is lost there.
        if source.is_checkpoint and not options.no_diff_check:
            diffs.require_whole_model(source.name, weights)
        return None
    found = match_weights(weights.family, base.naming, _usable_arrays(base, options), base.name, scan_axis)
    if base.is_tied:
        found = found.with_tied_weights()
    diffs.require_same_shapes(source.name, weights, base.name, found)
    return found
