"""Carrying out a plan: keep what is already right, write the rest, and publish."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress
from dataclasses import dataclass, field

from streamconv.checking.compare import Pair, differences
from streamconv.engine.execute import MOST_OPEN_SHARDS, Receipts, write_shards
from streamconv.engine.kernels import UnfitValuesError
from streamconv.engine.schedule import MOST_SHARDS_TOGETHER, Schedule, make_schedule, shards_of
from streamconv.engine.tasks import write_shards_on
from streamconv.errors import SourceChangedError, StorageError
from streamconv.memory import Budget
from streamconv.output.destination import Destination, Found
from streamconv.plan import Shard, Tensor, files_of
from streamconv.progress import OnProgress, progress_counter
from streamconv.sizes import MIB, format_size

_MOST_ROUNDS = 3  # Of a source that keeps being touched.
_SMALL_TENSOR = 1 * MIB


@dataclass
class Writing:
    destination: Destination
    budget: Budget
    on_start: Callable[[], None]
    on_progress: OnProgress | None
    # Raises SourceChangedError if what the plan rests on has changed in a source that was touched.
    recheck_headers: Callable[[], None]
    executor: Executor | None = None
    max_memory: int | None = None
    spot_check: bool = False  # Whether a sample of each published shard is proof enough.

    notes: list[str] = field(default_factory=list)
    kept: list[Shard] = field(default_factory=list)  # From an earlier run.
    changed_output: bool = True

    def run(self) -> None:
        destination, plan = self.destination, self.destination.output.plan
        with destination.claimed():
            published = destination.published()
            destination.refuse_losses([found.shard.name for found in published])  # Before hours of comparing.
            published = self._matching(
                published, self.spot_check, all_or_none=not destination.output.overwrite
            )
            staying = [found.shard.name for found in published]
            destination.refuse_losses(staying)

            staged = [found for found in destination.staged() if found.shard.name not in staying]
            doubtful = [found for found in staged if not found.is_proven]
            outdated = {found.shard.name for found in doubtful} - {
                found.shard.name for found in self._matching(doubtful)
            }
            keeping = [found.shard.name for found in staged if found.shard.name not in outdated]
            kept = {*staying, *keeping}
            missing = [shard for shard in plan.shards if shard.name not in kept]
            self.kept = [shard for shard in plan.shards if shard.name in kept]

            # First, so that nothing is discarded for a run that is then refused.
            schedule = self._schedule(missing, keeping)
            self._note_discarded(len(outdated), "the source's content has changed since they were made")
            self._note_discarded(
                destination.clear(keeping),
                "they were made with other options, from another model or by another version",
            )
            self.on_start()
            try:
                receipts = self._write_until_source_holds_still(missing, schedule, published)
            except UnfitValuesError as error:
                with suppress(OSError, StorageError):
                    finished = len(destination.staged())
                    destination.clear(())
                    if finished:
                        error.add(
                            f"Its {finished} finished shards were discarded, as the same command would "
                            "fail again"
                        )
                raise
            for found in published:
                if found.file.current_version() != found.file.version:
                    raise StorageError(
                        f"{found.file.name} was changed during this run; run this again", retry=True
                    )
            self.changed_output = destination.publish(staying, receipts)

    def _note_discarded(self, count: int, reason: str) -> None:
        if count:
            self.notes.append(
                f"discarded {count} finished shard{'s' * (count > 1)} of an earlier run: {reason}"
            )

    def _matching(
        self, shards: Sequence[Found], sample: bool = False, all_or_none: bool = False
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
            for tensor in (_sample(found.shard, found is framed[0]) if sample else found.shard.tensors)
        }
        pairs = [pair for _, pair in owners.values()]
        advance = progress_counter(
            self.on_progress if pairs and all_or_none else None, sum(pair.tensor.entry.size for pair in pairs)
        )
        wrong = set()
        with closing(differences(pairs, self.budget, advance)) as found_differences:
            for difference in found_differences:
                wrong.add(owners[difference.pair.tensor.entry.name][0].shard.name)
                if all_or_none:
                    return []
        return [found for found in framed if found.shard.name not in wrong]

    def _schedule(self, shards: Sequence[Shard], keeping: Sequence[str]) -> Schedule | None:
        """Refuses a run that memory or the disk cannot hold."""
        writer = self.destination.writer
        if not shards or (self.executor and writer.uploads):
            return None
        lasting, disk = self.destination.room_needed(shards, keeping), shutil.disk_usage(writer.work_folder)
        largest = max(shard.size for shard in shards)
        most_together = MOST_SHARDS_TOGETHER
        if writer.uploads:
            most_together = max(min(most_together, disk.free // (4 * largest)), 1)
        # Files on a tmpfs change the lanes, which change the files. Two rounds come near enough.
        temporary = 0
        for _ in range(2):
            self.budget.charge_files(writer.work_folder, max(lasting, 0) + temporary)
            schedule = make_schedule(shards, self.budget, writer.write_memory, most_together)
            temporary = sum(schedule.spill_sizes) + (_most_open_bytes(schedule) if writer.uploads else 0)
        if disk.total and disk.free < lasting + temporary:  # Some network mounts report no size at all.
            advice = (
                "Shards wait there for their upload; set TMPDIR to a larger disk"
                if writer.uploads
                else "Free some space or choose another OUTPUT; an old model stays until the new one is whole"
            )
            place = writer.work_folder if writer.uploads else self.destination.name
            raise StorageError(
                f"not enough disk space: {place} has {format_size(disk.free)} free, and "
                f"{format_size(lasting + temporary)} is needed. {advice}"
            )
        return schedule

    def _write_until_source_holds_still(
        self, missing: Sequence[Shard], schedule: Schedule | None, published: Sequence[Found]
    ) -> Receipts:
        """chmod and a rewrite whose times were put back look alike, so then the shards are compared."""
        plan = self.destination.output.plan
        sources = files_of(plan.tensors)
        versions, receipts = [file.version for file in sources], dict[str, object]()
        for _ in range(_MOST_ROUNDS):
            receipts |= self._write(missing, schedule)
            before, versions = versions, [file.current_version() for file in sources]
            if versions == before:
                return receipts
            self.recheck_headers()
            written = {found.shard.name: found for found in (*self.destination.staged(), *published)}
            if len(self._matching(list(written.values()))) < len(written):
                break
            missing = [shard for shard in plan.shards if shard.name not in written]  # The Hub shows none yet.
            schedule = self._schedule(missing, [])
        touched = (file for file, version in zip(sources, versions, strict=True) if version != file.version)
        raise SourceChangedError.of(next(touched).name)

    def _write(self, shards: Sequence[Shard], schedule: Schedule | None) -> Receipts:
        output, writer = self.destination.output, self.destination.writer
        if not shards:
            return {}
        total = sum(shard.data_size for shard in output.plan.shards)
        advance = progress_counter(self.on_progress, total, total - sum(shard.data_size for shard in shards))
        if self.executor:
            return write_shards_on(
                self.executor, shards, writer, self.max_memory, output.allow_nonfinite, advance
            )
        assert schedule is not None
        return write_shards(schedule, writer, output.allow_nonfinite, advance)


def _most_open_bytes(schedule: Schedule) -> int:
    batches = [sum(shard.size for shard in shards_of(batch)) for batch in schedule.batches]
    return sum(sorted(batches)[-MOST_OPEN_SHARDS:])


def _sample(shard: Shard, with_a_matrix: bool) -> list[Tensor]:
    """Its small tensors, such as norms. Training may have left those alone, so one shard adds a matrix."""
    large = [tensor for tensor in shard.tensors if tensor.entry.size > _SMALL_TENSOR]
    smallest = sorted(large, key=lambda tensor: tensor.entry.size)[:with_a_matrix]
    return [*(tensor for tensor in shard.tensors if tensor.entry.size <= _SMALL_TENSOR), *smallest]
