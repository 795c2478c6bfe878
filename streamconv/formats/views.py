"""Where a matrix's values lie in a file.

A plain tensor, a chunked one and one layer of a stack all become a `View`, so the code that reads
them cannot tell them apart. A `Weight` adds how the view relates to the tensor that transformers
has, which is the common ground between the formats.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from streamconv.basics.arrays import READ_MARGIN, Array, allocate
from streamconv.basics.dtypes import BY_LABEL, DType, to_float
from streamconv.basics.sizes import KIB, MIB
from streamconv.formats.assembled import AssembledFile, Piece
from streamconv.storage import File

# Reading through a gap this short costs less than another request.
_LONGEST_GAP = 4 * KIB


class Extent(NamedTuple):
    offset: int
    length: int


def locate(extents: Sequence[Extent], start: int, length: int) -> Iterator[Extent]:
    """The parts of a file that hold `length` bytes from `start`, of the data that `extents` hold."""
    for offset, size in extents:
        if start < size:
            taken = min(length, size - start)
            yield Extent(offset + start, taken)
            length -= taken
            if not length:
                return
        start = max(start - size, 0)


@dataclass(frozen=True)
class StoredArray:
    """An array as a file's header describes it, before anything is known of the model."""

    file: File
    shape: tuple[int, ...]
    dtype: str
    extents: tuple[Extent, ...]
    column_major: bool = False

    @property
    def size(self) -> int:
        return sum(extent.length for extent in self.extents)

    @property
    def is_vector(self) -> bool:
        """Of floating-point values, and not empty."""
        return len(self.shape) == 1 and self.dtype in BY_LABEL and self.size > 0

    @property
    def is_matrix(self) -> bool:
        """Of floating-point values, and not empty."""
        return len(self.shape) == 2 and self.dtype in BY_LABEL and self.size > 0

    def transposed(self) -> StoredArray:
        return replace(self, shape=self.shape[::-1], column_major=not self.column_major)

    def piece(self) -> Piece:
        """For a vector or a matrix in one extent, as PyTorch and safetensors files hold them."""
        if self.column_major:
            return self.transposed().piece().transposed()
        ((offset, _),), size = self.extents, BY_LABEL[self.dtype].itemsize
        rows, columns = (1, *self.shape)[-2:]
        return Piece(self.file, offset, size, rows, columns, columns * size, size)

    def read_rows(self, rows: range) -> Array:
        """The bits of a few rows of such an array, in memory of their own."""
        piece = self.piece().part(rows.start, len(rows))
        out = np.empty((piece.rows, piece.columns), BY_LABEL[self.dtype].bits)
        piece.read_into(out, allocate(READ_MARGIN + min(piece.span, MIB)))
        return out


def join(slices: Sequence[StoredArray], axis: int, file: AssembledFile) -> StoredArray:
    """Add matrices of one shape and dtype to `file`, as the one matrix that they make along `axis`."""
    if slices[0].column_major:
        return join([each.transposed() for each in slices], 1 - axis, file).transposed()
    pieces = [each.piece() for each in slices]
    tiers = [pieces] if axis else [[piece] for piece in pieces]
    shape = list(slices[0].shape)
    shape[axis] *= len(slices)
    return StoredArray(
        file, tuple(shape), slices[0].dtype, tuple(Extent(*file.append(tier)) for tier in tiers)
    )


@dataclass(frozen=True)
class View:
    """Rows at equal steps within the data that `extents` hold end to end."""

    file: File = field(repr=False)
    dtype: DType
    extents: tuple[Extent, ...]
    rows: int
    columns: int
    step: int  # Values from one row to the next.
    first: int = 0  # Values before row 0.

    @property
    def row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    @property
    def least_buffer(self) -> int:
        return 2 * self.row_bytes + READ_MARGIN

    def part(self, rows: range, columns: range | None = None) -> View:
        columns = columns or range(self.columns)
        first = self.first + rows.start * self.step + columns.start
        return replace(self, rows=len(rows), columns=len(columns), first=first)

    def joined(self, other: View) -> View | None:
        """Both as one view, if each row of `other` follows ours, as with layers stacked on axis 1."""
        follows = other == replace(self, first=self.first + self.columns, columns=other.columns)
        columns = self.columns + other.columns
        return replace(self, columns=columns) if follows and columns <= self.step else None

    def strips(self, buffer: Array) -> Iterator[tuple[int, Array]]:
        """Each run of rows that fits `buffer`, with its first row's number. It lasts until the next."""
        size, width, room = self.dtype.itemsize, self.row_bytes, len(buffer) - READ_MARGIN
        longest = self.file.longest_read(room) if isinstance(self.file, AssembledFile) else room
        stride, row = self.step * size, 0
        while row < self.rows:
            start, left = (self.first + row * self.step) * size, self.rows - row
            offset, length = next(locate(self.extents, start, min(longest, (left - 1) * stride + width)))
            if stride - width > _LONGEST_GAP:
                strip = self._gather(start, min(left, room // width - 1), buffer)
            elif length < width:  # A chunk ends inside this row.
                strip = self._gather(start, 1, buffer)
            else:
                count = (length - width) // stride + 1
                span = self.file.read_span(offset, (count - 1) * stride + width, buffer)
                strip = np.ndarray((count, self.columns), self.dtype.bits, span, strides=(stride, size))
            yield row, strip
            row += len(strip)

    def _gather(self, start: int, count: int, buffer: Array) -> Array:
        """Read the pieces one by one at the front of `buffer`, and line them up at its back."""
        width, filled = self.row_bytes, 0
        front, rows = np.split(buffer, [len(buffer) - count * width])
        for row in range(count):
            for offset, length in locate(self.extents, start + row * self.step * self.dtype.itemsize, width):
                rows[filled : filled + length] = self.file.read_span(offset, length, front)
                filled += length
        return rows.view(self.dtype.bits).reshape(count, self.columns)

    def read_into(self, out: Array, buffer: Array) -> None:
        for row, strip in self.strips(buffer):
            out[row : row + len(strip)] = strip

    def read(self) -> Array:
        """The bits of a small view, in memory of their own."""
        out = np.empty((self.rows, self.columns), self.dtype.bits)
        self.read_into(out, allocate(self.least_buffer + min(self.rows * self.step * out.itemsize, MIB)))
        return out


@dataclass(frozen=True)
class Weight:
    """A stored tensor. To transformers a vector is one row."""

    name: str
    view: View
    transposed: bool = False  # The view's columns are transformers' rows.
    # Where set, the size of the heads in which rotary pairs are neighbours. transformers keeps each
    # head's even rows before its odd ones.
    interleaved_head: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """As transformers has it."""
        view = self.view
        return (view.columns, view.rows) if self.transposed else (view.rows, view.columns)

    def _rows(self, rows: range) -> View:
        return self.view.part(range(self.view.rows), rows) if self.transposed else self.view.part(rows)

    def first_rows(self, count: int) -> Weight:
        """At most this many of transformers' rows."""
        return replace(self, view=self._rows(range(min(count, self.shape[0]))))

    def values(self, rows: range) -> Array:
        """A few of transformers' rows, as floats."""
        found = to_float(self._rows(rows).read(), self.view.dtype)
        return found.T if self.transposed else found

    def corner(self, rows: int, columns: int) -> Array:
        """The bits at the start of transformers' first rows, in the stored order of rows."""
        rows, columns = min(rows, self.shape[0]), min(columns, self.shape[1])
        if self.transposed:  # Whole stored rows are one request, where parts of them would be many.
            return self.view.part(range(columns)).read()[:, :rows].T
        return self.view.part(range(rows)).read()[:, :columns]
