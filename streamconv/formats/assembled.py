"""Matrices that are not stored row after row, presented as a file in which they are.

Meta cuts each matrix across several files, and PyTorch can save a view with gaps between its values.
An `AssembledFile` is a list of tiers laid end to end, and a tier is one or more pieces side by side:

    cut between rows          cut between columns
    tier 0:  piece a          tier 0:  piece a | piece b | piece c
    tier 1:  piece b

Nothing is stored: each read fetches the rows that it covers from the real files.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamconv.basics.arrays import ALIGNMENT, READ_MARGIN, Array, allocate, round_up
from streamconv.basics.sizes import KIB
from streamconv.formats.crc import CheckedFile
from streamconv.storage import File

# For a caller whose buffer has no room to spare. It is small enough for the budget's slack.
_LEAST_SCRATCH = 64 * KIB


class Piece(NamedTuple):
    """A matrix in a real file. Its steps are the bytes from one row, or one column, to the next."""

    file: File
    offset: int
    itemsize: int
    rows: int
    columns: int
    row_step: int
    column_step: int

    @property
    def span(self) -> int:
        """The bytes from its first value to the end of its last."""
        return (self.rows - 1) * self.row_step + (self.columns - 1) * self.column_step + self.itemsize

    @property
    def is_row_major(self) -> bool:
        rows_follow = self.rows == 1 or self.row_step == self.columns * self.itemsize
        return rows_follow and (self.columns == 1 or self.column_step == self.itemsize)

    @property
    def lies_by_columns(self) -> bool:
        """Whether a column is quicker to read than a row."""
        return self.columns > 1 and self.rows > 1 and self.column_step > self.row_step

    def transposed(self) -> Piece:
        return self._replace(
            rows=self.columns, columns=self.rows, row_step=self.column_step, column_step=self.row_step
        )

    def part(self, first_row: int, rows: int) -> Piece:
        return self._replace(offset=self.offset + first_row * self.row_step, rows=rows)

    def read_into(self, out: Array, scratch: Array) -> None:
        room = len(scratch) - READ_MARGIN
        if self.span <= room:
            span = self.file.read_span(self.offset, self.span, scratch)
            out[...] = np.ndarray(out.shape, out.dtype, span, strides=(self.row_step, self.column_step))
        elif self.rows == 1 or self.lies_by_columns:
            self.transposed().read_into(out.T, scratch)
        else:
            at_once = max((room - self.part(0, 1).span) // self.row_step + 1, 1)
            for row in range(0, self.rows, at_once):
                rows = out[row : row + at_once]
                self.part(row, len(rows)).read_into(rows, scratch)


Tier = Sequence[Piece]


class AssembledFile(File):
    def __init__(self, name: str, files: Sequence[File]) -> None:
        """`files` are those that its pieces will come from."""
        self.name, self.location, self.size = name, files[0].location, 0
        self.version = _joined(file.version for file in files)
        self.read_memory = max(file.read_memory for file in files)
        self._files = files
        self._tiers: list[Tier] = []
        self._starts: list[int] = []

    def append(self, tier: Tier) -> tuple[int, int]:
        """Returns the tier's offset and length."""
        self._tiers.append(tier)
        self._starts.append(self.size)
        length = tier[0].rows * _row_bytes(tier)
        self.size += length
        return self._starts[-1], length

    def current_version(self) -> str | None:
        return _joined(file.current_version() for file in self._files)

    def longest_read(self, room: int) -> int:
        """How much to ask for at once, so that the rest of `room` holds one piece's share of it."""
        count = len(self._files)
        return max((room - ALIGNMENT) * count // (count + 1), room // 2)

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        """The pieces pass through whatever `buffer` has beyond `length`."""
        (piece, *others), start = self._tier_at(offset)
        if not others and piece.is_row_major and start + length <= piece.span:
            return piece.file.read_span(piece.offset + start, length, buffer)
        scratch = buffer[round_up(length) :]
        if len(scratch) < _LEAST_SCRATCH:
            scratch = allocate(_LEAST_SCRATCH)
        filled = 0
        while filled < length:
            filled += _read_some(*self._tier_at(offset + filled), buffer[filled:length], scratch)
        return buffer[:length]

    def pieces(self, offset: int, length: int) -> list[Piece]:
        """Of the tiers that hold these bytes."""
        first, end = bisect_right(self._starts, offset) - 1, bisect_left(self._starts, offset + length)
        return [piece for tier in self._tiers[first:end] for piece in tier]

    def _tier_at(self, offset: int) -> tuple[Tier, int]:
        """Also says how far into the tier the offset is."""
        index = bisect_right(self._starts, offset) - 1
        return self._tiers[index], offset - self._starts[index]


def checked_files(file: File, offset: int, length: int) -> Iterator[CheckedFile]:
    """Those from which these bytes of `file` are read."""
    if isinstance(file, CheckedFile):
        yield file
    elif isinstance(file, AssembledFile):
        for piece in file.pieces(offset, length):
            yield from checked_files(piece.file, piece.offset, piece.span)


def _joined(versions: Iterable[str | None]) -> str | None:
    listed = list(versions)
    return None if None in listed else repr(listed)


def _row_bytes(tier: Tier) -> int:
    return sum(piece.columns * piece.itemsize for piece in tier)


def _read_some(tier: Tier, start: int, out: Array, scratch: Array) -> int:
    """Fill the front of `out` with whole rows, or else with a part of one. Returns the count of bytes."""
    width = _row_bytes(tier)
    row, skipped = divmod(start, width)
    if skipped or len(out) < width:
        whole_row = np.empty(width, np.uint8)
        _read_some(tier, row * width, whole_row, scratch)
        wanted = whole_row[skipped : skipped + len(out)]
        out[: len(wanted)] = wanted
        return len(wanted)
    count, left = min(len(out) // width, tier[0].rows - row), 0
    rows = out[: count * width].view(f"<u{tier[0].itemsize}").reshape(count, -1)
    for piece in tier:
        piece.part(row, count).read_into(rows[:, left : left + piece.columns], scratch)
        left += piece.columns
    return count * width
