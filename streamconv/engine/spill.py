"""Reading a matrix a band of columns at a time, in long reads.

Reading a column band straight from the source would take a request for every row. So a first pass
reads bands of rows and deals out their pieces, after which each column band lies in one stretch:

    source                 memory                temporary file
    a1 b1 c1    ->    a1 a2 a3      |      b1 b2 b3 | c1 c2 c3
    a2 b2 c2
    a3 b3 c3

As many bands as the budget allows wait in memory. A piece is about block² / matrix bytes long. The
source is read once and in order, which also suits a server, and layers stacked on axis 1 are only one
more matrix whose bands go to different shards.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from streamconv.basics.arrays import ALIGNMENT, Array, round_up, split
from streamconv.engine.cutting import Crossing, Matrix
from streamconv.engine.lanes import Buffers
from streamconv.formats.views import Extent, View
from streamconv.storage.temporary import MemoryFile, TemporaryFile

# Pieces are short, and a disk reaches its speed on those only when it has several in hand.
WRITES_AT_ONCE = 4


class Room(NamedTuple):
    """Bytes of memory, and of the temporary file."""

    memory: int = 0
    file: int = 0


class Stores(NamedTuple):
    """The stretches of memory and of the temporary file in which one job's bands wait."""

    memory: MemoryFile
    file: TemporaryFile | None
    start: Room = Room()
    size: Room = Room()

    def overlaps(self, band: View) -> bool:
        offset, length = band.extents[0]
        return any(
            band.file is store and start < offset + length and offset < start + size
            for store, start, size in zip((self.memory, self.file), self.start, self.size, strict=True)
        )


@dataclass(frozen=True)
class Spill:
    view: View  # One matrix, or several side by side.
    width: int  # The columns of each.
    band: int  # The columns in a band. No band spans two matrices.
    rows_at_once: int
    start: Room  # Within its job's `Stores`, after the job's earlier spills.
    memory_bytes: int  # What all of the job's spills may take.

    @cached_property
    def _pitch(self) -> int:
        """The bytes from one row of a whole band to the next."""
        return self.band * self.view.dtype.itemsize

    @cached_property
    def _bands_each(self) -> int:
        return -(-self.width // self.band)

    @cached_property
    def _bands(self) -> int:
        return self.view.columns // self.width * self._bands_each

    @cached_property
    def _band_bytes(self) -> int:
        return round_up(self.view.rows * self._pitch)

    @cached_property
    def _bands_in_memory(self) -> int:
        return min((self.memory_bytes - self.start.memory) // self._band_bytes, self._bands)

    @cached_property
    def end(self) -> Room:
        held, size = self._bands_in_memory, self._band_bytes
        return Room(self.start.memory + held * size, self.start.file + (self._bands - held) * size)

    def _pitch_of(self, number: int) -> int:
        """A matrix's last band is narrower. It is padded only until its pieces are whole disk blocks."""
        if number % self._bands_each < self.width // self.band:
            return self._pitch
        unit = math.gcd(self._pitch, ALIGNMENT)
        return round_up(self.width % self.band * self.view.dtype.itemsize, unit)

    def _place(self, number: int, stores: Stores) -> tuple[MemoryFile | TemporaryFile, int]:
        if number < self._bands_in_memory:
            return stores.memory, stores.start.memory + self.start.memory + number * self._band_bytes
        assert stores.file is not None
        number -= self._bands_in_memory
        return stores.file, stores.start.file + self.start.file + number * self._band_bytes

    def row_bands(self) -> list[range]:
        return split(self.view.rows, self.rows_at_once)

    def scatter(self, rows: range, stores: Stores, buffers: Buffers, writers: Executor) -> None:
        """The first pass, for one of `row_bands`. `writers` is a pool of `WRITES_AT_ONCE` threads."""
        held, piece_bytes = self._bands_in_memory, round_up(len(rows) * self._pitch)
        # Pieces for the file are gathered in the block, to be written whole. The others go straight to
        # their places.
        memory = stores.memory.content[stores.start.memory :]
        in_memory = memory[self.start.memory : self.end.memory].reshape(held, self._band_bytes)
        pieces = buffers.block[: (self._bands - held) * piece_bytes].reshape(-1, piece_bytes)
        copies = [*self._copies(0, in_memory, rows), *self._copies(held, pieces, range(len(rows)))]
        for top, strip in self.view.part(rows).strips(buffers.strip):
            for columns, target in copies:
                place = target[top : top + len(strip)]
                place[...] = strip[:, columns].reshape(place.shape)

        def write_share(first: int) -> None:
            for number in range(held + first, self._bands, WRITES_AT_ONCE):
                (store, offset), pitch = self._place(number, stores), self._pitch_of(number)
                store.write(offset + rows.start * pitch, pieces[number - held, : round_up(len(rows) * pitch)])

        list(writers.map(write_share, range(min(len(pieces), WRITES_AT_ONCE))))

    def _copies(self, first: int, bands: Array, rows: range) -> Iterator[tuple[slice, Array]]:
        """How to fill these `rows` of `bands`, which holds the bytes of each band from number `first` on.

        Yields columns of the source, and their target indexed by row, band and column. Neighbouring bands
        share one copy where they can.
        """
        done = 0
        while done < len(bands):
            matrix, number = divmod(first + done, self._bands_each)
            whole_bands = min(len(bands) - done, self.width // self.band - number)
            count, width = (whole_bands, self.band) if whole_bands else (1, self.width % self.band)
            left, pitch = matrix * self.width + number * self.band, self._pitch_of(number)
            target = bands[done : done + count, rows.start * pitch : rows.stop * pitch]
            target = target.view(self.view.dtype.bits).reshape(count, len(rows), -1)
            yield slice(left, left + count * width), target[:, :, :width].swapaxes(0, 1)
            done += count

    def columns(self, matrix: int, columns: range, stores: Stores) -> View:
        """One band of one matrix, once every row has been scattered."""
        number, dtype = matrix * self._bands_each + columns.start // self.band, self.view.dtype
        (store, offset), step = self._place(number, stores), self._pitch_of(number) // dtype.itemsize
        return View(store, dtype, (Extent(offset, self._band_bytes),), self.view.rows, len(columns), step)


def plan_spill(
    view: View, matrix: Matrix, band: int, block_bytes: int, start: Room, memory_bytes: int
) -> Spill | None:
    """`view` lies the other way round from `matrix`. None if it can be read whole, with no spill."""
    crossing = crossing_of(view, matrix.rows)
    if not matrix.is_spilled(crossing, band):
        return None
    rows_at_once = matrix.rows_at_once(crossing, band, block_bytes)
    return Spill(view, matrix.rows, band, rows_at_once, start, memory_bytes)


def crossing_of(view: View, width: int) -> Crossing:
    return Crossing(view.dtype.itemsize, view.columns // width)


def side_by_side(views: list[View]) -> Iterator[View]:
    """The same values in as few views as hold them."""
    merged = views[0]
    for view in views[1:]:
        joined = merged.joined(view)
        if not joined:
            yield merged
        merged = joined or view
    yield merged
