"""Check that an output holds what its source gives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from time import monotonic
from typing import TYPE_CHECKING, Literal, overload

from streamconv.basics.errors import os_errors_reported
from streamconv.basics.memory import Budget
from streamconv.basics.progress import OnProgress, progress_counter
from streamconv.commands.steps import StepsResult, for_each_step
from streamconv.conversion.record import Record
from streamconv.conversion.settle import Conversion, Format, Target, settle
from streamconv.engine.compare import Pair, differences
from streamconv.families.family import Topic
from streamconv.families.rules import LM_HEAD
from streamconv.settings.claims import DERIVED_HEAD_KEYS, Party
from streamconv.settings.options import (
    CheckedOptions,
    Options,
    check_callbacks,
    check_options,
    checked_location,
)
from streamconv.settings.output_head import TIED
from streamconv.settings.resolve import is_taken_on_trust
from streamconv.sources.finding import open_source, without_prefix
from streamconv.sources.parts import Parts, read_parts
from streamconv.sources.runs import ALL, Step, checked_step, list_run
from streamconv.sources.source import Source, refuse_changed
from streamconv.storage import File, locations
from streamconv.storage.locations import Location
from streamconv.verifying.pairing import pair_tensors
from streamconv.verifying.small_files import compare_small_files
from streamconv.verifying.stored_output import StoredOutput, as_output, open_stored_output, record_beside
from streamconv.weights.recognize import first_family_with_names

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class VerifyResult:
    source: str
    output: str
    dtype: str
    tensors: int
    parameters: int
    seconds: float
    compared: list[str]  # Besides every value of those tensors.
    # Settings that neither the source nor the options give, so that OUTPUT's word had to be taken.
    unchecked_settings: list[str]
    unchecked_files: list[str]


@overload
def verify(  # type: ignore[overload-overlap]
    source: Location,
    output: Location,
    *,
    step: Literal["all"],
    on_progress: OnProgress | None = ...,
    **options: Unpack[Options],
) -> StepsResult[VerifyResult]: ...


@overload
def verify(
    source: Location,
    output: Location,
    *,
    step: Step = ...,
    on_progress: OnProgress | None = ...,
    **options: Unpack[Options],
) -> VerifyResult: ...


def verify(
    source: Location,
    output: Location,
    *,
    step: Step = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[Options],
) -> VerifyResult | StepsResult[VerifyResult]:
    """Raises MismatchError at the first difference between `output` and what `source` gives."""
    checked, step = check_options(options), checked_step(step)
    budget = Budget(checked.max_memory)
    check_callbacks(on_progress=on_progress)

    def verify_one(given: str, location: str, step: Step = None) -> VerifyResult:
        with os_errors_reported(location):
            return _verify(given, location, step, checked, budget, on_progress)

    given, location = checked_location(source, "SOURCE"), checked_location(output, "OUTPUT")
    return (
        for_each_step(given, location, budget, verify_one)
        if step == ALL
        else verify_one(given, location, step)
    )


def _verify(
    given: str,
    location: str,
    step: Step,
    options: CheckedOptions,
    budget: Budget,
    on_progress: OnProgress | None,
) -> VerifyResult:
    started = monotonic()
    output = open_stored_output(without_prefix(location), budget)
    if step is None and output.record:
        given = _recorded_checkpoint(given, output.record, budget)
    source = open_source(given, budget, step, prefers_model_folder=_is_from_a_folder(output))
    if _was_imported_from(source, output):
        source, output = output.contents, as_output(source, budget)
    if output.record and output.record.source.get("size") != source.size:
        output = replace(output, record=None)  # A record of another source says nothing of this one.

    options = _with_recorded_switches(options, output)
    parts = read_parts(source, options, budget, output.claimants(options))
    if output.record and output.record.options.get("config") and not options.config:
        parts = _without_config_of_base(parts)
    target = Target(output.format, output.contents.location, verified_record=output.record)
    conversion = settle(parts, target, options, budget)
    coverage = compare_small_files(conversion, output, budget)
    pairs = pair_tensors(conversion, output, dtype_is_known=bool(output.record or options.dtype))
    _compare_values(pairs, [*conversion.weight_files, *output.contents.files], budget, on_progress)

    bytes_by_dtype: Counter[str] = Counter()
    for tensor, _ in pairs:
        bytes_by_dtype[tensor.entry.dtype.label] += tensor.entry.size
    return VerifyResult(
        source=source.name,
        output=output.contents.name,
        dtype=bytes_by_dtype.most_common(1)[0][0],
        tensors=len(pairs),
        parameters=conversion.plan.parameters,
        seconds=monotonic() - started,
        compared=coverage.compared,
        unchecked_settings=_unchecked_settings(conversion),
        unchecked_files=coverage.left_out,
    )


def _recorded_checkpoint(given: str, record: Record, budget: Budget) -> str:
    """Of a run with several checkpoints, the one that the record names."""
    run = list_run(without_prefix(given), budget)
    if run is None or len(run.checkpoints) == 1:
        return given
    name, step = record.source.get("name"), record.source.get("step")
    named = [saved for saved in run.checkpoints if locations.base_name(saved.name) == name]
    of_step = [saved for saved in named if saved.step == step]
    if of_step or (len(named) == 1 and step is None):
        return run.path_of((of_step or named)[0])
    return run.pick(step) if isinstance(step, int) else given


def _is_from_a_folder(output: StoredOutput) -> bool:
    """This matters where a run's folder also holds a Hugging Face model. Only a checkpoint has a step."""
    return output.format is Format.CHECKPOINT and not (output.record and output.record.source.get("step"))


def _was_imported_from(checkpoint: Source, folder: StoredOutput) -> bool:
    """A checkpoint that `to-easylm` made from a folder may be named first. Its JSON shows the order."""
    if not (checkpoint.is_checkpoint and checkpoint.config and folder.format is Format.FOLDER):
        return False
    if folder.record and (folder.record.source.get("name"), folder.record.source.get("size")) == (
        checkpoint.published_name,
        checkpoint.size,
    ):
        return False
    record = record_beside(checkpoint)
    return record is None or record.source.get("size") == folder.contents.size


def _with_recorded_switches(options: CheckedOptions, output: StoredOutput) -> CheckedOptions:
    """These only let a conversion pass a check, or choose its metadata, so they hold for verifying it too."""
    recorded = output.record.options if output.record else {}
    used_other_metadata = bool(recorded.get("no_metadata") or recorded.get("metadata"))
    return replace(
        options,
        adapter=options.adapter or output.format is Format.ADAPTER,
        no_metadata=options.no_metadata or (used_other_metadata and not options.metadata),
        text_only=options.text_only or bool(recorded.get("text_only")),
        no_diff_check=options.no_diff_check or bool(recorded.get("no_diff_check")),
        no_weight_check=options.no_weight_check or bool(recorded.get("no_weight_check")),
        allow_small_tokenizer=options.allow_small_tokenizer or bool(recorded.get("allow_small_tokenizer")),
    )


def _without_config_of_base(parts: Parts) -> Parts:
    """The conversion took a --config in its place, and the record stands in for that."""
    claims = tuple(claim for claim in parts.claims if claim.origin.party is not Party.BASE)
    return replace(parts, base=parts.base and replace(parts.base, config=None), claims=claims)


def _compare_values(
    pairs: Sequence[Pair], files: Sequence[File], budget: Budget, on_progress: OnProgress | None
) -> None:
    advance = progress_counter(on_progress, sum(pair.tensor.entry.size for pair in pairs))
    with closing(differences(pairs, budget, advance)) as found:
        difference = next(found, None)
    refuse_changed(files)
    if difference:
        raise difference.error()


def _unchecked_settings(conversion: Conversion) -> list[str]:
    parts, model = conversion.parts, conversion.model
    # These follow from the tensors, or from a setting that is listed.
    needless = [*DERIVED_HEAD_KEYS, *([TIED] if parts.weights.has(LM_HEAD) else [])]
    if parts.weights.is_checkpoint and first_family_with_names(parts.weights) is type(model):
        needless.append("model_type")
    if model.pad_token_id is None:  # Most models have none, and there is nothing to trust in that.
        needless.append("pad_token_id")
    topics = {key: spec.topic for key, spec in model.specs().items()}
    return [
        model.config_name(key)
        for key, decision in conversion.decisions.items()
        if key not in needless
        and is_taken_on_trust(key, decision, topics.get(key, Topic.COMPUTATION), conversion.claims)
    ]
