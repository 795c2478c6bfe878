"""The way back: a Hugging Face folder as one streaming checkpoint, with the config that its trainer needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from streamconv.commands.importing import Import
from streamconv.commands.inspect import Description, describe_import
from streamconv.commands.options import (
    CheckedOptions,
    ImportOptions,
    check_callbacks,
    checked_location,
    switch,
)
from streamconv.errors import InputError, os_errors_reported, safe_text
from streamconv.families.family import Trainer
from streamconv.formats.hf_folder import is_model_file
from streamconv.output import Output
from streamconv.output.single_file import file_destination
from streamconv.output.writing import write
from streamconv.progress import OnProgress
from streamconv.settings.claims import Setting
from streamconv.storage import is_folder, locations, open_file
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
    resumed_bytes: int  # Kept from an interrupted run.
    already_done: bool  # OUTPUT was there, and matches the source.
    seconds: float
    settings: dict[str, Setting]
    trainers: list[Trainer]
    notes: list[str]


def to_easylm(
    source: Location,
    output: Location,
    *,
    overwrite: bool = False,
    streaming: bool = True,
    on_start: Callable[[Description], None] | None = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[ImportOptions],
) -> ImportResult:
    """Write the model in the folder `source` as a checkpoint, which appears whole or not at all.

    Without `streaming` it has flax's plain layout, which trainers load as `flax_params::`.
    """
    started, checked = monotonic(), CheckedOptions(options, ImportOptions.__annotations__)
    budget = checked.budget()
    folder, location = checked_location(source, "SOURCE"), checked_location(output, "OUTPUT")
    check_callbacks(on_start=on_start, on_progress=on_progress)
    with os_errors_reported(location):
        if not (locations.is_web(folder) or is_folder(folder)):
            raise InputError(
                f"{open_file(folder).name} is a file; give the model's folder, which holds its config.json"
            )
        importing = Import(folder, location, checked, budget, switch(streaming, "streaming"))
        description, stored = Description(importing.stored.name, 0), importing.stored
        describe_import(importing, description)
        importing.refuse_to_drop_a_head()
        inputs = [
            locations.child(stored.files.folder.location, name)
            for name in stored.files.names
            if is_model_file(name)
        ]
        inputs += [file.location for file in stored.files.files.values()]
        plan = importing.plan
        wanted = Output(
            plan,
            importing.small_files,
            switch(overwrite, "overwrite"),
            checked.is_set("allow_nonfinite"),
            inputs,
            list(stored.files.files.values()),
        )

        def start(discarded: list[str]) -> None:
            description.notes += discarded
            if on_start:
                on_start(description)

        written = write(file_destination(location, wanted), budget, on_start=start, on_progress=on_progress)
    load = f"--load_checkpoint={'params' if streaming else 'flax_params'}::{safe_text(location)}"
    return ImportResult(
        output=safe_text(location),
        config=safe_text(importing.config_location),
        dtype=plan.main_dtype.label,
        tensors=len(plan.tensors),
        parameters=plan.parameters,
        output_bytes=plan.size,
        resumed_bytes=sum(shard.size for shard in written.kept),
        already_done=not written.changed_output,
        seconds=monotonic() - started,
        settings=description.settings,
        trainers=[
            Trainer(trainer.name, [load, *trainer.flags], trainer.problem) for trainer in importing.trainers
        ],
        notes=description.notes,
    )
