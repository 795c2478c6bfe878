"""Describe a source, and what these options would make of it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from streamconv.basics.errors import InputError, StreamconvError, UsageError, os_errors_reported, safe_text
from streamconv.basics.memory import Budget, BudgetError
from streamconv.conversion.description import Description
from streamconv.conversion.laying_out import Format, Target
from streamconv.conversion.settle import flags_for_a_folder, settle
from streamconv.engine.schedule import make_schedule
from streamconv.formats.checkpoint import first_name
from streamconv.settings.options import CheckedOptions, Options, check_options, checked_location
from streamconv.sources.combining import combine
from streamconv.sources.finding import find_run, open_source, without_prefix
from streamconv.sources.inputs import open_inputs
from streamconv.sources.runs import (
    ALL,
    MILESTONES,
    Checkpoint,
    Run,
    Step,
    checked_step,
    unless_unusable,
)
from streamconv.sources.source import Source
from streamconv.storage import open_file
from streamconv.storage.locations import Location
from streamconv.weights.lora import is_factor

if TYPE_CHECKING:
    from typing_extensions import Unpack


def inspect(source: Location, *, step: Step = None, **options: Unpack[Options]) -> Description:
    """Plan a conversion without running it. Raises only if there is nothing to describe."""
    checked, step = check_options(options), checked_step(step)
    budget, location = Budget(checked.max_memory), without_prefix(checked_location(source, "SOURCE"))
    with os_errors_reported(location):
        run = find_run(location, checked, budget)
        found = Description(safe_text(location), 0)
        if run:
            found.checkpoints = [_described(run, saved) for saved in run.checkpoints]
            if step in (ALL, MILESTONES) or (step is None and len(run.candidates) > 1):
                found.source_bytes = sum(saved.size for saved in run.checkpoints)
                found.notes.append("choose with --step N or --step latest, or convert each with --step all")
                return found
        try:
            _describe(open_source(location, checked, budget, step), checked, budget, found)
        except StreamconvError as error:
            is_usage = isinstance(error, UsageError) and not isinstance(error, BudgetError)
            if is_usage or (found.layout is None and not isinstance(error, InputError)):
                raise
            found.problem, found.error = str(error), error
        return found


def _describe(source: Source, options: CheckedOptions, budget: Budget, found: Description) -> None:
    """Step by step, so that what was learned stays when a later step fails."""
    found.add_source(source)
    inputs = open_inputs(source, options, budget)
    recipe = combine(inputs)
    found.add_recipe(recipe)
    target = Target(Format.ADAPTER if options.adapter else Format.FOLDER, "")
    if source.folder and not (source.adapter or options.adapter or flags_for_a_folder(options)):
        target = Target(Format.CHECKPOINT, "model.easylm")
    conversion = settle(inputs, recipe, target)
    found.add_conversion(conversion)
    make_schedule(conversion.plan.shards, budget, write_memory=0, most_together=1)


def _described(run: Run, saved: Checkpoint) -> Checkpoint:
    """A trainer saves the names sorted, so a file whose first is a LoRA tensor's holds only an adapter."""
    is_adapter = unless_unusable(lambda: is_factor(first_name(open_file(run.path_of(saved)))))
    return replace(saved, kind="adapter" if is_adapter else saved.kind, saved_at=run.saved_at(saved))
