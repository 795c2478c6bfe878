"""What `verify` checks of a folder besides its tensors' values: its files, headers and settings."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from streamconv.checking.compare import Pair
from streamconv.commands.survey import Survey
from streamconv.errors import InputError, MismatchError, NotFoundError, SourceChangedError, some_of
from streamconv.families.family import Model
from streamconv.families.values import positive
from streamconv.formats import hf_folder, safetensors_file
from streamconv.formats.json_file import read_object
from streamconv.memory import Budget
from streamconv.plan import Plan, Shard
from streamconv.record import RECORD, Record, digest
from streamconv.settings.claims import FROM_SHAPES, TOKEN_KEYS, Claim, Setting, check_settings, config_name
from streamconv.settings.resolve import DERIVED
from streamconv.sources.stored_model import StoredModel
from streamconv.storage import Folder
from streamconv.tokenizer import TOKENIZER_FILES, VOCABULARY_FILES
from streamconv.tokenizer.folder import MAX_TOKENIZER_BYTES, SPM_MODEL
from streamconv.views import Weight
from streamconv.weights import lora
from streamconv.weights.matching import view_of
from streamconv.weights.recognize import families_called

_SAME_OPTIONS = "If convert was given other options, give verify the same ones, or none"
_ABSENT = "nothing"
_TYPED_ORIGINS = ("--set", "--rope-layout")


@contextmanager
def damage_is_a_mismatch() -> Iterator[None]:
    try:
        yield
    except SourceChangedError:
        raise
    except (InputError, NotFoundError) as error:
        raise MismatchError(str(error)) from None


def recall(record: Record, survey: Survey) -> None:
    """What the user typed outranks the source again. The rest answers only what the source leaves open."""
    family, options = families_called(record.model_type, f"{RECORD} says so")[0], survey.options
    unsure = {
        key: setting
        for key, setting in record.settings.items()
        if not setting.origin.startswith((FROM_SHAPES, DERIVED, "default"))
    }
    alpha, model_type = unsure.pop(lora.ALPHA, None), unsure.pop("model_type", None)
    try:
        values = check_settings(family, {key: setting.value for key, setting in unsure.items()})
        extra: dict[str, Any] = (
            {lora.ALPHA: positive(alpha.value)}
            if alpha and (alpha.origin == "--set" or options.is_set("no_metadata"))
            else {}
        )
    except ValueError as error:
        raise InputError(f"{RECORD}: {error}") from None
    # Unless they are given again, the tokenizer and the base's generation config have their say through
    # the record.
    has_own_tokens = not options.is_set("tokenizer") and (
        record.options.get("tokenizer")
        or not options.is_set("config")
        or TOKENIZER_FILES & record.sha256.keys()
    )
    typed = {
        key: value
        for key, value in values.items()
        if unsure[config_name(family, key)].origin in _TYPED_ORIGINS or (key in TOKEN_KEYS and has_own_tokens)
    }
    if model_type and model_type.origin == "--set":
        extra["model_type"] = record.model_type
    survey.statements.recalled_overrides = typed | extra
    survey.statements.recalled, survey.statements.recalled_type = (
        [Claim(RECORD, values)],
        Setting(record.model_type, RECORD) if model_type and model_type.origin != "tensor names" else None,
    )


def refuse_stale_weights(folder: Folder, plan: Plan) -> None:
    ours = {hf_folder.INDEX, *(shard.name for shard in plan.shards)}
    stale = sorted(
        name for name in hf_folder.file_names(folder) if hf_folder.is_weight_file(name) and name not in ours
    )
    if stale:
        raise MismatchError(f"{folder.name} holds the stale {some_of(stale)}, which loaders may use instead")


def shard_pairs(folder: Folder, shard: Shard, budget: Budget) -> list[Pair]:
    with damage_is_a_mismatch():
        header = safetensors_file.read_header(folder.open(shard.name), budget)
    pairs = []
    for tensor in shard.tensors:
        entry, found = tensor.entry, header.arrays.get(tensor.entry.name)
        if found is None:
            raise MismatchError(
                f"{shard.name} lacks {entry.name}; it holds {some_of(list(header.arrays), 1)}", entry.name
            )
        if (found.dtype, found.shape) != (entry.dtype.label, entry.shape):
            raise MismatchError(
                f"{entry.name} is {found.dtype[:80]} {list(found.shape)}, where {entry.dtype.label} "
                f"{list(entry.shape)} is expected",
                entry.name,
            )
        pairs.append(Pair(tensor, Weight(entry.name, view_of(found)[0])))
    for name in header.arrays.keys() - {tensor.entry.name for tensor in shard.tensors}:
        raise MismatchError(f"{shard.name} holds {name[:200]}, which does not belong there", name)
    if header.metadata != safetensors_file.METADATA:
        raise MismatchError(f"{shard.name} lacks the metadata that transformers needs")
    return pairs


def _read(folder: Folder, name: str, budget: Budget) -> bytes:
    with damage_is_a_mismatch():
        file = folder.open(name)
        file.refuse_over(MAX_TOKENIZER_BYTES, "such a file")
        budget.require(2 * file.size, f"reading {file.name}")
        return file.read_whole(MAX_TOKENIZER_BYTES, "such a file")


def check_small_files(survey: Survey, folder: Folder, record: Record) -> None:
    for name, expected in survey.documents(survey.plan).items():
        with damage_is_a_mismatch():
            found = read_object(folder.open(name), survey.budget)
        if name == hf_folder.GENERATION_CONFIG and not survey.statements.generation_config:
            found = {key: found[key] for key in TOKEN_KEYS if key in found}  # Its checksum covers the rest.
        for key, ours, theirs in _differences(expected, found):
            advice = "" if name == hf_folder.INDEX else f". {_SAME_OPTIONS}"
            raise MismatchError(f"{name} has {theirs} for {key[:200]}, where {ours} is expected{advice}")
    for name, content in survey.tokenizer_files.items():
        if _read(folder, name, survey.budget) != content:
            raise MismatchError(f"{name} differs from what --tokenizer gives. {_SAME_OPTIONS}")
    for name, checksum in record.sha256.items():
        if name not in survey.tokenizer_files and digest(_read(folder, name, survey.budget)) != checksum:
            raise MismatchError(
                f"{name} has changed since it was written: it no longer has the checksum in {RECORD}"
            )
    added = sorted(TOKENIZER_FILES.intersection(hf_folder.file_names(folder)).difference(record.sha256))
    if added and not TOKENIZER_FILES.isdisjoint(record.sha256):
        raise MismatchError(
            f"{folder.name} has gained {some_of(added)}, which transformers would load with its tokenizer"
        )


def _differences(expected: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    for key in {**expected, **found}:
        ours, theirs = expected.get(key), found.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _differences(ours, theirs)
        elif (
            ours != theirs
            or (key in expected) != (key in found)
            or (type(ours) is int) > (type(theirs) is int)
        ):
            shown = (reprlib.repr(side[key]) if key in side else _ABSENT for side in (expected, found))
            yield key, next(shown), next(shown)


def check_same_model(survey: Survey, theirs: Model, stored: StoredModel) -> None:
    """Without our record: the config must compute the same, and the tokenizer be the one given."""
    ours, settings = survey.ingredients.model, survey.settings
    if not (isinstance(ours, type(theirs)) or isinstance(theirs, type(ours))):
        raise MismatchError(f"{stored.name} holds {theirs.title}, and the checkpoint {ours.title}")
    for key, spec in ours.specs().items():
        name = config_name(type(ours), key)
        was_typed = name in settings and settings[name].origin == "--set" and key != "tie_word_embeddings"
        if (
            (spec.changes_logits or was_typed)
            and key != "rope_layout"
            and getattr(theirs, key, None) != getattr(ours, key)
        ):
            raise MismatchError(
                f"{hf_folder.CONFIG} has {json.dumps(getattr(theirs, key, None))} for {name}, where "
                f"{json.dumps(getattr(ours, key))} is expected. {_SAME_OPTIONS}"
            )
    # Other files of a tokenizer are written differently by each tool and release.
    given = survey.tokenizer_files
    for name in [SPM_MODEL] if SPM_MODEL in given else sorted(VOCABULARY_FILES.intersection(given)):
        if _read(stored.files.folder, name, survey.budget) != given[name]:
            raise MismatchError(f"{name} differs from what --tokenizer gives")
