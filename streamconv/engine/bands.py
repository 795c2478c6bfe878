"""Making one band of rows of an output tensor, in a lane's buffers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from streamconv.arrays import Array, round_up
from streamconv.engine import kernels
from streamconv.engine.kernels import Factors
from streamconv.engine.lanes import Buffers
from streamconv.engine.schedule import band_itemsizes, rotary_axis
from streamconv.plan import Tensor
from streamconv.views import View, Weight


def load_factors(tensor: Tensor) -> Factors | None:
    """Two matrices whose product is laid out as the output is."""
    if tensor.product is None:
        return None
    up, down = tensor.product.factors()
    order = np.arange(len(up)).reshape(-1, 1)
    _change_rotary_order(order, 0, tensor.product.up, tensor, np.empty(order.nbytes, np.uint8))
    up = up[order[:, 0]]
    return (down.T, up.T) if tensor.transposed else (up, down)


def _change_rotary_order(values: Array, axis: int, source: Weight, target: Tensor, spare: Array) -> None:
    if source.interleaved_head == target.interleaved_head:
        return
    if source.interleaved_head:
        kernels.reorder(values, axis, source.interleaved_head, True, spare)
    if target.interleaved_head:
        kernels.reorder(values, axis, target.interleaved_head, False, spare)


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
        _change_rotary_order(values, rotary_axis(tensor), term, tensor, buffers.strip)
    terms = arrays[: len(views)]
    out = arrays[-1] if len(arrays) > len(terms) else terms[0]
    kernels.finish_values(
        tensor,
        terms,
        factors and (factors[0][rows.start : rows.stop], factors[1]),
        out,
        allow_nonfinite,
        buffers.tile,
    )
    return out.reshape(-1).view(np.uint8)
