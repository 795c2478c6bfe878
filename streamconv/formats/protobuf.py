"""The protobuf wire format, as far as a sentencepiece model needs it."""

from __future__ import annotations

from collections.abc import Iterator

_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_LENGTHS = {1: 8, 5: 4}


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number is cut short")


def fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Each field's number, and its integer or its bytes. Raises ValueError on a broken message."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == _VARINT:
            value, position = _varint(message, position)
            yield number, value
            continue
        if wire_type == _LENGTH_PREFIXED:
            length, position = _varint(message, position)
        elif wire_type in _FIXED_LENGTHS:
            length = _FIXED_LENGTHS[wire_type]
        else:
            raise ValueError("a field has an unknown type")
        if position + length > len(message):
            raise ValueError("a field is cut short")
        yield number, message[position : position + length]
        position += length
