"""A file of named tensors, in any of the formats that model folders use."""

from __future__ import annotations

from collections.abc import Mapping

from streamconv.basics.errors import InputError
from streamconv.basics.memory import Budget
from streamconv.formats.checkpoint import read_catalog
from streamconv.formats.safetensors_file import read_header
from streamconv.formats.views import StoredArray
from streamconv.storage import File


def is_safetensors(name: str) -> bool:
    """transformers also goes by the name."""
    return name.endswith(".safetensors")


def read_tensors(file: File, name: str, budget: Budget) -> dict[str, StoredArray]:
    """Under PyTorch's names. `name` is the file's name in its folder."""
    if is_safetensors(name):
        return read_header(file, budget).arrays
    if name.endswith(".msgpack"):
        catalog = read_catalog(file, budget)
        if catalog.damage:
            raise InputError(catalog.damage)
        return as_in_pytorch(catalog.arrays)
    from streamconv.formats.torch_file import read_torch_file  # zipfile costs memory to import.

    return read_torch_file(file, budget)


def as_in_pytorch(arrays: Mapping[str, StoredArray]) -> dict[str, StoredArray]:
    """The weights of one of transformers' Flax classes, as its PyTorch class names and turns them."""
    renamed = {}
    for name, array in arrays.items():
        *modules, last = name.split("/")
        ending = "weight" if last in ("kernel", "embedding", "scale") else last
        renamed[".".join([*modules, ending])] = array.transposed() if last == "kernel" else array
    return renamed
