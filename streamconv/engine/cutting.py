"""How many rows of a tensor are made at once. Converting and verifying both decide that here.

A band of rows must fit a lane's block. But a source that lies the other way round is first dealt out into
one piece for each band (see spill.py), and those pieces must fit the block too. So a band can be too
narrow as well as too wide.

Each matrix has one list of possible bands, whatever the budget, and each band has a least block. A larger
block therefore allows every band that a smaller one does, and no budget above the least can fail.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from streamconv.basics.arrays import ALIGNMENT, round_up
from streamconv.basics.sizes import KIB
from streamconv.engine.kernels import WIDEST_TILE, transposing_pitch

# A block holds up to three arrays, each of which takes whole disk blocks. They may start inside the first.
_BLOCK_MARGIN = 3 * ALIGNMENT
# One read or write costs about as much processor time as copying this many bytes.
_REQUEST_COST = 256 * KIB


class Crossing(NamedTuple):
    """A source whose columns are the rows that we cut into bands."""

    itemsize: int
    matrices: int = 1  # Layers that lie side by side in it.


@dataclass(frozen=True)
class Matrix:
    """What cutting needs to know of a tensor."""

    rows: int
    columns: int
    value_bytes: int  # What each value of a band takes in the block.
    least_band: int  # Every band is a multiple of this.
    crossings: tuple[Crossing, ...]

    def is_spilled(self, crossing: Crossing, band: int) -> bool:
        return band < self.rows or crossing.matrices > 1

    def pieces(self, crossing: Crossing, band: int) -> int:
        """How many pieces a row of the source is dealt into."""
        return crossing.matrices * -(-self.rows // band)

    def rows_at_once(self, crossing: Crossing, band: int, block_bytes: int) -> int:
        """How many rows of the source are dealt out together."""
        pitch = band * crossing.itemsize
        fitting = block_bytes // self.pieces(crossing, band) // ALIGNMENT * ALIGNMENT // pitch
        return self.columns if fitting >= self.columns else fitting - fitting % _rows_in_whole_blocks(pitch)


def whole_heads(*interleaved_heads: int | None) -> int:
    """Rows that change places between these layouts must be in one band, a multiple of this many rows."""
    return math.lcm(*filter(None, interleaved_heads)) if len(set(interleaved_heads)) > 1 else 1


def least_block(matrix: Matrix) -> int:
    return min(_possible_bands(matrix).values())


@lru_cache(maxsize=64)
def best_band(matrix: Matrix, block_bytes: int) -> int:
    """`block_bytes` must be `least_block` or more."""
    fitting = [band for band, needed in _possible_bands(matrix).items() if needed <= block_bytes]
    return min(fitting, key=lambda band: _cost(matrix, band, block_bytes))


@lru_cache(maxsize=64)
def _possible_bands(matrix: Matrix) -> dict[int, int]:
    """Each with the block that it needs. They are the whole matrix, and sixteen sizes in every doubling."""
    sizes = {
        matrix.least_band * odd * 2**power
        for odd in range(1, 32, 2)
        for power in range(matrix.rows.bit_length() + 1)
    }
    bands = [matrix.rows, *sorted(size for size in sizes if size < 2 * matrix.rows)]
    return {band: _block_needed(matrix, band) for band in bands}


def _block_needed(matrix: Matrix, band: int) -> int:
    needed = round_up(min(band, matrix.rows) * matrix.columns * matrix.value_bytes) + _BLOCK_MARGIN
    for crossing in matrix.crossings:
        if matrix.is_spilled(crossing, band):
            pitch = band * crossing.itemsize
            least_piece = round_up(min(_rows_in_whole_blocks(pitch), matrix.columns) * pitch)
            needed = max(needed, matrix.pieces(crossing, band) * least_piece)
    return needed


def _rows_in_whole_blocks(pitch: int) -> int:
    """The fewest rows of `pitch` bytes that end on a disk block, as a direct write must."""
    return ALIGNMENT // math.gcd(pitch, ALIGNMENT)


def _cost(matrix: Matrix, band: int, block_bytes: int) -> int:
    """The work that depends on the band, as a number of bytes copied."""
    requests, copied = -(-matrix.rows // band), 0
    band_bytes = band * matrix.columns * 2  # In 16 bits. If that fills whole disk blocks, wider types do too.
    if band < matrix.rows and band_bytes % ALIGNMENT:
        requests *= 3  # Bands end inside disk blocks, and each end takes a write of its own.
        copied += matrix.rows * matrix.columns * matrix.value_bytes
    for crossing in matrix.crossings:
        if matrix.is_spilled(crossing, band):
            pieces = matrix.pieces(crossing, band)
            requests += pieces * -(-matrix.columns // matrix.rows_at_once(crossing, band, block_bytes))
            # The last band takes as much room as the others, so one that divides the rows evenly is best.
            spill_bytes = pieces * band * crossing.itemsize * matrix.columns
            itemsize = min(crossing.itemsize, matrix.value_bytes)
            transposes_directly = band <= WIDEST_TILE and band == transposing_pitch(band, itemsize)
            copied += spill_bytes + (0 if transposes_directly else spill_bytes // 2)
    return requests * _REQUEST_COST + copied
