"""A file of named tensors, in either of the formats that model folders use."""

from __future__ import annotations

from streamconv.basics.memory import Budget
from streamconv.formats.safetensors_file import read_header
from streamconv.formats.views import StoredArray
from streamconv.storage import File


def is_safetensors(name: str) -> bool:
    """transformers also goes by the name, and takes any other file for PyTorch's."""
    return name.endswith(".safetensors")


def read_tensors(file: File, name: str, budget: Budget) -> dict[str, StoredArray]:
    """`name` is the file's name in its folder."""
    if is_safetensors(name):
        return read_header(file, budget).arrays
    from streamconv.formats.torch_file import read_torch_file  # zipfile costs memory to import.

    return read_torch_file(file, budget)
