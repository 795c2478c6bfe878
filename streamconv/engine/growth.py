"""More rows for the weights that have a row for each token.

A grown weight is a view of an `AssembledFile` in which the stored matrix is followed by one row, repeated.
So whatever converts or compares weights needs to know nothing of growth. Nothing is read until a new row is.
"""

from __future__ import annotations

import threading
from dataclasses import replace

import numpy as np

from streamconv.basics.arrays import Array, allocate
from streamconv.basics.dtypes import to_float
from streamconv.basics.sizes import MIB
from streamconv.basics.workers import raise_if_stopping
from streamconv.engine.casts import from_float
from streamconv.formats.assembled import AssembledFile, Piece
from streamconv.formats.views import Extent, View, Weight
from streamconv.storage import File

_ONE_MEAN_AT_A_TIME = threading.Lock()  # It is no attribute, as a file must survive pickling.


def grown(weight: Weight, axis: int, length: int, with_zeros: bool = False) -> Weight:
    """With this length on an axis of `weight.shape`. What is added is the mean along that axis, or zeros."""
    added = length - weight.shape[axis]
    if not added:
        return weight
    view, size, adds_rows = weight.view, weight.view.dtype.itemsize, axis == weight.transposed
    stored = Piece(
        _in_one_extent(view), view.first * size, size, view.rows, view.columns, view.step * size, size
    )
    filler = _Filler(view, adds_rows, with_zeros)
    file = AssembledFile(view.file.name, [view.file, filler])
    # A step of 0 repeats the filler.
    if adds_rows:
        rows, columns = length, view.columns
        tiers = [[stored], [Piece(filler, 0, size, added, columns, 0, size)]]
    else:
        rows, columns = view.rows, length
        tiers = [[stored, Piece(filler, 0, size, rows, added, size, 0)]]
    extents = tuple(Extent(*file.append(tier)) for tier in tiers)
    return replace(weight, view=View(file, view.dtype, extents, rows, columns, columns))


def _in_one_extent(view: View) -> File:
    """A checkpoint cuts a large array into chunks, which may end inside a row."""
    file, size = AssembledFile(view.file.name, [view.file]), view.dtype.itemsize
    for offset, length in view.extents:
        file.append([Piece(view.file, offset, size, length // size, 1, size, size)])
    return file


class _Filler(File):
    """The one row, or the one column, that is added to a view again and again."""

    version = "as its view"

    def __init__(self, view: View, is_row: bool, is_zero: bool) -> None:
        self.name, self.location = view.file.name, view.file.location
        self.size = (view.columns if is_row else view.rows) * view.dtype.itemsize
        self._view, self._is_row = view, is_row
        self._content: Array | None = np.zeros(self.size, np.uint8) if is_zero else None

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        with _ONE_MEAN_AT_A_TIME:
            if self._content is None:
                self._content = from_float(self._mean(), self._view.dtype).view(np.uint8)
        buffer[:length] = self._content[offset : offset + length]
        return buffer[:length]

    def _mean(self) -> Array:
        """Summed a row at a time, so that the result does not depend on how the file is read."""
        view = self._view
        sums = np.zeros(view.columns if self._is_row else view.rows, np.float64)
        with np.errstate(all="ignore"):
            for first, strip in view.strips(allocate(view.least_buffer + MIB)):
                raise_if_stopping()
                for number, bits in enumerate(strip, first):
                    row = to_float(bits, view.dtype).astype(np.float64)
                    if self._is_row:
                        sums += row
                    else:
                        sums[number] = row.sum()
        return sums / (view.rows if self._is_row else view.columns)
