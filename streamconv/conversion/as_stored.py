"""A model just as it is stored, for running or comparing it, with nothing to be written."""

from __future__ import annotations

from streamconv.basics.errors import InputError
from streamconv.basics.memory import Budget
from streamconv.conversion.settle import model_as_stored
from streamconv.families.family import Model
from streamconv.families.matching import Weights
from streamconv.formats.hf_folder import file_names, is_weight_file
from streamconv.settings.options import CheckedOptions
from streamconv.sources.parts import read_parts
from streamconv.sources.readers import read_hf_folder
from streamconv.storage import File, open_folder


def open_model(
    location: str, options: CheckedOptions, budget: Budget
) -> tuple[Model, Weights, tuple[File, ...]]:
    """The settings and the weights of a Hugging Face folder, and the files that hold the weights."""
    try:
        source = read_hf_folder(location, budget)
    except InputError as error:
        if not any(map(is_weight_file, file_names(open_folder(location)))):
            error.add("`score` runs a Hugging Face folder, so convert the checkpoint first")
        raise
    parts = read_parts(source, options, budget)
    return model_as_stored(parts, budget), parts.terms.weights.with_tied_weights(), source.files
