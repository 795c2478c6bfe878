"""Whether two stored arrays hold the same tensor, as when a folder has its model in two formats."""

from __future__ import annotations

import re

import numpy as np

from streamconv.basics.arrays import Array, split
from streamconv.basics.dtypes import BY_LABEL, DType, to_float
from streamconv.basics.errors import InputError, NotFoundError
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import KIB
from streamconv.formats.tensor_file import read_tensors
from streamconv.formats.views import StoredArray
from streamconv.sources.source import Arrays
from streamconv.storage import Folder

_VALUES_AT_ONCE = 64 * KIB
# The most that rounding to a type changes a value: as a share of it, and outright where it is near zero.
_ROUNDING = {
    DType.BF16: (2.0**-8, 2.0**-126),
    DType.F16: (2.0**-11, 2.0**-25),
    DType.F32: (2.0**-24, 2.0**-126),
    DType.F64: (0.0, 0.0),
}


def refuse_other_weights(
    arrays: Arrays, folder: Folder, name: str, both: str, in_full: bool, budget: Budget
) -> None:
    """Raises if the file `name` holds other values than `arrays`. `both` names the two for the message."""
    try:
        others = read_tensors(folder.open(name), name, budget)
    except (InputError, NotFoundError):  # A Git LFS pointer, for example, holds no model.
        return
    ours = {key.removeprefix("model."): array for key, array in arrays.items()}
    for key, other in others.items():
        own = ours.get(key.removeprefix("model."))
        # Of two tied weights, either may have been left out, but no layer's may.
        is_missing = own is None and in_full and re.search(r"\d.*\.weight$", key)
        if is_missing or (own and key.endswith((".weight", ".bias")) and differ(own, other, in_full)):
            raise InputError(
                f"{folder.name} holds two different sets of weights, {both}: they differ in {key[:200]}. One "
                "is probably left from an earlier save, and nothing says which. Move the other one out of "
                "the folder, or name its files with --ignore-file"
            )


def differ(one: StoredArray, other: StoredArray, in_full: bool) -> bool:
    """True is certain. Unless `in_full`, only the first and last rows of a large matrix are compared.

    The same values in another floating-point type do not count as different.
    """
    if one.shape != other.shape:
        return True
    if not all(array.is_matrix or array.is_vector for array in (one, other)):
        return False
    if one.column_major and other.column_major:
        one, other = one.transposed(), other.transposed()
    rows, columns = (1, *one.shape)[-2:]
    bands = split(rows, max(_VALUES_AT_ONCE // columns, 1))
    if not in_full and len(bands) > 2:
        bands = [bands[0], bands[-1]]
    dtypes = BY_LABEL[one.dtype], BY_LABEL[other.dtype]
    return not all(_agree(one.read_rows(band), other.read_rows(band), *dtypes) for band in bands)


def _agree(bits: Array, other_bits: Array, dtype: DType, other_dtype: DType) -> bool:
    if dtype is other_dtype:
        return np.array_equal(bits, other_bits)
    share, outright = np.add(_ROUNDING[dtype], _ROUNDING[other_dtype])
    with np.errstate(all="ignore"):
        values = to_float(bits, dtype).astype(np.float64)
        other_values = to_float(other_bits, other_dtype).astype(np.float64)
        return np.allclose(values, other_values, share, outright, equal_nan=True)
