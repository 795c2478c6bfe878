"""Carrying out a plan: keep the shards that are already right, write the rest, and publish."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from streamconv.basics.errors import StorageError
from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress, progress_counter
from streamconv.engine.execute import Receipts, write_shards
from streamconv.engine.kernels import UnfitValuesError
from streamconv.engine.plan import Shard
from streamconv.engine.schedule import Schedule
from streamconv.engine.tasks import write_shards_on
from streamconv.formats.crc import DamagedValuesError
from streamconv.output.comparing import right_shards
from streamconv.output.destination import Destination
from streamconv.output.room import schedule_that_fits
from streamconv.output.rules import SmallFilesError
from streamconv.sources.source import refuse_changed


@dataclass(frozen=True)
class Written:
    kept: list[Shard]  # Those that an earlier attempt had finished.
    changed_output: bool  # False if OUTPUT already held this conversion.


def write(
    destination: Destination,
    budget: Budget,
    *,
    on_start: Callable[[list[str], list[str]], None],
    on_progress: OnProgress | None,
    executor: Executor | None = None,
) -> Written:
    """`on_start` is called once every check has passed, with the notes on discarded work and the others."""
    output, shards = destination.output, destination.output.plan.shards
    with destination.claimed(budget):
        published = destination.published()
        if destination.why_unwritable and len(published) < len(shards):
            raise destination.why_unwritable
        # Comparing shards may take hours, so first refuse what would be refused even if they all match.
        # SmallFilesError has to wait, as its message says that OUTPUT holds these weights.
        with suppress(SmallFilesError):
            destination.changes([found.shard.name for found in published])
        # --overwrite trusts no proof, so that it repairs a shard that went bad without getting a new version.
        compare = partial(
            right_shards, budget=budget, on_progress=on_progress, trusts_proof=not output.overwrite
        )
        # Without --overwrite, one wrong shard is enough to refuse.
        staying = compare(published, all_or_none=destination.is_one_file or not output.overwrite)
        changes = destination.changes(staying)
        notes = [changes.note] if changes.note else []
        if destination.why_unwritable:
            if changes.to_write or changes.to_remove:
                raise destination.why_unwritable
            on_start([], notes)
            return Written(list(shards), changed_output=False)

        staged = [found for found in destination.staged() if found.shard.name not in staying]
        keeping = compare(staged)
        kept = [shard for shard in shards if shard.name in staying or shard.name in keeping]
        missing = [shard for shard in shards if shard.name not in staying and shard.name not in keeping]

        schedule = None
        # An executor's workers that upload their shards take none of this machine's disk.
        if missing and not (executor and destination.writer.uploads):
            schedule = schedule_that_fits(destination, budget, missing, keeping)
        # Only now, so that nothing is discarded for a conversion that is then refused.
        discarded = _about_discarded(len(staged) - len(keeping), destination.clear(keeping))
        on_start(discarded, [*notes, *destination.notes(missing)])

        receipts = _write_missing(destination, missing, schedule, budget, on_progress, executor)
        refuse_changed(output.sources)
        for file in staying.values():
            if file.has_changed():
                raise StorageError(
                    f"{file.name} was changed by something else while this command ran; run it again",
                    retry=True,
                )
        return Written(kept, destination.publish(staying, receipts))


def _about_discarded(outdated: int, of_other_conversions: int) -> list[str]:
    reasons = {
        "the source's content has changed since then": outdated,
        "it had other options, another source or another version of streamconv": of_other_conversions,
    }
    return [
        f"discarded {count} finished shard{'s' * (count > 1)} of an earlier attempt: {reason}"
        for reason, count in reasons.items()
        if count
    ]


def _write_missing(
    destination: Destination,
    missing: Sequence[Shard],
    schedule: Schedule | None,
    budget: Budget,
    on_progress: OnProgress | None,
    executor: Executor | None,
) -> Receipts:
    if not missing:
        return {}
    writer, allow_nonfinite = destination.writer, destination.output.allow_nonfinite
    total = _data_size(destination.output.plan.shards)
    advance = progress_counter(on_progress, total, total - _data_size(missing))
    try:
        if executor:
            return write_shards_on(executor, missing, writer, budget.max_memory, allow_nonfinite, advance)
        assert schedule is not None
        return write_shards(schedule, writer, allow_nonfinite, advance)
    except (UnfitValuesError, DamagedValuesError) as error:
        with suppress(OSError, StorageError):
            finished = destination.staged()
            destination.clear(())
            if finished:
                error.add("The finished shards were discarded, as the same command would fail again")
        raise


def _data_size(shards: Iterable[Shard]) -> int:
    return sum(shard.data_size for shard in shards)
