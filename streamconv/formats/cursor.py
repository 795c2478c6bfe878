"""A msgpack unpacker that can seek.

msgpack's Unpacker decodes the keys, shapes and scalars. It cannot give the length of a bin or an
ext without buffering the body, which may be 4 GiB, so those two headers are read here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgpack

from streamconv.storage import File

# A record's whole header usually fits, and each read may be a request to a server.
_WINDOW = 256
# A key or a shape of more than this is past the limits on keys and rank anyway.
_LONGEST_VALUE = 2048

BIN_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
EXT_LENGTH_BYTES = {0xC7: 1, 0xC8: 2, 0xC9: 4}
FIXEXT_LENGTHS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}
MAP_TAGS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
EXT_TAGS = frozenset((*EXT_LENGTH_BYTES, *FIXEXT_LENGTHS))


class CutShort(Exception):
    """The file ends before the value does."""


class Malformed(Exception):
    """The bytes are not what the format has here."""


class OverLimit(Exception):
    """The file may be sound, but holds more than we are prepared to read."""


class Cursor:
    def __init__(self, file: File) -> None:
        self.position = 0
        self._file = file
        self._window = b""
        self._window_start = 0

    def _ahead(self, least: int) -> bytes:
        """The bytes from here on: at least `least` of them, unless the file ends."""
        ahead = self._window[self.position - self._window_start :]
        if len(ahead) < least:
            ahead += self._file.read(self.position + len(ahead), max(least - len(ahead), _WINDOW))
            self._window, self._window_start = ahead, self.position
        return ahead

    def skip(self, count: int) -> None:
        if self.position + count > self._file.size:
            raise CutShort
        self.position += count

    def _integer(self, width: int) -> int:
        data = self._ahead(width)[:width]
        self.skip(width)
        return int.from_bytes(data, "big")

    def next_tag(self) -> int:
        if self.position >= self._file.size:
            raise CutShort
        return self._ahead(1)[0]

    def _unpack(self, read: Callable[[Any], Any]) -> Any:
        wanted = 1
        while wanted <= _LONGEST_VALUE:
            data = self._ahead(wanted)[:_LONGEST_VALUE]
            if len(data) < wanted:
                raise CutShort
            unpacker = msgpack.Unpacker(max_buffer_size=_LONGEST_VALUE, use_list=False)
            unpacker.feed(data)
            try:
                value = read(unpacker)
            except msgpack.OutOfData:
                wanted = len(data) + 1
                continue
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                raise Malformed("the bytes are not the msgpack that belongs there") from error
            self.position += unpacker.tell()
            return value
        raise OverLimit(f"a key or header is over the limit of {_LONGEST_VALUE} bytes")

    def value(self) -> Any:
        return self._unpack(msgpack.Unpacker.unpack)

    def array_header(self) -> int:
        return int(self._unpack(msgpack.Unpacker.read_array_header))

    def map_header(self) -> int:
        return int(self._unpack(msgpack.Unpacker.read_map_header))

    def bin_header(self) -> int:
        tag = self._integer(1)
        if tag not in BIN_LENGTH_BYTES:
            raise Malformed("binary data was expected")
        return self._integer(BIN_LENGTH_BYTES[tag])

    def ext_header(self) -> tuple[int, int]:
        """The ext's type and the length of its body."""
        tag = self._integer(1)
        if tag not in EXT_TAGS:
            raise Malformed("an array was expected")
        length = FIXEXT_LENGTHS.get(tag) or self._integer(EXT_LENGTH_BYTES[tag])
        return self._integer(1), length
