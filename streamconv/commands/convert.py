"""Convert a checkpoint: survey it, stage the shards that are missing, and publish."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from streamconv.commands.inspect import Description, describe
from streamconv.commands.options import CheckedOptions, Options, checked_location
from streamconv.commands.survey import Survey
from streamconv.engine.blocks import size_buffers
from streamconv.engine.execute import MOST_OPEN_SHARDS, Execution, write_shards
from streamconv.engine.tasks import write_shards_on
from streamconv.errors import StorageError, UsageError, os_errors_reported, some_of
from streamconv.formats.hf_folder import is_weight_file
from streamconv.llama.resolve import Setting
from streamconv.memory import Budget
from streamconv.plan import Plan, Shard
from streamconv.progress import OnProgress, progress_counter
from streamconv.sizes import format_size
from streamconv.staging import open_staging
from streamconv.storage import Folder, locations, open_folder
from streamconv.storage.locations import Location
from streamconv.tokenizer import TOKENIZER_FILES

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
    resumed_shards: int  # Kept from an interrupted run.
    seconds: float
    settings: dict[str, Setting]
    notes: list[str]


def convert(
    source: Location,
    output: Location,
    *,
    overwrite: bool = False,
    executor: Executor | None = None,
    on_start: Callable[[Description], None] | None = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[Options],
) -> ConvertResult:
    """Write `source` as a Hugging Face folder, which appears whole or not at all.

    `on_start` is told what will be converted once every check has passed. With an `executor`, each
    shard is one of its tasks, and `max_memory` bounds each task.
    """
    started, checked = monotonic(), CheckedOptions(options)
    budget = Budget(checked.max_memory)
    location = checked_location(output, "OUTPUT")
    if locations.scheme_of(location) in ("http", "https", "hf"):
        raise UsageError(f"cannot write to {location}; OUTPUT is a local folder, s3:// or gs://")
    with os_errors_reported(location), Survey(source, checked) as survey:
        folder, plan, inputs = open_folder(location), survey.plan, survey.inputs
        present = folder.files()  # This also loads a bucket's client, before memory is measured.
        description = describe(survey)
        description.notes += _notes_on_other_files(folder, list(present), plan)
        buffers = size_buffers(
            plan.tensors, budget, inputs.is_remote, inputs.read_memory + folder.write_memory
        )
        protected = [*(file.location for file in inputs.files), checked.metadata, checked.tokenizer]

        with open_staging(
            folder, plan, survey.fingerprint, overwrite, list(filter(None, protected))
        ) as staging:
            shards = staging.unfinished()
            if not (folder.is_remote and executor):
                _check_disk(folder, plan, shards)
            if on_start:
                on_start(description)
            total = sum(shard.data_size for shard in plan.shards)
            advance = progress_counter(on_progress, total, total - sum(shard.data_size for shard in shards))
            paths = {shard.name: staging.path_of(shard.name) for shard in shards}
            write = partial(write_shards_on, executor) if executor else write_shards
            write(shards, inputs, folder, Execution(paths, buffers, checked.allow_nonfinite), advance)
            inputs.check_unchanged()
            staging.publish()
        return ConvertResult(
            output=folder.name,
            files=sorted([*description.shards, *plan.small_files]),
            dtype=plan.dtype.label,
            tensors=len(plan.tensors),
            parameters=plan.parameters,
            output_bytes=plan.size,
            shards=len(plan.shards),
            resumed_shards=len(plan.shards) - len(shards),
            seconds=monotonic() - started,
            settings=description.settings,
            notes=description.notes,
        )


def _notes_on_other_files(folder: Folder, present: Sequence[str], plan: Plan) -> list[str]:
    notes = []
    others = sorted(name for name in present if name.endswith(".safetensors") and not is_weight_file(name))
    if others:
        notes.append(f"{folder.name} keeps {some_of(others)}; TGI loads every *.safetensors in a folder")
    kept = sorted(TOKENIZER_FILES.intersection(present))
    if kept and TOKENIZER_FILES.isdisjoint(plan.small_files):
        notes.append(f"{folder.name} keeps its {some_of(kept)}; --tokenizer would replace them")
    return notes


def _check_disk(folder: Folder, plan: Plan, shards: Sequence[Shard]) -> None:
    sizes = sorted((shard.size for shard in shards), reverse=True)
    if folder.is_remote:
        place, needed = tempfile.gettempdir(), sum(sizes[:MOST_OPEN_SHARDS])
        advice = "Two shards wait there for their upload; set TMPDIR to a larger disk"
    else:
        place, needed = folder.location, sum(sizes) + sum(map(len, plan.small_files.values()))
        advice = "Free some space or choose another OUTPUT; an old model stays until the new one is whole"
    disk = shutil.disk_usage(place)
    if disk.total and disk.free < needed:  # Some network mounts report no size at all.
        raise StorageError(
            f"not enough disk space: {place} has {format_size(disk.free)} free, "
            f"and {format_size(needed)} is needed. {advice}"
        )
