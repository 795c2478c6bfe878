"""The safetensors container.

    8 bytes: the header's length, little-endian
    header:  JSON {name: {dtype, shape, data_offsets}}, padded with spaces
    data:    the tensors end to end

The safetensors package has no streaming writer, so we write the bytes and it checks them.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from safetensors import SafetensorError, safe_open

from streamconv.errors import InputError, StorageError
from streamconv.formats.dtypes import DType
from streamconv.formats.json_file import MAX_JSON_BYTES, parse_object
from streamconv.formats.matrix import Extent, Matrix
from streamconv.storage import File
from streamconv.storage.output_file import ALIGNMENT

_LENGTH_BYTES = 8
METADATA = {"format": "pt"}  # transformers 4 refuses a shard without it.


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def build_header(entries: Sequence[Entry]) -> bytes:
    """Everything before the data, padded so that the data starts on a disk block."""
    header: dict[str, object] = {"__metadata__": METADATA}
    end = 0
    for entry in entries:
        start, end = end, end + entry.size
        header[entry.name] = {"dtype": entry.dtype.name, "shape": entry.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % ALIGNMENT)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def check_with_library(path: str, entries: Sequence[Entry]) -> None:
    try:
        with safe_open(path, framework="numpy") as shard:
            slices = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118
            found = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}
    except SafetensorError as error:
        raise StorageError(f"{path} was written, but safetensors cannot read it back: {error}") from None
    if found != {entry.name: (entry.dtype.name, entry.shape) for entry in entries}:
        raise StorageError(f"{path} was written, but safetensors reads other tensors from it")


@dataclass(frozen=True)
class Header:
    metadata: object
    tensors: dict[str, tuple[Entry, Matrix]]


def read_header(file: File) -> Header:
    length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    data_start = _LENGTH_BYTES + length
    if length > MAX_JSON_BYTES or data_start > file.size:
        raise InputError(f"{file.name} is not a safetensors file, or is cut short")
    header = parse_object(file.read(_LENGTH_BYTES, length), f"the header of {file.name}")
    metadata = header.pop("__metadata__", None)
    tensors = {}
    for name, fields in header.items():
        try:
            entry = Entry(name, DType[fields["dtype"]], tuple(fields["shape"]))
            start, end = fields["data_offsets"]
            counts = all(type(number) is int and number >= 0 for number in (*entry.shape, start, end))
            sound = counts and len(entry.shape) in (1, 2) and 0 < entry.size == end - start
        except (KeyError, TypeError, ValueError):
            sound = False
        if not sound:
            raise InputError(f"{file.name}: {name[:200]} is not a sound float vector or matrix")
        extent = Extent(data_start + start, entry.size)
        tensors[name] = entry, Matrix.dense(entry.shape, entry.dtype, (extent,))
    extents = sorted(matrix.extents[0] for _, matrix in tensors.values())
    ends = [data_start, *(offset + size for offset, size in extents)]
    if ends != [*(offset for offset, _ in extents), file.size]:
        raise InputError(f"{file.name} is cut short or damaged: its tensors do not fill it exactly")
    return Header(metadata, tensors)
