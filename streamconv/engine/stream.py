"""The order in which the lanes get their work.

A lane is a thread. A job makes one tensor, or the same tensor of several layers, and a band is some of its
rows. A job that must transpose more than fits in memory has two passes. The first scatters its source into
memory and a temporary file (see spill.py). The second makes the bands of its output from there, and writes
them. The first pass mostly waits for the disk and the second mostly computes, so one job's bands are mixed
with the next job's scatters:

    job 1    scatter scatter | band band | band         band
    job 2                                |      scatter      scatter | band band ...
                             A           B                           A

At A, a job's scatters must all have ended before its bands are read. At B, the bands that lie where the
next job will scatter must have been written.

Why this cannot deadlock: the calling thread waits at A, at B, when the queue is full, and before it loads a
LoRA's factors. Each time it waits only for tasks that it has already submitted. No task waits for another
task, or for the calling thread. A task waits only for the disk, a server, or the threads that write its
pieces, which have their own pool and wait only for the disk. So every submitted task ends.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from streamconv.basics.arrays import allocate, split
from streamconv.basics.workers import Workers
from streamconv.engine.bands import load_factors, make_band
from streamconv.engine.damage import refuse_damaged
from streamconv.engine.kernels import FactorValues, UnfitValuesError
from streamconv.engine.lanes import Buffers
from streamconv.engine.plan import Shard, Tensor
from streamconv.engine.schedule import Job, Schedule
from streamconv.engine.spill import WRITES_AT_ONCE, Room, Spill, Stores
from streamconv.formats.views import View, locate
from streamconv.storage import OutputFile
from streamconv.storage.temporary import MemoryFile, TemporaryFile

Task = Callable[[], int]  # Returns the bytes of output that it wrote.

_SCATTERS_PER_BAND = 2


class _Band(NamedTuple):
    shard: Shard
    tensor: Tensor
    rows: range
    views: list[View]  # Where each term has its values for these rows.


class _Queue:
    """Tasks for the lanes. They start in order, and are waited for in order."""

    def __init__(self, workers: Workers, lanes: int, advance: Callable[[int], None]) -> None:
        self._pool, self._most_unfinished, self._advance = workers.pool(lanes), 2 * lanes, advance
        self._unfinished: deque[Future[int]] = deque()
        self.submitted = 0

    def submit(self, task: Task) -> Future[int]:
        self.wait_for_first(self.submitted + 1 - self._most_unfinished)
        self._unfinished.append(self._pool.submit(task))
        self.submitted += 1
        return self._unfinished[-1]

    def wait_for_first(self, count: int) -> None:
        """Returns once the first `count` tasks ever submitted have ended. Raises a failed one's error."""
        while self.submitted - len(self._unfinished) < count:
            written = self._unfinished.popleft().result()
            if written:
                self._advance(written)


class Stream:
    """Call `submit` with each job of the schedule in turn, and then `wait_for_all`."""

    def __init__(
        self,
        workers: Workers,
        schedule: Schedule,
        temporary: TemporaryFile | None,
        allow_nonfinite: bool,
        advance: Callable[[int], None],
    ) -> None:
        self._lanes, self._buffers = schedule.lanes.count, Buffers(schedule.lanes)
        self._queue = _Queue(workers, schedule.lanes.count, advance)
        self._piece_writers = workers.pool(WRITES_AT_ONCE)
        self._allow_nonfinite = allow_nonfinite
        self._spilled_jobs = deque(_place_spills(schedule, temporary))  # Those whose bands are still to come.
        self._scatters = self._scatters_of_next_job()  # Those that are not yet submitted.
        self._through_last_scatter = 0  # How many tasks had been submitted after the latest scatter.
        self._before_last_factors = 0  # And how many when the latest LoRA factors were loaded.

    def submit(self, job: Job, outputs: Mapping[str, OutputFile]) -> list[Future[int]]:
        """Returns the tasks that write its bands."""
        stores = self._finish_scattering() if job.spills else None  # A
        bands = _bands_of(job, stores)
        in_the_way = self._bands_in_the_way(bands)
        # The lanes get one more band each, so that they are not idle while we wait at B.
        before_scatters = min(in_the_way + self._lanes, len(bands)) if stores else 0
        tasks = self._band_tasks(bands, outputs)

        way_is_clear = self._queue.submitted + in_the_way
        writes = [self._queue.submit(next(tasks)) for _ in range(before_scatters)]
        if stores:
            self._queue.wait_for_first(way_is_clear)  # B
            self._scatters = self._scatters_of_next_job()
        for task in tasks:
            self._submit_scatters(_SCATTERS_PER_BAND)
            writes.append(self._queue.submit(task))
        return writes

    def wait_for_all(self) -> None:
        self._queue.wait_for_first(self._queue.submitted)

    def _finish_scattering(self) -> Stores:
        self._submit_scatters(len(self._scatters))
        self._queue.wait_for_first(self._through_last_scatter)
        _, stores = self._spilled_jobs.popleft()
        return stores

    def _bands_in_the_way(self, bands: list[_Band]) -> int:
        """How many of these, from the first, must be written before the next job may scatter."""
        if self._spilled_jobs:
            _, next_stores = self._spilled_jobs[0]
            for count in range(len(bands), 0, -1):
                if any(map(next_stores.overlaps, bands[count - 1].views)):
                    return count
        return 0

    def _scatters_of_next_job(self) -> deque[Task]:
        if not self._spilled_jobs:
            return deque()
        job, stores = self._spilled_jobs[0]
        return deque(
            partial(self._scatter, spill, rows, stores) for spill in job.spills for rows in spill.row_bands()
        )

    def _submit_scatters(self, most: int) -> None:
        for _ in range(min(most, len(self._scatters))):
            self._queue.submit(self._scatters.popleft())
            self._through_last_scatter = self._queue.submitted

    def _band_tasks(self, bands: list[_Band], outputs: Mapping[str, OutputFile]) -> Iterator[Task]:
        for band in bands:
            if band.rows.start == 0:
                factors = self._load_factors(band.tensor)
            yield partial(self._write_band, band, factors, outputs[band.shard.name])

    def _load_factors(self, tensor: Tensor) -> FactorValues | None:
        if tensor.product:
            # The budget has room for two tensors' factors. Before a third's are loaded, the first must
            # be written.
            self._queue.wait_for_first(self._before_last_factors)
            self._before_last_factors = self._queue.submitted
        return load_factors(tensor)

    # These two are the tasks, which the lanes call.

    def _scatter(self, spill: Spill, rows: range, stores: Stores) -> int:
        spill.scatter(rows, stores, self._buffers, self._piece_writers)
        return 0

    def _write_band(self, band: _Band, factors: FactorValues | None, output: OutputFile) -> int:
        shard, tensor, rows, views = band
        row_bytes, written = tensor.entry.size // tensor.shape[0], 0
        places = list(
            locate(shard.layout.slots[tensor.entry.name], rows.start * row_bytes, len(rows) * row_bytes)
        )
        position = output.start + places[0].offset
        try:
            data = make_band(tensor, rows, views, factors, self._buffers, self._allow_nonfinite, position)
        except UnfitValuesError:
            refuse_damaged([tensor])  # Damage can look like a run that diverged.
            raise
        for offset, length in places:
            output.write(offset, data[written : written + length], self._buffers.strip)
            written += length
        return written


def _place_spills(schedule: Schedule, temporary: TemporaryFile | None) -> Iterator[tuple[Job, Stores]]:
    """Jobs take turns at the two ends of the memory and of the file, so that small ones never meet."""
    whole = schedule.room
    memory = MemoryFile(allocate(whole.memory))
    for turn, job in enumerate(job for job in schedule.jobs if job.spills):
        size = job.room
        start = Room(whole.memory - size.memory, whole.file - size.file) if turn % 2 else Room()
        yield job, Stores(memory, temporary, start, size)


def _bands_of(job: Job, stores: Stores | None) -> list[_Band]:
    def part(member: int, tensor: Tensor, number: int, rows: range) -> View:
        if stores and (member, number) in job.spilled:
            spill, matrix = job.spilled[member, number]
            return spill.columns(matrix, rows, stores)
        term = tensor.terms[number]
        # A source that lies the other way round is spilled unless one band takes all of it.
        return term.view.part(rows) if term.transposed == tensor.transposed else term.view

    return [
        _Band(
            shard, tensor, rows, [part(member, tensor, number, rows) for number in range(len(tensor.terms))]
        )
        for member, (shard, tensor) in enumerate(job.members)
        for rows in split(tensor.shape[0], job.band)
    ]
