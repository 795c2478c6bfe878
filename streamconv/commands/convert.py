"""Convert a checkpoint: survey it, stage the shards that are missing, and publish."""

from __future__ import annotations

from collections.abc import Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Literal, overload

from streamconv.commands.inspect import Description, describe_conversion
from streamconv.commands.options import CheckedOptions, Options, check_callbacks, checked_location, switch
from streamconv.commands.steps import StepsResult, for_each_step
from streamconv.commands.survey import Survey
from streamconv.errors import UsageError, os_errors_reported, some_of
from streamconv.formats.hf_folder import is_weight_file
from streamconv.output import Output, folder_destination, open_output
from streamconv.output.writing import write
from streamconv.plan import files_of
from streamconv.progress import OnProgress
from streamconv.record import RECORD
from streamconv.settings.claims import Setting
from streamconv.sources.runs import ALL, Step, checked_step, find_checkpoint
from streamconv.storage.locations import Location
from streamconv.tokenizer import VOCABULARY_FILES

if TYPE_CHECKING:
    from typing_extensions import Unpack

OnStart = Callable[[Description], None]


@dataclass(frozen=True)
class ConvertResult:
    output: str
    files: list[str]
    dtype: str
    tensors: int
    parameters: int
    output_bytes: int
    shards: int
    resumed_shards: int  # Kept from an earlier run.
    seconds: float
    settings: dict[str, Setting]
    notes: list[str]
    already_done: bool  # OUTPUT was there, and matches the source.


@overload
def convert(  # type: ignore[overload-overlap]
    source: Location,
    output: Location,
    *,
    step: Literal["all"],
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
    checked, step, overwrite = CheckedOptions(options), checked_step(step), switch(overwrite, "overwrite")
    budget, convert_anew = checked.budget(), overwrite and step != ALL
    check_callbacks(on_start=on_start, on_progress=on_progress)
    if executor is not None and not hasattr(executor, "submit"):
        raise UsageError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}")

    def convert_one(checkpoint: str, location: str, step: Step = None) -> ConvertResult:
        started = monotonic()
        with os_errors_reported(location):
            present = open_output(location).files()  # This also loads its client, before memory is measured.
            survey = Survey(find_checkpoint(checkpoint, step), checked, budget)
            survey.tokenizer_in_output = location if VOCABULARY_FILES.intersection(present) else None
            with survey.blaming_changes():
                description = Description(survey.source.file.name, survey.source.file.size)
                describe_conversion(survey, description)
                description.notes += _notes_on_other_files(present, survey)
                plan, record = survey.plan, survey.record
                allow_nonfinite, equivalents = (
                    checked.is_set("allow_nonfinite"),
                    {RECORD: record.says_the_same},
                )
                sources = [survey.source.file, *files_of(plan.tensors)]
                destination = folder_destination(
                    location,
                    Output(
                        plan,
                        survey.small_files,
                        overwrite,
                        allow_nonfinite,
                        survey.inputs,
                        sources,
                        equivalents,
                        convert_anew,
                    ),
                )

                def start(discarded: list[str]) -> None:
                    description.notes += discarded
                    if on_start:
                        on_start(description)

                written = write(
                    destination, budget, on_start=start, on_progress=on_progress, executor=executor
                )
        return ConvertResult(
            output=destination.name,
            files=sorted([*description.shards, *survey.small_files]),
            dtype=plan.main_dtype.label,
            tensors=len(plan.tensors),
            parameters=plan.parameters,
            output_bytes=plan.size + sum(map(len, survey.small_files.values())),
            shards=len(plan.shards),
            resumed_shards=len(written.kept),
            seconds=monotonic() - started,
            settings=description.settings,
            notes=description.notes,
            already_done=not written.changed_output,
        )

    given, location = checked_location(source, "SOURCE"), checked_location(output, "OUTPUT")
    if step == ALL:
        return for_each_step(given, location, convert_one)
    return convert_one(given, location, step)


def _notes_on_other_files(present: Collection[str], survey: Survey) -> list[str]:
    notes = []
    others = sorted(name for name in present if name.endswith(".safetensors") and not is_weight_file(name))
    if others:
        notes.append(f"OUTPUT keeps {some_of(others)}; TGI loads every *.safetensors in a folder")
    if survey.tokenizer and not survey.options.is_set("tokenizer"):
        notes.append("OUTPUT keeps its tokenizer, which gives BOS and EOS; --tokenizer would replace it")
    return notes
