"""Writing a settled conversion to its target."""

from __future__ import annotations

import json
from collections.abc import Callable
from concurrent.futures import Executor

from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress
from streamconv.conversion.description import Description
from streamconv.conversion.record import RECORD
from streamconv.conversion.settle import Conversion, Format
from streamconv.output import Output, folder_destination
from streamconv.output.single_file import file_destination
from streamconv.output.writing import Written, write
from streamconv.settings.hf_config import RECORD_KEY

OnStart = Callable[[Description], None]


def publish(
    conversion: Conversion,
    description: Description,
    budget: Budget,
    *,
    overwrite: bool,
    allow_nonfinite: bool,
    on_start: OnStart | None,
    on_progress: OnProgress | None,
    executor: Executor | None = None,
) -> Written:
    is_checkpoint = conversion.target.format is Format.CHECKPOINT

    def has_the_same_settings(content: bytes) -> bool:
        """A checkpoint's JSON may differ in its record, as when the source has been renamed."""
        try:
            return {**json.loads(content), RECORD_KEY: None} == {
                **conversion.model.trainer_config(),
                RECORD_KEY: None,
            }
        except (ValueError, TypeError, RecursionError):
            return False

    def start(discarded: list[str]) -> None:
        description.discarded += discarded
        description.notes += discarded
        if on_start:
            on_start(description)

    output = Output(
        plan=conversion.plan,
        small_files=conversion.small_files,
        overwrite=overwrite,
        allow_nonfinite=allow_nonfinite,
        inputs=conversion.other_inputs,
        sources=conversion.weight_files,
        equivalents=dict.fromkeys(conversion.small_files, has_the_same_settings)
        if is_checkpoint
        else {RECORD: conversion.record.says_the_same},
    )
    destination = (file_destination if is_checkpoint else folder_destination)(
        conversion.target.location, output
    )
    return write(destination, budget, on_start=start, on_progress=on_progress, executor=executor)
