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

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

from streamconv.arrays import round_up, split
from streamconv.engine.cutting import Crossing, Matrix
from streamconv.engine.lanes import Buffers
from streamconv.storage.temporary import MemoryFile, TemporaryFile
from streamconv.views import Extent, View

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

    @property
    def _pitch(self) -> int:
        """The bytes from one row of a band to the next."""
        return self.band * self.view.dtype.itemsize

    @property
    def _bands_each(self) -> int:
        return -(-self.width // self.band)

    @property
    def _bands(self) -> int:
        return self.view.columns // self.width * self._bands_each

    @property
    def _band_bytes(self) -> int:
        return round_up(self.view.rows * self._pitch)

    @property
    def _bands_in_memory(self) -> int:
        return min((self.memory_bytes - self.start.memory) // self._band_bytes, self._bands)

    @property
    def end(self) -> Room:
        held, size = self._bands_in_memory, self._band_bytes
        return Room(self.start.memory + held * size, self.start.file + (self._bands - held) * size)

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
        view, band, pitch, each = self.view, self.band, self._pitch, self._bands_each
        held, piece = self._bands_in_memory, round_up(len(rows) * pitch)
        # Pieces for the file are gathered in the block, to be written whole. The others go straight to
        # their places.
        memory = stores.memory.content[stores.start.memory :]
        in_memory = memory[self.start.memory : self.end.memory].reshape(held, self._band_bytes)
        pieces = buffers.block[: (self._bands - held) * piece].reshape(self._bands - held, piece)
        targets = [
            (0, in_memory[:, rows.start * pitch : rows.stop * pitch]),
            (held, pieces[:, : len(rows) * pitch]),
        ]
        for top, strip in view.part(rows).strips(buffers.strip):
            for first, target in targets:
                cells = target.view(view.dtype.bits).reshape(len(target), len(rows), band)
                cells = cells[:, top : top + len(strip)].swapaxes(0, 1)
                for number, count, width in _runs(first, first + len(target), each, self.width, band):
                    left = number // each * self.width + number % each * band
                    source = strip[:, left : left + count * width].reshape(len(strip), count, width)
                    cells[:, number - first : number - first + count, :width] = source

        def write_share(first: int) -> None:
            for number in range(first, len(pieces), WRITES_AT_ONCE):
                store, offset = self._place(held + number, stores)
                store.write(offset + rows.start * pitch, pieces[number])

        list(writers.map(write_share, range(min(len(pieces), WRITES_AT_ONCE))))

    def columns(self, matrix: int, columns: range, stores: Stores) -> View:
        """One band of one matrix, once every row has been scattered."""
        store, offset = self._place(matrix * self._bands_each + columns.start // self.band, stores)
        extents = (Extent(offset, self._band_bytes),)
        return View(store, self.view.dtype, extents, self.view.rows, len(columns), self.band)


def _runs(first: int, end: int, each: int, width: int, band: int) -> Iterator[tuple[int, int, int]]:
    """Neighbouring bands that one copy can serve: the first one's number, their count and their width."""
    while first < end:
        count = min(end - first, width // band - first % each)
        yield (first, count, band) if count else (first, 1, width % band)
        first += count or 1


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
    run = views[0]
    for view in views[1:]:
        joined = run.joined(view)
        if not joined:
            yield run
        run = joined or view
    yield run
