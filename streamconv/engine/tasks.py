"""Shards as tasks for a caller's executor, which may run them on other machines."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, as_completed, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from streamconv.engine.execute import Execution, write_shards
from streamconv.engine.inputs import Inputs
from streamconv.errors import SourceChangedError, StorageError, UsageError, os_errors_reported
from streamconv.plan import Shard
from streamconv.storage import Folder, open_file, open_folder
from streamconv.version import build_id


@dataclass(frozen=True)
class _Job:
    # Schedulers log their tasks' arguments, and a location may be a signed URL.
    versions: tuple[tuple[str, str | None], ...] = field(repr=False)
    output: str = field(repr=False)
    how: Execution
    build: str
    # dask takes tasks with equal arguments for one task, and may still hold an earlier run's result.
    run: uuid.UUID = field(default_factory=uuid.uuid4)


def write_shards_on(
    executor: Executor,
    shards: Sequence[Shard],
    inputs: Inputs,
    folder: Folder,
    how: Execution,
    advance: Callable[[int], None],
) -> None:
    job = _Job(
        tuple((file.location, file.version) for file in inputs.files), folder.location, how, build_id()
    )
    tasks: dict[Future[None], Shard] = {}
    try:
        for shard in shards:
            tasks[executor.submit(write_shard, job, shard)] = shard
        for task in as_completed(tasks):
            task.result()
            advance(tasks[task].data_size)
    except BaseException as error:
        running = [task for task in tasks if not task.cancel()]
        if isinstance(error, Exception):  # Ctrl-C does not wait for other machines.
            wait(running)
        raise


def write_shard(job: _Job, shard: Shard) -> None:
    if job.build != build_id():
        raise UsageError("a worker has another version of streamconv; install the same one everywhere")
    folder = open_folder(job.output)
    with os_errors_reported(folder.name), ExitStack() as stack:
        files = [stack.enter_context(closing(open_file(location))) for location, _ in job.versions]
        for file, (_, version) in zip(files, job.versions, strict=True):
            if file.version != version:
                raise SourceChangedError.of(file.name)
        if not folder.is_remote and not folder.subfolders():
            raise StorageError(f"a worker cannot see {folder.name}; OUTPUT must be on shared storage")
        inputs = Inputs(files[0], files[1] if len(files) > 1 else None)
        write_shards([shard], inputs, folder, job.how, lambda _: None)
