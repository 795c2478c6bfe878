"""Making one band of rows of an output tensor, in a lane's buffers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from streamconv.basics.arrays import ALIGNMENT, Array, round_up
from streamconv.engine import kernels
from streamconv.engine.cutting import whole_heads
from streamconv.engine.kernels import CheckAndCast, FactorValues
from streamconv.engine.lanes import Buffers
from streamconv.engine.plan import Tensor
from streamconv.engine.schedule import band_itemsizes, rotary_axis
from streamconv.formats.views import View, Weight


def load_factors(tensor: Tensor) -> FactorValues | None:
    """Two matrices whose product is laid out as the output is."""
    if tensor.product is None:
        return None
    up, down = tensor.product.factors()
    up = up[kernels.rotary_places(len(up), tensor.interleaved_head, tensor.product.up.interleaved_head)]
    return (down.T, up.T) if tensor.transposed else (up, down)


def make_band(
    tensor: Tensor,
    rows: range,
    views: Sequence[View],
    factors: FactorValues | None,
    buffers: Buffers,
    allow_nonfinite: bool,
    position: int,
) -> Array:
    """`views` holds each term's part of these rows. The result is flat bytes, for this position in a file."""
    itemsizes, arrays = band_itemsizes(tensor), []
    # Bytes that lie in their disk blocks as they will in the file are written without another copy. But
    # values at odd addresses would slow the kernels by more than that saves.
    start = 0 if position % max(itemsizes) else position % ALIGNMENT
    for itemsize in itemsizes:
        size = len(rows) * tensor.shape[1] * itemsize
        arrays.append(buffers.block[start : start + size].view(f"<u{itemsize}").reshape(len(rows), -1))
        start += round_up(size)
    tile, cast_tile = (buffers.tile, buffers.tile[:0]) if tensor.keeps_bits else buffers.tile.reshape(2, -1)
    convert = partial(kernels.check_and_cast, tensor, allow_nonfinite, cast_tile)
    # A single term is checked and cast as it is read. A sum must be added first.
    on_reading = None if tensor.is_sum else convert
    for term, view, values in zip(tensor.terms, views, arrays, strict=False):
        _read_term(tensor, term, view, on_reading, values, buffers.strip, tile)
    terms = arrays[: len(views)]
    out = arrays[-1] if len(arrays) > len(terms) else terms[0]
    if tensor.is_sum:
        own_factors = factors and (factors[0][rows.start : rows.stop], factors[1])
        kernels.add_terms(tensor, terms, own_factors, out, convert, tile)
    return out.reshape(-1).view(np.uint8)


def _read_term(
    tensor: Tensor,
    term: Weight,
    view: View,
    convert: CheckAndCast | None,
    out: Array,
    strip_buffer: Array,
    tile: Array,
) -> None:
    """Fill `out` with a term's part of a band, laid out as `tensor` is."""
    transposes, heads = term.transposed != tensor.transposed, (term.interleaved_head, tensor.interleaved_head)
    moving_axis = rotary_axis(tensor) if heads[0] != heads[1] else None
    # Rows can be put in their places as they are copied, at no cost. Columns are moved afterwards.
    places = kernels.rotary_places(len(out), *heads) if moving_axis == 0 else None

    def out_rows(start: int, count: int) -> slice | Array:
        return slice(start, start + count) if places is None else places[start : start + count]

    for first, strip in view.strips(strip_buffer):
        for top, left, part in kernels.converted_parts(strip, transposes, convert, out.itemsize, tile):
            height, width = part.shape
            if transposes:
                kernels.transpose(part, out, out_rows(left, width), first + top)
            else:
                out[out_rows(first + top, height), left : left + width] = part
    if moving_axis == 1:
        kernels.reorder_columns(out, kernels.rotary_places(whole_heads(*heads), *heads), tile)
