"""A checksum of each row of a matrix, which comes out the same whichever way round the matrix is stored.

Every 16 bits of a row are multiplied by a random whole number that belongs to their column, and
summed. So two files can be compared in one pass over each, in its own order, with nothing transposed.

The sums are exact in float64. A change to one value always changes them. Several can cancel only by
chance, and the numbers are drawn anew for each tensor. Even in the widest matrix that we accept they have
17 bits, so with two sums that chance is 2**-34. At 65B's widths it is 2**-44.
Where values were cast or added, compare.py lets one NaN stand for another; no other change is let pass.
"""

from __future__ import annotations

import os
import threading

import numpy as np

from streamconv.basics.arrays import Array, split
from streamconv.basics.sizes import MIB

TILE_BYTES = 2 * MIB  # Values are summed as float64, this many bytes of them at a time.
_SUMS = 2
_LEAST_TILE_ROWS = 32


def draw_multipliers(columns: int) -> Array:
    # float64 holds 53 bits exactly. A value takes 16, adding up a row takes log2(columns), and the
    # multiplier gets the rest.
    bits = min(53 - 16 - (columns - 1).bit_length(), 31)
    drawn = np.frombuffer(os.urandom(4 * _SUMS * columns), np.uint32) >> (32 - bits)
    return drawn.reshape(_SUMS, columns) + 1.0


def checksum_bytes(rows: int, columns: int, itemsize: int) -> int:
    """What the multipliers and the checksums of both sides take."""
    return 8 * _SUMS * (2 * columns + rows * itemsize)


def tiles(shape: tuple[int, ...], most_values: int) -> list[tuple[slice, slice]]:
    rows, columns = shape
    tiles_across = -(-columns // (most_values // _LEAST_TILE_ROWS))
    width = -(-columns // tiles_across)
    return [
        np.s_[down.start : down.stop, across.start : across.stop]
        for down in split(rows, max(most_values // width, 1))
        for across in split(columns, width)
    ]


class RowChecksums:
    def __init__(self, rows: int, itemsize: int, multipliers: Array, transposed: bool) -> None:
        """With `transposed`, what is added has these rows as its columns."""
        self.sums = np.zeros((itemsize // 2, _SUMS, rows))
        self._multipliers, self._transposed, self._lock = multipliers, transposed, threading.Lock()

    def add(self, bits: Array, top: int, left: int, tile: Array) -> None:
        """`bits` is one of `tiles`, whose corner is at (top, left) of the stored matrix."""
        down, across = slice(top, top + len(bits)), slice(left, left + bits.shape[1])
        values = tile.view(np.float64)[: bits.size].reshape(bits.shape)
        halves = (bits if bits.strides[1] == bits.itemsize else bits.copy()).view("<u2")
        for half, sums in enumerate(self.sums):
            values[...] = halves[:, half :: len(self.sums)]
            # Two products with a vector are several times as fast as one with a thin matrix. Unlike np.dot,
            # `@` would keep other threads waiting when its result is short.
            if self._transposed:
                rows, part = across, (self._multipliers[:, None, down] @ values)[:, 0]
            else:
                rows, part = down, np.array([np.dot(values, each) for each in self._multipliers[:, across]])
            with self._lock:
                sums[:, rows] += part
