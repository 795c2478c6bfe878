"""Reading a strip of the source and putting its converted values into a block."""

from __future__ import annotations

from streamconv.engine import kernels
from streamconv.engine.blocks import padded_width
from streamconv.engine.inputs import Inputs
from streamconv.engine.pages import Scratch
from streamconv.formats.matrix import Matrix
from streamconv.plan import Tensor
from streamconv.storage import Array, File

# The kernels run over the padding too. Repeated, this byte is an ordinary number in every dtype.
_PADDING_BYTE = 0x3C


class StripConverter:
    def __init__(self, inputs: Inputs, strip_bytes: int, allow_nonfinite: bool) -> None:
        self._inputs = inputs
        self._allow_nonfinite = allow_nonfinite
        self._scratch = Scratch(strip_bytes)

    def convert(self, tensor: Tensor, rows: range, columns: range, out: Array) -> None:
        self._scratch.clear()
        values, *base = (self._read(*term, rows, columns) for term in self._inputs.matrices(tensor))
        result, target = values, tensor.entry.dtype
        if target.itemsize != values.itemsize:
            result = self._scratch.take(values.shape, target)
        kernels.convert_values(
            tensor, values.ravel(), base[0].ravel() if base else None, result.ravel(), self._allow_nonfinite
        )
        strip = result[:, : len(columns)]
        if tensor.transposed:
            kernels.transpose(strip, out, tensor.reordered_head)
        else:
            out[...] = strip

    def _read(self, file: File, matrix: Matrix, rows: range, columns: range) -> Array:
        padded = self._scratch.take((len(rows), padded_width(len(columns))), matrix.dtype)
        padded.view("u1")[:, len(columns) * padded.itemsize :] = _PADDING_BYTE
        matrix.read_into(file, rows.start, columns.start, padded[:, : len(columns)])
        return padded
