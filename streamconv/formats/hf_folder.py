"""A Hugging Face model folder: its names, and the tensors that transformers would load from it."""

from __future__ import annotations

import re
from collections.abc import Collection

from streamconv.errors import InputError, some_of
from streamconv.formats.checkpoint import BYTES_PER_ARRAY, MAX_RECORDS
from streamconv.formats.json_file import read_object
from streamconv.formats.safetensors_file import read_header
from streamconv.memory import Budget
from streamconv.storage import File, Folder, locations, open_folder, open_if_present
from streamconv.views import StoredArray

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"

# transformers loads the first of these that exists.
ENTRY_POINTS = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")

_SIGNS_OF_META = ("consolidated.00.pth", "consolidated.01.pth", "consolidated.safetensors")
_SHARD = re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors|pytorch_model-\d+-of-\d+\.bin")


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def is_weight_file(name: str) -> bool:
    """flax_model.msgpack does not count: it may be someone's source, and never wins over ours."""
    return name in ENTRY_POINTS or bool(_SHARD.fullmatch(name))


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
    return found if any(map(is_weight_file, found)) else {*found, *present(*_SIGNS_OF_META)}


def refuse_adapter(folder: Folder, names: Collection[str]) -> None:
    if ADAPTER_CONFIG in names:
        raise InputError(
            f"{folder.name} holds {ADAPTER_CONFIG}, and transformers would apply that adapter to the "
            "folder's model. Move the adapter elsewhere, or use another folder"
        )


class ModelFolder:
    def __init__(self, location: str, budget: Budget) -> None:
        self.folder, self._budget = open_folder(location), budget
        self.names = file_names(self.folder)
        refuse_adapter(self.folder, self.names)
        entry = next((name for name in ENTRY_POINTS if name in self.names), None)
        if entry is None:
            raise InputError(
                f"{self.folder.name} holds no Hugging Face model, such as {ENTRY_POINTS[0]}. If it is an "
                "EasyLM run, convert the checkpoint first"
            )
        self.layout = "safetensors" if "safetensors" in entry else "pytorch"
        self.files: dict[str, File] = {}
        self.arrays: dict[str, StoredArray] = {}
        if entry.endswith(".json"):
            self._read_sharded(entry)
        else:
            self.arrays = self._read_shard(entry)

    def _read_shard(self, name: str) -> dict[str, StoredArray]:
        file = self.files[name] = self.folder.open(name)
        if self.layout == "safetensors":
            return read_header(file, self._budget).arrays
        from streamconv.formats.torch_file import read_torch_file  # zipfile costs memory to import.

        return read_torch_file(file, self._budget)

    def _read_sharded(self, index: str) -> None:
        places = read_object(self.folder.open(index), self._budget).get("weight_map")
        if not isinstance(places, dict) or not all(
            isinstance(shard, str) and shard.isprintable() and "/" not in shard for shard in places.values()
        ):
            raise InputError(f"{index} does not map tensors to files in its folder")
        if len(places) > MAX_RECORDS:
            raise InputError(f"{index} lists over the limit of {MAX_RECORDS:,} tensors")
        self._budget.require(BYTES_PER_ARRAY * len(places), "this many tensors")
        shards = sorted(set(places.values()))
        absent = [] if locations.is_web(self.folder.location) else [s for s in shards if s not in self.names]
        if absent:
            raise InputError(f"{self.folder.name} is missing {some_of(absent)}, which its index lists")
        for shard in shards:
            for name, array in self._read_shard(shard).items():
                if name in self.arrays or len(self.arrays) >= MAX_RECORDS:
                    raise InputError(
                        f"{shard} holds {name[:200]}, which another shard holds too, or is one too many"
                    )
                self.arrays[name] = array
        for name, shard in places.items():
            if name not in self.arrays or self.arrays[name].file is not self.files[shard]:
                raise InputError(f"{shard} lacks {name[:200]}, which {index} places there")
