"""Where a piece of a converted tensor first differs from the source's values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from streamconv.checking.reference import decode, source_columns
from streamconv.errors import MismatchError
from streamconv.plan import Tensor
from streamconv.storage import Array

_VALUES_AT_ONCE = 2**19


class Difference(NamedTuple):
    row: int
    column: int
    expected: float
    found: float


def first_difference(tensor: Tensor, expected: Array, found: Array, top: int, left: int) -> Difference | None:
    """`expected` is laid out as in the source. `found` starts at (top, left) of the output."""
    head, dtype = tensor.reordered_head, tensor.entry.dtype
    if tensor.transposed:
        expected = expected.T
    if _same_bits(expected, found, head):
        return None
    for row, source_row in enumerate(source_columns(len(found), head)):
        wanted, got = (
            decode(np.ascontiguousarray(bits), dtype) for bits in (expected[source_row], found[row])
        )
        differs = expected[source_row] != found[row]
        if not tensor.keeps_bits:  # Arithmetic may change which NaN it is.
            differs &= ~(np.isnan(wanted) & np.isnan(got))
        if differs.any():
            column = int(differs.argmax())
            return Difference(top + row, left + column, float(wanted[column]), float(got[column]))
    return None


def _same_bits(expected: Array, found: Array, head: int | None) -> bool:
    sides = [(expected, found)]
    if head:
        halves = found.reshape(-1, 2, head // 2, found.shape[1])
        sides = [(expected[side::2].reshape(halves[:, side].shape), halves[:, side]) for side in (0, 1)]
    step = max(1, _VALUES_AT_ONCE // sides[0][1][0].size)
    return all(
        np.array_equal(ours[start : start + step], theirs[start : start + step])
        for ours, theirs in sides
        for start in range(0, len(ours), step)
    )


def mismatch(tensor: Tensor, difference: Difference) -> MismatchError:
    row, column, expected, found = difference
    position = (row, column) if len(tensor.entry.shape) == 2 else (column,)
    return MismatchError(
        f"{tensor.entry.name} differs at {list(position)}: it holds {found!r}, "
        f"where {tensor.source_name} gives {expected!r}",
        tensor.entry.name,
        position,
    )
