"""Check a converted folder against its source: the files, the config, the index and every value."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any

from streamconv.checking.compare import Comparer, Pair
from streamconv.commands.options import CheckedOptions, Options, checked_location
from streamconv.commands.survey import Survey
from streamconv.errors import InputError, MismatchError, NotFoundError, os_errors_reported, some_of
from streamconv.formats import hf_folder, safetensors_file
from streamconv.formats.dtypes import DType
from streamconv.formats.json_file import MAX_JSON_BYTES, parse_object
from streamconv.llama.claims import Claim
from streamconv.llama.resolve import OpenSettingError
from streamconv.llama.settings import check_config_file
from streamconv.memory import Budget
from streamconv.plan import Plan, Shard
from streamconv.progress import OnProgress, progress_counter
from streamconv.storage import Folder, open_folder
from streamconv.storage.locations import Location
from streamconv.tokenizer import MAX_TOKENIZER_BYTES, TOKENIZER_FILES, load_tokenizer
from streamconv.workers import Workers

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FROM_OUTPUT = "OUTPUT's config.json"
_SAME_OPTIONS = "If convert was given options, give verify the same ones"
_ABSENT = "nothing"


@dataclass(frozen=True)
class VerifyResult:
    output: str
    dtype: str
    tensors: int
    parameters: int
    seconds: float
    # Settings that neither the source nor the options give, so that OUTPUT's word had to be taken.
    unchecked_settings: list[str]


def verify(
    source: Location, output: Location, *, on_progress: OnProgress | None = None, **options: Unpack[Options]
) -> VerifyResult:
    """Raises MismatchError at the first difference. Takes the options that `convert` was given."""
    started, checked = monotonic(), CheckedOptions(options)
    budget = Budget(checked.max_memory)
    location = checked_location(output, "OUTPUT")
    with os_errors_reported(location), Survey(source, checked) as survey:
        folder = open_folder(location)
        plan = _expected_plan(survey, folder)
        headers = _check_files(folder, plan)
        _check_small_files(survey, folder, plan)
        advance = progress_counter(on_progress, sum(shard.data_size for shard in plan.shards))
        reserved = max(survey.inputs.read_memory, folder.write_memory)
        with folder.local_copies([shard.name for shard in plan.shards]) as groups, Workers() as workers:
            comparer = Comparer(workers, survey.inputs, plan.tensors, budget, reserved)
            for files in groups:
                pairs = [
                    Pair(tensor, files[shard.name], headers[shard.name].tensors[tensor.entry.name][1])
                    for shard in plan.shards
                    if shard.name in files
                    for tensor in shard.tensors
                ]
                comparer.compare(pairs, advance)
                for file in files.values():
                    file.check_unchanged()
        survey.inputs.check_unchanged()
        unchecked = [key for key, setting in survey.settings.items() if setting.origin == _FROM_OUTPUT]
        seconds = monotonic() - started
        return VerifyResult(
            folder.name, plan.dtype.label, len(plan.tensors), plan.parameters, seconds, unchecked
        )


@contextmanager
def _damage_is_a_mismatch() -> Iterator[None]:
    try:
        yield
    except (InputError, NotFoundError) as error:
        raise MismatchError(str(error)) from None


def _read(folder: Folder, name: str, limit: int) -> bytes:
    with _damage_is_a_mismatch(), closing(folder.open(name)) as file:
        return file.read_whole(limit, "such a file")


def _document(folder: Folder, name: str) -> dict[str, Any]:
    with _damage_is_a_mismatch():
        return parse_object(_read(folder, name, MAX_JSON_BYTES), name)


def _header(folder: Folder, name: str) -> safetensors_file.Header:
    with _damage_is_a_mismatch(), closing(folder.open(name)) as file:
        return safetensors_file.read_header(file)


def _expected_plan(survey: Survey, folder: Folder) -> Plan:
    try:
        plan = survey.plan
    except OpenSettingError:
        try:
            stated = check_config_file(_document(folder, hf_folder.CONFIG), ignore_unknown=True)
        except ValueError as error:
            raise MismatchError(f"{hf_folder.CONFIG}: {error}") from None
        survey.settle_open_settings(Claim(_FROM_OUTPUT, stated))
        plan = survey.plan
    if survey.options.dtype_given:
        return plan
    # Either every tensor kept its dtype, or all were cast to one.
    dtypes: set[DType] = set()
    for shard in plan.shards:
        found = _header(folder, shard.name).tensors
        dtypes.update(entry.dtype for entry, _ in found.values())
    return survey.plan_for(dtypes.pop()) if len(dtypes) == 1 else plan


def _check_files(folder: Folder, plan: Plan) -> dict[str, safetensors_file.Header]:
    ours = {hf_folder.INDEX, *(shard.name for shard in plan.shards)}
    stale = sorted(name for name in folder.files() if hf_folder.is_weight_file(name) and name not in ours)
    if stale:
        raise MismatchError(f"{folder.name} holds the stale {some_of(stale)}, which loaders may use instead")
    return {shard.name: _checked_header(folder, shard) for shard in plan.shards}


def _checked_header(folder: Folder, shard: Shard) -> safetensors_file.Header:
    header = _header(folder, shard.name)
    for tensor in shard.tensors:
        entry = tensor.entry
        if entry.name not in header.tensors:
            raise MismatchError(
                f"{shard.name} lacks {entry.name}; it holds {some_of(list(header.tensors), 1)}", entry.name
            )
        found = header.tensors[entry.name][0]
        if found != entry:
            raise MismatchError(
                f"{entry.name} is {found.dtype.label} {list(found.shape)}, "
                f"where {entry.dtype.label} {list(entry.shape)} is expected",
                entry.name,
            )
    for name in header.tensors.keys() - {tensor.entry.name for tensor in shard.tensors}:
        raise MismatchError(f"{shard.name} holds {name[:200]}, which does not belong there", name)
    if header.metadata != safetensors_file.METADATA:
        raise MismatchError(f"{shard.name} lacks the metadata that transformers needs")
    return header


def _check_small_files(survey: Survey, folder: Folder, plan: Plan) -> None:
    for name, content in plan.small_files.items():
        if name in TOKENIZER_FILES:
            if _read(folder, name, MAX_TOKENIZER_BYTES) != content:
                raise MismatchError(f"{name} differs from what --tokenizer gives. {_SAME_OPTIONS}")
            continue
        found = _document(folder, name)
        for key, expected, actual in _differences(parse_object(content, name), found):
            if not _follows_own_tokenizer(survey, folder, key, found.get(key)):
                advice = "" if name == hf_folder.INDEX else f". {_SAME_OPTIONS}"
                raise MismatchError(
                    f"{name} has {actual} for {key[:200]}, where {expected} is expected{advice}"
                )


def _differences(expected: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    for key in {**expected, **found}:
        ours, theirs = expected.get(key), found.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _differences(ours, theirs)
        elif (
            ours != theirs
            or (key in expected) != (key in found)
            or (type(ours) is int) > (type(theirs) is int)
        ):
            shown = (reprlib.repr(side[key]) if key in side else _ABSENT for side in (expected, found))
            yield key, next(shown), next(shown)


def _follows_own_tokenizer(survey: Survey, folder: Folder, key: str, value: object) -> bool:
    """Without --tokenizer, BOS and EOS may have come from the tokenizer that convert put in OUTPUT."""
    if (
        key not in ("bos_token_id", "eos_token_id")
        or survey.tokenizer
        or survey.settings[key].origin.startswith("--")
    ):
        return False
    if TOKENIZER_FILES.isdisjoint(folder.files()):
        return False
    with _damage_is_a_mismatch():
        return load_tokenizer(folder.location).token_ids.get(key) == value
