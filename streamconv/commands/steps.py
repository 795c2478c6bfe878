"""--step all and --step milestones: a command for each checkpoint of a run."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from streamconv.basics.errors import InputError, StreamconvError, UsageError, os_errors_reported
from streamconv.basics.memory import Budget
from streamconv.settings.options import CheckedOptions
from streamconv.sources.finding import find_run, without_prefix
from streamconv.sources.runs import MILESTONES, Run, Step
from streamconv.storage import locations

R = TypeVar("R")


@dataclass(frozen=True)
class StepsResult(Generic[R]):
    steps: dict[int, R] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)


def output_of_step(output: str, step: int) -> str:
    if locations.scheme_of(output) != "hf":
        return locations.child(output, f"step-{step}")
    if "@" in output:
        raise UsageError("with --step all each step gets a branch of its own, so give OUTPUT without @BRANCH")
    return f"{output.rstrip('/')}@step-{step}"


def for_each_step(
    source: str,
    output: str,
    which: Step,
    options: CheckedOptions,
    budget: Budget,
    command: Callable[[Run, str, int], R],
) -> StepsResult[R]:
    """Goes on past a step that fails, and raises at the end, with what was done as the error's `result`."""
    location = without_prefix(source)
    with os_errors_reported(location):
        run = find_run(location, options, budget)
        if run is None:
            raise UsageError(f"--step chooses among the checkpoints of a run folder, and {location} is none")
        run = run.milestones() if which == MILESTONES else run
        run.refuse_restart()
    outputs = {step: output_of_step(output, step) for step in run.steps}
    result, errors = StepsResult[R](), []
    for number, (step, step_output) in enumerate(outputs.items(), 1):
        budget.start_step(later_steps=len(outputs) - number)
        try:
            result.steps[step] = command(run, step_output, step)
        except StreamconvError as error:
            result.failures[step] = str(error)
            errors.append(copy(error))  # Without its traceback, which holds the step's buffers.
    if errors:
        failure, first = errors[0], next(iter(result.failures))
        told = f"{len(errors)} of {len(outputs)} steps failed ({', '.join(map(str, result.failures))})"
        failure.args = (f"{told}. Step {first}: {failure}",)
        failure.retry, failure.result = any(error.retry for error in errors), result
        raise failure
    try:
        run.refuse_unknown_steps()
    except InputError as error:
        error.result = result
        raise
    return result
