"""Everything that the user gave, opened: SOURCE, --base and --config."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from streamconv.basics.errors import UsageError
from streamconv.basics.memory import Budget
from streamconv.families import Family
from streamconv.families.matching import HF
from streamconv.formats import hf_folder
from streamconv.formats.json_file import read_object
from streamconv.settings.decide import gather
from streamconv.settings.facts import Fact
from streamconv.settings.generation import Generation, generation_keys
from streamconv.settings.hf_config import Config, read_config
from streamconv.settings.meta_params import MetaParams
from streamconv.settings.options import CheckedOptions
from streamconv.settings.questions import Question, is_among
from streamconv.sources.finding import open_source
from streamconv.sources.source import Source
from streamconv.storage import is_folder, locations, open_file, open_folder, open_if_present
from streamconv.tokenizer import VOCABULARY_FILES, has_tokenizer
from streamconv.weights.recipe import Recipe


@dataclass(frozen=True)
class Inputs:
    source: Source
    base: Source | None
    config: Source | None  # It has no arrays.
    options: CheckedOptions
    budget: Budget

    @property
    def describing(self) -> list[Source]:
        """SOURCE, and the model whose settings fill its gaps."""
        return list(filter(None, (self.source, self.config or self.base)))

    def facts(self, family: Family | None) -> list[Fact]:
        base, config = (each.facts if each else None for each in (self.base, self.config))
        return gather(family, self.options, self.source.facts, base, config)

    @property
    def model_configs(self) -> list[Config]:
        """Those that were written for transformers, whose other keys go along."""
        return [each.config for each in self.describing if each.config and not each.config.is_trainer_config]

    def with_weights_in(self, recipe: Recipe) -> list[Source]:
        """SOURCE, and the base if its weights go into the output."""
        is_merged = self.source.is_adapter and not self.options.adapter
        return [self.source, self.base] if self.base and (recipe.base or is_merged) else [self.source]

    def questions(self, recipe: Recipe) -> list[Question]:
        """About the keys and files that nothing has used, and about what an adapter leaves open."""
        keys = [key for each in self.describing for key in each.unread_keys(recipe.weights.family)]
        # A run's key that is also in its base's config came in with that config.
        in_configs = [item for config in self.model_configs for item in config.document.items()]
        # An adapter may lie in its base's folder, and then each has read the other's files.
        models = self.with_weights_in(recipe)
        read = [locations.canonical(file.location) for each in models for file in each.files]
        return [
            *(question for question in keys if question.found not in in_configs),
            *(question for each in models for question in each.questions if question.found not in read),
            *recipe.questions,
        ]

    @cached_property
    def tokenizer_holder(self) -> Source | None:
        """The model whose tokenizer is taken, unless --tokenizer gives another."""
        for model in () if self.options.tokenizer else (self.source, self.base):
            if model and model.folder and has_tokenizer(hf_folder.file_names(model.folder, VOCABULARY_FILES)):
                return model
        return None

    @cached_property
    def generations(self) -> list[Generation]:
        """As in transformers, the keys of a config.json stand in where a folder has no generation config."""
        found = []
        for model, option in zip(self.describing, (None, "config" if self.config else "base"), strict=False):
            file = model.folder and open_if_present(
                locations.child(model.location, hf_folder.GENERATION_CONFIG)
            )
            if file:
                found.append(Generation(file.name, option, read_object(file, self.budget), file.location))
            stands_in = (model.folder or model is self.config) and (not file or found[-1].follows_config)
            if stands_in and model.config and not model.config.is_trainer_config:
                found.append(Generation(model.config.name, option, generation_keys(model.config.document)))
        return found


def open_inputs(source: Source, options: CheckedOptions, budget: Budget) -> Inputs:
    if options.metadata and source.folder:
        raise UsageError(f"--metadata describes a checkpoint, and {source.name} is a folder")
    base = None
    if options.base:
        # A name that is meant for SOURCE's folder must not hide the base's own weights.
        own = hf_folder.file_names(source.folder) if source.folder and options.ignore_file else ()
        ignored = [
            name for name in options.ignore_file or () if not any(is_among(each, [name]) for each in own)
        ]
        for_base = CheckedOptions(no_metadata=options.no_metadata, ignore_file=ignored)
        base = open_source(options.base, for_base, budget, prefers_model=True)
    return Inputs(
        source, base, _read_config(options.config, budget) if options.config else None, options, budget
    )


def _read_config(given: str, budget: Budget) -> Source:
    """A config.json, its folder, a trainer's JSON or Meta's params.json."""
    folder = open_folder(given) if is_folder(given) else None
    file = open_file(locations.child(given, hf_folder.CONFIG) if folder else given)
    config = read_config(file, "--config", budget)
    is_metas = {"dim", "n_heads"} <= config.document.keys()
    described = MetaParams(config.name, config.origin, config.document) if is_metas else config
    return Source(
        location=given,
        name=file.name,
        layout="config",
        naming=HF,
        arrays={},
        files=(),
        facts=described.facts,
        unread_keys=described.unread_keys,
        config=None if is_metas else config,
        folder=folder,
        small_files=(file.location,),
    )
