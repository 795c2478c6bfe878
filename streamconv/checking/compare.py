"""Compare every element of a converted tensor with its source, within a memory budget.

The converter turns the source into the output; this goes the other way. It holds a band of the
source's rows, read in order, and holds the output against it a tile at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from streamconv.checking.reference import decode, expected_bits, source_columns
from streamconv.engine.inputs import Inputs
from streamconv.engine.pages import allocate
from streamconv.engine.read_ahead import ReadAhead, release
from streamconv.errors import MismatchError
from streamconv.formats.matrix import Matrix
from streamconv.memory import Budget
from streamconv.plan import Tensor
from streamconv.sizes import MIB
from streamconv.storage import Array, File
from streamconv.workers import Workers, allowed_cores

_CAST_VALUES = 2**16
_TILE_ROWS = 512
_TALLEST_BAND = 4096
_ROW_PADDING = 32  # Keeps a tile's rows from being a power of two apart, where they fight for the cache.
_LEAST_TASK, _LARGEST_TASK = 2 * MIB, 16 * MIB
_MOST_THREADS = 8


class _Difference(NamedTuple):
    row: int
    column: int
    expected: float
    found: float


def _parts(whole: range, most: int) -> list[range]:
    return [whole[start : start + most] for start in range(0, len(whole), most)]


class Comparer:
    def __init__(
        self, workers: Workers, inputs: Inputs, tensors: Sequence[Tensor], budget: Budget, reserved: int
    ) -> None:
        self._workers, self._inputs = workers, inputs
        # A task holds its rows of both files and a flag for each value: at most 24 bytes a value.
        widest = max(max(tensor.source.columns, (tensor.reordered_head or 1) * 64) for tensor in tensors)
        least_task, temporary = max(_LEAST_TASK, 24 * widest), 64 * _CAST_VALUES
        spare = budget.spare(reserved + 2 * least_task + temporary) - reserved
        wanted = min(max(allowed_cores(), 4 if inputs.is_remote else 1), _MOST_THREADS)
        threads = max(1, min(wanted, spare // 2 // (least_task + temporary)))
        self._task_bytes = max(least_task, min(spare // 2 // threads - temporary, _LARGEST_TASK))
        self._band = allocate(min(spare - threads * (self._task_bytes + temporary), 192 * MIB))
        self._pool = workers.pool(threads)

    def _bands(self, tensor: Tensor) -> list[range]:
        fitting = self._band.size // (tensor.source.columns * tensor.entry.dtype.itemsize)
        bands = -(-tensor.source.rows // min(fitting, _TALLEST_BAND if tensor.transposed else fitting))
        return _parts(range(tensor.source.rows), -(-tensor.source.rows // bands))

    def compare(self, pairs: Sequence[tuple[Tensor, File, Matrix]], advance: Callable[[int], None]) -> None:
        """Each pair is a planned tensor and where the output holds it. Raises at the first that differs."""
        spans = (
            [*self._inputs.extents(tensor, range(tensor.source.rows)), (file, output.extents[0])]
            for tensor, file, output in pairs
        )
        read_ahead = ReadAhead(self._workers, spans)
        for tensor, file, output in pairs:
            span = read_ahead.next_span()
            differences = []
            for rows in self._bands(tensor):
                differences += self._compare_band(tensor, file, output, rows)
                advance(len(rows) * tensor.source.columns * tensor.entry.dtype.itemsize)
            if differences:
                raise _mismatch(tensor, min(differences))
            release(span)

    def _compare_band(self, tensor: Tensor, file: File, output: Matrix, rows: range) -> list[_Difference]:
        dtype, columns = tensor.entry.dtype, tensor.source.columns
        band = self._band[: len(rows) * columns * dtype.itemsize].view(dtype.bits).reshape(len(rows), columns)
        itemsizes = sum(matrix.dtype.itemsize for _, matrix in self._inputs.matrices(tensor))
        parts = _parts(rows, self._task_bytes // (columns * max(itemsizes, dtype.itemsize + 1)))
        views = [band[part.start - rows.start : part.stop - rows.start] for part in parts]
        list(self._pool.map(partial(self._load_expected, tensor), parts, views))
        if not tensor.transposed:
            found = self._pool.map(partial(_compare_rows, tensor, file, output), parts, views)
        else:
            head = tensor.reordered_head or 1
            fitting = self._task_bytes // ((len(rows) + _ROW_PADDING) * (dtype.itemsize + 1))
            tiles = _parts(range(columns), max(min(fitting, _TILE_ROWS) // head, 1) * head)
            found = self._pool.map(partial(_compare_tile, tensor, file, output, band, rows), tiles)
        return [difference for difference in found if difference]

    def _load_expected(self, tensor: Tensor, rows: range, out: Array) -> None:
        source, target = tensor.source, tensor.entry.dtype
        if not tensor.base and source.dtype is target:
            source.read_into(self._inputs.source, rows.start, 0, out)
            return
        terms = [matrix.read(file, rows).reshape(-1) for file, matrix in self._inputs.matrices(tensor)]
        for start in range(0, out.size, _CAST_VALUES):
            part = slice(start, start + _CAST_VALUES)
            base = (terms[1][part], tensor.base.dtype) if tensor.base else None
            out.reshape(-1)[part] = expected_bits(terms[0][part], source.dtype, base, target)


def _compare_rows(
    tensor: Tensor, file: File, output: Matrix, rows: range, expected: Array
) -> _Difference | None:
    found = output.read(file, rows)
    return (
        None if np.array_equal(expected, found) else _first_difference(tensor, expected, found, rows.start, 0)
    )


def _compare_tile(
    tensor: Tensor, file: File, output: Matrix, band: Array, rows: range, columns: range
) -> _Difference | None:
    found = np.empty((len(columns), len(rows) + _ROW_PADDING), output.dtype.bits)[:, : len(rows)]
    output.read_into(file, columns.start, rows.start, found)
    expected = band[:, columns.start : columns.stop]
    head = tensor.reordered_head
    if head:
        pairs, halves = (
            expected.reshape(len(rows), -1, head // 2, 2),
            found.T.reshape(len(rows), -1, 2, head // 2),
        )
        same = all(np.array_equal(pairs[..., side], halves[:, :, side]) for side in (0, 1))
    else:
        same = np.array_equal(expected, found.T)
    if same:
        return None
    for row, column in enumerate(source_columns(len(columns), head)):
        difference = _first_difference(
            tensor, expected[None, :, column], found[None, row], columns[row], rows.start
        )
        if difference:
            return difference
    return None


def _first_difference(
    tensor: Tensor, expected: Array, found: Array, top: int, left: int
) -> _Difference | None:
    dtype = tensor.entry.dtype
    for row in range(len(found)):
        wanted, got = (decode(np.ascontiguousarray(bits[row]), dtype) for bits in (expected, found))
        differs = expected[row] != found[row]
        if tensor.base or dtype is not tensor.source.dtype:  # Arithmetic may change which NaN it is.
            differs &= ~(np.isnan(wanted) & np.isnan(got))
        if differs.any():
            column = int(differs.argmax())
            return _Difference(top + row, left + column, float(wanted[column]), float(got[column]))
    return None


def _mismatch(tensor: Tensor, difference: _Difference) -> MismatchError:
    row, column, expected, found = difference
    position = (row, column) if len(tensor.entry.shape) == 2 else (column,)
    return MismatchError(
        f"{tensor.entry.name} differs at {list(position)}: it holds {found!r}, "
        f"where {tensor.source_name} gives {expected!r}",
        tensor.entry.name,
        position,
    )
