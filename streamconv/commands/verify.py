"""Check a checkpoint and a folder against each other, whichever was made from the other."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Literal, overload

from streamconv.checking.compare import Difference, Pair, differences
from streamconv.commands import folder_checks
from streamconv.commands.folder_checks import damage_is_a_mismatch
from streamconv.commands.options import DTYPES, CheckedOptions, Options, check_callbacks, checked_location
from streamconv.commands.pairing import FROM_OUTPUT, pairs_by_config, pairs_by_record
from streamconv.commands.steps import StepsResult, for_each_step
from streamconv.commands.survey import Survey
from streamconv.errors import InputError, NotFoundError, SourceChangedError, os_errors_reported
from streamconv.formats.hf_folder import file_names, refuse_adapter
from streamconv.formats.json_file import read_object
from streamconv.memory import Budget
from streamconv.plan import files_of
from streamconv.progress import OnProgress, progress_counter
from streamconv.record import RECORD, Record, parse_record
from streamconv.settings.claims import config_name
from streamconv.settings.hf_config import Config, parse_config
from streamconv.sources.runs import ALL, Step, checked_step, find_checkpoint
from streamconv.storage import File, Folder, locations, open_file, open_folder
from streamconv.storage.locations import Location

if TYPE_CHECKING:
    from typing_extensions import Unpack

# These only let a conversion pass a check, or choose its metadata, so they hold for its verification too.
_REMEMBERED_SWITCHES = ("no_diff_check", "no_weight_check", "text_only", "allow_small_tokenizer")
_MOST_ROUNDS = 3


@dataclass(frozen=True)
class VerifyResult:
    output: str
    dtype: str
    tensors: int
    parameters: int
    seconds: float
    # Settings that neither the source nor the options give, so that OUTPUT's word had to be taken.
    unchecked_settings: list[str]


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
    """`source` is the checkpoint and `output` the folder. Raises MismatchError at the first difference."""
    checked, step = CheckedOptions(options), checked_step(step)
    budget = checked.budget()
    check_callbacks(on_progress=on_progress)

    def verify_one(checkpoint: str, location: str, step: Step = None) -> VerifyResult:
        with os_errors_reported(location):
            return _verify(
                find_checkpoint(checkpoint, step), open_folder(location), checked, budget, on_progress
            )

    given, location = checked_location(source, "SOURCE"), checked_location(output, "OUTPUT")
    return for_each_step(given, location, verify_one) if step == ALL else verify_one(given, location, step)


def _verify(
    checkpoint: str, folder: Folder, options: CheckedOptions, budget: Budget, on_progress: OnProgress | None
) -> VerifyResult:
    started = monotonic()
    survey = Survey(checkpoint, options, budget)
    with damage_is_a_mismatch():
        names = file_names(folder)
        refuse_adapter(folder, names)
        record = parse_record(read_object(folder.open(RECORD), budget)) if RECORD in names else None
    # A record of another source says nothing of this one. The checkpoint may have been made from the folder.
    trainer_config = _trainer_config_beside(survey)
    if record and not _is_of(record, survey.source.file, may_be_renamed=not trainer_config):
        record = None
    if record:
        survey = _recalling(record, checkpoint, options, budget)
    with survey.blaming_changes():
        ways = (
            [pairs_by_record(survey, folder, record)]
            if record
            else pairs_by_config(survey, folder, trainer_config)
        )
        pairs = _compare_while_unchanged(ways, survey, on_progress)
    family, sizes = survey.weights.family, dict[str, int]()
    for _, found in pairs:
        sizes[found.view.dtype.label] = sizes.get(found.view.dtype.label, 0) + found.view.size
    specs = {config_name(family, key): spec for key, spec in family.specs().items()}
    unchecked = [
        key
        for key, setting in survey.settings.items()
        if setting.origin.startswith((RECORD, FROM_OUTPUT))
        and (key not in specs or not key.endswith("_token_id"))
    ]
    parameters = sum(found.view.rows * found.view.columns for _, found in pairs)
    return VerifyResult(
        folder.name,
        max(sizes, key=sizes.__getitem__),
        len(pairs),
        parameters,
        monotonic() - started,
        unchecked,
    )


def _is_of(record: Record, checkpoint: File, may_be_renamed: bool) -> bool:
    has_its_name = record.source.get("name") == locations.base_name(checkpoint.location)
    return record.source.get("size") == checkpoint.size and (has_its_name or may_be_renamed)


def _trainer_config_beside(survey: Survey) -> Config | None:
    """`to-easylm` leaves one, which shows that the checkpoint came from a folder, and in which layout."""
    location = survey.source.file.location
    if not locations.is_web(location):
        with suppress(NotFoundError, InputError):
            file = open_file(f"{location}.json")
            config = parse_config(read_object(file, survey.budget), file.name, FROM_OUTPUT)
            return config if "max_sequence_length" in config.document else None
    return None


def _recalling(record: Record, checkpoint: str, options: CheckedOptions, budget: Budget) -> Survey:
    """A survey that falls back on the record, so that nothing has to be typed twice."""
    remembered: dict[str, object] = {name: True for name in _REMEMBERED_SWITCHES if record.options.get(name)}
    if (record.options.get("no_metadata") or record.options.get("metadata")) and not options.is_set(
        "metadata"
    ):
        remembered["no_metadata"] = True
    if record.options.get("dtype") in tuple(DTYPES):
        remembered["dtype"] = record.options["dtype"]
    given = {name: value for name, value in options.given.items() if value is not False}
    survey = Survey(checkpoint, CheckedOptions(remembered | given), budget)
    with damage_is_a_mismatch():
        folder_checks.recall(record, survey)
    return survey


def _first_difference(
    pairs: Sequence[Pair], budget: Budget, on_progress: OnProgress | None
) -> Difference | None:
    advance = progress_counter(on_progress, sum(pair.tensor.entry.size for pair in pairs))
    with closing(differences(pairs, budget, advance)) as found:
        return next(found, None)


def _compare_while_unchanged(
    ways: Sequence[list[Pair]], survey: Survey, on_progress: OnProgress | None
) -> list[Pair]:
    """Returns the pairs with the folder's weights as what was found."""
    files = list({*files_of([pair.tensor for pair in ways[0]]), *(pair.found.view.file for pair in ways[0])})
    versions = [file.version for file in files]
    for _ in range(_MOST_ROUNDS):
        first = None
        for pairs in ways:
            difference = _first_difference(pairs, survey.budget, on_progress)
            first = difference and (first or difference)
            if difference is None:
                break
        before, versions = versions, [file.current_version() for file in files]
        if versions == before:
            if first:
                raise first.error()
            return next(pairs for pairs in ways if not pairs[0].tensor.transposed)
        survey.source.refuse_changed_files()
    raise SourceChangedError.of(survey.source.file.name)
