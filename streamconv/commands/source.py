"""A checkpoint's weights, with the base or the adapter that belongs to them.

Each property is worked out on first use and raises if it cannot be, so `convert` asks for the whole
while `inspect` takes what it can get.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from streamconv.commands.options import CheckedOptions
from streamconv.errors import InputError, SourceChangedError, some_of
from streamconv.formats.checkpoint import Catalog, read_catalog
from streamconv.memory import Budget
from streamconv.settings.claims import Setting
from streamconv.sources.metadata import Metadata
from streamconv.sources.runs import (
    find_checkpoint,
    find_metadata,
    is_model_folder,
    load_metadata,
    step_in_name,
    without_prefix,
)
from streamconv.sources.stored_model import StoredModel
from streamconv.storage import File, open_file
from streamconv.views import StoredArray
from streamconv.weights import diffs, lora
from streamconv.weights.matching import EASYLM, Weights, match_weights
from streamconv.weights.recognize import families_called, recognize, refuse_unsupported, vision_weights

Arrays = Mapping[str, StoredArray]


class Source:
    def __init__(self, location: str, options: CheckedOptions, budget: Budget) -> None:
        self.file = open_file(location)
        self.options, self.budget = options, budget
        self._catalogs: dict[File, Catalog] = {}

    @property
    def catalog(self) -> Catalog:
        return self._catalog_of(self.file)

    def _catalog_of(self, file: File) -> Catalog:
        if file not in self._catalogs:
            self._catalogs[file] = read_catalog(file, self.budget)
        return self._catalogs[file]

    def refuse_changed_files(self) -> None:
        """Also reads the headers again if anyone has touched the file, as the plan rests on them."""
        for file, catalog in self._catalogs.items():
            if file.current_version() != file.version and read_catalog(file, self.budget) != catalog:
                raise SourceChangedError.of(file.name)

    @cached_property
    def metadata(self) -> Metadata | None:
        given = self.options.location("metadata")
        if given:
            return load_metadata(given)
        return None if self.options.is_set("no_metadata") else find_metadata(self.file.location)

    @property
    def step(self) -> int | None:
        steps = (self.catalog.step, step_in_name(self.file.location))
        known = next((step for step in steps if step is not None), None)
        return self.metadata.step if known is None and self.metadata else known

    def _arrays_of(self, file: File) -> Arrays:
        catalog = self._catalog_of(file)
        if catalog.damage:
            raise InputError(catalog.damage)
        refuse_unsupported(catalog.arrays)
        vision = vision_weights(catalog.arrays)
        if vision and not self.options.is_set("text_only"):
            raise InputError(
                f"{file.name} is a vision model: it has {some_of(vision)}, for which transformers has no "
                "class. To drop them and keep a model that is exact on text, pass --text-only"
            )
        return {name: array for name, array in catalog.arrays.items() if name not in vision}

    @cached_property
    def factors(self) -> Arrays:
        return {name: array for name, array in self._arrays_of(self.file).items() if lora.is_factor(name)}

    @cached_property
    def _own_arrays(self) -> Arrays:
        return {name: array for name, array in self._arrays_of(self.file).items() if name not in self.factors}

    @property
    def is_adapter(self) -> bool:
        return bool(self.factors) and not self._own_arrays

    @cached_property
    def base(self) -> File | StoredModel | None:
        given = self.options.location("base")
        if given is None:
            if self.is_adapter:
                raise InputError(
                    f"{self.file.name} is a LoRA adapter. Give the model that it was trained on with "
                    "--base: its EasyLM checkpoint, or its Hugging Face folder"
                )
            return None
        if self.factors and not self.is_adapter:
            raise InputError(f"{self.file.name} holds its base beside its LoRA tensors; leave out --base")
        if is_model_folder(without_prefix(given)):
            return StoredModel(without_prefix(given), self.budget, origin="--base's config.json")
        return open_file(find_checkpoint(given))

    def match(self, model_types: Sequence[Setting]) -> Weights:
        """The weights that every other part is added to."""
        stated_axis = self.metadata and self.metadata.config.get("param_scan_axis")
        base = self.base if self.is_adapter else None
        if base is None:
            return recognize(self._own_arrays, self.file.name, model_types, stated_axis)
        if isinstance(base, File):
            return recognize(self._arrays_of(base), base.name, model_types, stated_axis)
        family = (
            families_called(model_types[0].value, f"{model_types[0].origin} says so")[0]
            if model_types
            else base.family
        )
        return base.weights_as(family, with_tied_head=False)

    def diff_base(self, weights: Weights) -> Weights | None:
        """Also makes sure that there is a base if, and only if, the source needs one."""
        base, name, checking = self.base, self.file.name, not self.options.is_set("no_diff_check")
        if base is None or self.is_adapter:
            if checking and base:
                diffs.require_whole_base(base.name, weights)
            elif checking:
                diffs.require_whole_model(name, weights)
            return None
        if isinstance(base, File):
            stated_axis = self.metadata and self.metadata.config.get("param_scan_axis")
            found = match_weights(weights.family, EASYLM, self._arrays_of(base), base.name, stated_axis)
        else:
            found = base.weights_as(weights.family, with_tied_head=True)
        diffs.require_same_shapes(name, weights, base.name, found)
        if checking:
            diffs.require_diff_of(name, weights, base.name, found)
        return found
