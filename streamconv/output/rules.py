"""Which of a folder's files a new model replaces.

The same rules hold on a disk, in a bucket and on the Hub.
"""

from __future__ import annotations

from collections.abc import Collection

from streamconv.errors import InputError, some_of
from streamconv.formats.hf_folder import is_weight_file, refuse_adapter
from streamconv.output.destination import Found, Output
from streamconv.storage import Folder
from streamconv.tokenizer import TEMPLATE_FOLDER, TOKENIZER_FILES


def shards_in_place(folder: Folder, output: Output) -> list[Found]:
    present = folder.files()
    return [
        Found(shard, folder.open(shard.name))
        for shard in output.plan.shards
        if present.get(shard.name) == shard.size
    ]


def files_to_change(folder: Folder, output: Output, staying: Collection[str]) -> tuple[set[str], list[str]]:
    """The old model's files that must go, and our small files that are not there yet.

    Loses nothing unasked.
    """
    present, subfolders, small_files = folder.files(), folder.subfolders(), output.small_files
    refuse_adapter(folder, present)
    for name in (*small_files, *(shard.name for shard in output.plan.shards)):
        if name in subfolders:
            raise InputError(f"{folder.name} has a folder named {name}, where the model needs a file")
    to_write = [name for name in small_files if name not in present or not output.is_in(folder, name)]
    weights = {name for name in present if is_weight_file(name) and name not in staying}
    stale = set(weights)
    if not TOKENIZER_FILES.isdisjoint(to_write):
        stale |= TOKENIZER_FILES.intersection(present).difference(small_files)
        if TEMPLATE_FOLDER in subfolders and folder.files(TEMPLATE_FOLDER):
            raise InputError(
                f"{folder.name} holds {TEMPLATE_FOLDER}, which transformers would load with the new "
                "tokenizer; move that folder away"
            )
    lost = sorted(stale.difference(small_files) | set(to_write).intersection(present))
    output.refuse_to_lose_inputs(folder, lost)
    if lost and not output.overwrite:
        has_model = any(map(is_weight_file, present))
        raise InputError(
            f"{folder.name} already holds {'another model' if has_model else 'other files of a model'} "
            f"({some_of(lost, 3)}); pass --overwrite to replace {'it' if has_model else 'them'}"
        )
    return stale, to_write
