"""Hold stored tensors against what a plan says they should be, by the checksums of their rows."""

from __future__ import annotations

import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamconv.arrays import Array, allocate, split
from streamconv.checking.checksums import TILE_VALUES, RowChecksums, checksum_bytes, draw_multipliers, tiles
from streamconv.checking.differences import mismatch
from streamconv.checking.reference import expected_bits, stored_rows, with_heads_along_rows, with_one_nan
from streamconv.engine.lanes import Buffers, Needs, size_lanes
from streamconv.engine.schedule import band_for, least_block, whole_heads
from streamconv.engine.spill import WRITES_AT_ONCE, Room, Spill, Stores, plan_spill
from streamconv.errors import MismatchError
from streamconv.memory import Budget
from streamconv.plan import Tensor, files_of, source_order
from streamconv.sizes import MIB
from streamconv.storage.temporary import MemoryFile, TemporaryFile
from streamconv.views import View, Weight
from streamconv.workers import Workers, raise_if_stopping

_TASK_BYTES = 32 * MIB
_MOST_JOINED_ROWS = 2**17  # Their checksums take 6 MiB.


class Pair(NamedTuple):
    tensor: Tensor
    found: Weight


class Difference(NamedTuple):
    pair: Pair
    row: int

    def error(self) -> MismatchError:
        return mismatch(self.pair.tensor, self.pair.found, self.row)


@dataclass
class _Started:
    pairs: list[Pair]
    expected: RowChecksums
    found: list[RowChecksums]
    tasks: list[Future[None]]


def _base_layout(tensor: Tensor, block_bytes: int) -> tuple[int, Spill | None] | None:
    """How many of a diff's rows are done at once, and the spill for a base that lies the other way round."""
    diff, base = tensor.terms
    least = 1 if diff.transposed else whole_heads(diff.interleaved_head, base.interleaved_head)
    band = band_for(diff.view.rows, diff.view.columns * base.view.dtype.itemsize, least, block_bytes)
    if not band or base.transposed == diff.transposed or band == diff.view.rows:
        return (band, None) if band else None
    spill = plan_spill(base.view, base.view.columns, band, block_bytes, Room(), 0)
    return (band, spill) if spill else None


def _tile_values(tensor: Tensor) -> int:
    """Larger tiles are faster, but sums and wide types allocate twice as much for each value."""
    is_light = not tensor.is_sum and tensor.value_dtype.itemsize == tensor.entry.dtype.itemsize == 2
    return TILE_VALUES if is_light else TILE_VALUES // 2


def _form(tensor: Tensor) -> object:
    """Equal for tensors that are read and cast in the same way."""
    terms = [(term.shape, term.view.dtype, term.transposed, term.interleaved_head) for term in tensor.terms]
    return tensor.entry.dtype, tensor.is_sum, *terms


def _needs(pairs: Sequence[Pair]) -> Needs:
    diffs = list({_form(tensor): tensor for tensor, _ in pairs if len(tensor.terms) > 1}.values())
    factors = max((tensor.product.factor_bytes for tensor, _ in pairs if tensor.product), default=0)
    checksums = max(checksum_bytes(*found.shape, found.view.dtype.itemsize) for _, found in pairs)
    is_stacked = any(tensor.terms[0].view.step > tensor.terms[0].view.columns for tensor, _ in pairs)
    return Needs(
        strip=max(weight.view.least_buffer for tensor, found in pairs for weight in (*tensor.terms, found)),
        block=least_block(lambda size: all(_base_layout(tensor, size) for tensor in diffs)) if diffs else 0,
        tile=8 * TILE_VALUES,
        temporary=TILE_VALUES * (4 if all(tensor.keeps_bits for tensor, _ in pairs) else 24)
        + (2 * MIB if factors else 0),
        shared=2 * (factors + max(checksums, is_stacked * checksum_bytes(_MOST_JOINED_ROWS, 0, 2))),
    )


def differences(
    pairs: Sequence[Pair], budget: Budget, advance: Callable[[int], None]
) -> Generator[Difference, None, None]:
    """One for each tensor that differs, in the source's order. Close it if you stop early."""
    if not pairs:
        return
    files = [*files_of([pair.tensor for pair in pairs]), *(pair.found.view.file for pair in pairs)]
    lanes = size_lanes(budget, _needs([Pair(*with_heads_along_rows(*pair)) for pair in pairs]), files)
    with ExitStack() as temporary, Workers() as workers:
        comparer = _Comparer(workers, Buffers(lanes), lanes.count, temporary, budget)
        started: deque[_Started] = deque()
        for group in [*_side_by_side(pairs, lanes.strip_bytes), None]:
            if group:
                started.append(comparer.start(group))
            while len(started) > bool(group):  # One group is read while the last is finished.
                done = started.popleft()
                yield from comparer.finish(done)
                advance(sum(pair.tensor.entry.size for pair in done.pairs))


def _side_by_side(pairs: Sequence[Pair], strip_bytes: int) -> Iterator[list[Pair]]:
    """Layers stacked on axis 1 are read together."""
    group: list[Pair] = []
    for pair in sorted(pairs, key=lambda pair: source_order(pair.tensor)):
        lead = pair.tensor.terms[0]
        fits = (len(group) + 1) * lead.view.least_buffer <= strip_bytes
        fits &= (len(group) + 1) * lead.shape[0] * pair.tensor.entry.dtype.itemsize <= 2 * _MOST_JOINED_ROWS
        if group and not (fits and _lies_beside(group[-1].tensor, pair)):
            yield group
            group = []
        group.append(pair)
    yield group


def _lies_beside(previous: Tensor, pair: Pair) -> bool:
    """Whether the two are stored as one wider matrix, whose columns are the rows of both."""
    tensor, _ = with_heads_along_rows(*pair)
    if tensor.is_sum or not tensor.terms[0].transposed or _form(previous) != _form(tensor):
        return False
    return previous.terms[0].view.joined(tensor.terms[0].view) is not None


class _Comparer:
    def __init__(
        self, workers: Workers, buffers: Buffers, lanes: int, temporary: ExitStack, budget: Budget
    ) -> None:
        self._pool, self._buffers, self._temporary, self._budget = (
            workers.pool(lanes),
            buffers,
            temporary,
            budget,
        )
        self._piece_writers = workers.pool(WRITES_AT_ONCE)
        self._stores = Stores(MemoryFile(allocate(0)), None)
        self._spill_readers: list[Future[None]] = []

    def start(self, pairs: list[Pair], any_nan: bool = False) -> _Started:
        tensors, weights = zip(*(with_heads_along_rows(*pair) for pair in pairs), strict=True)
        tensor, lead = tensors[0], tensors[0].terms[0]
        (rows, columns), itemsize = lead.shape, tensor.entry.dtype.itemsize
        multipliers = draw_multipliers(columns)
        expected = RowChecksums(len(pairs) * rows, itemsize, multipliers, lead.transposed)
        view = lead.view.part(range(lead.view.rows), range(len(pairs) * lead.view.columns))
        tasks = self._start_expected(tensor, view, expected, any_nan)
        found = [RowChecksums(rows, itemsize, multipliers, weight.transposed) for weight in weights]
        for weight, checksums in zip(weights, found, strict=True):
            as_it_is = Tensor(tensor.entry, (weight,))
            tasks += self._start_expected(as_it_is, weight.view, checksums, any_nan)
        return _Started(pairs, expected, found, tasks)

    def finish(self, started: _Started, any_nan: bool = False) -> Iterator[Difference]:
        for task in started.tasks:
            task.result()
        for number, (pair, found) in enumerate(zip(started.pairs, started.found, strict=True)):
            count = found.sums.shape[-1]
            ours = started.expected.sums[
                :, :, number * count + stored_rows(count, pair.tensor.terms[0].interleaved_head)
            ]
            differs = (ours != found.sums[:, :, stored_rows(count, pair.found.interleaved_head)]).any(
                axis=(0, 1)
            )
            if differs.any() and (any_nan or pair.tensor.keeps_bits):
                yield Difference(pair, int(differs.argmax()))
            elif differs.any():
                yield from self.finish(self.start([pair], any_nan=True), any_nan=True)

    def _start_expected(
        self, tensor: Tensor, view: View, checksums: RowChecksums, any_nan: bool
    ) -> list[Future[None]]:
        lead, factors, spill = tensor.terms[0], None, None
        band = max(_TASK_BYTES // view.row_bytes, 1)
        if tensor.product:
            up, down = tensor.product.factors()
            up = up[_order_like(lead, tensor.product.up)]
            factors = (down.T, up.T) if lead.transposed else (up, down)
        if len(tensor.terms) > 1:
            band, spill = _base_layout(tensor, len(self._buffers.block)) or (0, None)
        if spill:
            self._scatter(spill)
        tasks = [
            self._pool.submit(self._add_band, tensor, view, rows, spill, factors, checksums, any_nan)
            for rows in split(view.rows, band)
        ]
        self._spill_readers += tasks if spill else []
        return tasks

    def _scatter(self, spill: Spill) -> None:
        while self._spill_readers:
            self._spill_readers.pop().result()
        if self._stores.file is None or self._stores.file.size < spill.end.file:
            self._temporary.close()
            self._budget.charge_files(tempfile.gettempdir(), spill.end.file)
            self._budget.require(0, "a temporary copy of one of the base's tensors")
            file = TemporaryFile(tempfile.gettempdir(), spill.end.file, self._budget.is_capped)
            self._stores = self._stores._replace(file=self._temporary.enter_context(closing(file)))
        for task in [
            self._pool.submit(spill.scatter, rows, self._stores, self._buffers, self._piece_writers)
            for rows in spill.row_bands()
        ]:
            task.result()

    def _read_base(self, tensor: Tensor, rows: range, spill: Spill | None) -> Array:
        """The base's values for these rows of the diff, laid out as the diff is but for the rotary order."""
        diff, base = tensor.terms
        view = base.view.part(rows) if base.transposed == diff.transposed else base.view
        if spill:
            view = spill.columns(0, rows, self._stores)
        values = self._buffers.block[: view.size].view(view.dtype.bits).reshape(view.rows, view.columns)
        view.read_into(values, self._buffers.strip)
        return values if base.transposed == diff.transposed else values.T

    def _add_band(
        self,
        tensor: Tensor,
        view: View,
        rows: range,
        spill: Spill | None,
        factors: tuple[Array, Array] | None,
        checksums: RowChecksums,
        any_nan: bool,
    ) -> None:
        base = self._read_base(tensor, rows, spill) if len(tensor.terms) > 1 else None
        order = None if base is None else _order_like(*tensor.terms)
        for first, strip in view.part(rows).strips(self._buffers.strip):
            raise_if_stopping()
            for down, across in tiles(strip.shape, _tile_values(tensor)):
                terms, top = [strip[down, across]], first + down.start
                in_tensor = slice(rows.start + top, rows.start + first + down.stop)
                if base is not None and order is not None:
                    if tensor.terms[0].transposed:
                        terms.append(base[top : first + down.stop][:, order[across]])
                    else:
                        terms.append(base[order[in_tensor] - rows.start, across])
                product = factors and factors[0][in_tensor] @ factors[1][:, across]
                bits = expected_bits(tensor, terms, product)
                bits = with_one_nan(bits, tensor.entry.dtype) if any_nan else bits
                checksums.add(bits, rows.start + top, across.start, self._buffers.tile)


def _order_like(lead: Weight, other: Weight) -> Array:
    """For each stored row of `lead`, the stored row of `other` that means the same."""
    order = np.empty(lead.shape[0], np.intp)
    order[stored_rows(len(order), lead.interleaved_head)] = stored_rows(len(order), other.interleaved_head)
    return order
