"""Writing a settled conversion to its target."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor
from functools import cache, partial
from typing import Any

from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress
from streamconv.conversion.description import Description
from streamconv.conversion.laying_out import Conversion, Format, record_file
from streamconv.conversion.record import RECORD, parse_record
from streamconv.formats.hf_folder import GENERATION_CONFIG
from streamconv.formats.json_file import parse_object, read_object
from streamconv.output import Output, folder_destination
from streamconv.output.single_file import file_destination
from streamconv.output.writing import Written, write
from streamconv.settings.decide import OF_SOURCE
from streamconv.settings.facts import SAMPLING, Rank
from streamconv.settings.hf_config import RECORD_KEY
from streamconv.storage import locations, open_file
from streamconv.tokenizer import load_tokenizer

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
        says_the_same=partial(_says_the_same, conversion),
        other_release=cache(partial(_other_release, conversion)),
    )
    is_checkpoint = conversion.target.format is Format.CHECKPOINT
    destination = (file_destination if is_checkpoint else folder_destination)(
        conversion.target.location, output
    )
    return write(destination, budget, on_start=start, on_progress=on_progress, executor=executor)


def _read_record_file(content: bytes, conversion: Conversion) -> tuple[dict[str, Any], Any]:
    """The settings in the JSON beside a checkpoint, and the record, which in a folder is the whole file."""
    document = parse_object(content, RECORD, conversion.inputs.budget)
    return document, document.pop(RECORD_KEY, document)


def _says_the_same(conversion: Conversion, content: bytes) -> bool:
    """A record may differ in its origins and its version, and a checkpoint's in the source's name too."""
    (settings, document), ours = _read_record_file(content, conversion), conversion.record
    if conversion.target.format is Format.CHECKPOINT:
        return settings == conversion.model.trainer_config()
    found = parse_record(document)
    has_same_files = found.sha256.items() <= ours.sha256.items()  # Earlier releases list fewer files.
    return has_same_files and (found.source, found.base) == (ours.source, ours.base)


def _other_release(conversion: Conversion, content: bytes) -> str | None:
    """A record has no paths, so the inputs count as the same only if they still say what OUTPUT says."""
    (stored, document), inputs = _read_record_file(content, conversion), conversion.inputs
    found, ours, location = parse_record(document), conversion.record, conversion.target.location
    if found.streamconv_version == ours.streamconv_version or not found.has_options_of(ours):
        return None
    stored = stored | {key: setting.value for key, setting in found.settings.items()}
    # Defaults, and the rules for a tokenizer's ids, may differ between releases.
    stated = {
        conversion.model.config_name(key): fact.value
        for key, fact in conversion.settings.items()
        if fact.rank in (Rank.USER, *OF_SOURCE, Rank.BASE, Rank.PRESET)
    }
    if conversion.target.is_model_folder:
        generating = read_object(open_file(locations.child(location, GENERATION_CONFIG)), inputs.budget)
        stored |= {key: generating[key] for key in generating.keys() & SAMPLING}
        stated |= {
            key: value for key, value in conversion.documents[GENERATION_CONFIG].items() if key in SAMPLING
        }
        if wanted := conversion.tokenizer:
            there = load_tokenizer(location, inputs.budget, stays=True)
            if (there.vocabulary.digest, there.templates) != (wanted.vocabulary.digest, wanted.templates):
                return None
    is_same = all(stored[key] == stated[key] for key in stored.keys() & stated.keys())
    return found.streamconv_version if is_same else None
