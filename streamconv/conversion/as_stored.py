"""A model just as it is stored, for running or comparing it, with nothing to be written."""

from __future__ import annotations

from streamconv.basics.errors import InputError
from streamconv.basics.memory import Budget
from streamconv.conversion.settle import refuse_untied_head
from streamconv.families.family import Model
from streamconv.families.matching import Weights
from streamconv.formats import hf_folder
from streamconv.settings.asking import settled_model
from streamconv.settings.decide import decide
from streamconv.settings.facts import TIED
from streamconv.settings.options import CheckedOptions
from streamconv.settings.questions import refuse_unanswered
from streamconv.sources.combining import combine
from streamconv.sources.inputs import open_inputs
from streamconv.sources.model_folder import holds_hf_model, read_hf_folder
from streamconv.sources.source import Source
from streamconv.storage import open_folder


def model_as_stored(source: Source, options: CheckedOptions, budget: Budget) -> tuple[Model, Weights]:
    inputs = open_inputs(source, options, budget)
    recipe = combine(inputs)
    if source.folder:
        refuse_unanswered(source.unread_keys(recipe.weights.family), options)
    settings = decide(inputs.facts(recipe.weights.family), recipe.weights)
    model = settled_model(settings, recipe.weights)
    refuse_untied_head(recipe.weights, settings[TIED], budget)
    return model, recipe.weights


def open_model(location: str, options: CheckedOptions, budget: Budget) -> tuple[Model, Weights]:
    """The settings and the weights of a Hugging Face folder."""
    folder = open_folder(location)
    names = hf_folder.file_names(folder)
    try:
        hf_folder.refuse_adapter(folder, names)
        source = read_hf_folder(folder, names, options, budget)
    except InputError as error:
        if not holds_hf_model(names) and not any(name.startswith("step-") for name in folder.subfolders()):
            error.add("`score` runs a Hugging Face folder, so convert the checkpoint first")
        raise
    model, weights = model_as_stored(source, options, budget)
    return model, weights.with_tied_weights()
