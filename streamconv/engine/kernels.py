"""The work on one strip of a tensor: add the base, check, cast, transpose and reorder."""

from __future__ import annotations

from functools import cache

import numpy as np

from streamconv.engine.casts import cast, from_float, largest_magnitude, to_float
from streamconv.errors import InputError
from streamconv.formats.dtypes import DType
from streamconv.plan import Tensor
from streamconv.storage import Array

# Values per numpy call: few enough to stay in the cache, enough to outweigh the call.
CHUNK = 2**18
# Rows per transposing copy. Fewer make short, scattered writes; more overflow the first-level cache.
TILE_ROWS = 512


def convert_values(
    tensor: Tensor, values: Array, base: Array | None, out: Array, allow_nonfinite: bool
) -> None:
    """All arrays are flat. `out` may be `values` itself."""
    source, target = tensor.source.dtype, tensor.entry.dtype
    for start in range(0, values.size, CHUNK):
        part = slice(start, start + CHUNK)
        if base is not None:
            values[part] = _add_base(tensor, values[part], base[part])
        bits = values[part]
        magnitude = largest_magnitude(bits, source)
        if magnitude >= source.infinity and not allow_nonfinite:
            raise InputError(
                f"{tensor.label} holds {'NaN' if magnitude > source.infinity else 'infinite'} values, so "
                "the training run probably diverged. Use an earlier checkpoint, or pass --allow-nonfinite"
            )
        if target is not source:
            if magnitude > _largest_that_fits(source, target):
                _refuse_overflow(tensor, to_float(bits, source), target)
            cast(bits, source, target, magnitude, out[part])


@cache
def _largest_that_fits(source: DType, target: DType) -> int:
    """Magnitudes up to this cannot overflow, which spares nearly every chunk the full check."""
    largest = to_float(np.array([target.infinity - 1], target.bits), target)
    return int(from_float(largest, source)[0]) - 1


def _refuse_overflow(tensor: Tensor, values: Array, dtype: DType) -> None:
    lost = np.isfinite(values) & np.isinf(to_float(from_float(values, dtype), dtype))
    if lost.any():
        raise InputError(
            f"{tensor.label} holds {float(values[lost][0]):g}, which would become infinite in {dtype.label}. "
            "Convert with `streamconv convert --dtype keep`"
        )


def _add_base(tensor: Tensor, diff: Array, base: Array) -> Array:
    assert tensor.base is not None
    dtype = tensor.source.dtype
    terms = to_float(diff, dtype), to_float(base, tensor.base.dtype)
    with np.errstate(all="ignore"):
        result = from_float(np.add(*terms, dtype=np.result_type(*terms, np.float32)), dtype)
    if largest_magnitude(result, dtype) >= dtype.infinity:
        lost = np.isfinite(terms[0]) & np.isfinite(terms[1]) & np.isinf(to_float(result, dtype))
        if lost.any():
            raise InputError(
                f"{tensor.label} would become infinite in {dtype.label}; is --base the right model?"
            )
    return result


def transpose(strip: Array, out: Array, reordered_head: int | None) -> None:
    """Copy `strip.T` to `out`. With a head size, each head's even rows go before its odd rows."""
    for start in range(0, len(strip), TILE_ROWS):
        tile, destination = strip[start : start + TILE_ROWS].T, out[:, start : start + TILE_ROWS]
        if reordered_head:
            half, width = reordered_head // 2, tile.shape[1]
            tile = tile.reshape(-1, half, 2, width).swapaxes(1, 2)
            destination = destination.reshape(-1, 2, half, width)
        np.copyto(destination, tile)
