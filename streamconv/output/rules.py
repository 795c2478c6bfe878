"""Which of a folder's files a conversion may keep, and which it replaces.

The same rules hold on a disk, in a bucket and on the Hub, for a model and for an adapter.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from streamconv.basics.errors import InputError, some_of
from streamconv.formats import hf_folder
from streamconv.output.destination import Found, Output
from streamconv.output.proof import holds_proof, proof_of
from streamconv.storage import Folder
from streamconv.tokenizer import TEMPLATE_FOLDER, TOKENIZER_FILES


class FolderKind(NamedTuple):
    """What a folder holds."""

    noun: str
    last_file: str  # Nothing of ours loads without it, so it is published last.
    entry_points: tuple[str, ...]  # A loader starts from the first of these that exists.
    is_weight_file: Callable[[str], bool]  # True of the entry points too.


_ADAPTER_FILES = (hf_folder.ADAPTER_CONFIG, hf_folder.ADAPTER_WEIGHTS, "adapter_model.bin")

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


class Changes(NamedTuple):
    to_remove: set[str]  # Old weights, entry points and tokenizer files.
    to_write: list[str]  # Small files. Empty only if the folder already holds this conversion.


def plan_changes(folder: Folder, output: Output, staying: Collection[str]) -> Changes:
    """What publishing does beside the shards that stay. Raises if that loses a file without permission."""
    kind, small_files = kind_of(output), output.small_files
    present = folder.files()
    to_remove = {name for name in present if kind.is_weight_file(name) and name not in staying}
    differing = [name for name in small_files if name not in present or not output.is_in(folder, name)]
    if not TOKENIZER_FILES.isdisjoint(small_files):  # transformers would mix any others into our tokenizer.
        to_remove |= TOKENIZER_FILES.intersection(present).difference(small_files)
    has_new_tokenizer = not TOKENIZER_FILES.isdisjoint(differing)
    _refuse_other_kind(folder, present, kind)
    _refuse_subfolders_in_the_way(folder, output, has_new_tokenizer)

    lost = to_remove.difference(small_files) | set(differing).intersection(present)
    # Shards that stay count too: if they are the source's own, OUTPUT is the source, which we never change.
    output.refuse_to_lose_inputs(folder, {*lost, *staying})
    lost -= output.equivalents.keys()  # These only describe the other files, so they follow them.
    if lost and not output.overwrite:
        if any(map(kind.is_weight_file, present)):
            problem, pronoun = f"another {kind.noun}", "it"
        else:
            problem, pronoun = f"files of another {kind.noun}", "them"
        raise InputError(
            f"{folder.name} already holds {problem} ({some_of(sorted(lost), 3)}). Choose another OUTPUT, "
            f"or pass --overwrite to replace {pronoun}"
        )

    # The last file is always in `to_remove`, as it goes first whenever anything else changes.
    if len(staying) == len(output.plan.shards) and not differing and to_remove <= {kind.last_file}:
        return Changes(set(), [])
    to_write = {*differing, *output.equivalents, kind.last_file}
    return Changes(to_remove, [name for name in small_files if name in to_write])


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


def _refuse_subfolders_in_the_way(folder: Folder, output: Output, has_new_tokenizer: bool) -> None:
    subfolders = folder.subfolders()
    for name in (*output.small_files, *(shard.name for shard in output.plan.shards)):
        if name in subfolders:
            raise InputError(
                f"{folder.name} has a folder named {name}, where a file of that name is to be written. "
                "Move that folder away, or choose another OUTPUT"
            )
    if has_new_tokenizer and TEMPLATE_FOLDER in subfolders and folder.files(TEMPLATE_FOLDER):
        raise InputError(
            f"{folder.name} holds {TEMPLATE_FOLDER}, which transformers would load with the new "
            "tokenizer; move that folder away"
        )
