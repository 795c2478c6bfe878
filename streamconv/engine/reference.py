"""What a converted value should be, and in which row, worked out the plain way.

Nothing here uses the engine's code for casting, adding or reordering, so that a bug there is caught. The
plan is the same for both, and so are a LoRA product's rounded factors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from streamconv.basics.arrays import Array
from streamconv.basics.dtypes import DType
from streamconv.engine.plan import Tensor
from streamconv.formats.views import Weight

_NUMPY_TYPES = {DType.F16: "<f2", DType.F32: "<f4", DType.F64: "<f8"}


def decode(bits: Array, dtype: DType) -> Array:
    if dtype is DType.BF16:  # The top half of a float32.
        return np.multiply(bits, 65536, dtype="<u4").view("<f4")
    return bits.view(_NUMPY_TYPES[dtype])


def _encode(values: Array, dtype: DType) -> Array:
    if dtype is not DType.BF16:
        return values.astype(_NUMPY_TYPES[dtype]).view(dtype.bits)
    if values.dtype == np.float64:
        # bf16 has 8 significant bits, and none below 2**-133.
        unit = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 8, -133))
        values = np.rint(values / unit) * unit
    whole = values.astype("<f4", copy=False).view("<u4")
    kept, dropped = (whole >> 16).astype("<u2"), whole.astype("<u2")
    kept += dropped > 0x8000 - (kept & 1)  # Above half, or exactly half with an odd neighbour below.
    not_a_number = np.isnan(values)
    return np.where(not_a_number, np.uint16(0x7FFF), kept) if not_a_number.any() else kept


@cache
def _table(source: DType, target: DType) -> Array:
    return _encode(decode(np.arange(65536, dtype="<u2"), source), target)


def cast_bits(bits: Array, source: DType, target: DType) -> Array:
    if source is target:
        return bits
    with np.errstate(all="ignore"):
        if source.itemsize == 2:
            return _table(source, target).take(bits, mode="wrap")
        return _encode(decode(np.ascontiguousarray(bits), source), target)


def expected_bits(tensor: Tensor, terms: Sequence[Array], product: Array | None) -> Array:
    """`terms` are the bits of the same values of each term, and `product` is not yet scaled."""
    bits = terms[0]
    if tensor.is_sum:
        dtypes = [term.view.dtype for term in tensor.terms]
        precision = np.float64 if DType.F64 in dtypes else np.float32
        with np.errstate(all="ignore"):
            values = [
                decode(np.ascontiguousarray(term), dtype) for term, dtype in zip(terms, dtypes, strict=True)
            ]
            if product is not None and tensor.product:
                values.append((product * tensor.product.scale).astype(np.float32))
            total: Array = values[0].astype(precision)
            for addend in values[1:]:
                total += addend
            bits = _encode(total, tensor.value_dtype)
    return cast_bits(bits, tensor.value_dtype, tensor.entry.dtype)


def with_one_nan(bits: Array, dtype: DType) -> Array:
    """Arithmetic may change which NaN a value is."""
    return np.where(
        np.isnan(decode(np.ascontiguousarray(bits), dtype)), dtype.bits.type(dtype.sign - 1), bits
    )


def with_heads_along_rows(tensor: Tensor, found: Weight) -> tuple[Tensor, Weight]:
    """A rotary bias is one row whose values change places. Taken as a column, it is like any other matrix."""
    if found.shape[0] > 1 or not any(weight.interleaved_head for weight in (*tensor.terms, found)):
        return tensor, found
    *terms, found = (replace(weight, transposed=not weight.transposed) for weight in (*tensor.terms, found))
    return replace(tensor, terms=tuple(terms), transposed=not tensor.transposed), found


def stored_rows(count: int, interleaved_head: int | None) -> Array:
    """For each of transformers' rows, its number in a stored weight."""
    rows = np.arange(count)
    if not interleaved_head:
        return rows
    within, half = rows % interleaved_head, interleaved_head // 2
    stored: Array = rows - within + np.where(within < half, 2 * within, 2 * (within - half) + 1)
    return stored
