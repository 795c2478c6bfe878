"""A training run's checkpoints by step, and the one that a user means."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import partial
from itertools import groupby
from numbers import Integral
from typing import TypeVar

from streamconv.basics.errors import InputError, StreamconvError, UsageError, some_of
from streamconv.basics.memory import Budget, BudgetError
from streamconv.formats.checkpoint import read_step
from streamconv.settings.metadata import Metadata
from streamconv.sources import saves
from streamconv.sources.saves import STEP_FOLDER, TRAINER_NAME
from streamconv.storage import File, is_folder, locations, open_file, open_folder

LATEST, ALL, MILESTONES = "latest", "all", "milestones"
Step = int | str | None
T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    step: int | None
    name: str  # Its path within the run folder.
    kind: str  # "params", "train state" or "adapter". With "value " before it, PPO's value model.
    size: int
    chosen: bool = False  # Whether it is the file that its step stands for.
    saved_at: str | None = None  # The file's time, in UTC. Only `inspect` gives it.


@dataclass(frozen=True)
class Run:
    location: str
    checkpoints: list[Checkpoint]  # By step.
    candidates: list[Checkpoint]  # Those that the run folder can stand for.
    metadata: Metadata | None  # The unnumbered one, which is of the newest save that was begun.

    @property
    def by_step(self) -> dict[int, Checkpoint]:
        """The candidate that each step stands for, which is its first."""
        firsts = {saved.step: saved for saved in reversed(self.candidates) if saved.step is not None}
        return dict(sorted(firsts.items()))

    @property
    def steps(self) -> list[int]:
        return list(self.by_step)

    def milestones(self) -> Run:
        """Without the saves that the trainer overwrites."""
        numbered = [saved for saved in self.candidates if saves.step_in_name(self.path_of(saved)) is not None]
        return replace(self, candidates=numbered)

    def pick(self, step: Step) -> Checkpoint:
        if step is None and len(self.candidates) > 1:
            raise InputError(
                f"{self.location} holds several checkpoints; choose with --step N or --step latest, "
                f"or give one of them: {some_of([saved.name for saved in self.candidates], 50)}"
            )
        if step is None or (step == LATEST and len(self.candidates) == 1):
            return self.candidates[0]
        if step == LATEST:
            self.refuse_unknown_steps()
            step = self.steps[-1]
            self._refuse_newer_launch(self.by_step[step])
        if isinstance(step, int) and step in self.by_step:
            self._refuse_two_launches([saved for saved in self.candidates if saved.step == step])
            return self.by_step[step]
        if self.metadata and self.metadata.step == step:
            self.refuse_unknown_steps()  # It gives the better reason.
        steps = some_of([str(known) for known in self.steps], 50) or "not known"
        raise InputError(f"{self.location} holds no checkpoint of step {step}; its steps are {steps}")

    def _launch_of(self, saved: Checkpoint) -> saves.Launch | None:
        return saves.launch_of(unless_unusable(lambda: saves.find_metadata(self.path_of(saved))))

    def _refuse_newer_launch(self, highest: Checkpoint) -> None:
        """The highest step is the newest only within one launch. A copy leaves files' times in any order."""
        milestones = self.milestones().candidates
        overwritten = [saved for saved in self.candidates if saved not in milestones]
        if overwritten:  # Each launch overwrites these, so they are the newest launch's.
            self._refuse_two_launches([highest, overwritten[-1]])
        else:
            self.refuse_restart()

    def refuse_restart(self) -> None:
        """In the order of the steps, each further launch must have gone on from a train state."""
        in_order = sorted(self.candidates, key=lambda saved: saved.step or 0)
        launches = [launch for launch, _ in groupby(filter(None, map(self._launch_of, in_order)))]
        if len(set(launches)) < len(launches) or not all(launch.resumes for launch in launches[1:]):
            self._refuse_two_launches(in_order)

    def _refuse_two_launches(self, checkpoints: list[Checkpoint]) -> None:
        lasts = {self._launch_of(saved): saved for saved in checkpoints} if len(checkpoints) > 1 else {}
        told = [
            f"{saved.name} (step {saved.step}) is from a launch that loaded {launch.loaded or 'nothing'}"
            for launch, saved in lasts.items()
            if launch
        ]
        if len(told) > 1:
            raise InputError(
                f"{self.location} holds saves of several launches, so a higher step need not be newer: "
                f"{'; '.join(told[:4])}. Give the path of the checkpoint that you want, or move the older "
                "launch's saves into a folder of their own"
            )

    def saved_at(self, saved: Checkpoint) -> str | None:
        modified = unless_unusable(lambda: open_file(self.path_of(saved)).modified)
        return (
            datetime.fromtimestamp(modified, timezone.utc).isoformat(timespec="seconds") if modified else None
        )

    def summary(self) -> str:
        """Enough to tell it from another launch, whose folder is also named by a random id."""
        last = self.by_step[self.steps[-1]] if self.steps else self.candidates[-1]
        step = "an unknown step" if last.step is None else f"step {last.step}"
        return f"{self.location} (saved {step} at {self.saved_at(last) or 'an unknown time'})"

    def path_of(self, saved: Checkpoint) -> str:
        return locations.child(self.location, saved.name)

    def refuse_unknown_steps(self) -> None:
        """Raise if a checkpoint whose step we do not know may be newer than all the others."""
        unknown = [saved for saved in self.candidates if saved.step is None]
        if self.steps:
            unknown = [
                saved for saved in unknown if not saves.is_left_over(self.path_of(saved), self.metadata)
            ]
        if not unknown:
            return
        if self.metadata is None or self.metadata.step is None:
            raise InputError(
                f"no metadata.pkl gives the step of {unknown[0].name} in {self.location}; give a "
                "checkpoint's own path, or --step N"
            )
        # No unnumbered checkpoint can be newer than the unnumbered metadata.
        if self.metadata.step > max(self.steps, default=-1):
            raise InputError(
                f"the step of {unknown[0].name} in {self.location} is not known: metadata.pkl is of step "
                f"{self.metadata.step}, but was written after it. If the trainer is saving, try again when "
                "it has finished. Otherwise give a checkpoint's own path",
                retry=saves.is_recent(self.metadata.saved_at),
            )


def checked_step(step: object) -> Step:
    word = str(step).strip().lower() if isinstance(step, (Integral, str)) else ""
    if step is not None and not re.fullmatch(rf"\d{{1,18}}|{LATEST}|{ALL}|{MILESTONES}", word):
        raise UsageError(f"--step is {step!r}; give a step's number, {LATEST}, {ALL} or {MILESTONES}")
    return None if step is None else int(word) if word.isdigit() else word


def list_run(location: str, budget: Budget) -> Run | None:
    """None unless this is a folder in which some file has a trainer's name."""
    if locations.is_web(location) or not is_folder(location):  # The web has no listings.
        return None
    folder = open_folder(location)
    files = [
        (f"{subfolder}/{name}".lstrip("/"), size, match)
        for subfolder in ["", *filter(STEP_FOLDER.fullmatch, folder.subfolders())]
        for name, size in folder.files(subfolder).items()
        if (match := TRAINER_NAME.fullmatch(name))
    ]
    if not files:
        return None
    numbered = {name: saves.step_in_name(locations.child(location, name)) for name, _, _ in files}
    metadata = None
    if None in numbered.values():
        metadata = unless_unusable(lambda: saves.find_metadata(locations.child(location, "streaming_params")))

    checkpoints, value_models = [], set()
    for name, size, match in files:
        step = numbered[name]
        if step is None:
            step = unless_unusable(partial(_step_at, locations.child(location, name), budget))
        checkpoints.append(
            Checkpoint(step, name, f"{match['value'] or ''}{match['kind']}".replace("_", " "), size)
        )
        if match["value"]:
            value_models.add(name)
    # Within a step, params come before a train state. And a numbered file comes before the unnumbered one,
    # which the trainer overwrites in place.
    checkpoints.sort(
        key=lambda saved: (
            saved.step is None,
            saved.step,
            saved.kind,
            numbered[saved.name] is None,
            saved.name,
        )
    )
    # A value model is converted only when its file is named, or there is nothing else.
    candidates = [saved for saved in checkpoints if saved.name not in value_models] or checkpoints
    run = Run(location, checkpoints, candidates, metadata)
    chosen = set(run.by_step.values())
    return replace(run, checkpoints=[replace(saved, chosen=saved in chosen) for saved in checkpoints])


def step_in(file: File, budget: Budget) -> int | None:
    """Of a save without a number. The metadata is read after the file was opened, so it is not older."""
    own_step = read_step(file, budget) if file.location.endswith("train_state") else None
    return saves.step_of(file, own_step, unless_unusable(lambda: saves.find_metadata(file.location)))


def _step_at(location: str, budget: Budget) -> int | None:
    return step_in(open_file(location), budget)


def unless_unusable(read: Callable[[], T]) -> T | None:
    """For a file that may not be needed. If it is, whoever needs it reports what is wrong with it."""
    try:
        return read()
    except StreamconvError as error:
        # A busy server may be hiding a good file, and a budget must not change what is found.
        if error.retry or isinstance(error, BudgetError):
            raise
        return None


def may_be_unfinished(checkpoint: str, budget: Budget) -> bool:
    """Whether this is a run's newest save, and so recent that the trainer may still be writing it."""
    if not TRAINER_NAME.fullmatch(locations.base_name(checkpoint)):
        return False
    folder = locations.parent(checkpoint)
    if STEP_FOLDER.fullmatch(locations.base_name(folder)):
        folder = locations.parent(folder)
    step = saves.step_in_name(checkpoint)
    run = None if step is None else unless_unusable(lambda: list_run(folder, budget))
    is_newest = step is None or run is None or step >= max(run.steps, default=0)
    return is_newest and saves.is_recent(open_file(checkpoint).modified)
