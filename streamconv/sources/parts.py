"""Everything that a model is made of: the source, its base, and whoever has a say in its settings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from streamconv.basics.errors import IncompleteError, InputError
from streamconv.basics.memory import Budget
from streamconv.families.matching import HF
from streamconv.families.rules import SCORE_HEAD
from streamconv.formats import hf_folder
from streamconv.settings.decide import ranked
from streamconv.settings.facts import (
    FROM_ROPE_LAYOUT,
    FROM_SET,
    LAYOUT_OF_BASE,
    Claim,
    Claimant,
    Decision,
    Origin,
    Party,
)
from streamconv.settings.hf_config import Config, as_flax_ran_it, read_config
from streamconv.settings.meta_params import MetaParams
from streamconv.settings.metadata import Metadata
from streamconv.settings.of_base import OfBase
from streamconv.settings.options import CheckedOptions
from streamconv.settings.presets import Preset
from streamconv.settings.questions import Question
from streamconv.settings.stated import StatedSettings
from streamconv.sources import saves
from streamconv.sources.finding import open_source
from streamconv.sources.runs import may_be_unfinished
from streamconv.sources.source import Source, refuse_changed
from streamconv.sources.terms import Terms, read_terms
from streamconv.storage import is_folder, locations, open_file
from streamconv.weights import recognize
from streamconv.weights.rotary_pattern import RotaryPattern, read_rotary_pattern

FROM_CONFIG = Origin(Party.BASE, "--config")


@dataclass(frozen=True)
class Parts:
    source: Source
    base: Source | None
    metadata: Metadata | None
    config: Config | MetaParams | None  # That of --config.
    configs: tuple[Config, ...]  # Every config.json or trainer's JSON that counts, the source's first.
    step: int | None
    model_type: Decision
    terms: Terms
    pattern: RotaryPattern | None
    claims: tuple[Claim, ...]
    base_folders: tuple[str, ...]  # --base and --config, as typed, where they are Hugging Face folders.
    inputs: tuple[str, ...]  # The locations of the files that must not be lost.

    questions: list[Question]

    @property
    def sources(self) -> list[Source]:
        """Those whose weights go into the output."""
        return [self.source, self.base] if self.base and self.terms.adds_base else [self.source]


def read_parts(
    source: Source,
    options: CheckedOptions,
    budget: Budget,
    of_output: Sequence[Claimant] = (),
    base_describes: bool = True,
) -> Parts:
    """For `verify`, `of_output` is what OUTPUT says of itself, and `base_describes` is false if the
    conversion took the base model's settings from a --config.
    """
    with _naming_a_save_in_progress(source, budget):
        if source.catalog and source.catalog.damage:
            raise (IncompleteError if source.catalog.is_cut_short else InputError)(source.catalog.damage)
        metadata = saves.load_metadata(options.metadata) if options.metadata else _metadata(source, options)
        base = open_source(options.base, budget, prefers_model_folder=True) if options.base else None
        config_file = _config_location(options)
        config = _read_config(config_file, budget) if config_file else None
        of_base = [
            OfBase(file, describes=base_describes and not config)
            for file in ((_metadata(base, options), base.config) if base else ())
            if file
        ]
        preset = Preset(options.preset) if options.preset else None
        everyone = [*_typed(options), *of_output, config, *of_base, metadata, source.config, preset]
        claimants = [claimant for claimant in everyone if claimant]
        model_type = recognize.decide_model_type(claimants)
        terms = read_terms(source, base, metadata, model_type, claimants, options)

    weights = terms.weights
    budget.allow_for_layer(sum(each.view.size for (_, layer), each in weights.stored.items() if layer == 0))
    claims = [terms.factors.claim] if terms.factors else []
    for claimant in claimants:
        if claimant is metadata and metadata.describes_only_the_policy and weights.has(SCORE_HEAD):
            claims.append(metadata.doubts_about_value_model(weights.family))
        elif claimant is source.config and source.folder and source.layout == "flax":
            claims += map(as_flax_ran_it, claimant.claims(weights.family))
        else:
            claims += claimant.claims(weights.family)
    if layouts := ranked(claims, LAYOUT_OF_BASE):
        terms = terms.with_layout_of_base(layouts[0].value)
    if not source.is_checkpoint:  # Then nothing about the source's own layout is open.
        claims = [claim.without([LAYOUT_OF_BASE]) for claim in claims]
    configs = (source.config, config, *(each.file for each in of_base if each.describes))
    base_files = [*base.small_files, *(file.location for file in base.files)] if base else []
    folders = (
        options.base if base and base.folder and base.naming is HF else None,
        options.config if options.config != config_file else None,
    )
    described_by = [metadata, source.config, config, *(each.file for each in of_base if each.describes)]
    in_configs = [
        item
        for each in configs
        if isinstance(each, Config) and not each.is_trainer_config
        for item in each.document.items()
    ]
    unread = [
        key
        for file in described_by
        if isinstance(file, (Metadata, Config, MetaParams))
        for key in file.unread_keys(weights.family)
    ]
    return Parts(
        questions=[question for question in unread if question.found not in in_configs],
        source=source,
        base=base,
        metadata=metadata,
        config=config,
        configs=tuple(each for each in configs if isinstance(each, Config)),
        step=saves.step_of(source.files[0], source.catalog.step, metadata) if source.catalog else None,
        model_type=model_type or Decision(weights.family.model_type, recognize.FROM_NAMES),
        terms=terms,
        pattern=read_rotary_pattern(terms.trained),
        claims=tuple(claims),
        base_folders=tuple(filter(None, folders)),
        inputs=(*source.small_files, *base_files, *filter(None, (options.metadata, config_file))),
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


def _metadata(source: Source, options: CheckedOptions) -> Metadata | None:
    # A checkpoint that `to-easylm` wrote into a run's folder is not one of that run's saves.
    is_ours = (
        source.config and source.config.model_type and not saves.TRAINER_NAME.fullmatch(source.published_name)
    )
    if options.no_metadata or is_ours or not source.is_checkpoint:
        return None
    return saves.find_metadata(source.location)


def _config_location(options: CheckedOptions) -> str | None:
    if options.config and is_folder(options.config):
        return locations.child(options.config, hf_folder.CONFIG)
    return options.config


def _read_config(location: str, budget: Budget) -> Config | MetaParams:
    config = read_config(open_file(location), FROM_CONFIG, budget)
    is_meta_params = {"dim", "n_heads"} <= config.document.keys()
    return MetaParams(config.name, config.origin, config.document) if is_meta_params else config


def _typed(options: CheckedOptions) -> list[Claimant]:
    layout = {"rope_layout": options.rope_layout} if options.rope_layout else {}
    return [StatedSettings(FROM_SET, options.settings), StatedSettings(FROM_ROPE_LAYOUT, layout)]
