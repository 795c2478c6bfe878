"""Casts between float types, on their bits. Each rounds once, to nearest even."""

from __future__ import annotations

from functools import cache

import numpy as np

from streamconv.basics.arrays import Array
from streamconv.basics.dtypes import DType, to_float

_BF16_NAN = 0x7FC0
# As bf16 bits: the difference between the two exponent biases, and the last value that fits fp16.
_EXPONENT_GAP = (127 - 15) << 7
_LARGEST_BF16_IN_FP16 = 0x477F


def from_float(values: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        if dtype is not DType.BF16:
            return values.astype(f"<f{dtype.itemsize}").view(dtype.bits)
        bits = _to_float32_bits(values)
        rounded: Array = bits >> 16
        rounded &= 1
        rounded += bits
        rounded += 0x7FFF
        rounded >>= 16
        narrow = rounded.astype(dtype.bits)
        if np.isnan(bits.view("<f4").max()):
            narrow[np.isnan(values)] = _BF16_NAN
        return narrow


def _to_float32_bits(values: Array) -> Array:
    single = values.astype("<f4", copy=False)
    bits = single.view("<u4")
    if values.itemsize > 4:
        # Rounding to odd here keeps the next rounding from treating a near tie as a tie.
        inexact = single != values
        bits -= np.abs(single) > np.abs(values)
        bits |= inexact
    return bits


def largest_magnitude(bits: Array, dtype: DType) -> int:
    """The bits, less the sign, of the largest value; NaN is above infinity. Allocates nothing."""
    largest_positive = int(np.maximum.reduce(bits.view(dtype.signed_bits), None))
    return max(largest_positive, int(np.maximum.reduce(bits, None)) - dtype.sign)


def cast(bits: Array, source: DType, target: DType, magnitude: int, out: Array) -> None:
    """`bits` is flat, and `magnitude` is its `largest_magnitude`."""
    if (source, target) == (DType.BF16, DType.F16) and magnitude <= _LARGEST_BF16_IN_FP16:
        _bf16_to_fp16(bits, out)
    else:
        out[...] = from_float(to_float(bits, source), target)


@cache
def _bf16_to_fp16_table() -> Array:
    return from_float(to_float(np.arange(2**16, dtype="<u2"), DType.BF16), DType.F16)


def _bf16_to_fp16(bits: Array, out: Array) -> None:
    """In fp16's normal range the cast is exact, and only moves bits. The few tiny values use a table."""
    unsigned = bits & 0x7FFF
    tiny = (unsigned < _EXPONENT_GAP + (1 << 7)).nonzero()[0]
    rounded = _bf16_to_fp16_table().take(bits.take(tiny))
    np.bitwise_xor(bits, unsigned, out=out)
    unsigned -= _EXPONENT_GAP
    unsigned *= 8  # Five times as fast as numpy's shift.
    out |= unsigned
    out[tiny] = rounded
