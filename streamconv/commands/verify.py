"""Check that an output holds what its source gives, in three steps.

1. The settings, against what SOURCE and the options state.
2. The small files, against the record's checksums and against what they should mean.
3. Every value of every tensor, against SOURCE. This comes last, as it takes nearly all of the time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from time import monotonic
from typing import TYPE_CHECKING, Literal, overload

from streamconv.basics.errors import InputError, MismatchError, os_errors_reported
from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress, progress_counter
from streamconv.commands.steps import StepsResult, for_each_step
from streamconv.conversion.laying_out import Conversion, Format
from streamconv.conversion.record import Record
from streamconv.engine.compare import Pair, differences
from streamconv.engine.plan import main_dtype
from streamconv.settings.options import (
    CheckedOptions,
    Options,
    check_callbacks,
    check_options,
    checked_location,
)
from streamconv.sources.finding import find_run, open_source, without_prefix
from streamconv.sources.inputs import Inputs, open_inputs
from streamconv.sources.runs import ALL, MILESTONES, Run, Step, checked_step
from streamconv.sources.saves import TRAINER_NAME
from streamconv.sources.source import refuse_changed
from streamconv.storage import File, locations
from streamconv.storage.locations import Location
from streamconv.verifying.pairing import pair_tensors
from streamconv.verifying.settings import compare_settings, with_recorded_options
from streamconv.verifying.small_files import compare_small_files
from streamconv.verifying.stored_output import StoredOutput, open_stored_output

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class VerifyResult:
    source: str
    output: str
    dtype: str
    tensors: int
    parameters: int
    seconds: float
    memory_allowed: int
    compared: list[str]  # Besides every value of those tensors.
    # Settings that the source leaves open, or that the record shows to have come from an option.
    unchecked_settings: list[str]
    unchecked_files: list[str]


@overload
def verify(  # type: ignore[overload-overlap]
    source: Location,
    output: Location,
    *,
    step: Literal["all", "milestones"],
    on_progress: OnProgress | None = ...,
    **options: Unpack[Options],
) -> StepsResult[VerifyResult]: ...


@overload
def verify(
    source: Location,
    output: Location,
    *,
    step: Step = ...,
    on_progress: OnProgress | None = ...,
    **options: Unpack[Options],
) -> VerifyResult: ...


def verify(
    source: Location,
    output: Location,
    *,
    step: Step = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[Options],
) -> VerifyResult | StepsResult[VerifyResult]:
    """Raises MismatchError at the first difference between `output` and what `source` gives."""
    checked, step = check_options(options), checked_step(step)
    budget = Budget(checked.max_memory)
    check_callbacks(on_progress=on_progress)

    def verify_one(given: str | Run, location: str, step: Step = None) -> VerifyResult:
        with os_errors_reported(location):
            return _verify(given, location, step, checked, budget, on_progress)

    given, location = checked_location(source, "SOURCE"), checked_location(output, "OUTPUT")
    if step not in (ALL, MILESTONES):
        return verify_one(given, location, step)
    result = for_each_step(given, location, step, checked, budget, verify_one)
    if not result.steps:
        raise InputError(f"{given} has no numbered save yet, so there is nothing to verify")
    return result


def _verify(
    given: str | Run,
    location: str,
    step: Step,
    given_options: CheckedOptions,
    budget: Budget,
    on_progress: OnProgress | None,
) -> VerifyResult:
    started = monotonic()
    output = open_stored_output(without_prefix(location), budget)
    inputs = _open_inputs(given, step, given_options, output, budget)
    recorded_step = output.record.source.get("step") if output.record else None
    if output.record and output.record.source.get("size") != inputs.source.size:
        output = replace(output, record=None)  # A record of another source says nothing of this one.
        inputs = open_inputs(inputs.source, with_recorded_options(given_options, output), budget)
    if output.record and output.record.base and not inputs.base:
        raise InputError(f"OUTPUT was made on top of {output.record.base.get('name')}; give that with --base")

    try:
        conversion, unchecked = compare_settings(inputs, output, given_options)
        coverage = compare_small_files(conversion, output, given_options, budget)
        pairs = pair_tensors(conversion, output, dtype_is_known=bool(output.record or given_options.dtype))
        _compare_values(pairs, [*conversion.weight_files, *output.contents.files], budget, on_progress)
    except MismatchError as error:
        if None not in (recorded_step, inputs.source.step) and recorded_step != inputs.source.step:
            error.args = (
                f"OUTPUT's record says that it was made from step {recorded_step!r:.20}, and SOURCE is step "
                f"{inputs.source.step}, so they differ. Leave out --step, or give the recorded one",
            )
        raise
    return VerifyResult(
        source=inputs.source.name,
        output=output.contents.name,
        dtype=main_dtype(pair.tensor for pair in pairs).label,
        tensors=len(pairs),
        parameters=conversion.plan.parameters,
        seconds=monotonic() - started,
        memory_allowed=budget.allowed,
        compared=coverage.compared,
        unchecked_settings=unchecked,
        unchecked_files=[*coverage.left_out, *_doubts_about_source(conversion)],
    )


def _open_inputs(
    given: str | Run, step: Step, options: CheckedOptions, output: StoredOutput, budget: Budget
) -> Inputs:
    """Where SOURCE holds several models, the record shows which is meant."""
    options, record = with_recorded_options(options, output), output.record
    prefers_model = output.format is Format.CHECKPOINT
    if isinstance(given, str) and step is None and record:
        if not TRAINER_NAME.fullmatch(str(record.source.get("name"))):
            prefers_model = True
        elif run := find_run(without_prefix(given), options, budget):
            given = _recorded_save(run, record) or given
    return open_inputs(open_source(given, options, budget, step, prefers_model), options, budget)


def _recorded_save(run: Run, record: Record) -> str | None:
    name, step = record.source.get("name"), record.source.get("step")
    named = [saved for saved in run.checkpoints if locations.base_name(saved.name) == name]
    for saved in named:
        if saved.step == step or (step is None and len(named) == 1):
            return run.path_of(saved)
    # The trainer has saved again under that name, but a milestone may still hold the step.
    return run.path_of(run.pick(step)) if isinstance(step, int) and len(run.checkpoints) > 1 else None


def _doubts_about_source(conversion: Conversion) -> Iterator[str]:
    if conversion.recipe.base_is_unconfirmed:
        yield "whether --base is the model that SOURCE was made from, which SOURCE's values cannot show"
    for question in conversion.inputs.questions(conversion.recipe):
        yield f"whether {question.subject} changes the model"


def _compare_values(
    pairs: Sequence[Pair], files: Sequence[File], budget: Budget, on_progress: OnProgress | None
) -> None:
    advance = progress_counter(on_progress, sum(pair.tensor.entry.size for pair in pairs))
    with closing(differences(pairs, budget, advance)) as found:
        difference = next(found, None)
    refuse_changed(files)
    if difference:
        raise difference.error()
