"""Checking a stretch of a file against its CRC-32, with the reads that happen anyway.

Lanes read in any order, and some bytes twice. So each read adds the CRC of its new bytes as a run, and runs
that meet are joined. The read that completes the stretch is the one that fails:

    runs so far    aaaa....bbbb..cc
    a read           rrrrrrrr           only the four bytes between a and b are new
    runs then      aaaaaaaaaaaa..cc

Whoever relies on the values calls `check_rest` at the end, for the bytes that nobody has asked for.
"""

from __future__ import annotations

import threading
import zlib
from bisect import bisect_left
from functools import lru_cache
from typing import Any, NamedTuple

from streamconv.basics.arrays import READ_MARGIN, Array, allocate
from streamconv.basics.errors import InputError
from streamconv.basics.sizes import MIB
from streamconv.basics.workers import raise_if_stopping
from streamconv.storage import File

# A CRC is a polynomial over bits, modulo this one. Its highest bit stands for x**0.
_MODULUS, _ONE = 0xEDB8_8320, 1 << 31
_LONGEST_READ = 1 * MIB  # For the bytes that nobody has asked for. The budget's slack has room for this.

_runs_lock = threading.Lock()


class DamagedValuesError(InputError):
    """Whatever was made from them is wrong."""


class _Run(NamedTuple):
    start: int
    end: int
    crc: int


class CheckedFile(File):
    """`file` again, with the same offsets, for reading the stretch that has this CRC."""

    def __init__(self, file: File, start: int, end: int, crc: int) -> None:
        self.name, self.location, self.size = file.name, file.location, file.size
        self.version, self.read_memory = file.version, file.read_memory
        self._file, self._whole = file, _Run(start, end, crc)
        self._runs: list[_Run] = []  # In order, with a gap between any two.

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine may be sent other bytes, so it checks them all anew."""
        return CheckedFile, (self._file, *self._whole)

    @property
    def key(self) -> tuple[str, int]:
        """The same in a pickled copy."""
        return self.name, self._whole.start

    def current_version(self) -> str | None:
        return self._file.current_version()

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        span = self._file.read_span(offset, length, buffer)
        while gap := self._first_gap(offset, offset + length):
            crc = zlib.crc32(span[gap.start - offset : gap.stop - offset].data)
            self._add(_Run(gap.start, gap.stop, crc))
        self._refuse_damage()
        return span

    def check_rest(self) -> None:
        buffer = allocate(_LONGEST_READ + READ_MARGIN)
        while gap := self._first_gap(0, self.size):
            raise_if_stopping()
            self.read_span(gap.start, min(len(gap), _LONGEST_READ), buffer)
        self._refuse_damage()

    def _first_gap(self, start: int, end: int) -> range:
        """The first bytes between these offsets that are in no run yet."""
        start, end = max(start, self._whole.start), min(end, self._whole.end)
        with _runs_lock:
            index = bisect_left(self._runs, start, key=lambda run: run.end)
            for run in self._runs[index : index + 2]:
                if run.start <= start:
                    start = run.end
                else:
                    end = min(end, run.start)
        return range(start, end)

    def _add(self, new: _Run) -> None:
        with _runs_lock:
            index = bisect_left(self._runs, new.start, key=lambda run: run.end)
            met = [run for run in self._runs[index : index + 2] if run.start <= new.end]
            if any(run.start < new.end and new.start < run.end for run in met):
                return  # Another thread was quicker with some of these bytes. The caller looks again.
            for run in met:
                new = _joined(*sorted((run, new)))
            self._runs[index : index + len(met)] = [new]

    def _refuse_damage(self) -> None:
        start, end, crc = self._whole
        if any((run.start, run.end) == (start, end) and run.crc != crc for run in self._runs[:1]):
            self._file.refuse_if_rewritten()  # Then it is not damaged.
            raise DamagedValuesError(
                f"{self.name} is damaged: its bytes {start:,} to {end - 1:,} do not match the checksum that "
                "was saved with them. Fetch it again, or save the model again"
            )


def _joined(left: _Run, right: _Run) -> _Run:
    return _Run(
        left.start, right.end, _times(left.crc, _power_of_x(8 * (right.end - right.start))) ^ right.crc
    )


@lru_cache(maxsize=256)
def _power_of_x(exponent: int) -> int:
    """What a CRC is multiplied by when this many bits are appended to its data."""
    if exponent < 32:
        return _ONE >> exponent
    root = _power_of_x(exponent // 2)
    return _times(_times(root, root), _ONE >> exponent % 2)


def _times(one: int, other: int) -> int:
    product = 0
    for power in range(32):
        if one & (_ONE >> power):
            product ^= other
        other = (other >> 1) ^ (_MODULUS if other & 1 else 0)
    return product
