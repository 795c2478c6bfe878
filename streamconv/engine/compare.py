"""Compare stored tensors with what a plan says they should be, by the checksums of their rows.

Each side of a tensor that matches is read once, in its own order.
The exception is a diff whose base lies the other way round:
the two must be added value by value, so the base is first dealt out into bands by the engine's spill.py.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamconv.basics.arrays import READ_MARGIN, Array, allocate, split
from streamconv.basics.errors import MismatchError
from streamconv.basics.memory import BYTES_PER_FURTHER_TENSOR, Budget
from streamconv.basics.sizes import MIB
from streamconv.basics.workers import Workers, raise_if_stopping
from streamconv.engine.checksums import TILE_BYTES, RowChecksums, checksum_bytes, draw_multipliers, tiles
from streamconv.engine.cutting import Matrix, best_band, least_block, whole_heads
from streamconv.engine.damage import refuse_damaged
from streamconv.engine.differences import mismatch
from streamconv.engine.kernels import MATRIX_LIBRARY_BYTES, factor_bytes, form_of
from streamconv.engine.lanes import LARGEST_BLOCK, Buffers, Lanes, Needs, least_memory, size_lanes
from streamconv.engine.plan import Tensor, files_of, source_order
from streamconv.engine.reference import expected_bits, stored_rows, with_heads_along_rows, with_one_nan
from streamconv.engine.spill import WRITES_AT_ONCE, Room, Spill, Stores, crossing_of, plan_spill
from streamconv.formats.views import View, Weight
from streamconv.storage.connections import CONNECTION_MEMORY, MOST_RANGES
from streamconv.storage.temporary import MemoryFile, TemporaryFile

_STRIPS_PER_TASK = 4
_MOST_JOINED_ROWS = 2**17  # Their checksums take 4 MiB.
_MARGIN = 1 * MIB  # No two commands hold quite the same when they plan their lanes.


class Pair(NamedTuple):
    tensor: Tensor
    found: Weight

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        return self.tensor, Tensor(self.tensor.entry, (self.found,))


class Difference(NamedTuple):
    pair: Pair
    row: int

    def error(self) -> MismatchError:
        return mismatch(self.pair.tensor, self.pair.found, self.row)


def differences(
    pairs: Sequence[Pair], budget: Budget, advance: Callable[[int], None]
) -> Generator[Difference, None, None]:
    """One for each tensor that differs, in the source's order. Close it if you stop early."""
    if not pairs:
        return
    lanes = plan_lanes(pairs, budget)
    with ExitStack() as temporary_files, Workers() as workers:
        comparer = _Comparer(workers, lanes, temporary_files, budget.is_capped)

        def finish(started: _Started) -> Iterator[Difference]:
            for difference in comparer.finish(started):
                refuse_damaged(difference.pair.sides)
                yield difference
            advance(sum(pair.tensor.entry.size for pair in started.pairs))

        groups = _side_by_side(pairs, lanes.strip_bytes)
        previous = comparer.start(next(groups))
        for group in groups:  # Each is started before the last is finished, so the lanes always have work.
            current = comparer.start(group)
            yield from finish(previous)
            previous = current
        yield from finish(previous)
    refuse_damaged(side for pair in pairs for side in pair.sides)


def plan_lanes(pairs: Sequence[Pair], budget: Budget) -> Lanes:
    """Refuses a budget that is too small. With every other budget, the comparison runs to its end."""
    tensors = [with_heads_along_rows(*pair)[0] for pair in pairs]
    needs = _needs(tensors)
    if (
        needs.largest_spill > needs.block
    ):  # On a tmpfs it is memory. Its last band is padded, by under a block.
        budget.charge_files(tempfile.gettempdir(), needs.largest_spill + max(needs.block, LARGEST_BLOCK))
    return size_lanes(budget, needs, [*files_of(tensors), *(found.view.file for _, found in pairs)])


def least_to_compare(tensors: Sequence[Tensor], output_is_remote: bool) -> int:
    """What a repeat or `verify` will need for these once they are written, with their headers."""
    read_memory = max(file.read_memory for file in files_of(tensors))
    if output_is_remote:
        read_memory = max(read_memory, MOST_RANGES * CONNECTION_MEMORY)
    return least_memory(_needs(tensors), read_memory) + BYTES_PER_FURTHER_TENSOR * len(tensors) + _MARGIN


def _needs(tensors: Sequence[Tensor]) -> Needs:
    kinds = {form_of(tensor): tensor for tensor in tensors}.values()
    diffs = [tensor for tensor in kinds if len(tensor.terms) > 1]
    factors = factor_bytes(tensors)
    checksums = [checksum_bytes(*tensor.terms[0].shape, tensor.entry.dtype.itemsize) for tensor in tensors]
    if any(not each.is_sum and each.terms[0].view.step > each.terms[0].view.columns for each in tensors):
        checksums += 2 * [checksum_bytes(_MOST_JOINED_ROWS, 0, 2)]
    # The stored side may lie either way round.
    widest = max(max(tensor.shape) * tensor.entry.dtype.itemsize for tensor in kinds)
    temporary = TILE_BYTES // 2 if all(tensor.keeps_bits for tensor in kinds) else 3 * TILE_BYTES // 2
    return Needs(
        strip=max(
            2 * widest + READ_MARGIN, *(term.view.least_buffer for each in kinds for term in each.terms)
        ),
        block=max((least_block(_base_matrix(tensor)) for tensor in diffs), default=0),
        tile=TILE_BYTES,
        temporary=temporary + (MATRIX_LIBRARY_BYTES if factors else 0),
        shared=factors + sum(sorted(checksums)[-2:]),  # Two tensors are under way at once.
        largest_spill=max(
            (each.terms[1].view.size for each in diffs if _base_matrix(each).crossings), default=0
        ),
    )


def plan_base(tensor: Tensor, lanes: Lanes) -> tuple[int, Spill | None]:
    """How many of a diff's stored rows are done at once, and the spill of its base if that needs one."""
    matrix = _base_matrix(tensor)
    band = best_band(matrix, lanes.block_bytes)
    if not matrix.crossings:
        return band, None
    return band, plan_spill(tensor.terms[1].view, matrix, band, lanes.block_bytes, Room(), lanes.spare_bytes)


def _base_matrix(tensor: Tensor) -> Matrix:
    """A band of the base waits in the block while the same rows of the diff are read."""
    diff, base = tensor.terms
    least_band = 1 if diff.transposed else whole_heads(diff.interleaved_head, base.interleaved_head)
    crossings = () if base.transposed == diff.transposed else (crossing_of(base.view, diff.view.rows),)
    return Matrix(diff.view.rows, diff.view.columns, base.view.dtype.itemsize, least_band, crossings)


def _side_by_side(pairs: Sequence[Pair], strip_bytes: int) -> Iterator[list[Pair]]:
    """Layers stacked on axis 1 are read together."""
    group: list[Pair] = []
    for pair in sorted(pairs, key=lambda pair: source_order(pair.tensor)):
        lead = pair.tensor.terms[0]
        most_together = min(
            strip_bytes // lead.view.least_buffer,
            2 * _MOST_JOINED_ROWS // (lead.shape[0] * pair.tensor.entry.dtype.itemsize),
        )
        if group and not (len(group) < most_together and _lies_beside(group[-1].tensor, pair)):
            yield group
            group = []
        group.append(pair)
    yield group


def _lies_beside(previous: Tensor, pair: Pair) -> bool:
    """Whether the two are stored as one wider matrix, whose columns are the rows of both."""
    tensor, _ = with_heads_along_rows(*pair)
    if tensor.is_sum or not tensor.terms[0].transposed or form_of(previous) != form_of(tensor):
        return False
    return previous.terms[0].view.joined(tensor.terms[0].view) is not None


@dataclass
class _Started:
    pairs: list[Pair]
    expected: RowChecksums  # Of all the pairs' rows, one after another.
    found: list[RowChecksums]
    any_nan: bool  # Whether every NaN counts as the same value.
    tasks: list[Future[None]]


@dataclass
class _Side:
    """One side of a comparison: values that are worked out in the order of `view`, and then summed."""

    tensor: Tensor
    view: View
    checksums: RowChecksums
    any_nan: bool
    spill: Spill | None = None
    factors: tuple[Array, Array] | None = None  # Their product is laid out as `view` is.
    base_order: Array | None = None


class _Comparer:
    def __init__(self, workers: Workers, lanes: Lanes, temporary_files: ExitStack, syncs_early: bool) -> None:
        self._lanes, self._pool, self._buffers = lanes, workers.pool(lanes.count), Buffers(lanes)
        self._temporary_files, self._syncs_early = temporary_files, syncs_early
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
        tasks = self._start_side(_Side(tensor, view, expected, any_nan))
        found = [RowChecksums(rows, itemsize, multipliers, weight.transposed) for weight in weights]
        for weight, checksums in zip(weights, found, strict=True):
            tasks += self._start_side(_Side(Tensor(tensor.entry, (weight,)), weight.view, checksums, any_nan))
        return _Started(pairs, expected, found, any_nan, tasks)

    def finish(self, started: _Started) -> Iterator[Difference]:
        for task in started.tasks:
            task.result()
        for number, (pair, found) in enumerate(zip(started.pairs, started.found, strict=True)):
            count = found.sums.shape[-1]
            expected = started.expected.sums[..., number * count : (number + 1) * count]
            differs = (_in_order(expected, pair.tensor.terms[0]) != _in_order(found.sums, pair.found)).any(
                (0, 1)
            )
            if not differs.any():
                continue
            if started.any_nan or pair.tensor.keeps_bits:
                yield Difference(pair, int(differs.argmax()))
            else:  # A cast or a sum may give any NaN for a NaN. Allowing that is slow, so it comes second.
                yield from self.finish(self.start([pair], any_nan=True))

    def _start_side(self, side: _Side) -> list[Future[None]]:
        tensor, lead = side.tensor, side.tensor.terms[0]
        # A server's strips are large and slow to come, so even one tensor must keep every lane fetching.
        strips = 1 if side.view.file.read_memory else _STRIPS_PER_TASK
        band = strips * max((self._lanes.strip_bytes - READ_MARGIN) // side.view.row_bytes, 1)
        if tensor.product:
            up, down = tensor.product.factors()
            up = up[_order_like(lead, tensor.product.up)]
            side.factors = (down.T, up.T) if lead.transposed else (up, down)
        if len(tensor.terms) > 1:
            band, side.spill = plan_base(tensor, self._lanes)
            side.base_order = _order_like(*tensor.terms)
        if side.spill:
            self._scatter(side.spill)
        tasks = [self._pool.submit(self._add_band, side, rows) for rows in split(side.view.rows, band)]
        if side.spill:
            self._spill_readers = tasks
        return tasks

    def _scatter(self, spill: Spill) -> None:
        for reader in self._spill_readers:
            reader.result()
        if self._stores.memory.size < spill.end.memory:
            self._stores = self._stores._replace(memory=MemoryFile(allocate(spill.end.memory)))
        if (self._stores.file.size if self._stores.file else 0) < spill.end.file:
            self._temporary_files.close()
            file = TemporaryFile(tempfile.gettempdir(), spill.end.file, self._syncs_early)
            self._stores = self._stores._replace(file=self._temporary_files.enter_context(closing(file)))
        scatters = [
            self._pool.submit(spill.scatter, rows, self._stores, self._buffers, self._piece_writers)
            for rows in spill.row_bands()
        ]
        for scatter in scatters:
            scatter.result()

    def _read_base(self, side: _Side, rows: range) -> Array:
        """The base's values for these rows of the diff, laid out as the diff is but for the rotary order."""
        diff, base = side.tensor.terms
        view = base.view.part(rows) if base.transposed == diff.transposed else base.view
        if side.spill:
            view = side.spill.columns(0, rows, self._stores)
        values = self._buffers.block[: view.size].view(view.dtype.bits).reshape(view.rows, view.columns)
        view.read_into(values, self._buffers.strip)
        return values if base.transposed == diff.transposed else values.T

    def _add_band(self, side: _Side, rows: range) -> None:
        tensor, tile = side.tensor, self._buffers.tile
        base = self._read_base(side, rows) if len(tensor.terms) > 1 else None
        # Larger tiles are faster, but sums and wide types allocate four times as much for each value.
        is_light = not tensor.is_sum and tensor.value_dtype.itemsize == tensor.entry.dtype.itemsize == 2
        tile_values = len(tile) // (8 if is_light else 32)
        for first, strip in side.view.part(rows).strips(self._buffers.strip):
            raise_if_stopping()
            for down, across in tiles(strip.shape, tile_values):
                in_band = slice(first + down.start, first + down.stop)
                in_view = slice(rows.start + in_band.start, rows.start + in_band.stop)
                terms = [strip[down, across]]
                if base is not None and side.base_order is not None:
                    if tensor.terms[0].transposed:
                        terms.append(base[in_band][:, side.base_order[across]])
                    else:
                        terms.append(base[side.base_order[in_view] - rows.start, across])
                product = side.factors and side.factors[0][in_view] @ side.factors[1][:, across]
                bits = expected_bits(tensor, terms, product)
                if side.any_nan:
                    bits = with_one_nan(bits, tensor.entry.dtype)
                side.checksums.add(bits, in_view.start, across.start, tile)


def _in_order(sums: Array, weight: Weight) -> Array:
    """The checksums of its stored rows, in the order of transformers' rows."""
    head = weight.interleaved_head
    return sums[..., stored_rows(sums.shape[-1], head)] if head else sums


def _order_like(lead: Weight, other: Weight) -> Array:
    """For each stored row of `lead`, the stored row of `other` that means the same."""
    order = np.empty(lead.shape[0], np.intp)
    order[stored_rows(len(order), lead.interleaved_head)] = stored_rows(len(order), other.interleaved_head)
    return order
