"""Which files in OUTPUT a conversion may keep, and which it replaces.

Without --overwrite, no file that is there is changed or removed, except for our record. With it, the files
that we write are replaced, and the weights and tokenizer files that would mix with ours are removed. Shards
that are right, the command's inputs and all other files stay.

The same rules hold on a disk, in a bucket and on the Hub, for a model, an adapter and a checkpoint.
"""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection
from typing import NamedTuple

from streamconv.basics.errors import InputError, some_of
from streamconv.formats import hf_folder
from streamconv.output.destination import Changes, Found, Output
from streamconv.output.proof import holds_proof, proof_of
from streamconv.storage import Folder
from streamconv.tokenizer import TEMPLATE_FOLDER, TOKENIZER_FILES


class FolderKind(NamedTuple):
    """What a folder holds."""

    noun: str
    last_file: str  # Nothing of ours loads without it, so it is published last.
    entry_points: tuple[str, ...]  # A loader starts from the first of these that exists.
    is_weight_file: Callable[[str], bool]  # True of the entry points too.


_ADAPTER_FILES = (hf_folder.ADAPTER_CONFIG, *hf_folder.ADAPTER_ENTRY_POINTS)

MODEL = FolderKind("model", hf_folder.INDEX, hf_folder.ENTRY_POINTS, hf_folder.is_weight_file)
ADAPTER = FolderKind(
    "adapter", hf_folder.ADAPTER_CONFIG, (hf_folder.ADAPTER_CONFIG,), lambda name: name in _ADAPTER_FILES
)


def kind_of(output: Output) -> FolderKind:
    return ADAPTER if ADAPTER.last_file in output.small_files else MODEL


def shards_in_place(folder: Folder, output: Output) -> list[Found]:
    """The folder's shards that can stay if their content is right."""
    present = folder.files()
    shards = [shard for shard in output.plan.shards if present.get(shard.name) == shard.size]
    files = {shard.name: folder.open(shard.name) for shard in shards}
    proof = proof_of(output, {name: file.version for name, file in files.items()})
    is_proven = proof is not None and holds_proof(folder, proof)
    return [Found(shard, files[shard.name], is_proven=is_proven) for shard in shards]


class SmallFilesError(InputError):
    """The weights in OUTPUT can stay, but a small file would be lost."""


def plan_changes(folder: Folder, output: Output, staying: Collection[str]) -> Changes:
    """For a folder. Raises if that loses a file without permission."""
    kind, small_files = kind_of(output), output.small_files
    present = folder.files()
    to_remove = {name for name in present if kind.is_weight_file(name) and name not in staying}
    differing = {name for name in small_files if name not in present or not output.is_in(folder, name)}
    if not TOKENIZER_FILES.isdisjoint(small_files):  # transformers would mix any others into our tokenizer.
        to_remove |= TOKENIZER_FILES.intersection(present).difference(small_files)
    _refuse_other_kind(folder, present, kind)
    refuse_folders_in_the_way(folder, [*differing, *(shard.name for shard in output.plan.shards)])

    lost = to_remove.difference(small_files) | differing.intersection(present)
    # Shards that stay count too: if they are the source's own, OUTPUT is the source, which we never change.
    output.refuse_to_lose_inputs(folder, staying)
    # The last file is always in `to_remove`, as it goes first whenever anything else changes.
    old_weights = set(filter(kind.is_weight_file, to_remove))
    if len(staying) == len(output.plan.shards) and old_weights == {kind.last_file}:
        if not (differing or lost):
            return Changes(set(), [])
        if note := output.why_old_small_files_stay(folder):
            return Changes(set(), [], note)
    output.refuse_to_lose_inputs(folder, lost)
    # The record only describes the other files, so it follows them.
    refuse_losses(folder, output, staying, lost - {output.record_file}, kind.noun)
    return Changes(to_remove, sorted({*differing, output.record_file, kind.last_file}))


def refuse_losses(
    folder: Folder, output: Output, staying: Collection[str], lost: Collection[str], noun: str
) -> None:
    if output.overwrite or not lost:
        return
    small = sorted({*output.small_files, *TOKENIZER_FILES}.intersection(lost))
    listed = some_of([*small, *sorted(set(lost).difference(small))], len(small) + 6)
    if len(staying) < len(output.plan.shards):
        held = "other files" if len(small) == len(lost) else f"another {noun}"
        raise InputError(
            f"{folder.name} already holds {held}, and this command would change or remove {listed}. Choose "
            "another OUTPUT, or pass --overwrite"
        )
    raise SmallFilesError(
        f"{folder.name} holds this {noun}'s weights, but this command would change or remove {listed}. Pass "
        "--overwrite to allow that; the weights stay"
    )


def _refuse_other_kind(folder: Folder, present: Collection[str], kind: FolderKind) -> None:
    """transformers applies a folder's adapter to that folder's model, whatever it was trained on."""
    if kind is MODEL:
        hf_folder.refuse_adapter(folder, present)
        return
    of_a_model = sorted(name for name in present if name == hf_folder.CONFIG or MODEL.is_weight_file(name))
    if of_a_model:
        raise InputError(
            f"{folder.name} holds a model ({some_of(of_a_model, 3)}), and transformers would apply an "
            "adapter in that folder whenever it loads the model. Give the adapter a folder of its own"
        )


def refuse_folders_in_the_way(folder: Folder, new_files: Collection[str], within: str = "") -> None:
    """`new_files` are the names of files that are to be written into the subfolder `within`."""
    subfolders, place = folder.subfolders(within), posixpath.join(folder.name, within).rstrip("/")
    if taken := set(subfolders).intersection(new_files):
        raise InputError(
            f"{place}/{min(taken)} is a folder, where a file is to be written. Move that folder away, or "
            "choose another OUTPUT"
        )
    has_new_tokenizer = not TOKENIZER_FILES.isdisjoint(new_files)
    templates = posixpath.join(within, TEMPLATE_FOLDER)
    if has_new_tokenizer and TEMPLATE_FOLDER in subfolders and folder.files(templates):
        raise InputError(
            f"{place} holds {TEMPLATE_FOLDER}, which transformers would load with the new "
            "tokenizer; move that folder away"
        )
