"""Writing a settled conversion to its target."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace

from streamconv.basics.errors import InputError, NotFoundError
from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress
from streamconv.conversion.description import Description
from streamconv.conversion.laying_out import Conversion, Format, record_file
from streamconv.conversion.record import RECORD
from streamconv.formats.json_file import serialize
from streamconv.output import Output, folder_destination
from streamconv.output.ownership import BORROWED, Ownership, split_record
from streamconv.output.single_file import file_destination
from streamconv.output.writing import Written, write
from streamconv.storage import locations, open_folder
from streamconv.tokenizer import TOKENIZER_FILES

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
    location = conversion.target.location

    def has_the_same_settings(content: bytes) -> bool:
        """A checkpoint's JSON may differ in its record, as when the source has been renamed."""
        try:
            return split_record(content)[0] == conversion.model.trainer_config()
        except (ValueError, TypeError, RecursionError):
            return False

    def start(discarded: list[str], notes: list[str]) -> None:
        description.discarded += discarded
        description.notes += [*discarded, *notes]
        if on_start:
            on_start(description)

    output = Output(
        plan=conversion.plan,
        small_files=conversion.small_files,
        overwrite=overwrite,
        allow_nonfinite=allow_nonfinite,
        inputs=conversion.input_files,
        sources=conversion.weight_files,
        record_file=record_file(conversion.target),
        says_the_same=has_the_same_settings if is_checkpoint else conversion.record.says_the_same,
    )
    if is_checkpoint:
        destination = file_destination(location, output)
    else:
        destination = folder_destination(location, _with_borrowed_files(output, conversion))
    return write(destination, budget, on_start=start, on_progress=on_progress, executor=executor)


def _with_borrowed_files(output: Output, conversion: Conversion) -> Output:
    """The record must not pass off as ours the user's own files, which were read from OUTPUT and stay."""
    if conversion.tokenizer is None:
        return output
    folder = open_folder(conversion.target.location)
    read_from_output = []
    for name in TOKENIZER_FILES.intersection(folder.files()):
        with suppress(NotFoundError, InputError):  # A dangling link, or something that is not a plain file.
            location = folder.open(name).location  # On the Hub it names the commit, as an input's does.
            if any(locations.is_same_file(location, given) for given in output.inputs):
                read_from_output.append(name)
    if borrowed := Ownership(folder, RECORD).not_ours(read_from_output):
        record = serialize(conversion.record.document() | {BORROWED: sorted(borrowed)})
        return replace(output, small_files={**output.small_files, RECORD: record})
    return output
