"""Writing shards: opening their files, giving their jobs to the lanes, and finishing them.

stream.py orders the lanes' work. Further threads sync or upload a shard while the next is written.
They wait only for tasks that the lanes already have, and no lane waits for them.
"""

from __future__ import annotations

import shutil
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing

from streamconv.basics.system import is_tmpfs
from streamconv.basics.workers import Workers
from streamconv.engine.damage import LastShards, last_shards, storages_of
from streamconv.engine.plan import Shard, files_of
from streamconv.engine.read_ahead import reading_ahead
from streamconv.engine.schedule import Schedule, shards_of
from streamconv.engine.stream import Stream
from streamconv.storage import OutputFile
from streamconv.storage.connections import MOST_CONNECTIONS, UPLOADS_AT_ONCE, Connections
from streamconv.storage.temporary import TemporaryFile

MOST_OPEN_SHARDS = 2  # Unless a batch has more, or the disk has room for more.
_SHARDS_AHEAD = 2  # These are built while others are uploaded, so that the link does not wait for them.

Receipts = dict[str, object]  # What finishing each shard returned.


class ShardWriter(ABC):
    """Where shards go. It can be pickled, for an executor's workers."""

    write_memory = 0  # What finishing shards may take, over `least_connections` if they are remote.
    least_connections = uploads_at_once = UPLOADS_AT_ONCE
    uploads = False  # Whether shards are built in `work_folder` and then sent elsewhere.
    is_remote = False  # Whether they are sent over our own connections, and not copied to a mount.

    @property
    @abstractmethod
    def work_folder(self) -> str:
        """A local folder for temporary files."""

    @abstractmethod
    def create(self, shard: Shard) -> OutputFile: ...


def write_shards(
    schedule: Schedule,
    writer: ShardWriter,
    allow_nonfinite: bool,
    advance: Callable[[int], None],
    last: LastShards | None = None,
) -> Receipts:
    """`advance` is called on this thread with each count of tensor bytes written.

    `last` is for a schedule that has only some of the shards that are being written.
    """
    last = last or last_shards(shard for batch in schedule.batches for shard in shards_of(batch))
    with ExitStack() as open_files, Workers() as workers, reading_ahead(schedule, workers):
        temporary = None
        if schedule.room.file:
            temporary = TemporaryFile(writer.work_folder, schedule.room.file, schedule.syncs_early)
            open_files.callback(temporary.close)
        stream = Stream(workers, schedule, temporary, allow_nonfinite, advance)
        finisher = workers.pool(writer.uploads_at_once if writer.uploads else 1)
        connections = Connections(upload_connections(schedule, writer.write_memory, writer.least_connections))
        most_open = _most_open(schedule, writer)
        finishing: dict[str, Future[object]] = {}
        unfinished: deque[Future[object]] = deque()
        for batch in schedule.batches:
            shards = shards_of(batch)
            while unfinished and (len(unfinished) + len(shards) > most_open or unfinished[0].done()):
                unfinished.popleft().result()
            files = {shard.name: open_files.enter_context(closing(writer.create(shard))) for shard in shards}
            for shard in shards:
                files[shard.name].disk.syncs_early = schedule.syncs_early
                files[shard.name].connections = connections
                for offset, content in shard.layout.literals:
                    files[shard.name].write(offset, content)
            writes = [write for job in batch for write in stream.submit(job, files)]
            for shard in shards:
                finishing[shard.name] = finisher.submit(_finish, shard, files[shard.name], writes, last)
                unfinished.append(finishing[shard.name])
        stream.wait_for_all()
        return {name: finished.result() for name, finished in finishing.items()}


def upload_connections(schedule: Schedule, write_memory: int, least: int) -> int:
    return min(least + schedule.lanes.upload_bytes // max(write_memory // least, 1), MOST_CONNECTIONS)


def _most_open(schedule: Schedule, writer: ShardWriter) -> int:
    """More shards wait for their upload only if they take at most half of what a real disk has free."""
    if not writer.uploads or is_tmpfs(writer.work_folder):
        return MOST_OPEN_SHARDS
    largest = max(shard.size for batch in schedule.batches for shard in shards_of(batch))
    fitting = shutil.disk_usage(writer.work_folder).free // (2 * largest)
    return max(min(writer.uploads_at_once + _SHARDS_AHEAD, fitting), MOST_OPEN_SHARDS)


def _finish(shard: Shard, file: OutputFile, writes: Sequence[Future[int]], last: LastShards) -> object:
    for write in writes:
        write.result()
    if shard.layout.check:
        shard.layout.check(file)
    _refuse_rewritten_sources(shard)
    for storage in storages_of(shard.tensors):
        if last[storage.key] == shard.name:
            storage.check_rest()
    with closing(file):
        return file.finish()


def _refuse_rewritten_sources(shard: Shard) -> None:
    """A shard that mixes two versions of a source must not count as finished."""
    for source in {(file.location, file.name): file for file in files_of(shard.tensors)}.values():
        source.refuse_if_rewritten()
