"""Fitting a conversion into the memory and the disk space that there are, before anything is written."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Sequence

from streamconv.basics import system
from streamconv.basics.errors import StorageError
from streamconv.basics.memory import Budget, BudgetError
from streamconv.basics.sizes import format_size
from streamconv.engine.execute import MOST_OPEN_SHARDS
from streamconv.engine.lanes import MOST_TRANSFER_BYTES
from streamconv.engine.plan import Shard, files_of
from streamconv.engine.schedule import MOST_SHARDS_TOGETHER, Schedule, make_schedule, shards_of
from streamconv.output.destination import Destination


class _LeastBudget(Budget):
    def spare(self, least: int) -> int:
        return least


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

    if writer.is_remote or any(file.read_memory for shard in shards for file in files_of(shard.tensors)):
        budget.allow_up_to(MOST_TRANSFER_BYTES, "transfers")

    def plan(within: Budget) -> tuple[Schedule, int]:
        """A schedule, and the size of its temporary files."""
        schedule = make_schedule(shards, within, writer.write_memory, most_together, writer.is_remote)
        return schedule, schedule.room.file + (_most_open_bytes(schedule) if writer.uploads else 0)

    def plan_beside(charged: int) -> tuple[Schedule, int]:
        """Temporary files on a tmpfs leave less memory for the schedule, which in turn decides their size."""
        budget.charge_files(writer.work_folder, charged, max(lasting, 0))
        schedule, temporary = plan(budget)
        if temporary > charged and system.is_tmpfs(writer.work_folder):
            return plan_beside(temporary)
        return schedule, temporary

    try:
        schedule, temporary = plan_beside(0)
    except BudgetError:
        # More memory can mean larger files. The smallest schedule is the same for every budget, so it alone
        # decides on a refusal, and the budget which that names is sure to work.
        schedule, temporary = plan(_LeastBudget(budget.max_memory))
        budget.charge_files(writer.work_folder, temporary, max(lasting, 0))
        plan(budget)  # Refuses if even that does not fit.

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
