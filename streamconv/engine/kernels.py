"""The work on one band of an output tensor: transpose, reorder, add, check and cast."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial, reduce

import numpy as np

from streamconv.basics.arrays import Array, split, split_evenly
from streamconv.basics.dtypes import DType, to_float
from streamconv.basics.errors import InputError
from streamconv.basics.sizes import KIB, MIB
from streamconv.engine.casts import cast, from_float, largest_magnitude
from streamconv.engine.plan import Tensor

CACHE_LINE = 64
# A tile is small enough to stay in the cache, and large enough to outweigh a call of numpy, which also hands
# Python's lock to another thread.
_TILE_BYTES = 512 * KIB
# A transpose reads one value from each row in turn, so the fastest cache must hold a line of every row.
_MOST_TILE_ROWS = 512
WIDEST_TILE = 1024
_PRODUCT_ROWS = 128
MATRIX_LIBRARY_BYTES = 2 * MIB

FactorValues = tuple[Array, Array]
CheckAndCast = Callable[
    [Array], Array
]  # From flat bits to those that are written, valid until the next call.


class UnfitValuesError(InputError):
    """The weights themselves are at fault, so the same command would fail again."""


def form_of(tensor: Tensor) -> object:
    """Equal for tensors that are read, cast and laid out in the same way."""
    terms = [(term.shape, term.view.dtype, term.transposed, term.interleaved_head) for term in tensor.terms]
    return tensor.entry.dtype, tensor.transposed, tensor.interleaved_head, tensor.is_sum, *terms


def factor_bytes(tensors: Iterable[Tensor]) -> int:
    """One product's factors are loaded while the last one's are still in use, as float64."""
    products = [tensor.product for tensor in tensors if tensor.product]
    in_use = (8 * each.down.shape[0] * (each.up.shape[0] + each.down.shape[1]) for each in products)
    return max((each.factor_bytes for each in products), default=0) + max(in_use, default=0)


def tile_bytes(tensor: Tensor) -> int:
    """A tensor that is cast needs a second tile, for the cast's result."""
    return _TILE_BYTES if tensor.keeps_bits else 2 * _TILE_BYTES


def temporary_bytes(tensor: Tensor) -> int:
    """What the kernels allocate while they work on one tile."""
    widest = max(tensor.entry.dtype.itemsize, *(term.view.dtype.itemsize for term in tensor.terms))
    if tensor.is_sum:
        return _TILE_BYTES // 4 * (16 + 4 * widest) + (MATRIX_LIBRARY_BYTES if tensor.product else 0)
    if tensor.keeps_bits:
        return _TILE_BYTES // 4  # For `reorder_columns`.
    return _TILE_BYTES // widest * (8 + widest)


def transposing_pitch(columns: int, itemsize: int) -> int:
    """The values from one row to the next, so that rows are an odd number of cache lines apart.

    Rows that are an even number apart compete for the same places in the cache, and evict each other.
    """
    per_line = CACHE_LINE // itemsize
    return (-(-columns // per_line) | 1) * per_line


def converted_parts(
    strip: Array, transposes: bool, convert: CheckAndCast | None, out_itemsize: int, tile: Array
) -> Iterator[tuple[int, int, Array]]:
    """Parts of `strip` that have just been converted, and so are in the cache, with their top and left."""
    most_values = len(tile) // max(strip.itemsize, out_itemsize)
    for columns in split_evenly(
        strip.shape[1], min(WIDEST_TILE, most_values // 2) if transposes else most_values
    ):
        width = len(columns)
        pitch = transposing_pitch(width, out_itemsize) if transposes else width
        for rows in split_evenly(len(strip), most_values // pitch):
            part = strip[rows.start : rows.stop, columns.start : columns.stop]
            if pitch != width or not part.flags.c_contiguous:
                part = _padded(part, pitch, tile)
            if convert:
                part = convert(part.reshape(-1)).reshape(-1, pitch)
            yield rows.start, columns.start, part[:, :width]


def transpose(part: Array, out: Array, out_rows: slice | Array, left: int) -> None:
    """Copy `part.T` to these rows of `out`, from column `left` on."""
    for rows in split_evenly(len(part), _MOST_TILE_ROWS):
        out[out_rows, left + rows.start : left + rows.stop] = part[rows.start : rows.stop].T


def _padded(part: Array, pitch: int, buffer: Array) -> Array:
    rows, width = part.shape
    padded = buffer.view(part.dtype)[: rows * pitch].reshape(rows, pitch)
    padded[:, :width] = part
    padded[:, width:] = 0
    return padded


def rotary_places(count: int, source_head: int | None, target_head: int | None) -> Array:
    """Where each of `count` rows goes, from one layout to another. None stands for transformers' layout."""

    def stored_order(head: int | None) -> Array:
        """transformers' number for each stored row."""
        rows = np.arange(count)
        return rows.reshape(-1, 2, head // 2).swapaxes(1, 2).reshape(-1) if head else rows

    return stored_order(target_head).argsort()[stored_order(source_head)]


def reorder_columns(values: Array, places: Array, tile: Array) -> None:
    """In place, move each group of `len(places)` columns to those places within the group."""
    groups, sources = values.reshape(-1, len(places)), places.argsort()
    for part in split(len(groups), max(len(tile) // 8 // groups[0].nbytes, 1)):
        groups[part.start : part.stop] = groups[part.start : part.stop].take(sources, axis=1)


def add_terms(
    tensor: Tensor,
    terms: list[Array],
    factors: FactorValues | None,
    out: Array,
    convert: CheckAndCast,
    tile: Array,
) -> None:
    """`out` may be the first of `terms`. The product of `factors` has their shape."""
    chunk = len(tile) // max(out.itemsize, 4)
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
            out[area] = convert(bits.reshape(-1)).reshape(bits.shape)


def _rounded_sum(tensor: Tensor, addends: list[Array]) -> Array:
    dtype = tensor.value_dtype
    add = partial(np.add, dtype=np.result_type(*addends, np.float32), order="C")
    result = from_float(reduce(add, addends), dtype)
    if largest_magnitude(result, dtype) >= dtype.infinity:
        lost = reduce(np.logical_and, map(np.isfinite, addends), np.isinf(to_float(result, dtype)))
        if lost.any():
            raise UnfitValuesError(
                f"{tensor.label} would become infinite in {dtype.label} when it is added to its base. "
                "Check that --base is the model that this was trained from"
            )
    return result


def check_and_cast(tensor: Tensor, allow_nonfinite: bool, spare: Array, bits: Array) -> Array:
    """A `CheckAndCast`, once it is given its first three arguments."""
    source, target = tensor.value_dtype, tensor.entry.dtype
    magnitude = largest_magnitude(bits, source)
    if magnitude >= source.infinity and not allow_nonfinite:
        raise UnfitValuesError(
            f"{tensor.label} holds {'NaN' if magnitude > source.infinity else 'infinite'} values, so "
            "the training run probably diverged. Use an earlier checkpoint, or pass --allow-nonfinite"
        )
    if target is source:
        return bits
    if magnitude > _largest_that_fits(source, target):
        _refuse_overflow(tensor, to_float(bits, source), target)
    out = spare.view(target.bits)[: len(bits)]
    cast(bits, source, target, magnitude, out)
    return out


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
            "Pass --dtype keep to leave the values in their own type"
        )
