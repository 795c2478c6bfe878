"""Reading a strip of the source and putting its converted values into a block."""

from __future__ import annotations

import threading

from streamconv.engine import kernels
from streamconv.engine.blocks import padded_width, strip_itemsizes
from streamconv.engine.inputs import Inputs
from streamconv.engine.pages import allocate
from streamconv.plan import Tensor
from streamconv.storage import Array

# The kernels run over the padding too. Repeated, this byte is an ordinary number in every dtype.
_PADDING_BYTE = 0x3C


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
