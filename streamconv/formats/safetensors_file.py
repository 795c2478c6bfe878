"""The safetensors container.

    8 bytes: the header's length, little-endian
    header:  JSON {name: {dtype, shape, data_offsets}}, padded with spaces
    data:    the tensors end to end

The safetensors package has no streaming writer, so we write the bytes and it checks them.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from safetensors import SafetensorError, safe_open

from streamconv.dtypes import DType
from streamconv.errors import InputError, StorageError
from streamconv.formats.json_file import MAX_JSON_BYTES, parse_object
from streamconv.formats.layout import Entry, Layout, Slot, lay_out
from streamconv.formats.signatures import SIGNATURE_BYTES, bad_download
from streamconv.memory import Budget
from streamconv.storage import File, OutputFile
from streamconv.views import Extent, StoredArray

METADATA = {"format": "pt"}  # transformers 4 refuses a shard without it.
_LENGTH_BYTES = 8
_DISK_BLOCK = 4096


def shard_layout(entries: Sequence[Entry]) -> Layout:
    # Tensors of whole disk blocks go first, to stay aligned for direct writes. The rest go widest
    # dtype first, so that each starts at a multiple of its item size.
    entries = sorted(entries, key=lambda entry: (entry.size % _DISK_BLOCK > 0, -entry.dtype.itemsize))
    header: dict[str, object] = {"__metadata__": METADATA}
    end = 0
    for entry in entries:
        start, end = end, end + entry.size
        header[entry.name] = {"dtype": entry.dtype.name, "shape": entry.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _DISK_BLOCK)
    opening = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    slots = (Slot(entry.name, entry.size) for entry in entries)
    return lay_out([opening, *slots], partial(_check_with_library, entries, len(opening)))


def _check_with_library(entries: Sequence[Entry], header_size: int, file: OutputFile) -> None:
    # The library maps the file. Were the header not cached by then, the kernel would read far ahead.
    os.pread(file.disk.descriptor, header_size, 0)
    try:
        with safe_open(file.path, framework="numpy") as shard:
            slices = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118
            found = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}
    except SafetensorError as error:
        raise StorageError(f"{file.path} was written, but safetensors cannot read it back: {error}") from None
    if found != {entry.name: (entry.dtype.name, entry.shape) for entry in entries}:
        raise StorageError(f"{file.path} was written, but safetensors reads other tensors from it")


@dataclass(frozen=True)
class Header:
    metadata: object
    arrays: dict[str, StoredArray]


def read_header(file: File, budget: Budget) -> Header:
    head = file.read(0, SIGNATURE_BYTES)
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    data_start = _LENGTH_BYTES + length
    if length > MAX_JSON_BYTES or data_start > file.size:
        raise InputError(f"{file.name} is {bad_download(head) or 'not a safetensors file, or is cut short'}")
    header = parse_object(file.read(_LENGTH_BYTES, length), f"the header of {file.name}", budget)
    metadata = header.pop("__metadata__", None)
    arrays = {}
    for name, fields in header.items():
        try:
            dtype, shape, (start, end) = fields["dtype"], tuple(fields["shape"]), fields["data_offsets"]
            sound = isinstance(dtype, str) and len(shape) <= 8
            sound &= all(type(number) is int and number >= 0 for number in (*shape, start, end, end - start))
            if sound and dtype in DType.__members__:
                sound, dtype = Entry(name, DType[dtype], shape).size == end - start, DType[dtype].label
        except (KeyError, TypeError, ValueError):
            sound = False
        if not sound:
            raise InputError(f"{file.name} is damaged: its header does not describe {name[:200]} soundly")
        arrays[name] = StoredArray(file, shape, dtype, (Extent(data_start + start, end - start),))
    extents = sorted(array.extents[0] for array in arrays.values())
    ends = [data_start, *(offset + size for offset, size in extents)]
    if ends != [*(offset for offset, _ in extents), file.size]:
        raise InputError(f"{file.name} is cut short or damaged: its tensors do not fill it exactly")
    return Header(metadata, arrays)
