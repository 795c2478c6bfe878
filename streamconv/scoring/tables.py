"""What a forward pass keeps of a whole window while it works on one block of tokens.

That is the state, and the current layer's keys and values. They wait in memory where they fit, and
otherwise in a temporary file, so a longer window takes more time but no more memory.
"""

from __future__ import annotations

import tempfile
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from streamconv.basics.arrays import Array, allocate, round_up
from streamconv.basics.errors import os_errors_reported
from streamconv.basics.memory import Budget
from streamconv.storage.temporary import MemoryFile, TemporaryFile


class Table(NamedTuple):
    """A row of float32 values for each token."""

    file: MemoryFile | TemporaryFile
    start: int
    width: int

    def read(self, tokens: range, buffer: Array) -> Array:
        """The rows themselves if they are in memory, and otherwise a copy in `buffer`."""
        with os_errors_reported(self.file.name):
            span = self.file.read_span(self._offset(tokens), 4 * len(tokens) * self.width, buffer)
        return span.view(np.float32).reshape(len(tokens), self.width)

    def write(self, tokens: range, rows: Array) -> None:
        """`rows` came from `read`, and so lie in their disk blocks as they do in the file."""
        with os_errors_reported(self.file.name):
            self.file.write(self._offset(tokens), rows.view(np.uint8).ravel())

    def _offset(self, tokens: range) -> int:
        return self.start + 4 * tokens.start * self.width


def make_tables(
    tokens: int, widths: list[int], budget: Budget, least: int, open_files: ExitStack
) -> tuple[list[Table], int]:
    """A table for each of `widths`, and the memory that is left beside them, which is `least` or more."""
    sizes = [round_up(4 * tokens * width) for width in widths]
    size, spare = sum(sizes), budget.spare(least)
    file: MemoryFile | TemporaryFile
    if size <= (spare - least) // 2:
        file, spare = MemoryFile(allocate(size)), spare - size
    else:
        budget.charge_files(tempfile.gettempdir(), size)
        spare = budget.spare(least)
        file = open_files.enter_context(closing(TemporaryFile(tempfile.gettempdir(), size, budget.is_capped)))
    return [Table(file, sum(sizes[:number]), width) for number, width in enumerate(widths)], spare
