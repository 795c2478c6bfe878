"""The bytes around each array of a checkpoint, as flax writes them. checkpoint.py shows the format.

msgpack packs the keys and shapes. It cannot write the header of a bin or an ext without the body, so
those two are written here, in their shortest forms as msgpack would.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

import msgpack

from streamconv.basics.arrays import split
from streamconv.basics.errors import InputError
from streamconv.basics.sizes import GIB, format_size
from streamconv.formats.checkpoint import CHUNKED_MARKER
from streamconv.formats.cursor import BIN_LENGTH_BYTES, EXT_LENGTH_BYTES, FIXEXT_LENGTHS
from streamconv.formats.layout import Entry, Segment, Slot

CHUNK_BYTES = GIB
MAX_RECORD_BYTES = 2 * GIB - 1  # The most that the trainers' msgpack reader will buffer.


def _packed(*values: object) -> bytes:
    return b"".join(map(msgpack.packb, values))


def _map_header(count: int) -> bytes:
    return bytes(msgpack.Packer().pack_map_header(count))


def _length_header(tags: dict[int, int], length: int) -> bytes:
    tag, width = next((tag, width) for tag, width in tags.items() if length < 256**width)
    return bytes([tag]) + length.to_bytes(width, "big")


def _array(entry: Entry, shape: tuple[int, ...], size: int) -> list[Segment]:
    body = b"\x93" + _packed(shape, entry.dtype.label) + _length_header(BIN_LENGTH_BYTES, size)
    fixed = bytes(tag for tag, length in FIXEXT_LENGTHS.items() if length == len(body) + size)
    header = fixed or _length_header(EXT_LENGTH_BYTES, len(body) + size)
    return [header + b"\x01" + body, Slot(entry.name, size)]


def _leaf(entry: Entry) -> list[Segment]:
    if entry.size <= CHUNK_BYTES:
        return _array(entry, entry.shape, entry.size)
    itemsize = entry.dtype.itemsize
    chunks = split(entry.size // itemsize, CHUNK_BYTES // itemsize)
    shape = {str(axis): size for axis, size in enumerate(entry.shape)}
    opening = _packed(CHUNKED_MARKER, True, "shape", shape, "chunks")
    segments: list[Segment] = [_map_header(3) + opening + _map_header(len(chunks))]
    for index, chunk in enumerate(chunks):
        segments += [_packed(str(index)), *_array(entry, (len(chunk),), len(chunk) * itemsize)]
    return segments


def streaming_records(entries: Sequence[Entry]) -> Iterator[list[Segment]]:
    """The segments of each entry."""
    for entry in entries:
        leaf, key = _leaf(entry), b"\x92" + _packed(entry.name.split("/"))
        length = sum(map(len, leaf))
        if length > MAX_RECORD_BYTES:
            advice = "; pass --dtype bf16" if entry.size // entry.dtype.itemsize < GIB else ""
            raise InputError(
                f"{entry.name} would be a record of {format_size(length)} in {entry.dtype.label}, and no "
                f"trainer can load one over 2 GiB{advice}"
            )
        yield [key + _length_header(BIN_LENGTH_BYTES, length), *leaf]


def nested_map(entries: Sequence[Entry], depth: int = 0) -> Iterator[list[Segment]]:
    """The same for the plain flax layout. Entries that share a key part must be neighbours."""
    groups = [
        (key, list(group)) for key, group in groupby(entries, lambda entry: entry.name.split("/")[depth])
    ]
    opening = _map_header(len(groups))
    for key, group in groups:
        is_leaf = group[0].name.count("/") == depth
        first, *rest = [_leaf(group[0])] if is_leaf else nested_map(group, depth + 1)
        yield [opening + _packed(key), *first]
        yield from rest
        opening = b""
