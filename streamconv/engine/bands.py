"""Making one band of rows of an output tensor, in a lane's buffers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from streamconv.arrays import Array, round_up
from streamconv.engine import kernels
from streamconv.engine.kernels import Factors
from streamconv.engine.lanes import Buffers
from streamconv.engine.schedule import band_itemsizes
from streamconv.plan import Tensor
from streamconv.views import View


def load_factors(tensor: Tensor) -> Factors | None:
    """Their product is laid out as the output is, which is always transformers' way."""
    if tensor.product is None:
        return None
    up, down = tensor.product.factors()
    head = tensor.product.up.interleaved_head
    return (up.reshape(-1, head // 2, 2, up.shape[1]).swapaxes(1, 2).reshape(up.shape) if head else up), down


def make_band(
    tensor: Tensor,
    rows: range,
    views: Sequence[View],
    factors: Factors | None,
    buffers: Buffers,
    allow_nonfinite: bool,
) -> Array:
    """`views` holds each term's part of these rows. The result is flat bytes at the start of a disk block."""
    arrays, start = [], 0
    for itemsize in band_itemsizes(tensor):
        size = len(rows) * tensor.shape[1] * itemsize
        arrays.append(buffers.block[start : start + size].view(f"<u{itemsize}").reshape(len(rows), -1))
        start += round_up(size)
    for term, view, values in zip(tensor.terms, views, arrays, strict=False):
        if term.transposed == tensor.transposed:
            view.read_into(values, buffers.strip)
        else:
            for first, strip in view.strips(buffers.strip):
                kernels.transpose(strip, values[:, first : first + len(strip)], buffers.tile)
        head = term.interleaved_head or tensor.interleaved_head
        if head and term.interleaved_head != tensor.interleaved_head:
            kernels.reorder(values, int(tensor.transposed), head, bool(term.interleaved_head), buffers.strip)
    terms = arrays[: len(views)]
    out = arrays[-1] if len(arrays) > len(terms) else terms[0]
    kernels.finish_values(
        tensor, terms, factors and (factors[0][rows.start : rows.stop], factors[1]), out, allow_nonfinite
    )
    return out.reshape(-1).view(np.uint8)
