"""The float types. numpy has no bfloat16, so values travel as unsigned integers of their width."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np

from streamconv.basics.arrays import Array


class DType(Enum):
    BF16 = ("bfloat16", 2, 0x7F80)
    F16 = ("float16", 2, 0x7C00)
    F32 = ("float32", 4, 0x7F80_0000)
    F64 = ("float64", 8, 0x7FF0_0000_0000_0000)

    def __init__(self, label: str, itemsize: int, infinity: int) -> None:
        self.label = label  # As flax and torch spell it; the member's name is safetensors' spelling.
        self.itemsize = itemsize
        self.infinity = infinity  # Without its sign, a finite value's bits are below this.
        self.sign = 1 << (8 * itemsize - 1)
        self.bits: np.dtype[Any] = np.dtype(f"<u{itemsize}")
        self.signed_bits: np.dtype[Any] = np.dtype(f"<i{itemsize}")


BY_LABEL = {dtype.label: dtype for dtype in DType}


def to_float(bits: Array, dtype: DType) -> Array:
    """Exact: bf16 becomes float32, and the others are numpy's own types."""
    if dtype is DType.BF16:
        wide = bits.astype("<u4")
        wide <<= 16
        return wide.view("<f4")
    return bits.view(f"<f{dtype.itemsize}")
