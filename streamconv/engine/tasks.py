"""Shards as tasks for a caller's executor, which may run them on other machines."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, as_completed, wait
from copy import deepcopy
from dataclasses import dataclass, field

from streamconv.basics.errors import StorageError, UsageError, os_errors_reported
from streamconv.basics.memory import Budget
from streamconv.basics.version import build_id
from streamconv.engine.damage import LastShards, last_shards
from streamconv.engine.execute import Receipts, ShardWriter, write_shards
from streamconv.engine.plan import Shard, files_of
from streamconv.engine.schedule import make_schedule
from streamconv.storage.remote.file import RemoteFile


@dataclass(frozen=True)
class _Order:
    # Schedulers log their tasks' arguments, and a location may be a signed URL.
    writer: ShardWriter = field(repr=False)
    max_memory: int | None
    allow_nonfinite: bool
    build: str
    last: LastShards = field(repr=False)
    # dask takes tasks with equal arguments for one task, and may still hold an earlier conversion's result.
    unique: bytes = field(default_factory=lambda: os.urandom(16))


def write_shards_on(
    executor: Executor,
    shards: Sequence[Shard],
    writer: ShardWriter,
    max_memory: int | None,
    allow_nonfinite: bool,
    advance: Callable[[int], None],
) -> Receipts:
    order = _Order(writer, max_memory, allow_nonfinite, build_id(), last_shards(shards))
    tasks: dict[Future[Receipts], Shard] = {}
    receipts: Receipts = {}
    try:
        for shard in shards:
            tasks[executor.submit(write_shard, order, shard)] = shard
        for task in as_completed(tasks):
            receipts |= task.result()
            advance(tasks[task].data_size)
    except BaseException as error:
        running = [task for task in tasks if not task.cancel()]
        if isinstance(error, Exception):  # Ctrl-C does not wait for other machines.
            wait(running)
        raise
    return receipts


def write_shard(order: _Order, shard: Shard) -> Receipts:
    """Each worker sizes its lanes for its own machine and container.

    Tasks cannot see each other, so none is allowed more for a large layer.
    """
    if order.build != build_id():
        raise UsageError(
            "a worker has another version of streamconv, which might write other bytes. "
            "Install the same version on every machine"
        )
    writer, budget = order.writer, Budget(order.max_memory)
    if not os.path.isdir(writer.work_folder):
        raise StorageError(
            f"a worker cannot see {writer.work_folder}, where it has to write its shard. "
            "Put OUTPUT on storage that every worker has mounted at the same path, or in a bucket"
        )
    if any(isinstance(file, RemoteFile) for file in files_of(shard.tensors)):
        shard = deepcopy(shard)  # Tasks on threads would share their files, and each reads ahead in its own.
    with os_errors_reported(writer.work_folder):
        largest = max(term.view.size for tensor in shard.tensors for term in tensor.terms)
        budget.charge_files(writer.work_folder, shard.size + 2 * largest)
        schedule = make_schedule([shard], budget, writer.write_memory, 1, writer.is_remote)
        return write_shards(schedule, writer, order.allow_nonfinite, lambda _: None, order.last)
