"""A reader for each kind of source. Weights are read only to check that files are of one model."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from streamconv.basics.errors import InputError, safe_text
from streamconv.basics.memory import Budget
from streamconv.families import Family
from streamconv.families.llama import Llama
from streamconv.families.matching import EASYLM, HF, META
from streamconv.families.rules import EMBEDDING
from streamconv.formats import hf_folder
from streamconv.formats.checkpoint import read_catalog
from streamconv.formats.json_file import read_object
from streamconv.formats.tensor_file import read_tensors
from streamconv.settings.facts import TIED, Origin, Party
from streamconv.settings.hf_config import Config, read_config
from streamconv.settings.meta_params import MetaParams
from streamconv.sources import meta_folder
from streamconv.sources.model_folder import ModelFolder
from streamconv.sources.runs import unless_unusable
from streamconv.sources.saves import metadata_beside
from streamconv.sources.source import Arrays, Source
from streamconv.storage import Folder, locations, open_file, open_folder
from streamconv.weights.peft import PeftConfig
from streamconv.weights.recognize import families_called

_CONFIG_JSON = Origin(Party.SOURCE, hf_folder.CONFIG)


def json_beside(checkpoint: str) -> str:
    """Where `to-easylm` puts the settings of this checkpoint."""
    path, mark, query = checkpoint.partition("?") if locations.is_web(checkpoint) else (checkpoint, "", "")
    return f"{path}.json{mark}{query}"


def _read_json_beside(checkpoint: str, budget: Budget) -> Config | None:
    location = json_beside(checkpoint)
    # A signed URL is good for one file only, so a refusal to open this one means nothing.
    file = unless_unusable(lambda: open_file(location))
    if file is None:
        return None
    try:
        return read_config(file, Origin(Party.SOURCE, safe_text(locations.base_name(location))), budget)
    except InputError as error:
        error.add("It may hold the checkpoint's settings, so mend it, or else move it away")
        raise


def read_checkpoint(location: str, budget: Budget) -> Source:
    file = open_file(location)
    catalog = read_catalog(file, budget)
    config = _read_json_beside(location, budget)
    return Source(
        file.location,
        file.name,
        catalog.layout,
        EASYLM,
        catalog.arrays,
        (file,),
        config,
        small_files=(*metadata_beside(location), *([json_beside(location)] if config else [])),
        skipped={"optimizer state": catalog.optimizer_bytes} if catalog.optimizer_bytes else {},
        catalog=catalog,
    )


def read_meta_folder(location: str, budget: Budget) -> Source:
    found = meta_folder.MetaFolder(location, budget)
    origin = Origin(Party.SOURCE, meta_folder.PARAMS)
    return Source(
        found.folder.location,
        found.folder.name,
        found.layout,
        META,
        found.arrays,
        tuple(found.files.values()),
        MetaParams(found.params_file.name, origin, found.params),
        small_files=(found.params_file.location,),
        folder=found.folder,
    )


def read_hf_folder(location: str, budget: Budget, entry: str | None = None) -> Source:
    found = ModelFolder(location, budget, entry)
    folder = found.folder
    config = read_config(folder.open(hf_folder.CONFIG), _CONFIG_JSON, budget, may_be_trainer_config=False)
    if config.model_type is None:  # The first LLaMA folders name none.
        config = replace(config, document={**config.document, "model_type": Llama.model_type})
    family = families_called(str(config.model_type), f"{config.name} has that model_type")[0]
    buffers = {name: array for name, array in found.arrays.items() if name.endswith(family.anatomy.buffers)}
    arrays = _with_prefix(
        {name: array for name, array in found.arrays.items() if name not in buffers}, family
    )
    is_tied = next((claim.values[TIED] for claim in config.claims(family) if TIED in claim.values), False)
    skipped = sum(array.size for array in buffers.values())
    return Source(
        folder.location,
        folder.name,
        found.layout,
        HF,
        _with_embedding_under_its_own_name(arrays, family) if is_tied else arrays,
        tuple(found.files.values()),
        config,
        small_files=_model_files(folder, found.names),
        skipped={"buffers that every model works out": skipped} if buffers else {},
        folder=folder,
        is_tied=is_tied,
    )


def read_peft_folder(location: str, budget: Budget) -> Source:
    folder = open_folder(location)
    names = hf_folder.file_names(folder, also=[hf_folder.CONFIG])
    document = folder.open(hf_folder.ADAPTER_CONFIG)
    peft = PeftConfig(document.name, read_object(document, budget))
    name = next((name for name in hf_folder.ADAPTER_ENTRY_POINTS if name in names), hf_folder.ADAPTER_WEIGHTS)
    file, config = folder.open(name), None
    if hf_folder.CONFIG in names:  # Some trainers save the base's, as it was loaded, which may be in 4 bits.
        config = read_config(folder.open(hf_folder.CONFIG), _CONFIG_JSON, budget, may_be_trainer_config=False)
        config = config.without("quantization_config")
    small_files = [document.location, *_model_files(folder, names)]
    arrays = read_tensors(file, name, budget)
    return Source(
        folder.location,
        folder.name,
        "peft",
        HF,
        arrays,
        (file,),
        config,
        tuple(small_files),
        folder=folder,
        peft=peft,
    )


def _model_files(folder: Folder, names: Collection[str]) -> tuple[str, ...]:
    return tuple(locations.child(folder.location, name) for name in names if hf_folder.is_model_file(name))


def _with_prefix(arrays: Arrays, family: Family) -> Arrays:
    """A model that was saved without its head class, such as a LlamaModel, lacks the prefix `model.`."""
    embedding = next(rule.hf for rule in family.anatomy.rules if rule.role == EMBEDDING)
    prefix = embedding.partition(".")[0] + "."
    if any(name.startswith(prefix) for name in arrays):
        return arrays
    heads = {rule.hf for rule in family.anatomy.rules if not rule.hf.startswith(prefix)}
    return {name if name in heads else prefix + name: array for name, array in arrays.items()}


def _with_embedding_under_its_own_name(arrays: Arrays, family: Family) -> Arrays:
    """Of two tied weights, a library that stores each tensor once may have kept either name."""
    names = {rule.role: rule.hf for rule in family.anatomy.rules}
    renamed = {
        rule.hf: names[rule.tied_to]
        for rule in family.anatomy.rules
        if rule.tied_to and names[rule.tied_to] not in arrays
    }
    return {renamed.get(name, name): array for name, array in arrays.items()}
