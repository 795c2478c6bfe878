"""The reader of an EasyLM checkpoint, with the run's metadata or the JSON of `to-easylm` beside it."""

from __future__ import annotations

from dataclasses import replace

from streamconv.basics.errors import IncompleteError, InputError, safe_text
from streamconv.basics.memory import Budget
from streamconv.families import Family
from streamconv.families.matching import EASYLM
from streamconv.formats.checkpoint import read_catalog
from streamconv.settings.facts import Fact
from streamconv.settings.hf_config import Config, read_config
from streamconv.settings.metadata import Metadata
from streamconv.settings.options import CheckedOptions
from streamconv.settings.questions import Question
from streamconv.sources import saves
from streamconv.sources.runs import unless_unusable
from streamconv.sources.siblings import about_sibling
from streamconv.sources.source import Source
from streamconv.storage import File, locations, open_file
from streamconv.weights import lora


def json_beside(checkpoint: str) -> str:
    """Where `to-easylm` puts the settings of this checkpoint."""
    path, mark, query = checkpoint.partition("?") if locations.is_web(checkpoint) else (checkpoint, "", "")
    return f"{path}.json{mark}{query}"


def read_checkpoint(location: str, options: CheckedOptions, budget: Budget) -> Source:
    file = open_file(location)
    catalog = read_catalog(file, budget)
    config = _read_json_beside(location, budget)
    metadata = None if catalog.damage else _read_metadata(file, config, options)
    step, notes = saves.step_of(file, catalog.step, metadata), []
    if step is None and metadata and metadata.step is not None:
        notes.append(
            f"{metadata.name} is of step {metadata.step}, but seems to be from a later save than these "
            "weights, so their step is left unknown"
        )

    def facts(family: Family | None) -> list[Fact]:
        of_run = metadata.facts(family, has_score_head="score/kernel" in catalog.arrays) if metadata else []
        return of_run + (config.facts(family) if config else [])

    def unread_keys(family: Family) -> list[Question]:
        return [key for each in (metadata, config) if each for key in each.unread_keys(family)]

    json_location = json_beside(location) if config else None
    kind_of_damage = IncompleteError if catalog.is_cut_short else InputError
    return Source(
        location=file.location,
        name=file.name,
        layout=catalog.layout,
        naming=EASYLM,
        arrays=catalog.arrays,
        files=(file,),
        facts=facts,
        unread_keys=unread_keys,
        adapter=lora.adapter_in(catalog.arrays, file.name, metadata),
        questions=about_sibling(
            metadata.tokenizer_location if metadata else None, options.base, "tokenizer", "PATH"
        ),
        config=config,
        small_files=tuple(filter(None, (*saves.metadata_beside(location), options.metadata, json_location))),
        skipped={"optimizer state": catalog.optimizer_bytes} if catalog.optimizer_bytes else {},
        step=step,
        is_train_state=catalog.step is not None or catalog.optimizer_bytes > 0,
        stack_axis=metadata and metadata.config.get("param_scan_axis"),
        damage=kind_of_damage(catalog.damage) if catalog.damage else None,
        notes=tuple(notes),
    )


def _read_json_beside(checkpoint: str, budget: Budget) -> Config | None:
    location = json_beside(checkpoint)
    # A signed URL is good for one file only, so a refusal to open this one means nothing.
    file = unless_unusable(lambda: open_file(location))
    if file is None:
        return None
    try:
        config = read_config(file, safe_text(locations.base_name(location)), budget)
    except InputError as error:
        error.add("It may hold the checkpoint's settings, so mend it, or else move it away")
        raise
    return replace(config, is_beside_checkpoint=True)


def _read_metadata(checkpoint: File, config: Config | None, options: CheckedOptions) -> Metadata | None:
    if options.metadata:
        return saves.load_metadata(options.metadata)
    # A checkpoint that `to-easylm` wrote into a run's folder is not one of that run's saves.
    has_trainers_name = saves.TRAINER_NAME.fullmatch(locations.base_name(checkpoint.location))
    if options.no_metadata or (config and config.model_type and not has_trainers_name):
        return None
    return saves.find_metadata(checkpoint.location)
