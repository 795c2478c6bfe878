"""What a converted value should be, worked out the plain way, apart from the engine's casts."""

from __future__ import annotations

from functools import cache

import numpy as np

from streamconv.formats.dtypes import DType
from streamconv.storage import Array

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


def expected_bits(bits: Array, source: DType, base: tuple[Array, DType] | None, target: DType) -> Array:
    with np.errstate(all="ignore"):
        if base:
            precision = np.float64 if DType.F64 in (source, base[1]) else np.float32
            bits = _encode(decode(bits, source).astype(precision) + decode(*base).astype(precision), source)
        if source is target:
            return bits
        if source.itemsize == 2:
            return _table(source, target).take(bits, mode="wrap")
        return _encode(decode(bits, source), target)


def source_columns(count: int, head: int | None) -> Array:
    """For each row of a transposed tensor, the column of the source that it must equal."""
    rows = np.arange(count)
    if not head:
        return rows
    within, half = rows % head, head // 2
    columns: Array = rows - within + np.where(within < half, 2 * within, 2 * (within - half) + 1)
    return columns
