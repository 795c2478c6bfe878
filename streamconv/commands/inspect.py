"""Describe a checkpoint, a run or a Hugging Face folder, and what these options would make of it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from streamconv.commands.importing import Import
from streamconv.commands.options import CheckedOptions, Options, checked_location
from streamconv.commands.survey import Survey
from streamconv.engine.schedule import make_schedule
from streamconv.errors import InputError, StreamconvError, UsageError, os_errors_reported, safe_text
from streamconv.families.family import Trainer
from streamconv.memory import Budget, BudgetError
from streamconv.plan import Plan
from streamconv.settings.claims import FROM_SHAPES, Setting, config_name
from streamconv.sources.runs import (
    ALL,
    Checkpoint,
    Step,
    checked_step,
    find_checkpoint,
    is_model_folder,
    list_run,
    without_prefix,
)
from streamconv.storage import is_folder
from streamconv.storage.locations import Location, is_web
from streamconv.views import StoredArray
from streamconv.weights.matching import Weights
from streamconv.weights.recognize import vision_weights
from streamconv.weights.rotary_signs import RotarySigns, describe_signs

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass
class Description:
    """What could not be learned stays empty, and `problem` says why."""

    source: str
    source_bytes: int
    layout: str | None = None  # "streaming" or "flax"; for a Hugging Face folder, "safetensors" or "pytorch".
    family: str | None = None
    train_state: bool = False
    stack_axis: int | None = None
    step: int | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)  # Of a run folder.
    tensors: int = 0
    parameters: int = 0
    dtypes: dict[str, int] = field(default_factory=dict)  # Parameters of each.
    skipped: dict[str, int] = field(default_factory=dict)  # Bytes of each part.
    settings: dict[str, Setting] = field(default_factory=dict)
    rotary_period: int | None = None  # What the weights show, if they show anything.
    rotary_signs: str | None = None
    output_dtype: str | None = None
    shards: dict[str, int] = field(default_factory=dict)  # Bytes of each.
    output_bytes: int | None = None
    trainers: list[Trainer] = field(default_factory=list)  # For a Hugging Face folder.
    notes: list[str] = field(default_factory=list)
    problem: str | None = None

    def __post_init__(self) -> None:
        self.error: StreamconvError | None = None  # The problem itself. No field, as those are plain data.


def inspect(source: Location, *, step: Step = None, **options: Unpack[Options]) -> Description:
    """Read only headers, metadata and a few MiB of weights. Raises only if there is nothing to describe."""
    checked, step = CheckedOptions(options), checked_step(step)
    budget, location = checked.budget(), without_prefix(checked_location(source, "SOURCE"))
    with os_errors_reported(location):
        if is_model_folder(location) and (is_web(location) or not list_run(location).checkpoints):
            found = Description(safe_text(location), 0)
            with _problems_noted(found):
                importing = Import(location, "model.easylm", checked, budget)
                describe_import(importing, found)
                _check_budget(importing.plan, budget)
            return found
        run = list_run(location) if is_folder(location) else None
        if run and run.checkpoints and (step == ALL or (step is None and len(run.policies) > 1)):
            sizes = sum(saved.size for saved in run.checkpoints)
            note = "choose with --step N or --step latest, or convert each with --step all"
            return Description(safe_text(location), sizes, checkpoints=run.checkpoints, notes=[note])
        survey = Survey(find_checkpoint(location, step), checked, budget)
        found = Description(
            survey.source.file.name, survey.source.file.size, checkpoints=run.checkpoints if run else []
        )
        with _problems_noted(found), survey.blaming_changes():
            describe_conversion(survey, found)
            _check_budget(survey.plan, budget)
        return found


@contextmanager
def _problems_noted(found: Description) -> Iterator[None]:
    try:
        yield
    except StreamconvError as error:
        if isinstance(error, UsageError) and not isinstance(error, BudgetError):
            raise
        found.problem, found.error = str(error), error


def _check_budget(plan: Plan, budget: Budget) -> None:
    make_schedule(plan.shards, budget, write_memory=0, most_together=1)


def _describe_arrays(arrays: Iterable[StoredArray], found: Description) -> None:
    dtypes: Counter[str] = Counter()
    for array in arrays:
        dtypes[array.dtype] += math.prod(array.shape)
        found.tensors += 1
    found.dtypes, found.parameters = dict(dtypes), dtypes.total()


def _describe_weights(weights: Weights, found: Description) -> None:
    found.family, found.stack_axis = weights.family.title, weights.stack_axis
    shapes = weights.family.settings_in_shapes(weights.sizes)
    found.settings = {
        config_name(weights.family, key): Setting(value, FROM_SHAPES) for key, value in shapes.items()
    }


def _describe_signs(weights: Weights, signs: RotarySigns | None, found: Description) -> None:
    found.rotary_period = signs.period if signs else None
    found.rotary_signs = describe_signs(weights, signs) if signs else "wq's output norms show no period"


def describe_conversion(survey: Survey, found: Description) -> None:
    source, catalog = survey.source, survey.source.catalog
    found.layout, found.train_state = catalog.layout, catalog.step is not None or catalog.optimizer_bytes > 0
    _describe_arrays(catalog.arrays.values(), found)
    if catalog.optimizer_bytes:
        found.skipped["optimizer state"] = catalog.optimizer_bytes
    with suppress(InputError):  # Matching the weights reports it, unless the file itself is damaged.
        found.step = source.step
    _describe_weights(survey.weights, found)
    with suppress(InputError):  # A diff without its base still has settings, and open ones leave the signs.
        _describe_signs(survey.trained_weights, survey.signs, found)
    with suppress(InputError):
        found.settings = survey.settings
    plan = survey.plan
    found.output_dtype = plan.main_dtype.label
    found.output_bytes = plan.size + sum(map(len, survey.small_files.values()))
    found.shards = {shard.name: shard.size for shard in plan.shards}
    for role in set(survey.weights.family.heads().values()) - {survey.ingredients.model.head}:
        if survey.weights.has(role):
            found.skipped[survey.weights.stored[role, None].name] = survey.weights.stored[
                role, None
            ].view.size
    found.skipped |= {name: catalog.arrays[name].size for name in vision_weights(catalog.arrays)}
    found.notes += survey.notes()


def describe_import(importing: Import, found: Description) -> None:
    stored = importing.stored
    found.layout, found.source_bytes = (
        stored.files.layout,
        sum(file.size for file in stored.files.files.values()),
    )
    _describe_arrays(
        (array for name, array in stored.files.arrays.items() if name not in stored.buffers), found
    )
    if stored.buffers:
        found.skipped["buffers that every model works out"] = sum(
            array.size for array in stored.buffers.values()
        )
    _describe_weights(stored.weights, found)
    _describe_signs(stored.weights, importing.signs, found)
    found.settings = importing.settings
    found.output_dtype, found.output_bytes = importing.plan.main_dtype.label, importing.plan.size
    found.trainers = importing.trainers
    found.notes += importing.notes()
