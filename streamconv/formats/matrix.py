"""Where an array's bytes lie in a file.

A plain tensor, a chunked one and one layer of a stack all become a `Matrix`, so the code that
reads them cannot tell them apart.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamconv.formats.dtypes import DType
from streamconv.storage import Array, File


class Extent(NamedTuple):
    offset: int
    length: int


@dataclass(frozen=True)
class Matrix:
    """Rows at equal steps within the data that `extents` hold end to end. A vector is one row."""

    rows: int
    columns: int
    dtype: DType
    extents: tuple[Extent, ...]
    first: int  # Elements before row 0.
    step: int  # Elements from one row to the next.
    spacing: int = 1  # Elements from one value to the next, in a vector that is stacked on axis 1.

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: DType, extents: tuple[Extent, ...]) -> Matrix:
        rows, columns = (1, *shape)[-2:]
        return cls(rows, columns, dtype, extents, 0, columns)

    def _locate(self, start: int, length: int) -> Iterator[Extent]:
        """The parts of the file that hold bytes `start` to `start + length` of the data."""
        for offset, size in self.extents:
            if start < size:
                taken = min(length, size - start)
                yield Extent(offset + start, taken)
                length -= taken
                if not length:
                    return
            start = max(start - size, 0)

    def extents_of(self, rows: range) -> list[Extent]:
        """The bytes of these rows, or nothing if other layers' rows lie between them."""
        if (self.step, self.spacing) != (self.columns, 1):
            return []
        size = self.dtype.itemsize
        return list(self._locate((self.first + rows.start * self.step) * size, len(rows) * self.step * size))

    def read_into(self, file: File, row: int, column: int, out: Array) -> None:
        """Fill `out` with the rectangle whose top left corner is at (row, column)."""
        if self.spacing > 1:
            as_column = Matrix(self.columns, 1, self.dtype, self.extents, self.first, self.spacing)
            as_column.read_into(file, column, 0, out.reshape(-1, 1))
            return
        left = out.view(np.uint8)
        width, stride = left.shape[1], self.step * self.dtype.itemsize
        start = (self.first + row * self.step + column) * self.dtype.itemsize
        while len(left):
            offset, length = next(self._locate(start, (len(left) - 1) * stride + width))
            if length >= width:
                count = (length - width) // stride + 1
                file.read_rows(offset, stride, left[:count])
            else:  # A chunk ends inside this row.
                count, filled = 1, 0
                for offset, length in self._locate(start, width):
                    file.read_rows(offset, length, left[:1, filled : filled + length])
                    filled += length
            left, start = left[count:], start + count * stride

    def read(self, file: File, rows: range) -> Array:
        out = np.empty((len(rows), self.columns), self.dtype.bits)
        self.read_into(file, rows.start, 0, out)
        return out
