"""What `verify` compares of the small files: the JSON files, and which files there are."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from streamconv.basics.errors import MismatchError, some_of
from streamconv.basics.memory import Budget
from streamconv.conversion.laying_out import Conversion
from streamconv.conversion.record import RECORD, digest
from streamconv.families.train_script import Values
from streamconv.formats import hf_folder, json_file, safetensors_file
from streamconv.settings.facts import EOS, TOKEN_KEYS
from streamconv.settings.hf_config import RECORD_KEY
from streamconv.settings.options import CheckedOptions
from streamconv.sources.checkpoint_file import json_beside
from streamconv.storage import File, Folder, locations, open_file, open_if_present
from streamconv.verifying.settings import are_equal, difference
from streamconv.verifying.stored_output import StoredOutput, faults_are_mismatches
from streamconv.verifying.tokenizer_files import compare_tokenizer

_BASE_NAME_KEYS = ("base_model_name_or_path", "revision")  # In an adapter's config. Users may fill them in.


@dataclass
class Coverage:
    compared: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def compare_small_files(
    conversion: Conversion, output: StoredOutput, options: CheckedOptions, budget: Budget
) -> Coverage:
    coverage, folder = Coverage(), output.contents.folder
    if output.model is None and folder is None:
        return Coverage(left_out=["the settings, as no JSON from `to-easylm` lies beside the checkpoint"])
    for name in conversion.documents:
        if name != hf_folder.INDEX or output.record:  # Another tool cuts its shards in its own way.
            _compare_document(name, conversion, output, bool(options.settings), budget, coverage)
    if folder:
        _refuse_stale_weights(output, folder)
        if output.record:
            _refuse_other_headers(conversion, output, budget)
    compared, left_out = compare_tokenizer(conversion, output, budget)
    return Coverage(coverage.compared + compared, coverage.left_out + left_out)


def _open_document(name: str, output: StoredOutput) -> File | None:
    folder, location = output.contents.folder, output.contents.location
    if name == hf_folder.GENERATION_CONFIG and not output.record:
        return open_if_present(locations.child(location, name))
    return folder.open(name) if folder else open_file(json_beside(location))


def _compare_document(
    name: str,
    conversion: Conversion,
    output: StoredOutput,
    has_typed_settings: bool,
    budget: Budget,
    coverage: Coverage,
) -> None:
    """A key that differs is a mismatch if SOURCE settles it or the file was edited, and is listed if not."""
    with faults_are_mismatches():
        file = _open_document(name, output)
        if file is None:
            coverage.left_out.append(f"{name}, which OUTPUT lacks")
            return
        found, expected = json_file.read_object(file, budget), conversion.documents[name]
    found.pop(RECORD_KEY, None)
    checksum = output.record and output.record.sha256.get(name)
    is_edited = checksum and checksum != digest(json_file.serialize(found))

    listed = []
    for key, ours, theirs in _differences(expected, found):
        is_in_both = key in expected and key in found
        if (is_edited and is_in_both) or _must_match(
            name, key, theirs, is_in_both, conversion, bool(output.record)
        ):
            raise difference(name, key, theirs, "SOURCE", ours)
        if not checksum or key not in found or is_edited:
            listed.append(key[:80])
    # An edit passes only if it changed nothing but settings that verify was given with --set.
    if is_edited and (listed or not has_typed_settings):
        keys = f", and differs from what SOURCE gives in {some_of(listed)}" if listed else ""
        raise MismatchError(
            f"OUTPUT's {name} no longer has the checksum in {RECORD}{keys}. "
            "Repeating `convert` with --overwrite restores the file and keeps the shards. To change a "
            "setting, add --set to that command"
        )
    coverage.compared.append(name)
    if listed:
        coverage.left_out.append(
            f"{', '.join(listed)} in {name}, where OUTPUT differs from what we would write"
        )


def _must_match(
    name: str, key: str, theirs: object, is_in_both: bool, conversion: Conversion, is_recorded: bool
) -> bool:
    """Whether a key that differs is wrong, and not just written as another tool or version writes it."""
    if name == hf_folder.CONFIG:
        return False  # Its settings have been compared already, by their meaning.
    if name != hf_folder.GENERATION_CONFIG:
        return key not in _BASE_NAME_KEYS and (is_in_both or is_recorded)
    if key == "transformers_version" or conversion.documents[name].get(key) is None:
        return False
    if key in TOKEN_KEYS and are_equal(key, getattr(conversion.model, key), theirs):
        return False  # It agrees with config.json.
    is_typed = key in conversion.settings and conversion.settings[key].is_typed
    return is_in_both or is_typed or key == EOS  # Without an end token, generation never stops.


def _differences(expected: Values, found: Values) -> Iterator[tuple[str, object, object]]:
    for key in {**expected, **found}:
        ours, theirs = expected.get(key), found.get(key)
        is_no_integer = type(ours) is int and type(theirs) is float  # transformers refuses 256.0 for 256.
        is_other = ours != theirs and json.dumps(ours) != json.dumps(theirs)  # NaN is not equal to itself.
        if key == "weight_map" and isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _differences(ours, theirs)
        elif is_other or is_no_integer or (key in expected) != (key in found):
            yield key, ours, theirs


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
