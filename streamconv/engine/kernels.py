"""The work on one band of an output tensor: transpose, reorder, add, check and cast."""

from __future__ import annotations

from functools import cache, partial, reduce

import numpy as np

from streamconv.arrays import Array, split
from streamconv.dtypes import DType, to_float
from streamconv.engine.casts import cast, from_float, largest_magnitude
from streamconv.errors import InputError
from streamconv.plan import Tensor
from streamconv.sizes import KIB, MIB

# Values per numpy call: few enough to stay in the cache, enough to outweigh the call.
CHUNK = 2**17
# Each call also hands Python's lock to another thread, so work that allocates little takes more at once.
_LIGHT_CHUNKS = 3
# A tile's rows are an odd number of cache lines. A power of two apart, they would evict each other.
TILE_ROWS, _TILE_ROW_BYTES, _TILE_PITCH = 512, 1024, 1088
TILE_BYTES = TILE_ROWS * _TILE_PITCH
_PRODUCT_ROWS = 128
_MATRIX_LIBRARY_BYTES = 2 * MIB

Factors = tuple[Array, Array]


class UnfitValuesError(InputError):
    """The weights themselves are at fault, so the same command would fail again."""


def _is_light(tensor: Tensor) -> bool:
    return tensor.keeps_bits or (tensor.value_dtype, tensor.entry.dtype) == (DType.BF16, DType.F16)


def temporary_bytes(tensor: Tensor) -> int:
    """What the kernels allocate while they work on one chunk."""
    widest = max(tensor.entry.dtype.itemsize, *(term.view.dtype.itemsize for term in tensor.terms))
    if tensor.is_sum:
        return CHUNK * (16 + 4 * widest) + (_MATRIX_LIBRARY_BYTES if tensor.product else 0)
    if tensor.keeps_bits:
        return 64 * KIB
    return CHUNK * (4 * _LIGHT_CHUNKS if _is_light(tensor) else 8 + widest)


def transpose(strip: Array, out: Array, tile: Array) -> None:
    """Copy `strip.T` to `out`, by way of a tile that stays in the cache."""
    padded = tile.view(strip.dtype).reshape(-1, _TILE_PITCH // strip.itemsize)
    for columns in split(strip.shape[1], _TILE_ROW_BYTES // strip.itemsize):
        for rows in split(len(strip), len(padded)):
            part = padded[: len(rows), : len(columns)]
            part[...] = strip[rows.start : rows.stop, columns.start : columns.stop]
            out[columns.start : columns.stop, rows.start : rows.stop] = part.T


def reorder(values: Array, axis: int, head: int, to_halves: bool, spare: Array) -> None:
    """In place, along `axis`: put each head's even lines before its odd ones, or undo that."""
    heads = values.reshape(-1, head, 1 if axis else values.shape[1])
    before = (head // 2, 2) if to_halves else (2, head // 2)
    room = len(spare) // values.itemsize // head
    for columns in split(heads.shape[2], room):
        for group in split(len(heads), room // len(columns)):
            part = heads[group.start : group.stop, :, columns.start : columns.stop]
            copy = spare[: part.nbytes].view(part.dtype).reshape(part.shape)
            copy[...] = part
            old, new = copy.reshape(len(part), *before, -1), part.reshape(len(part), *before[::-1], -1)
            for side in (0, 1):
                if to_halves:
                    new[:, side] = old[:, :, side]
                else:
                    new[:, :, side] = old[:, side]


def finish_values(
    tensor: Tensor,
    terms: list[Array],
    factors: Factors | None,
    out: Array,
    allow_nonfinite: bool,
    tile: Array,
) -> None:
    """`out` may be the first of `terms`. The product of `factors` has their shape."""
    chunk = CHUNK * len(tile) // TILE_BYTES
    if not tensor.is_sum:
        bits, result = terms[0].reshape(-1), out.reshape(-1)
        chunk *= _LIGHT_CHUNKS if _is_light(tensor) else 1
        for start in range(0, bits.size, chunk):
            _check_and_cast(
                tensor, bits[start : start + chunk], result[start : start + chunk], allow_nonfinite
            )
        return
    height = _PRODUCT_ROWS if factors else max(chunk // out.shape[1], 1)
    for columns in split(out.shape[1], max(chunk // height, 1)):
        for rows in split(len(out), height):
            area = np.s_[rows.start : rows.stop, columns.start : columns.stop]
            addends = [
                to_float(bits[area], term.view.dtype) for bits, term in zip(terms, tensor.terms, strict=True)
            ]
            with np.errstate(all="ignore"):
                if factors and tensor.product:
                    product = factors[0][area[0]] @ factors[1][:, area[1]]
                    addends.append(np.multiply(product, tensor.product.scale, out=product).astype(np.float32))
                bits = _rounded_sum(tensor, addends)
            result = bits if tensor.value_dtype is tensor.entry.dtype else np.empty(bits.shape, out.dtype)
            _check_and_cast(tensor, bits.reshape(-1), result.reshape(-1), allow_nonfinite)
            out[area] = result


def _rounded_sum(tensor: Tensor, addends: list[Array]) -> Array:
    dtype = tensor.value_dtype
    add = partial(np.add, dtype=np.result_type(*addends, np.float32), order="C")
    result = from_float(reduce(add, addends), dtype)
    if largest_magnitude(result, dtype) >= dtype.infinity:
        lost = reduce(np.logical_and, map(np.isfinite, addends), np.isinf(to_float(result, dtype)))
        if lost.any():
            raise UnfitValuesError(
                f"{tensor.label} would become infinite in {dtype.label}; is --base the right model?"
            )
    return result


def _check_and_cast(tensor: Tensor, bits: Array, out: Array, allow_nonfinite: bool) -> None:
    source, target = tensor.value_dtype, tensor.entry.dtype
    magnitude = largest_magnitude(bits, source)
    if magnitude >= source.infinity and not allow_nonfinite:
        raise UnfitValuesError(
            f"{tensor.label} holds {'NaN' if magnitude > source.infinity else 'infinite'} values, so "
            "the training run probably diverged. Use an earlier checkpoint, or pass --allow-nonfinite"
        )
    if target is not source:
        if magnitude > _largest_that_fits(source, target):
            _refuse_overflow(tensor, to_float(bits, source), target)
        cast(bits, source, target, magnitude, out)


@cache
def _largest_that_fits(source: DType, target: DType) -> int:
    """Magnitudes up to this cannot overflow, which spares nearly every chunk the full check."""
    largest = to_float(np.array([target.infinity - 1], target.bits), target)
    return int(from_float(largest, source)[0]) - 1


def _refuse_overflow(tensor: Tensor, values: Array, dtype: DType) -> None:
    lost = np.isfinite(values) & np.isinf(to_float(from_float(values, dtype), dtype))
    if lost.any():
        raise UnfitValuesError(
            f"{tensor.label} holds {float(values[lost][0]):g}, which would become infinite in {dtype.label}. "
            "Pass --dtype keep"
        )
