"""How tensors are cut to fit the memory budget. Nothing here does I/O.

A block is a rectangle of a source matrix that is assembled in memory and then written. Threads fill
it in strips. A transpose has to scatter either its reads or its writes:

- From a disk, a block is a band of columns. The reads are short but come from the page cache, and
  each block is one long write that can bypass the cache.
- From a server, a block is a band of rows. Every byte is fetched once, in long ranges, and the short
  writes meet in the page cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from streamconv.engine.kernels import CHUNK, TILE_ROWS
from streamconv.memory import Budget
from streamconv.plan import Tensor
from streamconv.sizes import MIB
from streamconv.workers import allowed_cores

_CACHE_LINE_ELEMENTS = 32
# With 2-byte values this makes 8 KiB reads, and a strip that about fits the last-level cache.
_WIDEST_COLUMN_BAND = 4096
# Bands in multiples of this start on a disk block at the widths of real models.
_BAND_MULTIPLE = 128
# More threads than this would only queue for the disk.
_MOST_THREADS = 8
# Threads that read from a server mostly wait, so there are this many even on one core.
_LEAST_REMOTE_THREADS = 4
_REMOTE_STRIP = 16 * MIB
_LARGEST_BLOCK = 192 * MIB
# Below these sizes, system calls would take most of the time.
_LEAST_STRIP, _LEAST_BLOCK = 1 * MIB, 4 * MIB


@dataclass(frozen=True)
class Buffers:
    """Each thread has one strip, and there are two blocks: one being filled and one being written."""

    threads: int
    strip_bytes: int
    block_bytes: int
    row_bands: bool


def padded_width(width: int) -> int:
    """An odd number of cache lines. Rows a power of two apart evict each other, at six times the cost."""
    return (-(-width // _CACHE_LINE_ELEMENTS) | 1) * _CACHE_LINE_ELEMENTS


def _strip_itemsizes(tensor: Tensor) -> tuple[int, int, int]:
    """Bytes per value for the source, the base and the cast result; 0 for those that need no room."""
    source, target = tensor.source.dtype.itemsize, tensor.entry.dtype.itemsize
    return source, tensor.base.dtype.itemsize if tensor.base else 0, target if target != source else 0


def _strip_row_bytes(tensor: Tensor, width: int) -> int:
    return padded_width(width) * sum(_strip_itemsizes(tensor))


def _in_column_bands(tensor: Tensor, row_bands: bool) -> bool:
    return tensor.transposed and not row_bands


def _least_block(tensor: Tensor, row_bands: bool) -> int:
    by_columns = _in_column_bands(tensor, row_bands)
    values = tensor.source.rows * (tensor.reordered_head or 1) if by_columns else tensor.source.columns
    return values * tensor.entry.dtype.itemsize


def _temporary_bytes(tensor: Tensor) -> int:
    """What the kernels allocate while they work on one chunk."""
    if tensor.keeps_bits:
        return 0
    return CHUNK * (10 if tensor.base else 4) * max(_strip_itemsizes(tensor))


def size_buffers(tensors: Sequence[Tensor], budget: Budget, row_bands: bool, reserved: int) -> Buffers:
    least_strip = max(_LEAST_STRIP, *(_strip_row_bytes(tensor, tensor.source.columns) for tensor in tensors))
    least_block = max(_LEAST_BLOCK, *(_least_block(tensor, row_bands) for tensor in tensors))
    temporary = max(map(_temporary_bytes, tensors))
    spare = budget.spare(reserved + least_strip + temporary + 2 * least_block) - reserved

    # The threads share two fifths of the memory. More threads beat taller strips, up to a point.
    for_threads = min(spare * 2 // 5, spare - 2 * least_block)
    threads = min(max(allowed_cores(), _LEAST_REMOTE_THREADS if row_bands else 1), _MOST_THREADS)
    threads = max(1, min(threads, for_threads // (2 * least_strip + temporary)))
    tile_bytes = TILE_ROWS * max(_strip_row_bytes(tensor, _WIDEST_COLUMN_BAND) for tensor in tensors)
    strip = max(
        least_strip, min(for_threads // threads - temporary, _REMOTE_STRIP if row_bands else tile_bytes)
    )
    block = max(least_block, min((spare - threads * (strip + temporary)) // 2, _LARGEST_BLOCK))
    return Buffers(threads, strip, block, row_bands)


def split(whole: range, most: int, multiple: int = 1) -> list[range]:
    """Cut into the fewest near-equal parts of at most `most`, at multiples of `multiple` if it fits."""
    multiple = multiple if multiple <= most else 1
    units = -(-len(whole) // multiple)
    parts = -(-units // (most // multiple))
    step = -(-units // parts) * multiple
    return [whole[start : start + step] for start in range(0, len(whole), step)]


def cut_into_blocks(tensor: Tensor, buffers: Buffers) -> tuple[list[range], list[range]]:
    """Bands of rows and bands of columns; each pair of them is a block."""
    rows, columns = range(tensor.source.rows), range(tensor.source.columns)
    values = buffers.block_bytes // tensor.entry.dtype.itemsize
    if not _in_column_bands(tensor, buffers.row_bands):
        return split(rows, values // len(columns), _BAND_MULTIPLE), [columns]
    multiple = tensor.reordered_head or _BAND_MULTIPLE
    return [rows], split(columns, min(values // len(rows), max(_WIDEST_COLUMN_BAND, multiple)), multiple)


def cut_into_strips(tensor: Tensor, rows: range, columns: range, buffers: Buffers) -> list[range]:
    return split(rows, buffers.strip_bytes // _strip_row_bytes(tensor, len(columns)), _CACHE_LINE_ELEMENTS)
