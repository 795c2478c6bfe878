"""What `verify` compares besides the tensors."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from streamconv.basics.errors import MismatchError, some_of
from streamconv.basics.memory import Budget
from streamconv.conversion.record import RECORD, RECORD_KEY, Record, digest
from streamconv.conversion.settle import Conversion, Format
from streamconv.families.family import Model
from streamconv.families.rules import SCORE_HEAD
from streamconv.families.train_script import Values
from streamconv.formats import hf_folder, safetensors_file
from streamconv.formats.json_file import read_object
from streamconv.settings.claims import OUTPUTS_WORD, TOKEN_KEYS
from streamconv.settings.tokens import as_list
from streamconv.sources.readers import json_beside
from streamconv.storage import Folder, locations, open_file, open_if_present
from streamconv.tokenizer import TOKENIZER_FILES, VOCABULARY_FILES, Tokenizer, load_tokenizer
from streamconv.tokenizer.folder import MAX_TOKENIZER_BYTES, MERGES, SPM_MODEL, TOKENIZER_JSON
from streamconv.verifying.stored_output import StoredOutput, faults_are_mismatches

_SAME_OPTIONS = (
    "If OUTPUT was written with other options, give verify the same ones, or none. Otherwise convert again "
    "with --overwrite"
)


@dataclass
class Coverage:
    compared: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def compare_small_files(conversion: Conversion, output: StoredOutput, budget: Budget) -> Coverage:
    coverage, folder = Coverage(), output.contents.folder
    if output.record or output.format is Format.ADAPTER:
        _compare_documents(conversion, output, budget)
        coverage.compared += conversion.documents
    elif output.model:
        _compare_settings(conversion.model, output.model, output.contents.name, is_folder=folder is not None)
        coverage.compared.append("the settings")
    else:
        coverage.left_out.append("the settings, as no JSON from `to-easylm` lies beside the checkpoint")
    if folder is None:
        return coverage

    _refuse_stale_weights(output, folder)
    if output.record:
        _refuse_other_headers(conversion, output, budget)
        coverage.compared += _compare_checksums(output.record, folder, budget)
    elif output.contents.config:
        _refuse_another_head(conversion.model, output.contents.config.document)
        coverage.left_out += _compare_end_tokens(conversion, folder, budget)

    # The source's own tokenizer may have been replaced or left behind. A record's checksums settle that.
    tokenizer, is_given = conversion.companions.tokenizer, not conversion.companions.tokenizer_is_the_sources
    has_checksums = output.record and not TOKENIZER_FILES.isdisjoint(output.record.sha256)
    if tokenizer and (is_given or (output.has_tokenizer and not output.record)):
        coverage.left_out += _compare_tokenizer(tokenizer, output, folder, budget)
        coverage.compared.append("the tokenizer's vocabulary, special tokens and chat template")
    elif output.has_tokenizer and not has_checksums:
        coverage.left_out.append("the tokenizer; give --tokenizer to compare it")
    elif tokenizer and not output.has_tokenizer:
        coverage.left_out.append("SOURCE's tokenizer, which OUTPUT lacks")
    return coverage


def _refuse_stale_weights(output: StoredOutput, folder: Folder) -> None:
    """A published folder may hold its model in PyTorch's format too. One that we wrote holds nothing else."""
    loaded = {locations.base_name(file.location) for file in output.contents.files}
    stale = sorted(
        name
        for name in hf_folder.file_names(folder)
        if hf_folder.is_weight_file(name)
        and name not in (*loaded, hf_folder.INDEX)
        and (output.record or name.endswith(".safetensors"))
    )
    if stale:
        raise MismatchError(f"{folder.name} holds the stale {some_of(stale)}, which loaders may use instead")


def _refuse_other_headers(conversion: Conversion, output: StoredOutput, budget: Budget) -> None:
    """Some loaders go by the index, so each tensor must be in the shard that it names."""
    files = {locations.base_name(file.location): file for file in output.contents.files}
    for shard in conversion.plan.shards:
        if shard.name not in files:
            raise MismatchError(f"{output.contents.name} lacks {shard.name}, which its index lists")
        header = safetensors_file.read_header(files[shard.name], budget)
        for name in (tensor.entry.name for tensor in shard.tensors):
            if name not in header.arrays:
                raise MismatchError(f"{shard.name} lacks {name}, which the index places there", name)
        if header.metadata != safetensors_file.METADATA:
            raise MismatchError(f"{shard.name} lacks the metadata in its header that transformers needs")


def _compare_documents(conversion: Conversion, output: StoredOutput, budget: Budget) -> None:
    """We wrote this output from this source, so its JSON files must be as we would write them."""
    folder = output.contents.folder
    for name, expected in conversion.documents.items():
        with faults_are_mismatches():
            file = folder.open(name) if folder else open_file(json_beside(output.contents.location))
            found = read_object(file, budget)
        found.pop(RECORD_KEY, None)
        if name == hf_folder.GENERATION_CONFIG and expected.keys() <= set(TOKEN_KEYS):
            # The rest came from a base model that was not given again. The file's checksum covers that.
            found = {key: found[key] for key in TOKEN_KEYS if key in found}
        if name == hf_folder.ADAPTER_CONFIG:
            found["base_model_name_or_path"] = expected["base_model_name_or_path"]  # Users fill this in.
        for key, ours, theirs in _differences(expected, found):
            advice = "" if name == hf_folder.INDEX else f". {_SAME_OPTIONS}"
            raise MismatchError(f"{name} has {theirs} for {key[:200]}, where {ours} is expected{advice}")


def _differences(expected: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    def shown(document: Mapping[str, Any], key: str) -> str:
        return reprlib.repr(document[key]) if key in document else "nothing"

    for key in {**expected, **found}:
        ours, theirs = expected.get(key), found.get(key)
        # transformers refuses 256.0 where it needs 256.
        is_no_integer = type(ours) is int and type(theirs) is not int
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _differences(ours, theirs)
        elif ours != theirs or is_no_integer or (key in expected) != (key in found):
            yield key, shown(expected, key), shown(found, key)


def _compare_settings(expected: Model, found: Model, name: str, is_folder: bool) -> None:
    """Another tool may have written this config, so it need only mean the same."""
    if not (isinstance(expected, type(found)) or isinstance(found, type(expected))):
        raise MismatchError(f"{name} holds a {found.title} model, and SOURCE a {expected.title} model")
    for key in {**expected.specs(), **found.specs()}:
        if key == "architectures" or (is_folder and not expected.is_in_config(key)):
            continue  # The tensors show the head, and a config.json has no place for the others.
        ours, theirs = getattr(expected, key, None), getattr(found, key, None)
        if ours != theirs and not (key in TOKEN_KEYS and set(as_list(ours)) == set(as_list(theirs))):
            raise MismatchError(
                f"the config of {name} has {json.dumps(theirs)} for {expected.config_name(key)}, where "
                f"{json.dumps(ours)} is expected. {_SAME_OPTIONS}"
            )


def _refuse_another_head(model: Model, config: Values) -> None:
    """Loaders build the head from these keys, whatever the tensors are."""
    stated, labels = config.get("architectures") or [], config.get("id2label")
    if stated != model.architectures and stated in [[name] for name in model.heads()]:
        raise MismatchError(
            f"{hf_folder.CONFIG} names a {stated[0]}, where {model.architectures[0]} is expected"
        )
    if (
        model.head == SCORE_HEAD
        and (len(labels) if isinstance(labels, dict) else config.get("num_labels")) != 1
    ):
        raise MismatchError(
            f"{hf_folder.CONFIG} does not have the one label in id2label that a score head needs"
        )


def _compare_end_tokens(conversion: Conversion, folder: Folder, budget: Budget) -> list[str]:
    """Generation goes by the generation config, and not by config.json. Returns what was left out."""
    file = open_if_present(locations.child(folder.location, hf_folder.GENERATION_CONFIG))
    if file is None:
        return []
    with faults_are_mismatches():
        found = read_object(file, budget).get("eos_token_id")
    expected, origin = conversion.decisions["eos_token_id"]
    if all(id in (found if isinstance(found, list) else [found]) for id in as_list(expected)):
        return [f"{hf_folder.GENERATION_CONFIG}, but for its end tokens"]
    problem = f"{hf_folder.GENERATION_CONFIG} has {reprlib.repr(found)} for eos_token_id"
    if origin.party in OUTPUTS_WORD:  # Published folders often differ in this from their own config.json.
        return [f"the end tokens: {problem}, and config.json {expected}"]
    raise MismatchError(f"{problem}, where {expected} is expected")


def _read(folder: Folder, name: str, budget: Budget) -> bytes:
    with faults_are_mismatches():
        file = folder.open(name)
        file.refuse_over(MAX_TOKENIZER_BYTES, "such a file")
        budget.require(2 * file.size, f"reading {file.name}")
        return file.read(0, file.size)


def _compare_checksums(record: Record, folder: Folder, budget: Budget) -> list[str]:
    for name, checksum in record.sha256.items():
        if digest(_read(folder, name, budget)) != checksum:
            raise MismatchError(
                f"{name} has changed since it was written: it no longer has the checksum in {RECORD}"
            )
    recorded = TOKENIZER_FILES.intersection(record.sha256)
    added = sorted(TOKENIZER_FILES.intersection(hf_folder.file_names(folder)) - recorded)
    if recorded and added:
        raise MismatchError(
            f"{folder.name} has gained {some_of(added)}, which transformers would load with its tokenizer"
        )
    return ["the tokenizer's recorded checksums"] if recorded else []


def _compare_tokenizer(
    expected: Tokenizer, output: StoredOutput, folder: Folder, budget: Budget
) -> list[str]:
    """Each tool and release writes a tokenizer's config differently, so that is compared by what it means."""
    names = hf_folder.file_names(folder, also=TOKENIZER_FILES)
    vocabulary = [name for name in sorted({*VOCABULARY_FILES, MERGES}) if name in names]
    if not vocabulary:
        raise MismatchError(f"{folder.name} holds no tokenizer. {_SAME_OPTIONS}")
    lacking = sorted(VOCABULARY_FILES.intersection(expected.contents).difference(names))
    left_out = [f"{name}, which OUTPUT lacks" for name in lacking]
    # transformers prefers tokenizer.json, so where that can be compared, the other files are optional.
    both_have_json = TOKENIZER_JSON in vocabulary and TOKENIZER_JSON in expected.contents
    for name in vocabulary:
        if _read(folder, name, budget) == expected.contents.get(name):
            continue
        if both_have_json and name not in expected.contents:
            left_out.append(f"{name}, which the given tokenizer lacks")
        elif name == TOKENIZER_JSON and SPM_MODEL in vocabulary and output.is_from_an_earlier_release:
            left_out.append(f"{name}, which an earlier streamconv made from {SPM_MODEL} in its own way")
        else:
            raise MismatchError(
                f"{name} is not the one that the tokenizer {expected.name} gives. {_SAME_OPTIONS}"
            )
    with faults_are_mismatches():
        found = load_tokenizer(folder.location, budget, stays=True)
    aspects: dict[str, list[object]] = {
        "BOS token": [side.roles.get("bos_token") for side in (expected, found)],
        "EOS token": [side.roles.get("eos_token") for side in (expected, found)],
        "set of added tokens": [side.added for side in (expected, found)],
        "chat template": [side.templates for side in (expected, found)],
        "add_bos_token": [side.config.get("add_bos_token") for side in (expected, found)],
        "add_eos_token": [bool(side.config.get("add_eos_token")) for side in (expected, found)],
    }
    for aspect, (ours, theirs) in aspects.items():
        if ours != theirs:
            raise MismatchError(
                f"the tokenizer in {folder.name} has another {aspect} than {expected.name}. {_SAME_OPTIONS}"
            )
    return left_out
