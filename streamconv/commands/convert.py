"""Write any source as a Hugging Face folder."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from time import monotonic
from typing import TYPE_CHECKING, Literal, overload

from streamconv.basics.errors import InputError, UsageError, os_errors_reported, safe_text, some_of
from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress
from streamconv.commands.steps import StepsResult, for_each_step
from streamconv.conversion.description import describe
from streamconv.conversion.laying_out import Format, Target
from streamconv.conversion.record import Setting
from streamconv.conversion.settle import settle
from streamconv.formats.hf_folder import is_weight_file
from streamconv.output import open_output
from streamconv.output.publish import OnStart, publish
from streamconv.settings.options import (
    Options,
    check_callbacks,
    check_options,
    checked_location,
    checked_output,
    switch,
)
from streamconv.sources.combining import combine
from streamconv.sources.finding import open_source, runs_in
from streamconv.sources.inputs import open_inputs
from streamconv.sources.licences import licences_to_add
from streamconv.sources.runs import ALL, MILESTONES, Run, Step, checked_step
from streamconv.sources.source import Source
from streamconv.storage import locations
from streamconv.storage.locations import Location

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class ConvertResult:
    output: str
    files: list[str]
    dtype: str
    tensors: int
    parameters: int
    output_bytes: int
    shards: int
    resumed_shards: int  # Kept from an earlier attempt.
    seconds: float
    memory_allowed: int  # With an executor, for each of its tasks.
    settings: dict[str, Setting]
    notes: list[str]
    already_done: bool  # OUTPUT was there, and matches the source.
    lacks_tokenizer: bool  # Whether it is a model, and no adapter, that has none.


@overload
def convert(  # type: ignore[overload-overlap]
    source: Location,
    output: Location,
    *,
    step: Literal["all", "milestones"],
    overwrite: bool = ...,
    executor: Executor | None = ...,
    on_start: OnStart | None = ...,
    on_progress: OnProgress | None = ...,
    **options: Unpack[Options],
) -> StepsResult[ConvertResult]: ...


@overload
def convert(
    source: Location,
    output: Location,
    *,
    step: Step = ...,
    overwrite: bool = ...,
    executor: Executor | None = ...,
    on_start: OnStart | None = ...,
    on_progress: OnProgress | None = ...,
    **options: Unpack[Options],
) -> ConvertResult: ...


def convert(
    source: Location,
    output: Location,
    *,
    step: Step = None,
    overwrite: bool = False,
    executor: Executor | None = None,
    on_start: OnStart | None = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[Options],
) -> ConvertResult | StepsResult[ConvertResult]:
    """Write `source` as a Hugging Face folder, which appears whole or not at all.

    `on_start` is told what will be converted once every check has passed. With an `executor`, each
    shard is one of its tasks, and `max_memory` bounds each task.
    """
    checked, step, overwrite = check_options(options), checked_step(step), switch(overwrite, "overwrite")
    budget = Budget(checked.max_memory)
    check_callbacks(on_start=on_start, on_progress=on_progress)
    if executor is not None and not hasattr(executor, "submit"):
        raise UsageError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}")

    def convert_one(given: str | Run, location: str, chosen_step: Step = None) -> ConvertResult:
        started = monotonic()
        with os_errors_reported(location):
            present = open_output(location).files()  # This also loads its client, before memory is measured.
            runs = runs_in(location, budget)
            # A run may be converted into its own folder, and is then meant although a model lies there.
            is_in_place = (
                len(runs) == 1 and isinstance(given, str) and locations.is_same_file(given, location)
            )
            opened = open_source(runs[0] if is_in_place else given, checked, budget, chosen_step)
            _refuse_swapped_arguments(opened, location, runs)
            inputs = open_inputs(opened, checked, budget)
            target = Target(Format.ADAPTER if checked.adapter else Format.FOLDER, location)
            conversion = settle(inputs, combine(inputs), target)
            # They are no part of the record, as one that is in OUTPUT stays, whatever it says.
            conversion = replace(
                conversion, small_files={**conversion.small_files, **licences_to_add(inputs, present)}
            )
            description = describe(conversion)
            description.notes += _notes_on_other_files(present, description.shards)
            lacks_tokenizer = conversion.tokenizer is None and not checked.adapter
            written = publish(
                conversion,
                description,
                budget,
                overwrite=overwrite,
                allow_nonfinite=checked.allow_nonfinite,
                on_start=on_start,
                on_progress=on_progress,
                executor=executor,
            )
        plan = conversion.plan
        return ConvertResult(
            output=safe_text(location),
            files=sorted([*description.shards, *conversion.small_files]),
            dtype=plan.main_dtype.label,
            tensors=len(plan.tensors),
            parameters=plan.parameters,
            output_bytes=plan.size + sum(map(len, conversion.small_files.values())),
            shards=len(plan.shards),
            resumed_shards=len(written.kept),
            seconds=monotonic() - started,
            memory_allowed=(Budget(checked.max_memory) if executor else budget).allowed,
            settings=description.settings,
            notes=description.notes,
            already_done=not written.changed_output,
            lacks_tokenizer=lacks_tokenizer,
        )

    given, location = checked_location(source, "SOURCE"), checked_output(output)
    if step in (ALL, MILESTONES):
        return for_each_step(given, location, step, checked, budget, convert_one)
    return convert_one(given, location, step)


def _refuse_swapped_arguments(source: Source, output: str, runs_in_output: Sequence[Run]) -> None:
    if locations.is_same_file(source.location, output):
        raise InputError(f"SOURCE and OUTPUT are the same, {source.name}; choose another OUTPUT")
    saves = (run.path_of(saved) for run in runs_in_output for saved in run.checkpoints)
    if runs_in_output and not any(locations.is_same_file(source.location, path) for path in saves):
        raise InputError(
            f"OUTPUT holds the training run {runs_in_output[0].location}, and SOURCE is not one of its "
            "saves. If the arguments are swapped, give the run first. Otherwise choose another OUTPUT"
        )


def _notes_on_other_files(present: Collection[str], shards: Collection[str]) -> list[str]:
    others = sorted(
        name
        for name in present
        if name.endswith(".safetensors") and not is_weight_file(name) and name not in shards
    )
    reason = "Move that away before serving with text-generation-inference, which loads every such file"
    return [f"OUTPUT also holds {some_of(others)}. {reason}"] if others else []
