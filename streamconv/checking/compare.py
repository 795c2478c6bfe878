"""Compare every element of a converted tensor with its source, within a memory budget.

One side is read in order, in bands, and the other is held against each band in tiles. The bands are
the output's, which can then be read past the page cache. Only a remote source gives the bands itself,
as it must be fetched in long ranges.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from streamconv.checking.differences import Difference, first_difference, mismatch
from streamconv.checking.reference import expected_bits
from streamconv.engine.blocks import padded_width
from streamconv.engine.inputs import Inputs
from streamconv.engine.pages import Scratch, allocate
from streamconv.engine.read_ahead import ReadAhead, Span, release
from streamconv.formats.matrix import Matrix
from streamconv.memory import Budget
from streamconv.plan import Tensor
from streamconv.sizes import MIB
from streamconv.storage import Array, File
from streamconv.workers import Workers, allowed_cores

_CAST_VALUES = 2**16
_TALLEST_BAND = 4096
_TALLEST_TILE = 512
_LEAST_TASK, _LARGEST_TASK, _LARGEST_BAND = 2 * MIB, 16 * MIB, 96 * MIB
_REMOTE_LOADERS = 4
_MOST_THREADS = 8


class Area(NamedTuple):
    """A rectangle of a source matrix."""

    rows: range
    columns: range


@dataclass(frozen=True)
class Pair:
    """A planned tensor and where the output holds it."""

    tensor: Tensor
    file: File
    output: Matrix

    def output_area(self, area: Area) -> Area:
        return Area(area.columns, area.rows) if self.tensor.transposed else area


@dataclass(frozen=True)
class _Band:
    pair: Pair
    area: Area
    is_first: bool
    is_last: bool


def _parts(whole: range, most: int, multiple: int = 1) -> list[range]:
    """Not the converter's own way to cut: were that to skip rows, so would this."""
    units = len(whole) // multiple
    count = -(-units // max(most // multiple, 1))
    return [whole[units * n // count * multiple : units * (n + 1) // count * multiple] for n in range(count)]


def _within(values: Array, whole: Area, part: Area) -> Array:
    top, left = part.rows.start - whole.rows.start, part.columns.start - whole.columns.start
    return values[top : top + len(part.rows), left : left + len(part.columns)]


def _task_itemsize(tensor: Tensor) -> int:
    """What a task may hold for each value: that of the source, the base and the output."""
    terms = [] if tensor.keeps_bits else filter(None, (tensor.source, tensor.base))
    return sum(term.dtype.itemsize for term in terms) + tensor.entry.dtype.itemsize


def _least_task(tensor: Tensor) -> int:
    """A tile is at least one row of the source, or one head of a band."""
    head = (tensor.reordered_head or 1) * min(tensor.source.rows, _TALLEST_BAND)
    return max(padded_width(tensor.source.columns), head) * _task_itemsize(tensor)


class Comparer:
    def __init__(
        self, workers: Workers, inputs: Inputs, tensors: Sequence[Tensor], budget: Budget, reserved: int
    ) -> None:
        self._workers, self._inputs = workers, inputs
        self._holds_source = inputs.is_remote
        least_task = max(_LEAST_TASK, *map(_least_task, tensors))
        least_band = max(least_task, *(self._line_bytes(tensor) * self._step(tensor) for tensor in tensors))
        temporary = 64 * _CAST_VALUES
        spare = budget.spare(reserved + 2 * (least_band + least_task + temporary)) - reserved

        for_threads = min(spare * 2 // 5, spare - 2 * least_band)
        fitting = max(2, for_threads // (least_task + temporary))
        # Only threads that load the source need memory. The output is read straight into its band.
        source_loaders = min(_REMOTE_LOADERS, (fitting + 1) // 2) if self._holds_source else 0
        comparers = min(allowed_cores(), _MOST_THREADS, fitting - source_loaders)
        working = comparers + source_loaders
        self._task_bytes = max(least_task, min(for_threads // working - temporary, _LARGEST_TASK))
        left = spare - working * (self._task_bytes + temporary)
        self._band_bytes = max(least_band, min(left // 2, _LARGEST_BAND))
        self._buffers = deque(allocate(self._band_bytes) for _ in range(2))
        self._scratch = Scratch(self._task_bytes)
        self._loaders, self._comparers = workers.pool(source_loaders or 1), workers.pool(comparers)

    def _in_columns(self, tensor: Tensor) -> bool:
        return tensor.transposed and not self._holds_source

    def _line_bytes(self, tensor: Tensor) -> int:
        rows, columns = tensor.source.rows, tensor.source.columns
        return (rows if self._in_columns(tensor) else padded_width(columns)) * tensor.entry.dtype.itemsize

    def _step(self, tensor: Tensor) -> int:
        return (tensor.reordered_head or 1) if self._in_columns(tensor) else 1

    def _bands(self, pair: Pair) -> list[_Band]:
        tensor = pair.tensor
        rows, columns = range(tensor.source.rows), range(tensor.source.columns)
        most = min(self._band_bytes // self._line_bytes(tensor), _TALLEST_BAND)
        if self._in_columns(tensor):
            areas = [Area(rows, part) for part in _parts(columns, most, self._step(tensor))]
        else:
            areas = [Area(part, columns) for part in _parts(rows, most)]
        return [_Band(pair, area, area == areas[0], area == areas[-1]) for area in areas]

    def _tiles(self, band: _Band) -> list[Area]:
        tensor, (rows, columns) = band.pair.tensor, band.area
        values = self._task_bytes // _task_itemsize(tensor)
        if tensor.transposed and self._holds_source:
            parts = _parts(columns, min(values // len(rows), _TALLEST_TILE), tensor.reordered_head or 1)
            return [Area(rows, part) for part in parts]
        most = min(values // padded_width(len(columns)), _TALLEST_TILE)
        return [Area(part, columns) for part in _parts(rows, most)]

    def _tiled_bytes(self, band: _Band) -> Span:
        """Bands of a transposed tensor all draw on the whole of the other side."""
        pair, tensor = band.pair, band.pair.tensor
        if tensor.transposed and not band.is_first:
            return []
        if self._holds_source:
            rows = range(pair.output.rows) if tensor.transposed else band.area.rows
            return [(pair.file, extent) for extent in pair.output.extents_of(rows)]
        return self._inputs.extents(tensor, band.area.rows)

    def compare(self, pairs: Sequence[Pair], advance: Callable[[int], None]) -> None:
        """Raises at the first tensor that differs. One band loads while the one before it is compared."""
        bands = [band for pair in pairs for band in self._bands(pair)]
        read_ahead = ReadAhead(self._workers, map(self._tiled_bytes, bands))
        started: deque[tuple[_Band, Span, list[Future[Difference | None]]]] = deque()
        differences: list[Difference] = []
        used: list[Span] = []

        def finish_oldest() -> None:
            band, span, tasks = started.popleft()
            tensor = band.pair.tensor
            differences.extend(filter(None, (task.result() for task in tasks)))
            if band.is_last and differences:
                raise mismatch(tensor, min(differences))
            used.append(span)
            while used and (band.is_last or not tensor.transposed):
                release(used.pop())
            advance(len(band.area.rows) * len(band.area.columns) * tensor.entry.dtype.itemsize)

        for band in bands:
            if len(started) == len(self._buffers):
                finish_oldest()
            self._buffers.rotate()
            held, loads = self._load(band, self._buffers[0])
            span = read_ahead.next_span()
            tasks = [self._comparers.submit(self._check, band, held, loads, t) for t in self._tiles(band)]
            started.append((band, span, tasks))
        while started:
            finish_oldest()

    def _load(self, band: _Band, buffer: Array) -> tuple[Array, list[Future[None]]]:
        pair, tensor, dtype = band.pair, band.pair.tensor, band.pair.tensor.entry.dtype
        rows, columns = band.area if self._holds_source else pair.output_area(band.area)
        width = padded_width(len(columns)) if self._holds_source else len(columns)
        content = buffer[: len(rows) * width * dtype.itemsize]
        held = content.view(dtype.bits).reshape(len(rows), width)
        if not self._holds_source:
            offset = pair.output.extents_of(rows)[0].offset
            return held, [self._loaders.submit(pair.file.read_uncached, offset, content)]
        loads = []
        for part in _parts(rows, self._task_bytes // (width * _task_itemsize(tensor))):
            out = held[part.start - rows.start : part.stop - rows.start]
            loads.append(self._loaders.submit(self._load_expected, tensor, Area(part, columns), out))
        return held, loads

    def _load_expected(self, tensor: Tensor, area: Area, out: Array) -> None:
        self._scratch.clear()
        self._read_expected(tensor, area, out)

    def _read_expected(self, tensor: Tensor, area: Area, out: Array) -> None:
        """`out` is contiguous, and its rows are padded so that they do not fight for the cache."""
        source, target = tensor.source, tensor.entry.dtype
        terms = []
        for file, matrix in self._inputs.matrices(tensor):
            term = out if tensor.keeps_bits else self._scratch.take(out.shape, matrix.dtype)
            matrix.read_into(file, area.rows.start, area.columns.start, term[:, : len(area.columns)])
            terms.append(term.reshape(-1))
        if tensor.keeps_bits:
            return
        for start in range(0, out.size, _CAST_VALUES):
            part = slice(start, start + _CAST_VALUES)
            base = (terms[1][part], tensor.base.dtype) if tensor.base else None
            out.reshape(-1)[part] = expected_bits(terms[0][part], source.dtype, base, target)

    def _check(self, band: _Band, held: Array, loads: list[Future[None]], tile: Area) -> Difference | None:
        self._scratch.clear()
        pair, dtype = band.pair, band.pair.tensor.entry.dtype
        place = pair.output_area(tile)
        if self._holds_source:
            expected = _within(held, band.area, tile)
            found = self._scratch.take((len(place.rows), len(place.columns)), dtype)
            pair.output.read_into(pair.file, place.rows.start, place.columns.start, found)
        else:
            found = _within(held, pair.output_area(band.area), place)
            padded = self._scratch.take((len(tile.rows), padded_width(len(tile.columns))), dtype)
            self._read_expected(pair.tensor, tile, padded)
            expected = padded[:, : len(tile.columns)]
        for load in loads:
            load.result()
        return first_difference(pair.tensor, expected, found, place.rows.start, place.columns.start)
