"""The safetensors container.

    8 bytes: the header's length, little-endian
    header:  JSON {name: {dtype, shape, data_offsets}}, padded with spaces
    data:    the tensors end to end

The safetensors package has no streaming writer, so we write the bytes and it checks them.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from safetensors import SafetensorError, safe_open

from streamconv.basics.dtypes import DType
from streamconv.basics.errors import InputError, StorageError
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import format_size
from streamconv.formats.json_file import MAX_JSON_BYTES, parse_object
from streamconv.formats.layout import Entry, Layout, Slot, lay_out
from streamconv.formats.signatures import SIGNATURE_BYTES, not_as_named
from streamconv.formats.views import Extent, StoredArray
from streamconv.storage import File, OutputFile

METADATA = {"format": "pt"}  # transformers 4 refuses a shard without it.
_LENGTH_BYTES = 8
_DISK_BLOCK = 4096
_MAX_RANK = 8
_SAVE_AGAIN = "If it is a copy, compare it with the original; otherwise save the model again"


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
    if not re.match(rb".{4}\x00{4}\s*\{", head, re.DOTALL):
        raise InputError(f"{file.name} is {not_as_named(head, 'a safetensors file')}")
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    data_start = _LENGTH_BYTES + length
    if data_start > file.size:
        raise _cut_short(file, data_start)
    if length > MAX_JSON_BYTES:
        raise InputError(
            f"{file.name} has a header of {format_size(length)}, over the limit of "
            f"{format_size(MAX_JSON_BYTES)}. No supported model has that many tensors"
        )
    header = parse_object(file.read(_LENGTH_BYTES, length), f"the header of {file.name}", budget)
    metadata = header.pop("__metadata__", None)
    arrays = {name: _array(file, data_start, name, fields) for name, fields in header.items()}
    extents = sorted(array.extents[0] for array in arrays.values())
    *starts, end = [data_start, *(offset + size for offset, size in extents)]
    if end > file.size:
        raise _cut_short(file, end)
    if end < file.size or starts != [offset for offset, _ in extents]:
        raise InputError(
            f"{file.name} breaks the safetensors format: its tensors do not fill it exactly, one after "
            f"another. {_SAVE_AGAIN}"
        )
    return Header(metadata, arrays)


def _cut_short(file: File, least_size: int) -> InputError:
    return InputError(
        f"{file.name} is cut short: it has {file.size:,} bytes, and its header calls for {least_size:,}. "
        "If it is still being saved or downloaded, wait for that. Otherwise fetch it again"
    )


def _array(file: File, data_start: int, name: str, fields: Any) -> StoredArray:
    with suppress(KeyError, TypeError, ValueError):
        dtype, shape, (start, end) = fields["dtype"], tuple(fields["shape"]), fields["data_offsets"]
        are_counts = all(type(number) is int and number >= 0 for number in (*shape, start, end, end - start))
        if isinstance(dtype, str) and len(shape) <= _MAX_RANK and are_counts:
            extents = (Extent(data_start + start, end - start),)
            if dtype not in DType.__members__:
                return StoredArray(file, shape, dtype, extents)
            if Entry(name, DType[dtype], shape).size == end - start:
                return StoredArray(file, shape, DType[dtype].label, extents)
    raise InputError(
        f"the header of {file.name} does not give {name[:200]} a dtype, a shape of at most {_MAX_RANK} axes "
        f"and a range of bytes that fit together. {_SAVE_AGAIN}"
    )
