"""From a model with settled settings to the files of a folder, an adapter or a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from streamconv.basics.dtypes import DType
from streamconv.conversion.record import RECORD, Record, make_record
from streamconv.engine.plan import Plan, plan_adapter, plan_checkpoint, plan_folder
from streamconv.families.family import Model
from streamconv.families.matching import HF
from streamconv.formats import hf_folder, json_file
from streamconv.settings import generation, hf_config
from streamconv.settings.facts import ALPHA, Settings
from streamconv.settings.hf_config import RECORD_KEY
from streamconv.sources.checkpoint_file import json_beside
from streamconv.sources.inputs import Inputs
from streamconv.storage import File, locations
from streamconv.tokenizer import Tokenizer, folder_beside
from streamconv.weights.peft_config import peft_config
from streamconv.weights.recipe import Recipe


class Format(Enum):
    FOLDER = auto()
    ADAPTER = auto()  # A folder for PEFT.
    CHECKPOINT = auto()


@dataclass(frozen=True)
class Target:
    format: Format
    location: str  # Empty for a folder that is only imagined, as by `inspect`.
    streaming: bool = True  # A checkpoint may have flax's plain layout instead.

    @property
    def is_model_folder(self) -> bool:
        return self.format is Format.FOLDER


@dataclass(frozen=True)
class Conversion:
    inputs: Inputs
    recipe: Recipe
    target: Target
    settings: Settings
    model: Model
    tokenizer: Tokenizer | None
    plan: Plan
    documents: Mapping[str, dict[str, Any]]  # The JSON files that follow from the model, by name.
    record: Record
    small_files: Mapping[str, bytes]  # Every file but the weights.
    notes: Sequence[str]  # How the small files differ from what was read.
    leaves_tokenizer: bool = False  # Whether the inputs have one that could not be converted.

    @property
    def weight_files(self) -> list[File]:
        return [file for source in self.inputs.with_weights_in(self.recipe) for file in source.files]

    @property
    def input_files(self) -> list[str]:
        """The locations of all that it was made from."""
        inputs = self.inputs
        found = [inputs.options.chat_template, *(self.tokenizer.inputs if self.tokenizer else ())]
        for model in filter(None, (inputs.source, inputs.base, inputs.config)):
            found += [*model.small_files, *(file.location for file in model.files)]
        found += [each.location for each in (inputs.generations if self.target.is_model_folder else ())]
        return list(filter(None, found))


def lay_out(
    inputs: Inputs,
    recipe: Recipe,
    target: Target,
    settings: Settings,
    model: Model,
    tokenizer: Tokenizer | None,
    dtype: DType | None,
) -> Conversion:
    recipe_with_alpha = replace(recipe, alpha=settings[ALPHA].value) if ALPHA in settings else recipe
    notes, tokenizer_folder = list(tokenizer.notes if tokenizer else ()), ""
    if target.format is Format.CHECKPOINT:
        plan = plan_checkpoint(recipe_with_alpha, model, dtype, target.streaming)
        documents = {record_file(target): model.trainer_config()}
        tokenizer_folder = locations.base_name(folder_beside(target.location)) + "/"
    elif target.format is Format.ADAPTER:
        plan = plan_adapter(recipe_with_alpha, model, dtype)
        documents = {
            hf_folder.ADAPTER_CONFIG: peft_config(recipe_with_alpha, model, _name_for_peft(inputs, target))
        }
    else:
        plan = plan_folder(recipe_with_alpha, model, dtype)
        generating = generation.generation_config(inputs.generations, settings, recipe.weights)
        notes += generation.notes_on_generation(generating, inputs.generations, settings)
        config = hf_config.model_config(
            model, plan.main_dtype, inputs.model_configs, inputs.options.ignore_key
        )
        documents = {
            hf_folder.CONFIG: config,
            hf_folder.INDEX: plan.index(),
            hf_folder.GENERATION_CONFIG: generating,
        }

    small_files = {name: json_file.serialize(document) for name, document in documents.items()}
    if tokenizer:
        files = tokenizer.files(model.max_position_embeddings)
        small_files |= {tokenizer_folder + name: content for name, content in files.items()}
    record = make_record(inputs, recipe, settings, dtype, small_files)
    if target.format is Format.CHECKPOINT:
        holder = model.trainer_config() | {RECORD_KEY: record.brief()}
    else:
        holder = record.document()
    small_files[record_file(target)] = json_file.serialize(holder)
    return Conversion(
        inputs, recipe, target, settings, model, tokenizer, plan, documents, record, small_files, notes
    )


def record_file(target: Target) -> str:
    return locations.base_name(json_beside(target.location)) if target.format is Format.CHECKPOINT else RECORD


def _name_for_peft(inputs: Inputs, target: Target) -> tuple[str | None, str | None]:
    """The base's name and revision. A path is given only to an adapter that stays on this machine."""
    for model, given in ((inputs.base, inputs.options.base), (inputs.config, inputs.options.config)):
        if not (given and model and model.folder and model.naming is HF):
            continue
        if on_hub := locations.hub_repository(given):
            return on_hub
        if not (locations.scheme_of(given) or locations.scheme_of(target.location)):
            return locations.absolute(given), None
    return None, None
