"""The output that `verify` is given: its tensors, its record, and what it says of its own settings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from streamconv.basics.errors import InputError, MismatchError, NotFoundError, SourceChangedError
from streamconv.basics.memory import Budget
from streamconv.basics.version import __version__
from streamconv.conversion.record import RECORD, RECORD_KEY, Record, parse_record
from streamconv.conversion.settle import Format, model_as_stored
from streamconv.families.family import Model, Topic
from streamconv.families.matching import HF
from streamconv.formats import hf_folder, safetensors_file
from streamconv.formats.json_file import read_object
from streamconv.settings.claims import TOKEN_KEYS, Claimant, Origin, Party
from streamconv.settings.options import CheckedOptions
from streamconv.settings.output_head import TIED
from streamconv.settings.stated import StatedSettings
from streamconv.sources.parts import read_parts
from streamconv.sources.readers import read_checkpoint, read_hf_folder
from streamconv.sources.source import Source
from streamconv.storage import is_folder, locations, open_folder, open_if_present
from streamconv.tokenizer import VOCABULARY_FILES, has_tokenizer


@dataclass(frozen=True)
class StoredOutput:
    format: Format
    contents: Source  # Read as any source is.
    record: Record | None
    model: Model | None  # None for an adapter, and for a checkpoint without our JSON.

    @property
    def has_tokenizer(self) -> bool:
        folder = self.contents.folder
        return bool(folder and has_tokenizer(hf_folder.file_names(folder, also=VOCABULARY_FILES)))

    @property
    def is_from_an_earlier_release(self) -> bool:
        if self.record:
            return self.record.streamconv_version != __version__
        # 0.1.0 wrote no record. It alone wrote configs without the transformers_version.
        return bool(self.contents.config and "transformers_version" not in self.contents.config.document)

    def claimants(self, options: CheckedOptions) -> list[Claimant]:
        """Its word on the settings, so that nothing that was given for writing it has to be given again."""
        settings, may_differ = self._settings(), self._settings_allowed_to_differ(options)
        label = RECORD if self.record and self.contents.folder else "OUTPUT"
        chosen = {key: value for key, value in settings.items() if key in may_differ}
        return [
            StatedSettings(Origin(Party.EARLIER_CHOICE, label), chosen),
            StatedSettings(Origin(Party.RECORD if self.record else Party.OUTPUT, label), settings),
        ]

    def _settings(self) -> dict[str, Any]:
        recorded = (
            {key: setting.value for key, setting in self.record.settings.items()} if self.record else {}
        )
        is_a_folder = self.format is not Format.CHECKPOINT
        if self.model is None or (self.record and is_a_folder):  # A folder's record has every setting.
            return recorded
        stated = [key for key in self.model.specs() if self.model.is_in_config(key) or not is_a_folder]
        return {
            "model_type": self.model.model_type,
            **{key: getattr(self.model, key) for key in stated},
            **recorded,
        }

    def _settings_allowed_to_differ(self, options: CheckedOptions) -> set[str]:
        """Those in which a right output need not agree with what the source says."""
        if self.record:
            allowed = set(self.record.typed_settings)
        else:
            # Nothing tells what was typed. Tying only says how the head is stored, and that is compared.
            allowed = {TIED}
            if self.model and not (options.config or options.preset):
                allowed |= {key for key, spec in self.model.specs().items() if spec.topic is Topic.OTHER}
        # Token ids come from the output's tokenizer, or without one from --config. If that very thing is
        # given again, they are compared with it.
        is_origin_given = options.tokenizer or (options.config and not self.has_tokenizer)
        return allowed if is_origin_given else allowed | set(TOKEN_KEYS)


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
            return as_output(read_checkpoint(location, budget), budget)
        folder = open_folder(location)
        names = hf_folder.file_names(folder, also=[RECORD])
        record = parse_record(read_object(folder.open(RECORD), budget)) if RECORD in names else None
        if hf_folder.ADAPTER_CONFIG in names and not any(map(hf_folder.is_weight_file, names)):
            file = folder.open(hf_folder.ADAPTER_WEIGHTS)
            arrays = safetensors_file.read_header(file, budget).arrays
            files = Source(
                folder.location, folder.name, "safetensors", HF, arrays, (file,), None, folder=folder
            )
            return StoredOutput(Format.ADAPTER, files, record, None)
        files = read_hf_folder(location, budget)
        return StoredOutput(Format.FOLDER, files, record, _own_model(files, budget))


def as_output(checkpoint: Source, budget: Budget) -> StoredOutput:
    if checkpoint.catalog and checkpoint.catalog.damage:
        raise MismatchError(checkpoint.catalog.damage)
    if checkpoint.config is None:
        return StoredOutput(Format.CHECKPOINT, checkpoint, None, None)
    with faults_are_mismatches():
        return StoredOutput(
            Format.CHECKPOINT, checkpoint, record_beside(checkpoint), _own_model(checkpoint, budget)
        )


def record_beside(checkpoint: Source) -> Record | None:
    """The JSON that 0.2.0 wrote has none."""
    document = checkpoint.config.document.get(RECORD_KEY) if checkpoint.config else None
    return None if document is None else parse_record(document)


def _holds_a_config(location: str) -> bool:
    return any(
        open_if_present(locations.child(location, name))
        for name in (hf_folder.CONFIG, hf_folder.ADAPTER_CONFIG)
    )


def _own_model(files: Source, budget: Budget) -> Model:
    return model_as_stored(
        read_parts(files, CheckedOptions(no_metadata=True, no_diff_check=True), budget), budget
    )
