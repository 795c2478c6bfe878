"""What a forward pass keeps of a whole window while it works on one block of tokens.

That is the state, and the current layer's keys and values. They wait in memory where they fit, and
otherwise in a temporary file, so a longer window takes more time but no more memory.
"""

from __future__ import annotations

import tempfile

import numpy as np

from streamconv.basics.arrays import READ_MARGIN, Array, allocate, round_up
from streamconv.basics.dtypes import DType
from streamconv.basics.errors import os_errors_reported
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import MIB
from streamconv.formats.views import Extent, View
from streamconv.storage.temporary import MemoryFile, TemporaryFile

_LEAST_BLOCK = 16  # Every block reads all the weights.
_FLOAT = 4


def zeros(tokens: int, width: int) -> Array:
    """For arrays the size of a block. malloc would keep their memory, on top of the next ones'."""
    return np.ndarray((tokens, width), np.float32, allocate(_FLOAT * tokens * width))


class Table:
    """A row of float32 values for each token."""

    def __init__(
        self, file: MemoryFile | TemporaryFile, start: int, tokens: int, width: int, buffer: Array
    ) -> None:
        self._file, self._start, self._buffer = file, start, buffer
        self._view = View(file, DType.F32, (Extent(start, _FLOAT * tokens * width),), tokens, width, width)

    def read(self, tokens: range) -> Array:
        rows = zeros(len(tokens), self._view.columns)
        with os_errors_reported(self._file.name):
            self._view.part(tokens).read_into(rows.view(DType.F32.bits), self._buffer)
        return rows

    def write(self, tokens: range, rows: Array) -> None:
        with os_errors_reported(self._file.name):
            data = np.ascontiguousarray(rows).view(np.uint8).ravel()
            self._file.write(self._start + tokens.start * self._view.row_bytes, data, self._buffer)


class Activations:
    def __init__(self, tokens: int, widths: list[int], per_token: int, fixed: int, budget: Budget) -> None:
        """There is a table for each of `widths`. Work takes `fixed` bytes, and `per_token` in a block."""
        sizes = [round_up(_FLOAT * tokens * width) for width in widths]
        buffer = allocate(max(_FLOAT * max(widths), MIB // 2) + READ_MARGIN)
        fixed, size = fixed + len(buffer), sum(sizes)
        least = fixed + min(tokens, _LEAST_BLOCK) * per_token
        spare = budget.spare(least) - fixed
        self._file: MemoryFile | TemporaryFile
        if size <= spare // 2:
            self._file, spare = MemoryFile(allocate(size)), spare - size
        else:
            budget.charge_files(tempfile.gettempdir(), size)
            spare = budget.spare(least) - fixed
            self._file = TemporaryFile(tempfile.gettempdir(), size, budget.is_capped)
        self.block_tokens = max(spare // per_token, 1)
        self.tables = [
            Table(self._file, sum(sizes[:n]), tokens, width, buffer) for n, width in enumerate(widths)
        ]

    def close(self) -> None:
        if isinstance(self._file, TemporaryFile):
            self._file.close()
