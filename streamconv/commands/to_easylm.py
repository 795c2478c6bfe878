"""Write any source as one checkpoint, with the config that its trainer needs."""

from __future__ import annotations

from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from streamconv.basics.errors import UsageError, os_errors_reported, safe_text
from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress
from streamconv.conversion.description import describe
from streamconv.conversion.laying_out import Format, Target
from streamconv.conversion.record import Setting
from streamconv.conversion.settle import settle
from streamconv.conversion.trainers import Trainer, only
from streamconv.output.publish import OnStart, publish
from streamconv.settings.options import (
    IMPORT_FLAGS,
    ImportOptions,
    check_callbacks,
    check_options,
    checked_location,
    checked_output,
    expect,
    switch,
)
from streamconv.sources.checkpoint_file import json_beside
from streamconv.sources.combining import combine
from streamconv.sources.finding import open_source
from streamconv.sources.inputs import open_inputs
from streamconv.sources.runs import ALL, MILESTONES, Step, checked_step
from streamconv.storage.locations import Location

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class ImportResult:
    output: str
    config: str  # The JSON beside it.
    dtype: str
    tensors: int
    parameters: int
    output_bytes: int
    resumed_bytes: int  # Kept from an interrupted conversion.
    already_done: bool  # OUTPUT was there, and matches the source.
    seconds: float
    memory_allowed: int
    settings: dict[str, Setting]
    trainers: list[Trainer]
    notes: list[str]


def to_easylm(
    source: Location,
    output: Location,
    *,
    step: Step = None,
    overwrite: bool = False,
    streaming: bool = True,
    trainer: str | None = None,
    on_start: OnStart | None = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[ImportOptions],
) -> ImportResult:
    """Write `source` as a checkpoint, which appears whole or not at all.

    Without `streaming` it has flax's plain layout, which trainers load as `flax_params::`.
    With `trainer`, the result describes that trainer alone.
    """
    started, checked, step = monotonic(), check_options(options, IMPORT_FLAGS), checked_step(step)
    budget, overwrite = Budget(checked.max_memory), switch(overwrite, "overwrite")
    given, location = checked_location(source, "SOURCE"), checked_output(output)
    check_callbacks(on_start=on_start, on_progress=on_progress)
    if step in (ALL, MILESTONES):
        raise UsageError("to-easylm writes one checkpoint; choose it with --step N or --step latest")
    target = Target(Format.CHECKPOINT, location, streaming=switch(streaming, "streaming"))
    with os_errors_reported(location):
        inputs = open_inputs(open_source(given, checked, budget, step, prefers_model=True), checked, budget)
        conversion = settle(inputs, combine(inputs), target)
        description = describe(conversion)
        if trainer is not None:
            description.trainers = [only(expect(trainer, str, "--trainer", "a text"), description.trainers)]
        written = publish(
            conversion,
            description,
            budget,
            overwrite=overwrite,
            allow_nonfinite=checked.allow_nonfinite,
            on_start=on_start,
            on_progress=on_progress,
        )
    plan = conversion.plan
    return ImportResult(
        output=safe_text(location),
        config=safe_text(json_beside(location)),
        dtype=plan.main_dtype.label,
        tensors=len(plan.tensors),
        parameters=plan.parameters,
        output_bytes=plan.size,
        resumed_bytes=sum(shard.size for shard in written.kept),
        already_done=not written.changed_output,
        seconds=monotonic() - started,
        memory_allowed=budget.allowed,
        settings=description.settings,
        trainers=description.trainers,
        notes=description.notes,
    )
