"""The output that `verify` is given: its tensors, its record, and what it says of its own settings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from streamconv.basics.errors import InputError, MismatchError, NotFoundError, SourceChangedError
from streamconv.basics.memory import Budget
from streamconv.conversion.as_stored import model_as_stored
from streamconv.conversion.laying_out import Format
from streamconv.conversion.record import RECORD, Record, parse_record
from streamconv.families.family import Model
from streamconv.formats import hf_folder
from streamconv.formats.json_file import read_object
from streamconv.settings.hf_config import RECORD_KEY
from streamconv.settings.options import CheckedOptions
from streamconv.sources.checkpoint_file import read_checkpoint
from streamconv.sources.model_folder import read_hf_folder
from streamconv.sources.peft_folder import read_peft_folder
from streamconv.sources.source import Source
from streamconv.storage import is_folder, locations, open_folder, open_if_present
from streamconv.tokenizer import VOCABULARY_FILES, has_tokenizer

_ALONE = CheckedOptions(no_metadata=True, no_diff_check=True)


@dataclass(frozen=True)
class StoredOutput:
    format: Format
    contents: Source  # Read as any source is.
    record: Record | None
    model: Model | None  # None for an adapter, and for a checkpoint without its JSON.

    @property
    def has_tokenizer(self) -> bool:
        folder = self.contents.folder
        return bool(folder and has_tokenizer(hf_folder.file_names(folder, also=VOCABULARY_FILES)))

    @property
    def settings(self) -> dict[str, Any]:
        """What it says of itself. A folder's record has every setting, and a checkpoint's only typed ones."""
        recorded = {key: each.value for key, each in self.record.settings.items()} if self.record else {}
        is_a_folder = self.format is not Format.CHECKPOINT
        if self.model is None or (self.record and is_a_folder):
            return recorded
        stated = [key for key in self.model.specs() if self.model.is_in_config(key) or not is_a_folder]
        return {
            "model_type": self.model.model_type,
            **{key: getattr(self.model, key) for key in stated},
            **recorded,
        }


@contextmanager
def faults_are_mismatches() -> Iterator[None]:
    """What would be bad input in a source is, in an output, the very thing that `verify` looks for."""
    try:
        yield
    except SourceChangedError:
        raise
    except (InputError, NotFoundError) as error:
        raise MismatchError(str(error)) from None


def open_stored_output(location: str, budget: Budget) -> StoredOutput:
    with faults_are_mismatches():
        if not (is_folder(location) or (locations.is_web(location) and _holds_a_config(location))):
            return _stored_checkpoint(read_checkpoint(location, _ALONE, budget), budget)
        folder = open_folder(location)
        names = hf_folder.file_names(folder, also=[RECORD, hf_folder.CONFIG])
        record = parse_record(read_object(folder.open(RECORD), budget)) if RECORD in names else None
        if hf_folder.is_adapter_folder(names) and not any(map(hf_folder.is_weight_file, names)):
            return StoredOutput(Format.ADAPTER, read_peft_folder(folder, names, _ALONE, budget), record, None)
        hf_folder.refuse_adapter(folder, names)
        files = read_hf_folder(folder, names, _ALONE, budget)
        return StoredOutput(Format.FOLDER, files, record, model_as_stored(files, _ALONE, budget)[0])


def _stored_checkpoint(checkpoint: Source, budget: Budget) -> StoredOutput:
    if checkpoint.damage:
        raise MismatchError(str(checkpoint.damage))
    if checkpoint.config is None:
        return StoredOutput(Format.CHECKPOINT, checkpoint, None, None)
    document = checkpoint.config.document.get(RECORD_KEY)
    record = None if document is None else parse_record(document)
    return StoredOutput(Format.CHECKPOINT, checkpoint, record, model_as_stored(checkpoint, _ALONE, budget)[0])


def _holds_a_config(location: str) -> bool:
    return any(
        open_if_present(locations.child(location, name))
        for name in (hf_folder.CONFIG, hf_folder.ADAPTER_CONFIG)
    )
