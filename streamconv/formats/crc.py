"""Checking a stretch of a file against its CRC-32, which has to be worked out from first byte to last.

A read counts towards it if it continues where the CRC has got to. Lanes read in any order, so whoever
relies on the values calls `check_rest` at the end, which reads what is left, perhaps for a second time.
"""

from __future__ import annotations

import threading
import zlib
from typing import Any

from streamconv.basics.arrays import READ_MARGIN, Array, allocate
from streamconv.basics.errors import InputError
from streamconv.basics.sizes import MIB
from streamconv.basics.workers import raise_if_stopping
from streamconv.storage import File

_LONGEST_READ = 1 * MIB  # The budget's slack has room for this.


class DamagedValuesError(InputError):
    """Whatever was made from them is wrong."""


class CheckedFile(File):
    """`file` again, with the same offsets, for reading the stretch that has this CRC."""

    def __init__(self, file: File, start: int, end: int, crc: int) -> None:
        self.name, self.location, self.size = file.name, file.location, file.size
        self.version, self.read_memory = file.version, file.read_memory
        self.key = file.name, start  # The same in a pickled copy.
        self._file, self._start, self._end, self._saved_crc = file, start, end, crc
        self._reached, self._crc_so_far, self._lock = start, 0, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine may be sent other bytes, so it checks them all anew."""
        return CheckedFile, (self._file, self._start, self._end, self._saved_crc)

    def current_version(self) -> str | None:
        return self._file.current_version()

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        span, end = self._file.read_span(offset, length, buffer), min(offset + length, self._end)
        with self._lock:
            if offset <= self._reached < end:
                new_bytes = span[self._reached - offset : end - offset]
                self._crc_so_far = zlib.crc32(new_bytes.data, self._crc_so_far)
                self._reached = end
        self._refuse_damage()
        return span

    def check_rest(self) -> None:
        buffer = allocate(_LONGEST_READ + READ_MARGIN)
        while (reached := self._reached) < self._end:
            raise_if_stopping()
            self.read_span(reached, min(self._end - reached, _LONGEST_READ), buffer)
        self._refuse_damage()

    def _refuse_damage(self) -> None:
        if self._reached == self._end and self._crc_so_far != self._saved_crc:
            self._file.refuse_if_rewritten()  # Then it is not damaged.
            raise DamagedValuesError(
                f"{self.name} is damaged: its bytes {self._start:,} to {self._end - 1:,} do not match the "
                "checksum that was saved with them. Fetch it again, or save the model again"
            )
