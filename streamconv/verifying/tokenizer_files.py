"""Comparing OUTPUT's tokenizer: with its recorded checksums, and with the tokenizer that it should be."""

from __future__ import annotations

from streamconv.basics.errors import MismatchError, some_of
from streamconv.basics.memory import Budget
from streamconv.conversion.laying_out import Conversion
from streamconv.conversion.record import RECORD, digest
from streamconv.formats import hf_folder
from streamconv.storage import Folder, is_folder, locations, open_folder
from streamconv.tokenizer import (
    TEMPLATE_FOLDER,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Tokenizer,
    folder_beside,
    load_tokenizer,
)
from streamconv.tokenizer.folder import MAX_TOKENIZER_BYTES, MERGES
from streamconv.verifying.stored_output import StoredOutput, faults_are_mismatches

_ADVICE = "If OUTPUT was written with another --tokenizer or --chat-template, give verify that one"


def compare_tokenizer(
    conversion: Conversion, output: StoredOutput, budget: Budget
) -> tuple[list[str], list[str]]:
    """Returns what was compared, and what was not."""
    folder, expected = output.contents.folder, conversion.tokenizer
    if folder is None:
        return _compare_beside_checkpoint(output, budget)
    names, compared = _tokenizer_files(folder), []
    checksums = output.record.sha256 if output.record else {}
    recorded = {name: checksums[name] for name in checksums if name not in conversion.documents}
    if recorded:
        _compare_checksums(recorded, names, folder, budget)
        compared.append("the tokenizer's recorded checksums")
    if expected is None:
        return compared, ["the tokenizer; give --tokenizer to compare it"] if names and not recorded else []
    inputs = conversion.inputs
    holder = None if inputs.options.chat_template else inputs.tokenizer_holder
    if not output.has_tokenizer:
        if holder:
            return [], [f"the tokenizer of {expected.name}, which OUTPUT lacks"]
        raise MismatchError(
            f"{folder.name} holds no tokenizer. Convert again with --tokenizer and --overwrite"
        )
    if recorded and output.record and output.record.base and holder is inputs.base:
        return compared, []  # The record does not show whether the base's tokenizer was taken.

    wanted = expected.files(conversion.model.max_position_embeddings)
    differing = [
        name
        for name in sorted({*names, *wanted})
        if name not in names or _read(folder, name, budget) != wanted.get(name)
    ]
    if differing:
        _compare_meaning(expected, folder, budget)
    # A vocabulary that we only copy has one right content. Other files are written differently by each tool.
    copied = {locations.base_name(location) for location in expected.inputs} & {*VOCABULARY_FILES, MERGES}
    wrong = [name for name in differing if name in copied and name in names and name not in recorded]
    if wrong:
        raise MismatchError(f"OUTPUT's {wrong[0]} is not the one that {expected.name} gives. {_ADVICE}")
    left_out = [
        f"the tokenizer's {name}, where OUTPUT differs from what we would write"
        for name in differing
        if name not in recorded
    ]
    return [*compared, "the tokenizer's vocabulary, special tokens and chat template"], left_out


def _compare_beside_checkpoint(output: StoredOutput, budget: Budget) -> tuple[list[str], list[str]]:
    checksums = output.record.sha256 if output.record else {}
    recorded = {locations.base_name(path): checksums[path] for path in checksums if "/" in path}
    if not recorded:
        return [], []
    location = folder_beside(output.contents.location)
    if not is_folder(location):
        return [], ["the tokenizer that was written beside the checkpoint, and is no longer there"]
    folder = open_folder(location)
    _compare_checksums(recorded, _tokenizer_files(folder), folder, budget)
    return ["the tokenizer's recorded checksums"], []


def _tokenizer_files(folder: Folder) -> list[str]:
    """Every file there that transformers would read for a tokenizer."""
    names = sorted(TOKENIZER_FILES.intersection(hf_folder.file_names(folder, also=TOKENIZER_FILES)))
    templates = [] if locations.is_web(folder.location) else folder.files(TEMPLATE_FOLDER)
    return [*names, *(f"{TEMPLATE_FOLDER}/{name}" for name in templates if name.endswith(".jinja"))]


def _read(folder: Folder, name: str, budget: Budget) -> bytes:
    with faults_are_mismatches():
        file = folder.open(name)
        file.refuse_over(MAX_TOKENIZER_BYTES, "such a file")
        budget.require(2 * file.size, f"reading {file.name}")
        return file.read(0, file.size)


def _compare_checksums(recorded: dict[str, str], names: list[str], folder: Folder, budget: Budget) -> None:
    for name, checksum in recorded.items():
        if digest(_read(folder, name, budget)) != checksum:
            raise MismatchError(
                f"OUTPUT's {name} has changed since it was written: it no longer has the checksum in {RECORD}"
            )
    if added := [name for name in names if name not in recorded]:
        raise MismatchError(
            f"{folder.name} has gained {some_of(added)}, which transformers would load with its tokenizer"
        )


def _compare_meaning(expected: Tokenizer, folder: Folder, budget: Budget) -> None:
    with faults_are_mismatches():
        found = load_tokenizer(folder.location, budget, stays=True)
    sides = (expected, found)
    aspects: dict[str, list[object]] = {
        "vocabulary": [side.vocabulary.digest for side in sides],
        "BOS token": [side.roles.get("bos_token") for side in sides],
        "EOS token": [side.roles.get("eos_token") for side in sides],
        "set of added tokens": [_added_tokens(side, expected) for side in sides],
        "chat template": [side.templates for side in sides],
        "add_bos_token": [side.config.get("add_bos_token") for side in sides],
        "add_eos_token": [bool(side.config.get("add_eos_token")) for side in sides],
    }
    for aspect, (ours, theirs) in aspects.items():
        if ours != theirs:
            raise MismatchError(f"OUTPUT's tokenizer has another {aspect} than {expected.name}. {_ADVICE}")


def _added_tokens(tokenizer: Tokenizer, expected: Tokenizer) -> dict[int, str]:
    """Releases before 0.5.0 numbered Llama 3.1's reserved tokens, which no model uses, in another way."""
    return {
        id: "reserved" if expected.added.get(id, "").startswith("<|reserved_special_token_") else text
        for id, text in tokenizer.added.items()
    }
