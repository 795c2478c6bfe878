"""Finding the checkpoint that a user means in a run folder, and the metadata that was saved beside it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from streamconv.errors import InputError, StorageError, StreamconvError, UsageError, some_of
from streamconv.formats.checkpoint import starts_like_a_checkpoint
from streamconv.formats.hf_folder import file_names, is_weight_file
from streamconv.formats.signatures import SIGNATURE_BYTES
from streamconv.sources.metadata import MAX_METADATA_BYTES, Metadata, parse_metadata
from streamconv.storage import Folder, is_folder, locations, open_file, open_folder, open_if_present

LATEST, ALL = "latest", "all"
Step = int | str | None

# Users often give the wrong one of these, so the bytes decide what the file is.
_LOAD_PREFIX = re.compile(r"(?i)(params|trainstate_params|trainstate|flax_params|flax)::")
_TRAINER_NAME = re.compile(r"(value_)?streaming_(params|train_state)(?:_(\d{1,18}))?")
_STEP_FOLDER = re.compile(r"(?:checkpoint|milestone)_(\d{1,18})")
_ORBAX_MARKERS = {"_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt", "_sharding", "commit_success.txt"}
_ORBAX_FOLDERS = {"params_latest", "train_state_latest"}
_MOST_FILES_TO_OPEN = 100


@dataclass(frozen=True)
class Checkpoint:
    step: int | None
    name: str  # Its path within the run folder.
    kind: str  # "params" or "train state", and with "value " before it, PPO's value model.
    size: int


@dataclass(frozen=True)
class Run:
    location: str
    checkpoints: list[Checkpoint] = field(default_factory=list)  # By step, and within one the best first.

    @property
    def policies(self) -> list[Checkpoint]:
        """A value model is converted only when its file is named."""
        return [saved for saved in self.checkpoints if not saved.kind.startswith("value")] or self.checkpoints

    @property
    def steps(self) -> list[int]:
        return sorted({saved.step for saved in self.policies if saved.step is not None})

    def pick(self, step: Step) -> str:
        candidates = self.policies
        if step is None and len(candidates) > 1:
            raise InputError(
                f"{self.location} holds several checkpoints; choose with --step N, --step latest or "
                f"--step all, or give one of them: {some_of([saved.name for saved in candidates], 50)}"
            )
        if step == LATEST and self.steps:
            self.refuse_unknown_steps()
            step = self.steps[-1]
        chosen = [saved for saved in candidates if step in (None, LATEST, saved.step)]
        if not chosen:
            steps = some_of([str(known) for known in self.steps], 50) or "not known"
            raise InputError(f"{self.location} holds no checkpoint of step {step}; its steps are {steps}")
        return locations.child(self.location, chosen[0].name)

    def refuse_unknown_steps(self) -> None:
        for saved in self.policies:
            if saved.step is None:
                raise InputError(
                    f"no metadata.pkl gives the step of {saved.name} in {self.location}; give a "
                    "checkpoint's own path, or --step N"
                )


def checked_step(step: object) -> Step:
    word = str(step).strip().lower() if isinstance(step, (int, str)) else ""
    if step is not None and not re.fullmatch(rf"\d{{1,18}}|{LATEST}|{ALL}", word):
        raise UsageError(f"--step is {step!r}; give a step's number, {LATEST} or {ALL}")
    return None if step is None else int(word) if word.isdigit() else word


def without_prefix(given: str) -> str:
    prefix = _LOAD_PREFIX.match(given)
    location = locations.normalize(given[prefix.end() :]) if prefix else given
    if not location:
        raise InputError(f"{given} lacks the path after its prefix")
    return location


def list_run(location: str) -> Run:
    folder, found = open_folder(location), []
    for path in ["", *filter(_STEP_FOLDER.fullmatch, folder.subfolders())]:
        for name, size in folder.files(path).items():
            match = _TRAINER_NAME.fullmatch(name)
            if match:
                own = f"{path}/{name}".lstrip("/")
                step = step_in_name(locations.child(location, own))
                kind = f"{match[1] or ''}{match[2]}".replace("_", " ")
                # The trainer overwrites an unnumbered file in place, so a numbered one is the safer choice.
                found.append(
                    (
                        step is None,
                        Checkpoint(_step_in_metadata(location) if step is None else step, own, kind, size),
                    )
                )
    found.sort(key=lambda pair: (pair[1].step is None, pair[1].step, pair[1].kind, pair[0], pair[1].name))
    return Run(location, [saved for _, saved in found])


def _step_in_metadata(folder: str) -> int | None:
    try:
        return load_metadata(locations.child(folder, "metadata.pkl")).step
    except StreamconvError as error:
        if error.retry:  # Converting reports a lasting fault, unless told to do without the file.
            raise
    return None


def is_model_folder(location: str) -> bool:
    """A Hugging Face folder that holds no trainer's checkpoint."""
    if not is_folder(location):
        return False
    names = file_names(open_folder(location))
    return any(map(is_weight_file, names)) and not any(map(_TRAINER_NAME.fullmatch, names))


def find_checkpoint(given: str, step: Step = None) -> str:
    location = without_prefix(given)
    if not is_folder(location):
        if step is not None:
            open_file(location)
            raise UsageError(
                f"--step chooses among the checkpoints of a run folder, and {location} is a file"
            )
        return location
    run = list_run(location)
    if run.checkpoints:
        return run.pick(step)
    folder = open_folder(location)
    files = sorted(folder.files())
    found = [name for name in files[:_MOST_FILES_TO_OPEN] if step is None and _is_checkpoint(folder, name)]
    if len(found) == 1:
        return locations.child(location, found[0])
    if found:
        raise InputError(f"{location} holds several checkpoints; give one of them: {some_of(found, 50)}")
    subfolders = sorted(name for name in folder.subfolders() if not name.startswith("."))
    if any(map(is_weight_file, files)):
        raise InputError(
            f"{location} is already a converted Hugging Face folder, which transformers loads as it is. "
            "SOURCE is the EasyLM checkpoint, and comes before OUTPUT. For the way back, use `streamconv "
            "to-easylm`"
        )
    if _ORBAX_MARKERS.intersection(files) or _ORBAX_FOLDERS.intersection(subfolders):
        raise InputError(
            f"{location} is an Orbax checkpoint, which streamconv cannot read. Restore it with Orbax and "
            "save the parameters with flax.serialization.msgpack_serialize"
        )
    hint = f"; try one of its subfolders: {some_of(subfolders)}" if subfolders else ""
    raise InputError(f"{location} holds no EasyLM checkpoint, such as streaming_params{hint}")


def _is_checkpoint(folder: Folder, name: str) -> bool:
    try:
        return starts_like_a_checkpoint(folder.open(name).read(0, SIGNATURE_BYTES))
    except StreamconvError as error:
        if error.retry:  # A dangling link or a pipe is no checkpoint, but a busy server may hide one.
            raise
        return False


def step_in_name(checkpoint: str) -> int | None:
    match = _TRAINER_NAME.fullmatch(locations.base_name(checkpoint))
    if match and match[3]:
        return int(match[3])
    folder = match and _STEP_FOLDER.fullmatch(locations.base_name(locations.parent(checkpoint)))
    return int(folder[1]) if folder else None


def load_metadata(location: str) -> Metadata:
    """It is known by its file's name alone, as that name gets published."""
    return parse_metadata(
        open_file(location).read_whole(MAX_METADATA_BYTES, "metadata"), locations.base_name(location)
    )


def find_metadata(checkpoint: str) -> Metadata | None:
    """A milestone's own metadata, or else the run's, which describes the same model."""
    step = step_in_name(checkpoint)
    for name in ["metadata.pkl"] if step is None else [f"metadata_{step}.pkl", "metadata.pkl"]:
        try:
            file = open_if_present(locations.child(locations.parent(checkpoint), name))
            content = file.read_whole(MAX_METADATA_BYTES, "metadata") if file else None
        except (StorageError, InputError) as error:
            error.add("It may hold the model's settings: give a copy with --metadata, or pass --no-metadata")
            raise
        if content is not None:
            return parse_metadata(content, name)
    return None
