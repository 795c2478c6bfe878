"""A matrix in which the rows of some tokens are replaced, as by PEFT's trainable_token_indices.

It is a view of a file that is worked out as it is read, so nothing that converts or compares weights has to
know of it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from streamconv.basics.arrays import Array
from streamconv.basics.dtypes import DType, to_float
from streamconv.formats.views import Extent, View, Weight
from streamconv.storage import File
from streamconv.weights.recipe import TrainedRows

_VALUES_AT_ONCE = 2**17


def with_rows(matrix: Weight, trained: TrainedRows) -> Weight:
    """In float32, as the rows may be finer than the matrix."""
    file, view = _WithRows(matrix, *trained), matrix.view
    return replace(
        matrix, view=View(file, DType.F32, (Extent(0, file.size),), view.rows, view.columns, view.columns)
    )


@dataclass(repr=False, eq=False)
class _WithRows(File):
    """It is stored the same way round as the matrix."""

    matrix: Weight
    ids: tuple[int, ...]
    rows: Weight

    def __post_init__(self) -> None:
        view = self.matrix.view
        self.name, self.location, self.version = view.file.name, view.file.location, view.file.version
        self.size = 4 * view.rows * view.columns
        self.read_memory = view.file.read_memory + 16 * _VALUES_AT_ONCE

    def read_span(self, offset: int, length: int, buffer: Array) -> Array:
        row_bytes, filled = 4 * self.matrix.view.columns, 0
        end = -(-(offset + length) // row_bytes)
        while filled < length:
            first, skipped = divmod(offset + filled, row_bytes)
            band = range(first, min(first + max(4 * _VALUES_AT_ONCE // row_bytes, 1), end))
            content = self._stored_rows(band).ravel().view(np.uint8)[skipped : skipped + length - filled]
            buffer[filled : filled + len(content)] = content
            filled += len(content)
        return buffer[:length]

    def _stored_rows(self, band: range) -> Array:
        view = self.matrix.view
        values = to_float(view.part(band).read(), view.dtype).astype(np.float32)
        for number, id in enumerate(self.ids):
            if self.matrix.transposed:
                values[:, id] = self.rows.values(range(number, number + 1))[0, band.start : band.stop]
            elif id in band:
                values[id - band.start] = self.rows.values(range(number, number + 1))[0]
        return values
