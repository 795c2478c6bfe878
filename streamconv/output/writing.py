"""Carrying out a plan: keep what is already right, write the rest, and publish."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress
from dataclasses import dataclass

from streamconv.checking.compare import Pair, differences
from streamconv.engine.execute import MOST_OPEN_SHARDS, Receipts, write_shards
from streamconv.engine.kernels import UnfitValuesError
from streamconv.engine.schedule import MOST_SHARDS_TOGETHER, Schedule, make_schedule, shards_of
from streamconv.engine.tasks import write_shards_on
from streamconv.errors import SourceChangedError, StorageError
from streamconv.memory import Budget
from streamconv.output.destination import Destination, Found
from streamconv.plan import Shard
from streamconv.progress import OnProgress, progress_counter
from streamconv.sizes import format_size


@dataclass(frozen=True)
class Written:
    kept: list[Shard]  # Those that an earlier attempt had finished.
    changed_output: bool  # False if OUTPUT already held this conversion.
    discarded: list[str]  # Sentences about earlier work that could not be used.


def write(
    destination: Destination,
    budget: Budget,
    *,
    on_start: Callable[[list[str]], None],
    on_progress: OnProgress | None,
    executor: Executor | None = None,
) -> Written:
    """`on_start` is called once every check has passed, with the sentences about discarded work."""
    output, shards = destination.output, destination.output.plan.shards
    with destination.claimed():
        published = destination.published()
        destination.refuse_losses(_names(published))  # Before hours of comparing.
        published = _matching(published, budget, on_progress, all_or_none=not output.overwrite)
        staying = _names(published)
        destination.refuse_losses(staying)

        staged = [found for found in destination.staged() if found.shard.name not in staying]
        doubtful = [found for found in staged if not found.is_proven]
        outdated = set(_names(doubtful)) - set(_names(_matching(doubtful, budget)))
        keeping = [name for name in _names(staged) if name not in outdated]
        kept = {*staying, *keeping}
        missing = [shard for shard in shards if shard.name not in kept]

        # Scheduling comes first, so that nothing is discarded for a conversion that is then refused.
        workers_plan_alone = executor and destination.writer.uploads
        schedule = (
            None if workers_plan_alone or not missing else _schedule(destination, budget, missing, keeping)
        )
        discarded = _about_discarded(len(outdated), destination.clear(keeping))
        on_start(discarded)

        total = sum(shard.data_size for shard in shards)
        receipts: Receipts = {}
        try:
            if missing:
                advance = progress_counter(on_progress, total, total - sum(s.data_size for s in missing))
                writer = destination.writer
                if executor:
                    receipts = write_shards_on(
                        executor, missing, writer, budget.max_memory, output.allow_nonfinite, advance
                    )
                elif schedule:
                    receipts = write_shards(schedule, writer, output.allow_nonfinite, advance)
        except UnfitValuesError as error:
            _discard_everything(destination, error)
            raise

        for file in output.sources:
            if file.current_version() != file.version:
                raise SourceChangedError.of(file.name)
        for found in published:
            if found.file.current_version() != found.file.version:
                raise StorageError(
                    f"{found.file.name} was changed while this command ran; run it again", retry=True
                )
        changed_output = destination.publish(staying, receipts)
    return Written([shard for shard in shards if shard.name in kept], changed_output, discarded)


def _names(shards: Sequence[Found]) -> list[str]:
    return [found.shard.name for found in shards]


def _about_discarded(outdated: int, of_other_conversions: int) -> list[str]:
    reasons = {
        "the source's content has changed since they were made": outdated,
        "they were made with other options, from another model or by another version": of_other_conversions,
    }
    return [
        f"discarded {count} finished shard{'s' * (count > 1)} of an earlier run: {reason}"
        for reason, count in reasons.items()
        if count
    ]


def _discard_everything(destination: Destination, error: UnfitValuesError) -> None:
    with suppress(OSError, StorageError):
        finished = len(destination.staged())
        destination.clear(())
        if finished:
            error.add(f"Its {finished} finished shards were discarded, as the same command would fail again")


def _matching(
    shards: Sequence[Found], budget: Budget, on_progress: OnProgress | None = None, all_or_none: bool = False
) -> list[Found]:
    """Those that hold what the source now gives. `all_or_none` stops at the first that does not."""
    framed = [
        found
        for found in shards
        if all(
            found.file.read(found.start + offset, len(data)) == data
            for offset, data in found.shard.layout.literals
        )
    ]
    owners = {
        tensor.entry.name: (found, Pair(tensor, found.shard.stored(tensor, found.file, found.start)))
        for found in framed
        for tensor in found.shard.tensors
    }
    pairs = [pair for _, pair in owners.values()]
    advance = progress_counter(
        on_progress if pairs and all_or_none else None, sum(pair.tensor.entry.size for pair in pairs)
    )
    wrong = set()
    with closing(differences(pairs, budget, advance)) as found_differences:
        for difference in found_differences:
            wrong.add(owners[difference.pair.tensor.entry.name][0].shard.name)
            if all_or_none:
                return []
    return [found for found in framed if found.shard.name not in wrong]


def _schedule(
    destination: Destination, budget: Budget, shards: Sequence[Shard], keeping: Sequence[str]
) -> Schedule:
    """Refuses a conversion that memory or the disk cannot hold."""
    writer = destination.writer
    lasting, disk = destination.room_needed(shards, keeping), shutil.disk_usage(writer.work_folder)
    largest = max(shard.size for shard in shards)
    most_together = MOST_SHARDS_TOGETHER
    if writer.uploads:
        most_together = max(min(most_together, disk.free // (4 * largest)), 1)
    # Files on a tmpfs change the lanes, which change the files. Two rounds come near enough.
    temporary = 0
    for _ in range(2):
        budget.charge_files(writer.work_folder, max(lasting, 0) + temporary)
        schedule = make_schedule(shards, budget, writer.write_memory, most_together)
        temporary = sum(schedule.spill_sizes) + (_most_open_bytes(schedule) if writer.uploads else 0)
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
