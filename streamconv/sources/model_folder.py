"""The reader of a Hugging Face folder, which takes the tensors that transformers would load."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from streamconv.basics.errors import InputError, NotFoundError, some_of
from streamconv.basics.memory import Budget
from streamconv.families import Family
from streamconv.families.llama import Llama
from streamconv.families.matching import HF
from streamconv.families.rules import EMBEDDING
from streamconv.formats.checkpoint import MAX_RECORDS
from streamconv.formats.hf_folder import (
    CONFIG,
    ENTRY_POINTS,
    FLAX_ENTRY_POINTS,
    SHARD,
    is_model_file,
    is_weight_file,
)
from streamconv.formats.json_file import read_object
from streamconv.formats.tensor_file import is_safetensors, read_tensors
from streamconv.formats.views import StoredArray
from streamconv.settings.asking import family_of
from streamconv.settings.decide import ranked
from streamconv.settings.facts import MODEL_TYPE, TIED, Fact
from streamconv.settings.hf_config import Config, as_flax_ran_it, read_config
from streamconv.settings.options import CheckedOptions
from streamconv.sources.source import Arrays, Source
from streamconv.sources.twins import differ, refuse_other_weights
from streamconv.sources.unreadable import no_model_in, refuse_ungathered
from streamconv.storage import File, Folder, locations


def holds_hf_model(names: Collection[str]) -> bool:
    is_flax = CONFIG in names and any(name in names for name in FLAX_ENTRY_POINTS)
    return is_flax or any(map(is_weight_file, names))


def read_hf_folder(folder: Folder, names: Collection[str], options: CheckedOptions, budget: Budget) -> Source:
    found = ModelFolder(folder, names, budget)
    config = read_folders_config(folder, budget)
    if config.model_type is None:  # The first LLaMA folders name none.
        config = replace(config, document={**config.document, MODEL_TYPE: Llama.model_type})
    family = family_of(config.facts(None)[0]._replace(origin=config.name))
    buffers = {name: array for name, array in found.arrays.items() if name.endswith(family.anatomy.buffers)}
    arrays = _with_prefix(
        {name: array for name, array in found.arrays.items() if name not in buffers}, family
    )
    if any(fact.value for fact in ranked(config.facts(family), TIED)):
        arrays = _with_embedding_under_its_own_name(arrays, family)

    def facts(family: Family | None) -> list[Fact]:
        return [as_flax_ran_it(fact) if found.layout == "flax" else fact for fact in config.facts(family)]

    skipped = sum(array.size for array in buffers.values())
    return Source(
        location=folder.location,
        name=folder.name,
        layout=found.layout,
        naming=HF,
        arrays=arrays,
        files=tuple(found.files.values()),
        facts=facts,
        unread_keys=config.unread_keys,
        config=config,
        folder=folder,
        small_files=model_files(folder, names),
        skipped={"buffers that every model works out": skipped} if buffers else {},
    )


def read_folders_config(folder: Folder, budget: Budget) -> Config:
    return read_config(folder.open(CONFIG), CONFIG, budget, may_be_trainer_config=False)


def model_files(folder: Folder, names: Collection[str]) -> tuple[str, ...]:
    return tuple(locations.child(folder.location, name) for name in names if is_model_file(name))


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


class ModelFolder:
    def __init__(self, folder: Folder, names: Collection[str], budget: Budget) -> None:
        self.folder, self.names, self._budget = folder, names, budget
        entries = [name for name in ENTRY_POINTS if name in self.names]
        entries = entries or [name for name in FLAX_ENTRY_POINTS if name in self.names]
        if not entries:
            raise no_model_in(folder)
        entry, *other_entries = entries
        self.layout = "safetensors" if "safetensors" in entry else "flax" if "flax" in entry else "pytorch"
        self.files: dict[str, File] = {}
        self.arrays: dict[str, StoredArray] = {}
        shards = self._files_of(entry)
        self._refuse_missing(shards, entry)
        for shard in shards:
            self._add(shard)
        if self.layout != "flax":
            self._refuse_other_weights(entry, other_entries)
        refuse_ungathered(self.folder, self.arrays)

    def _files_of(self, entry: str) -> list[str]:
        """transformers takes only the files' names from an index, and loads whatever they hold."""
        if not entry.endswith(".json"):
            return [entry]
        index = self.folder.open(entry)
        places = read_object(index, self._budget).get("weight_map")
        if not isinstance(places, dict) or not all(
            isinstance(shard, str) and shard.isprintable() and "/" not in shard for shard in places.values()
        ):
            raise InputError(f"{index.name} has no weight_map from tensors to files in its own folder")
        if len(places) > MAX_RECORDS:
            raise InputError(f"{index.name} lists {len(places):,} tensors, over the limit of {MAX_RECORDS:,}")
        self._budget.require_for_tensors(len(places))
        return sorted(set(places.values()))

    def _refuse_missing(self, shards: Sequence[str], entry: str) -> None:
        absent = [shard for shard in shards if shard not in self.names]
        if absent and not locations.is_web(self.folder.location):
            raise InputError(
                f"{self.folder.name} is missing {some_of(absent)}, which {entry} lists. Add what is missing, "
                "or remove that index if it is left from an earlier save"
            )

    def _add(self, shard: str) -> None:
        file = self.files[shard] = self.folder.open(shard)
        for name, array in read_tensors(file, shard, self._budget).items():
            earlier = self.arrays.setdefault(name, array)
            if earlier is not array and (
                earlier.dtype != array.dtype or differ(earlier, array, in_full=True)
            ):
                raise InputError(
                    f"{earlier.file.name} and {shard} hold different tensors under the name {name[:200]}, so "
                    "they may come from two saves. Put the files of one save in a folder of their own"
                )
        if len(self.arrays) > MAX_RECORDS:
            raise InputError(f"{self.folder.name} holds more tensors than the limit of {MAX_RECORDS:,}")

    def _refuse_other_weights(self, entry: str, other_entries: Sequence[str]) -> None:
        """Saving into a used folder leaves files behind, and transformers may then load the older model."""
        # Maps each weight file to the entry point that leads to it. A stray shard stands for itself.
        others = {name: name for name in sorted(self.names) if SHARD.fullmatch(name)}
        for other_entry in other_entries:
            with suppress(InputError, NotFoundError):
                others |= dict.fromkeys(self._files_of(other_entry), other_entry)
        for name, other_entry in others.items():
            if name not in self.files:
                # Many repositories publish one model in both formats, and reading all of both would triple
                # the time. Two saves in one format are rare, and are compared in full.
                in_full = is_safetensors(name) == ("safetensors" in entry)
                other = name if name == other_entry else f"{other_entry} with its shards"
                refuse_other_weights(
                    self.arrays, self.folder, name, f"{entry} and {other}", in_full, self._budget
                )
