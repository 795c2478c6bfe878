"""From what the user typed to the source that is meant."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

from streamconv.basics.errors import InputError, SourceChangedError, StreamconvError, UsageError, some_of
from streamconv.basics.memory import Budget, BudgetError
from streamconv.formats import hf_folder
from streamconv.formats.checkpoint import starts_like_a_checkpoint
from streamconv.formats.signatures import SIGNATURE_BYTES
from streamconv.settings.options import CheckedOptions, checked_location
from streamconv.settings.questions import is_among
from streamconv.sources.checkpoint_file import read_checkpoint
from streamconv.sources.meta_folder import holds_meta_model, read_meta_folder
from streamconv.sources.model_folder import holds_hf_model, read_hf_folder
from streamconv.sources.peft_folder import read_peft_folder
from streamconv.sources.runs import Run, Step, list_run, step_in, unless_unusable
from streamconv.sources.saves import step_in_name
from streamconv.sources.source import Source
from streamconv.sources.unread_files import unread_files
from streamconv.sources.unreadable import no_model_in
from streamconv.storage import Folder, is_folder, locations, open_file, open_folder

# Users often give the wrong one of these, so the bytes decide what the file is.
_LOAD_PREFIX = re.compile(r"(?i)(params|trainstate_params|trainstate|flax_params|flax)::")
_MOST_FILES_TO_OPEN = 100

# For each kind of folder, the test of its files' names and its reader. The first that fits is taken: Mistral
# publishes its own layout beside Hugging Face's.
_READERS = (
    (hf_folder.is_adapter_folder, read_peft_folder),
    (holds_hf_model, read_hf_folder),
    (holds_meta_model, read_meta_folder),
)


def without_prefix(given: str) -> str:
    prefix = _LOAD_PREFIX.match(given)
    if not prefix:
        return given
    if given == prefix[0]:
        raise InputError(f"{given} lacks the path after its prefix")
    return checked_location(given[prefix.end() :], f"the path after {prefix[0]}")


def open_source(
    given: str | Run, options: CheckedOptions, budget: Budget, step: Step = None, prefers_model: bool = False
) -> Source:
    """A run's folder stands for its checkpoint, unless it also holds a model and that is preferred."""
    if isinstance(given, Run):
        return _open_save(given, step, options, budget)
    location = without_prefix(given)
    if not is_folder(location):
        source = _open_file(location, options, budget)
    elif step is None and prefers_model and holds_a_model(open_folder(location)):
        source = open_model_folder(location, options, budget)
    elif run := find_run(location, options, budget):
        if step is None and run.location != location and holds_a_model(open_folder(location)):
            raise InputError(
                f"{location} holds a model at its top, and the run {run.location}. For the run, give its "
                f"path or --step. For the model, pass --ignore-file {locations.base_name(run.location)}"
            )
        return _open_save(run, step, options, budget)
    else:
        source = _open_other_folder(location, options, budget)
    if step is not None:
        kind = "no training run" if is_folder(location) else "a file"
        raise UsageError(f"--step chooses among the checkpoints of a run folder, and {location} is {kind}")
    return source


def _open_save(run: Run, step: Step, options: CheckedOptions, budget: Budget) -> Source:
    saved = run.pick(step)
    source = read_checkpoint(run.path_of(saved), options, budget)
    # Since the run was listed, the trainer may have put a later step under this name.
    has_a_number = step_in_name(source.location) is not None
    if step is not None and not has_a_number and step_in(source.files[0], budget) != saved.step:
        raise SourceChangedError(
            f"{source.name} no longer holds step {saved.step}, as the trainer has saved again. Repeat the "
            "command, or use --step milestones while it trains",
            retry=True,
        )
    return replace(source, given_folder=run.location)


def runs_in(location: str, budget: Budget) -> list[Run]:
    """The folder itself, or else its subfolders: the trainer's logger makes one for each launch."""
    if (run := list_run(location, budget)) or locations.is_web(location) or not is_folder(location):
        return [run] if run else []
    names = sorted(name for name in open_folder(location).subfolders() if not name.startswith("."))
    runs = (unless_unusable(partial(list_run, locations.child(location, name), budget)) for name in names)
    return list(filter(None, runs))


def find_run(location: str, options: CheckedOptions, budget: Budget) -> Run | None:
    """The one run that this folder stands for."""
    runs = [
        run
        for run in runs_in(location, budget)
        if not is_among(locations.base_name(run.location), options.ignore_file)
    ]
    others = (
        _loose_checkpoints(open_folder(location), location) if runs and runs[0].location != location else []
    )
    if len(runs) + len(others) > 1:
        choices = some_of([*(run.summary() for run in runs), *others], 50)
        raise InputError(f"{location} holds several runs or checkpoints; give one of them: {choices}")
    return runs[0] if runs else None


def holds_a_model(folder: Folder) -> bool:
    names = hf_folder.file_names(folder, also=[hf_folder.CONFIG])
    return any(holds(names) for holds, _ in _READERS)


def open_model_folder(location: str, options: CheckedOptions, budget: Budget) -> Source:
    folder = open_folder(location)
    listed = hf_folder.file_names(folder, also=[hf_folder.CONFIG])
    names = [name for name in listed if not is_among(name, options.ignore_file)]
    readers = [read for holds, read in _READERS if holds(names)]
    if not readers and len(names) < len(listed):
        raise InputError(f"--ignore-file leaves no model in {folder.name}; name only the files to go without")
    if not readers:
        raise no_model_in(folder)
    if not options.base and len(readers) > 1 and readers[0] is read_peft_folder:
        del readers[0]  # An adapter that lies beside whole weights is meant only with --base.
    source = readers[0](folder, names, options, budget)
    return replace(
        source,
        given_folder=location,
        questions=(*source.questions, *unread_files(source, listed, options.ignore_file)),
    )


def _open_file(location: str, options: CheckedOptions, budget: Budget) -> Source:
    name, folder = locations.base_name(location), locations.parent(location)
    config = locations.child(folder, hf_folder.CONFIG)
    if name in hf_folder.FLAX_ENTRY_POINTS and unless_unusable(partial(open_file, config)) is not None:
        return read_hf_folder(open_folder(folder), [name, hf_folder.CONFIG], options, budget)
    try:
        return read_checkpoint(location, options, budget)
    except StreamconvError as error:
        # On the web, nothing but a trial tells a folder's address from a file's.
        if error.retry or isinstance(error, BudgetError) or not locations.is_web(location):
            raise
        if not unless_unusable(lambda: holds_a_model(open_folder(location))):
            raise
    return open_model_folder(location, options, budget)


def _open_other_folder(location: str, options: CheckedOptions, budget: Budget) -> Source:
    """One that is no training run."""
    folder = open_folder(location)
    if holds_a_model(folder):
        return open_model_folder(location, options, budget)
    checkpoints = _loose_checkpoints(folder, location)
    if len(checkpoints) == 1:
        return replace(read_checkpoint(checkpoints[0], options, budget), given_folder=location)
    if checkpoints:
        raise InputError(
            f"{location} holds several checkpoints; give one of them: {some_of(checkpoints, 50)}"
        )
    raise no_model_in(folder)


def _loose_checkpoints(folder: Folder, location: str) -> list[str]:
    """Those that no trainer named. A Flax folder's shards are none."""

    def is_checkpoint(name: str) -> bool:
        head = unless_unusable(lambda: folder.open(name).read(0, SIGNATURE_BYTES))
        return starts_like_a_checkpoint(head or b"") and not name.startswith("flax_model-")

    names = sorted(folder.files())[:_MOST_FILES_TO_OPEN]
    return [locations.child(location, name) for name in names if is_checkpoint(name)]
