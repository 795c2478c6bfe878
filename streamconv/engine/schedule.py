"""Which tensors are made together, and in what order. It reads no weights and writes nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from streamconv.basics.arrays import round_up
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import GIB, KIB
from streamconv.engine import kernels
from streamconv.engine.compare import least_to_compare
from streamconv.engine.cutting import Matrix, best_band, least_block, whole_heads
from streamconv.engine.kernels import form_of
from streamconv.engine.lanes import Lanes, Needs, size_lanes
from streamconv.engine.plan import Shard, Tensor, files_of, source_order
from streamconv.engine.spill import Room, Spill, crossing_of, plan_spill, side_by_side
from streamconv.formats.views import View

# Layers are taken together only as far as a spill's pieces stay this long, and the spill this small.
_LEAST_PIECE, _LARGEST_SPILL = 64 * KIB, 4 * GIB
MOST_SHARDS_TOGETHER = 48  # Each has two descriptors, and macOS allows a process 256.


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
    def room(self) -> Room:
        """Enough for two jobs' spills where that is cheap, so that one is filled while the other is read.

        In memory the largest job, usually the head, gets no room beside it, as it comes only once.
        A job that adds a diff to its base has two spills. A file for two such jobs would be four tensors,
        so it has room for one.
        """
        *_, second, largest = sorted([0, *(job.room.memory for job in self.jobs)])
        file = max(max(job.room.file, 2 * job.room.file // len(job.members[0][1].terms)) for job in self.jobs)
        return Room(min(max(largest, 2 * second), self.lanes.spare_bytes), round_up(file))


def shards_of(batch: Sequence[Job]) -> list[Shard]:
    return list({shard.name: shard for job in batch for shard, _ in job.members}.values())


def band_itemsizes(tensor: Tensor) -> list[int]:
    """The bytes per value of each array that a band needs in the block.

    A sum has an array for each term, and one for the result if the first cannot hold that.
    """
    if not tensor.is_sum:
        return [tensor.entry.dtype.itemsize]
    sizes = [term.view.dtype.itemsize for term in tensor.terms]
    return sizes if sizes[0] == tensor.entry.dtype.itemsize else [*sizes, tensor.entry.dtype.itemsize]


def rotary_axis(tensor: Tensor) -> int:
    """The written axis that heads divide: transformers' rows of a matrix, or the values of a bias vector."""
    is_vector = tensor.terms[0].shape[0] == 1
    return int(tensor.transposed != is_vector)


def make_schedule(
    shards: Sequence[Shard],
    budget: Budget,
    write_memory: int,
    most_together: int,
    output_is_remote: bool = False,
) -> Schedule:
    """Refuses a budget that is too small. Every other budget gives a schedule."""
    tensors = [tensor for shard in shards for tensor in shard.tensors]
    lanes = size_lanes(budget, _needs(tensors, write_memory, output_is_remote), files_of(tensors))
    batches = []
    for neighbours in _neighbours(sorted(shards, key=lambda shard: source_order(shard.tensors[0]))):
        together = min(most_together, len(neighbours), _worth_joining(neighbours[0], lanes))
        while neighbours:
            while together > 1 and not _fit_together(neighbours[:together], lanes):
                together -= 1
            batch, neighbours = neighbours[:together], neighbours[together:]
            batches.append([_plan_job(batch, tensors, lanes) for tensors in _same_tensors(batch)])
    return Schedule(lanes, batches, budget.is_capped)


def _needs(tensors: Sequence[Tensor], write_memory: int, output_is_remote: bool) -> Needs:
    kinds = {form_of(tensor): tensor for tensor in tensors}.values()
    return Needs(
        strip=max(term.view.least_buffer for tensor in kinds for term in tensor.terms),
        block=max(least_block(_matrix([tensor])) for tensor in kinds),
        tile=max(map(kernels.tile_bytes, kinds)),
        temporary=max(map(kernels.temporary_bytes, tensors)),
        shared=write_memory + kernels.factor_bytes(tensors) + 2 * KIB * len(tensors),
        largest_spill=max(
            (view.size for tensor in kinds for *_, view in _crossing_views([tensor])), default=0
        ),
        uploads=output_is_remote,
        afterwards=least_to_compare(tensors, output_is_remote),
    )


def _neighbours(shards: Sequence[Shard]) -> Iterator[list[Shard]]:
    """Groups of shards whose tensors lie side by side in the source."""
    group = [shards[0]]
    for shard in shards[1:]:
        if len(shard.tensors) != len(group[-1].tensors) or not all(
            left.terms[0].view.joined(right.terms[0].view) and form_of(left) == form_of(right)
            for left, right in _same_tensors([group[-1], shard])
        ):
            yield group
            group = []
        group.append(shard)
    yield group


def _same_tensors(shards: Sequence[Shard]) -> Iterator[tuple[Tensor, ...]]:
    """The first tensor of every shard, then the second of every shard, and so on."""
    return zip(*(shard.tensors for shard in shards), strict=True)


def _worth_joining(shard: Shard, lanes: Lanes) -> int:
    largest = max(tensor.terms[0].view.size for tensor in shard.tensors)
    widest = max(term.view.least_buffer for tensor in shard.tensors for term in tensor.terms)
    limits = (
        lanes.block_bytes**2 // _LEAST_PIECE // largest,
        _LARGEST_SPILL // largest,
        lanes.strip_bytes // widest,
    )
    return max(min(limits), 1)


def _fit_together(shards: Sequence[Shard], lanes: Lanes) -> bool:
    return all(least_block(_matrix(tensors)) <= lanes.block_bytes for tensors in _same_tensors(shards))


def _crossing_views(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int, View]]:
    """The sources that lie the other way round from the output, with their first member and their term."""
    for number, term in enumerate(tensors[0].terms):
        if term.transposed != tensors[0].transposed:
            member = 0
            for view in side_by_side([tensor.terms[number].view for tensor in tensors]):
                yield member, number, view
                member += view.columns // term.view.columns


def _matrix(tensors: Sequence[Tensor]) -> Matrix:
    tensor = tensors[0]
    rows, columns = tensor.shape
    heads = tensor.interleaved_head, *(term.interleaved_head for term in tensor.terms)
    least_band = whole_heads(*heads) if rotary_axis(tensor) == 0 else 1
    crossings = tuple(crossing_of(view, rows) for _, _, view in _crossing_views(tensors))
    return Matrix(rows, columns, sum(band_itemsizes(tensor)), least_band, crossings)


def _plan_job(shards: Sequence[Shard], tensors: Sequence[Tensor], lanes: Lanes) -> Job:
    matrix = _matrix(tensors)
    band = best_band(matrix, lanes.block_bytes)
    spilled: dict[tuple[int, int], tuple[Spill, int]] = {}
    start = Room()
    for member, term, view in _crossing_views(tensors):
        spill = plan_spill(view, matrix, band, lanes.block_bytes, start, lanes.spare_bytes)
        if spill:
            spilled |= {
                (member + place, term): (spill, place) for place in range(view.columns // matrix.rows)
            }
            start = spill.end
    return Job(tuple(zip(shards, tensors, strict=True)), band, spilled)
