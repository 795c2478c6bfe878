"""Describe a checkpoint, and the conversion that these options would make of it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from streamconv.commands.options import CheckedOptions, Options
from streamconv.commands.run_folder import step_in_name
from streamconv.commands.survey import Survey
from streamconv.errors import InputError, StreamconvError, os_errors_reported
from streamconv.llama.claims import shape_settings
from streamconv.llama.presets import PRESETS
from streamconv.llama.resolve import DEFAULTS, FROM_SHAPES, Setting
from streamconv.llama.tensors import HEADS
from streamconv.storage.locations import Location

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass
class Description:
    """What could not be learned stays empty, and `problem` says why."""

    source: str
    source_bytes: int
    layout: str | None = None  # "streaming" or "flax".
    train_state: bool = False
    stack_axis: int | None = None
    step: int | None = None
    tensors: int = 0
    parameters: int = 0
    dtypes: dict[str, int] = field(default_factory=dict)  # Parameters of each.
    skipped: dict[str, int] = field(default_factory=dict)  # Bytes of each part.
    settings: dict[str, Setting] = field(default_factory=dict)
    output_dtype: str | None = None
    shards: dict[str, int] = field(default_factory=dict)  # Bytes of each.
    output_bytes: int | None = None
    notes: list[str] = field(default_factory=list)
    problem: str | None = None


def inspect(source: Location, **options: Unpack[Options]) -> Description:
    """Read only headers, metadata and the final norm. Raises only if there is no file to describe."""
    with os_errors_reported("SOURCE"), Survey(source, CheckedOptions(options)) as survey:
        return describe(survey)


def describe(survey: Survey) -> Description:
    found = Description(survey.file.name, survey.file.size)
    try:
        _describe_file(survey, found)
        _describe_conversion(survey, found)
    except StreamconvError as error:
        found.problem = str(error)
    return found


def _describe_file(survey: Survey, found: Description) -> None:
    catalog = survey.catalog
    found.layout, found.tensors = catalog.layout, len(catalog.arrays)
    found.train_state = catalog.step is not None or catalog.optimizer_bytes > 0
    dtypes: Counter[str] = Counter()
    for array in catalog.arrays.values():
        dtypes[array.dtype] += math.prod(array.shape)
    found.dtypes, found.parameters = dict(dtypes), dtypes.total()
    if catalog.optimizer_bytes:
        found.skipped["optimizer state"] = catalog.optimizer_bytes
    found.step = step_in_name(survey.file.location) if catalog.step is None else catalog.step
    with suppress(InputError):  # Matching the weights reports it, unless the file itself is damaged.
        if found.step is None and survey.metadata:
            found.step = survey.metadata.step


def _describe_conversion(survey: Survey, found: Description) -> None:
    weights = survey.weights
    found.stack_axis = weights.stack_axis
    found.settings = {
        key: Setting(value, FROM_SHAPES) for key, value in shape_settings(weights.sizes).items()
    }
    try:
        plan = survey.plan
    finally:
        with suppress(StreamconvError):  # A diff without its base still has settings.
            found.settings = survey.settings
    found.output_dtype, found.output_bytes = plan.dtype.label, plan.size
    found.shards = {shard.name: shard.size for shard in plan.shards}
    for architecture, head in HEADS.items():
        if weights.has(head) and [architecture] != found.settings["architectures"].value:
            found.skipped[head.easylm] = sum(extent.length for extent in weights.matrices[head, None].extents)
    found.notes += _notes(survey)


def _notes(survey: Survey) -> Iterator[str]:
    preset, metadata = survey.options.preset, survey.metadata
    if preset and metadata:
        for key in ("num_attention_heads", *DEFAULTS):
            setting = survey.settings[key]
            if setting.origin == metadata.name and setting.value != PRESETS[preset][key]:
                yield f"{metadata.name} overrides the {key} of --preset {preset}; --set overrides both"
    for file in survey.inputs.files:
        if file.version is None:
            yield f"{file.name} has no ETag or date, so a run cannot resume or notice a change"
