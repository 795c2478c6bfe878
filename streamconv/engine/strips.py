"""Reading a strip of the source and putting its converted values into a block."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from streamconv.engine import kernels
from streamconv.engine.blocks import padded_width, strip_itemsizes
from streamconv.engine.pages import allocate
from streamconv.formats.matrix import Extent, Matrix
from streamconv.plan import Tensor
from streamconv.storage import Array, File

# The kernels run over the padding too. Repeated, this byte is an ordinary number in every dtype.
_PADDING_BYTE = 0x3C


@dataclass(frozen=True)
class Inputs:
    source: File
    base: File | None

    @property
    def files(self) -> list[File]:
        return [self.source] if self.base is None else [self.source, self.base]

    @property
    def is_remote(self) -> bool:
        return any(file.is_remote for file in self.files)

    @property
    def read_memory(self) -> int:
        return max(file.read_memory for file in self.files)

    def matrices(self, tensor: Tensor) -> list[tuple[File, Matrix]]:
        terms = [tensor.source] if tensor.base is None else [tensor.source, tensor.base]
        return list(zip(self.files, terms, strict=True))

    def extents(self, tensor: Tensor, rows: range) -> list[tuple[File, Extent]]:
        return [
            (file, extent) for file, matrix in self.matrices(tensor) for extent in matrix.extents_of(rows)
        ]

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()


class StripConverter:
    def __init__(self, inputs: Inputs, strip_bytes: int, allow_nonfinite: bool) -> None:
        self._inputs = inputs
        self._strip_bytes = strip_bytes
        self._allow_nonfinite = allow_nonfinite
        self._this_thread = threading.local()

    def convert(self, tensor: Tensor, rows: range, columns: range, out: Array) -> None:
        if not hasattr(self._this_thread, "scratch"):
            self._this_thread.scratch = allocate(self._strip_bytes)
        shape = len(rows), padded_width(len(columns))
        free, regions = self._this_thread.scratch, []
        for itemsize in strip_itemsizes(tensor):
            size = shape[0] * shape[1] * itemsize
            regions.append(free[:size].view(f"<u{itemsize}") if itemsize else None)
            free = free[size:]
        values, base, result = regions
        assert values is not None

        for (file, matrix), region in zip(self._inputs.matrices(tensor), (values, base), strict=False):
            assert region is not None
            padded = region.reshape(shape)
            padded.view("u1")[:, len(columns) * region.itemsize :] = _PADDING_BYTE
            matrix.read_into(file, rows.start, columns.start, padded[:, : len(columns)])
        result = values if result is None else result
        kernels.convert_values(tensor, values, base, result, self._allow_nonfinite)
        strip = result.reshape(shape)[:, : len(columns)]
        if tensor.transposed:
            kernels.transpose(strip, out, tensor.reordered_head)
        else:
            out[...] = strip
