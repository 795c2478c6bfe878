"""The reader of a PEFT adapter's folder."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from streamconv.basics.memory import Budget
from streamconv.families.matching import HF
from streamconv.formats import hf_folder
from streamconv.formats.json_file import read_object
from streamconv.formats.tensor_file import read_tensors
from streamconv.settings.options import CheckedOptions
from streamconv.sources.model_folder import model_files, read_folders_config
from streamconv.sources.siblings import about_sibling
from streamconv.sources.source import Source
from streamconv.sources.twins import refuse_other_weights
from streamconv.storage import Folder, locations
from streamconv.weights import peft
from streamconv.weights.peft_config import PeftConfig
from streamconv.weights.recipe import Adapter


def read_peft_folder(
    folder: Folder, names: Collection[str], options: CheckedOptions, budget: Budget
) -> Source:
    document = folder.open(hf_folder.ADAPTER_CONFIG)
    adapter_config = PeftConfig(document.name, read_object(document, budget))
    name, *twins = (name for name in hf_folder.ADAPTER_ENTRY_POINTS if name in names)
    file, config = folder.open(name), None
    arrays = read_tensors(file, name, budget)
    for twin in twins:
        refuse_other_weights(arrays, folder, twin, f"{name} and {twin}", False, budget)
    if hf_folder.CONFIG in names:  # Some trainers save the base's, as it was loaded, which may be in 4 bits.
        config = read_folders_config(folder, budget).without("quantization_config")

    base, hint = adapter_config.base_name, ""
    if base:
        hint = f"Its config names {'hf://' * locations.looks_like_a_repository(base)}{base}"
    return Source(
        location=folder.location,
        name=folder.name,
        layout="peft",
        naming=HF,
        arrays=arrays,
        files=(file,),
        facts=lambda family: config.facts(family) if config else [],
        unread_keys=lambda family: (
            adapter_config.unread_keys() + (config.unread_keys(family) if config else [])
        ),
        adapter=Adapter(
            arrays.keys(), partial(peft.match_adapter, arrays, adapter_config, folder.name), hint
        ),
        questions=about_sibling(base, options.base, "ignore_key", "base_model_name_or_path"),
        config=config,
        folder=folder,
        small_files=(document.location, *model_files(folder, names)),
    )
