"""Writing shards.

Work is a stream of tasks, which the lanes take in order. A task either scatters a band of source rows
(see spill.py), or makes a band of an output tensor and writes it. One job's bands are made while the next
job is scattered, so that the cores and the disk are both busy, and a further thread syncs or uploads the
last shard.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from itertools import compress, count, cycle, islice

from streamconv.arrays import allocate, split
from streamconv.engine.bands import load_factors, make_band
from streamconv.engine.kernels import Factors
from streamconv.engine.lanes import Buffers
from streamconv.engine.schedule import Job, Schedule, shards_of
from streamconv.engine.spill import WRITES_AT_ONCE, Spill, Stores
from streamconv.plan import Shard, Tensor, files_of
from streamconv.storage import File, OutputFile
from streamconv.storage.temporary import MemoryFile, TemporaryFile
from streamconv.views import View, locate
from streamconv.workers import Workers

MOST_OPEN_SHARDS = 2  # Unless a batch has more.

Receipts = dict[str, object]  # What finishing each shard returned.


class ShardWriter(ABC):
    """Where shards go. It can be pickled, for an executor's workers."""

    write_memory = 0  # What finishing a shard may take.
    uploads = False  # Whether shards are built in `work_folder` and then sent elsewhere.

    @property
    @abstractmethod
    def work_folder(self) -> str:
        """A local folder for temporary files."""

    @abstractmethod
    def create(self, shard: Shard) -> OutputFile: ...


def write_shards(
    schedule: Schedule, writer: ShardWriter, allow_nonfinite: bool, advance: Callable[[int], None]
) -> Receipts:
    """`advance` is called on this thread with each count of tensor bytes written."""
    with ExitStack() as open_files, Workers() as workers:
        temporary = [
            open_files.enter_context(closing(TemporaryFile(writer.work_folder, size, schedule.syncs_early)))
            for size in schedule.spill_sizes
        ]
        stream = _Stream(workers, schedule, temporary, allow_nonfinite, advance)
        finisher = workers.pool(1)
        finishing: dict[str, Future[object]] = {}
        unfinished: deque[Future[object]] = deque()
        for batch in schedule.batches:
            shards = shards_of(batch)
            while unfinished and (len(unfinished) + len(shards) > MOST_OPEN_SHARDS or unfinished[0].done()):
                unfinished.popleft().result()
            files = {shard.name: open_files.enter_context(closing(writer.create(shard))) for shard in shards}
            for shard in shards:
                files[shard.name].disk.syncs_early = schedule.syncs_early
                for offset, content in shard.layout.literals:
                    files[shard.name].write(offset, content)
            writes = [write for _ in batch for write in stream.submit_next_job(files)]
            for shard in shards:
                finishing[shard.name] = finisher.submit(_finish, shard, files[shard.name], writes)
                unfinished.append(finishing[shard.name])
        stream.drain()
        return {name: finished.result() for name, finished in finishing.items()}


def _finish(shard: Shard, file: OutputFile, writes: Sequence[Future[int]]) -> object:
    _await(writes)
    if shard.layout.check:
        shard.layout.check(file)
    for source in files_of(shard.tensors):
        source.current_version()
    with closing(file):
        return file.finish()


def _await(tasks: Sequence[Future[int]]) -> None:
    for task in tasks:
        task.result()


def _with_stores(schedule: Schedule, temporary: Sequence[TemporaryFile]) -> Iterator[tuple[Job, Stores]]:
    """Jobs also take turns at the two ends of the spare memory, so that small ones never meet."""
    largest = max(job.room.memory for job in schedule.jobs)
    memory = allocate(min(2 * largest, schedule.lanes.spare_bytes))
    files, at_front = cycle(temporary), cycle((True, False))
    for job in schedule.jobs:
        size = job.room.memory
        part = memory[:size] if not size or next(at_front) else memory[-size:]
        yield job, Stores(MemoryFile(part), next(files) if job.room.file else None)


class _Stream:
    def __init__(
        self,
        workers: Workers,
        schedule: Schedule,
        temporary: Sequence[TemporaryFile],
        allow_nonfinite: bool,
        advance: Callable[[int], None],
    ) -> None:
        self._pool, self._buffers = workers.pool(schedule.lanes.count), Buffers(schedule.lanes)
        self._piece_writers = workers.pool(WRITES_AT_ONCE)
        self._allow_nonfinite, self._advance = allow_nonfinite, advance
        self._most_waiting = 2 * schedule.lanes.count
        self._waiting: deque[Future[int]] = deque()
        self._jobs = deque(_with_stores(schedule, temporary))
        # What each task reads. It must end before a store in the same place is filled again.
        self._reads: list[tuple[File, Future[int]]] = []
        self._merging: deque[list[Future[int]]] = deque([[], []])
        self._scattered = [self._submit(task) for task in self._next_scatters()]

    def _submit(self, task: Callable[[], int]) -> Future[int]:
        while self._waiting and (len(self._waiting) >= self._most_waiting or self._waiting[0].done()):
            self._report_oldest()
        self._waiting.append(self._pool.submit(task))
        return self._waiting[-1]

    def _report_oldest(self) -> None:
        written = self._waiting.popleft().result()
        if written:
            self._advance(written)

    def drain(self) -> None:
        while self._waiting:
            self._report_oldest()

    def _next_scatters(self) -> Iterator[Callable[[], int]]:
        """Take the first only after the tasks that read the job's stores have all been submitted."""
        job, stores = self._jobs[0]
        self._reads = [(file, task) for file, task in self._reads if not task.done()]
        readers = [task for file, task in self._reads if stores.overlaps(file)]
        for spill in job.spills:
            for rows in spill.row_bands():
                yield partial(self._scatter, spill, rows, stores, readers)

    def _scatter(self, spill: Spill, rows: range, stores: Stores, readers: list[Future[int]]) -> int:
        _await(readers)
        spill.scatter(rows, stores, self._buffers, self._piece_writers)
        return 0

    def submit_next_job(self, outputs: Mapping[str, OutputFile]) -> list[Future[int]]:
        """Returns the tasks that write it. The next job's scatters go between the last of them."""
        job, stores = self._jobs.popleft()
        scattered, self._scattered = self._scattered, []
        bands = [
            (member, rows, [_part(job, member, term, rows, stores) for term in range(len(tensor.terms))])
            for member, (_, tensor) in enumerate(job.members)
            for rows in split(tensor.shape[0], job.band)
        ]
        in_the_way = (self._is_filled_next(views) for *_, views in bands)
        before_scatters = max(compress(count(1), in_the_way), default=0)
        scatters = self._next_scatters() if self._jobs else iter(())
        writes: list[Future[int]] = []
        for member, rows, views in bands:
            shard, tensor = job.members[member]
            if rows.start == 0:
                factors = self._load_factors(tensor)
            task = partial(
                self._write_band, shard, tensor, rows, views, factors, outputs[shard.name], scattered
            )
            writes.append(self._submit(task))
            if factors:
                self._merging[-1].append(writes[-1])
            self._reads += [(view.file, writes[-1]) for view in views]
            if len(writes) > before_scatters:
                self._scattered += map(self._submit, islice(scatters, 2))
        self._scattered += map(self._submit, scatters)
        return writes

    def _is_filled_next(self, views: Sequence[View]) -> bool:
        return bool(self._jobs) and any(self._jobs[0][1].overlaps(view.file) for view in views)

    def _load_factors(self, tensor: Tensor) -> Factors | None:
        if tensor.product:  # At most two pairs are held.
            _await(self._merging.popleft())
            self._merging.append([])
        return load_factors(tensor)

    def _write_band(
        self,
        shard: Shard,
        tensor: Tensor,
        rows: range,
        views: Sequence[View],
        factors: Factors | None,
        output: OutputFile,
        scattered: list[Future[int]],
    ) -> int:
        _await(scattered)
        data = make_band(tensor, rows, views, factors, self._buffers, self._allow_nonfinite)
        done = 0
        for offset, length in locate(
            shard.layout.slots[tensor.entry.name], rows.start * data.size // len(rows), data.size
        ):
            output.write(offset, data[done : done + length], self._buffers.strip)
            done += length
        return done


def _part(job: Job, member: int, number: int, rows: range, stores: Stores) -> View:
    """Where one term has the values for these rows of the output."""
    tensor = job.members[member][1]
    term = tensor.terms[number]
    if (member, number) in job.spilled:
        spill, matrix = job.spilled[member, number]
        return spill.columns(matrix, rows, stores)
    return term.view.part(rows) if term.transposed == tensor.transposed else term.view
