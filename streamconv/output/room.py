"""Fitting a conversion into the memory and the disk space that there are, before anything is written."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Sequence

from streamconv.basics.errors import StorageError
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import format_size
from streamconv.engine.execute import MOST_OPEN_SHARDS
from streamconv.engine.plan import Shard
from streamconv.engine.schedule import MOST_SHARDS_TOGETHER, Schedule, make_schedule, shards_of
from streamconv.output.destination import Destination


def schedule_that_fits(
    destination: Destination, budget: Budget, shards: Sequence[Shard], keeping: Collection[str]
) -> Schedule:
    """Refuses a conversion that memory or the disk cannot hold."""
    writer = destination.writer
    lasting = destination.room_needed(shards, keeping)
    disk = shutil.disk_usage(writer.work_folder)
    largest = max(shard.size for shard in shards)
    most_together = MOST_SHARDS_TOGETHER
    if writer.uploads:  # Shards wait on the local disk for their upload, so a small disk allows fewer.
        most_together = max(min(most_together, disk.free // (4 * largest)), 1)

    # Temporary files on a tmpfs leave less memory for the schedule, but the schedule decides their size. So
    # we guess their size, and plan again while the guess was too low. The first guess is generous, so that a
    # refusal names a budget that works.
    largest_tensor = max(
        term.view.size for shard in shards for tensor in shard.tensors for term in tensor.terms
    )
    charged = 2 * largest_tensor + (MOST_OPEN_SHARDS * largest if writer.uploads else 0)
    while True:
        budget.charge_files(writer.work_folder, charged, max(lasting, 0))
        schedule = make_schedule(shards, budget, writer.write_memory, most_together, writer.is_remote)
        temporary = schedule.room.file + (_most_open_bytes(schedule) if writer.uploads else 0)
        if temporary <= charged:
            break
        charged = temporary

    if disk.total and disk.free < lasting + temporary:  # Some network mounts report no size at all.
        advice = (
            "Shards wait there for their upload; set TMPDIR to a larger disk"
            if writer.uploads
            else "Free some space or choose another OUTPUT; an old model stays until the new one is whole"
        )
        place = writer.work_folder if writer.uploads else destination.name
        raise StorageError(
            f"not enough disk space: {place} has {format_size(disk.free)} free, and "
            f"{format_size(lasting + temporary)} is needed. {advice}"
        )
    return schedule


def _most_open_bytes(schedule: Schedule) -> int:
    batches = [sum(shard.size for shard in shards_of(batch)) for batch in schedule.batches]
    return sum(sorted(batches)[-MOST_OPEN_SHARDS:])
