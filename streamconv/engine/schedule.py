"""How tensors are cut to fit the lanes, and in what order they are done. Nothing here does I/O."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from streamconv.arrays import ALIGNMENT, round_up
from streamconv.engine import kernels
from streamconv.engine.lanes import Lanes, Needs, size_lanes
from streamconv.engine.spill import Room, Spill, plan_spill, side_by_side
from streamconv.memory import Budget
from streamconv.plan import Shard, Tensor, files_of, source_order
from streamconv.sizes import GIB, KIB

# Bands in multiples of this start on a disk block at the widths of real models.
_BAND_MULTIPLE = 128
# Layers are taken together only as far as a spill's pieces stay this long, and the spill this small.
_LEAST_PIECE, _LARGEST_SPILL = 64 * KIB, 4 * GIB
MOST_SHARDS_TOGETHER = 48  # Each has two descriptors open.


@dataclass(frozen=True)
class Job:
    """One tensor, or the same tensor of several layers that lie side by side in the source."""

    members: tuple[tuple[Shard, Tensor], ...]
    band: int  # The rows of an output tensor that are assembled at once.
    # For each member and term that is spilled: its spill, and its place in that.
    spilled: dict[tuple[int, int], tuple[Spill, int]]

    @property
    def spills(self) -> list[Spill]:
        return [spill for spill, matrix in self.spilled.values() if matrix == 0]

    @property
    def room(self) -> Room:
        return max((spill.end for spill in self.spills), default=Room())


@dataclass(frozen=True)
class Schedule:
    lanes: Lanes
    batches: list[list[Job]]  # The shards of a batch are open together, and finished together.
    syncs_early: bool

    @property
    def jobs(self) -> list[Job]:
        return [job for batch in self.batches for job in batch]

    @property
    def spill_sizes(self) -> list[int]:
        """Jobs take turns at two temporary files, so that one is filled while the other is read."""
        sizes = [job.room.file for job in self.jobs if job.room.file]
        return [max(sizes[turn::2]) for turn in range(min(len(sizes), 2))]


def shards_of(batch: Sequence[Job]) -> list[Shard]:
    return list({shard.name: shard for job in batch for shard, _ in job.members}.values())


def band_itemsizes(tensor: Tensor) -> list[int]:
    """Of each array in a block: one for each term, and the result if the first cannot hold it."""
    sizes = [term.view.dtype.itemsize for term in tensor.terms]
    return sizes if sizes[0] == tensor.entry.dtype.itemsize else [*sizes, tensor.entry.dtype.itemsize]


def rotary_axis(tensor: Tensor) -> int:
    """The written axis that heads divide: transformers' rows of a matrix, or the values of a bias vector."""
    is_vector = tensor.terms[0].shape[0] == 1
    return int(tensor.transposed != is_vector)


def whole_heads(*interleaved_heads: int | None) -> int:
    """Rows that change places between these layouts must be in one band, a multiple of this many rows."""
    return math.lcm(*filter(None, interleaved_heads)) if len(set(interleaved_heads)) > 1 else 1


def _least_band(tensor: Tensor) -> int:
    if rotary_axis(tensor) == 1:
        return 1
    return whole_heads(tensor.interleaved_head, *(term.interleaved_head for term in tensor.terms))


def band_for(rows: int, row_bytes: int, least: int, block_bytes: int) -> int:
    """The most rows that fit a block, as a round multiple of `least`. 0 if none do."""
    fitting = max(block_bytes - 4 * ALIGNMENT, 0) // row_bytes
    if fitting >= rows:
        return rows
    multiple = least
    while multiple < _BAND_MULTIPLE and 4 * multiple <= fitting:
        multiple *= 2
    return fitting // multiple * multiple


def _plan_job(members: Sequence[tuple[Shard, Tensor]], block_bytes: int, memory_bytes: int = 0) -> Job | None:
    tensor = members[0][1]
    rows, columns = tensor.shape
    band = band_for(rows, columns * sum(band_itemsizes(tensor)), _least_band(tensor), block_bytes)
    if not band:
        return None
    spilled, start = {}, Room()
    for number, term in enumerate(tensor.terms):
        if term.transposed == tensor.transposed or (band == rows and len(members) == 1):
            continue
        member = 0
        for view in side_by_side([each.terms[number].view for _, each in members]):
            spill = plan_spill(view, rows, band, block_bytes, start, memory_bytes)
            if spill is None:
                return None
            for matrix in range(view.columns // rows):
                spilled[member, number], member = (spill, matrix), member + 1
            start = spill.end
    return Job(tuple(members), band, spilled)


def least_block(fits: Callable[[int], object]) -> int:
    size = 64 * KIB
    while not fits(size):
        size = round_up(size * 9 // 8)
    return size


def _kinds(shards: Sequence[Shard]) -> list[tuple[Shard, Tensor]]:
    """One tensor of each shape and form, since the others are cut in the same way."""
    return list(
        {
            (
                tensor.shape,
                tensor.entry.dtype,
                tensor.transposed,
                _least_band(tensor),
                bool(tensor.product),
                *((term.view.dtype, term.transposed) for term in tensor.terms),
            ): (shard, tensor)
            for shard in shards
            for tensor in shard.tensors
        }.values()
    )


def needs_of(shards: Sequence[Shard], write_memory: int) -> Needs:
    kinds = _kinds(shards)
    tensors = [tensor for _, tensor in kinds]
    factors = max((tensor.product.factor_bytes for tensor in tensors if tensor.product), default=0)
    return Needs(
        strip=max(term.view.least_buffer for tensor in tensors for term in tensor.terms),
        block=least_block(lambda size: all(_plan_job([kind], size) for kind in kinds)),
        tile=kernels.TILE_BYTES,
        temporary=max(map(kernels.temporary_bytes, tensors)),
        # One job's factors are loaded while the last is still at work.
        shared=write_memory + 2 * factors + 2 * KIB * sum(len(shard.tensors) for shard in shards),
    )


def make_schedule(shards: Sequence[Shard], budget: Budget, write_memory: int, most_together: int) -> Schedule:
    tensors = [tensor for shard in shards for tensor in shard.tensors]
    lanes = size_lanes(budget, needs_of(shards, write_memory), files_of(tensors))
    ordered = sorted(shards, key=lambda shard: source_order(shard.tensors[0]))
    batches = []
    for run in _neighbours(ordered):
        together = min(most_together, _worth_joining(run[0], lanes))
        while run:
            jobs = _plan_batch(run[:together], lanes)
            if jobs:
                batches.append(jobs)
                run = run[together:]
            else:
                together -= 1
                assert together, "the lanes fit every tensor alone"
    return Schedule(lanes, batches, budget.is_capped)


def _neighbours(shards: Sequence[Shard]) -> Iterator[list[Shard]]:
    """Runs of shards whose tensors lie side by side."""
    run = [shards[0]]
    for shard in shards[1:]:
        pairs = list(zip(run[-1].tensors, shard.tensors, strict=False))
        if len(shard.tensors) != len(run[-1].tensors) or not all(
            a.terms[0].view.joined(b.terms[0].view) for a, b in pairs
        ):
            yield run
            run = []
        run.append(shard)
    yield run


def _worth_joining(shard: Shard, lanes: Lanes) -> int:
    largest = max(tensor.terms[0].view.size for tensor in shard.tensors)
    widest = max(term.view.least_buffer for tensor in shard.tensors for term in tensor.terms)
    limits = (
        lanes.block_bytes**2 // _LEAST_PIECE // largest,
        _LARGEST_SPILL // largest,
        lanes.strip_bytes // widest,
    )
    return max(min(limits), 1)


def _plan_batch(shards: Sequence[Shard], lanes: Lanes) -> list[Job] | None:
    jobs = []
    for tensors in zip(*(shard.tensors for shard in shards), strict=True):
        job = _plan_job(list(zip(shards, tensors, strict=True)), lanes.block_bytes, lanes.spare_bytes)
        if not job:
            return None
        jobs.append(job)
    return jobs
