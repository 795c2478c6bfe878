"""The names of the files in a Hugging Face folder."""

from __future__ import annotations

import re
from collections.abc import Collection

from streamconv.basics.errors import InputError
from streamconv.storage import Folder, locations, open_if_present

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
INDEX = "model.safetensors.index.json"
PYTORCH_INDEX = "pytorch_model.bin.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_ENTRY_POINTS = (ADAPTER_WEIGHTS, "adapter_model.bin")

# transformers loads the first of these that exists.
ENTRY_POINTS = ("model.safetensors", INDEX, "pytorch_model.bin", PYTORCH_INDEX)
FLAX_ENTRY_POINTS = ("flax_model.msgpack", "flax_model.msgpack.index.json")  # Read only if there is no other.

_SIGNS_OF_META = ("consolidated.00.pth", "consolidated.01.pth", "consolidated.safetensors")
SHARD = re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors|pytorch_model-\d+-of-\d+\.bin")


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def is_weight_file(name: str) -> bool:
    """flax_model.msgpack does not count: it may be someone's source, and never wins over ours."""
    return name in ENTRY_POINTS or bool(SHARD.fullmatch(name))


def is_model_file(name: str) -> bool:
    return (
        name in (CONFIG, GENERATION_CONFIG) or name.startswith(("tokenizer", "vocab")) or is_weight_file(name)
    )


def file_names(folder: Folder, also: Collection[str] = ()) -> Collection[str]:
    """A web folder cannot be listed, so there we ask for the names that decide what is loaded, and `also`."""
    if not locations.is_web(folder.location):
        return folder.files()

    def present(*names: str) -> list[str]:
        return [name for name in names if open_if_present(locations.child(folder.location, name))]

    found = present(*ENTRY_POINTS, ADAPTER_CONFIG, *also)
    if ADAPTER_CONFIG in found:
        found += present(*ADAPTER_ENTRY_POINTS)
    return (
        found if any(map(is_weight_file, found)) else {*found, *present(*_SIGNS_OF_META, *FLAX_ENTRY_POINTS)}
    )


def is_adapter_folder(names: Collection[str]) -> bool:
    return ADAPTER_CONFIG in names and any(name in names for name in ADAPTER_ENTRY_POINTS)


def refuse_adapter(folder: Folder, names: Collection[str]) -> None:
    if ADAPTER_CONFIG in names:
        raise InputError(
            f"{folder.name} holds {ADAPTER_CONFIG}, and transformers would apply that adapter to the "
            "folder's model. Move the adapter elsewhere, or use another folder"
        )
