"""How to start each trainer on an imported model, or why it would run that model wrongly."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from streamconv.basics.errors import InputError, Remedy, UsageError, safe_text
from streamconv.families.family import Model
from streamconv.families.train_script import TrainScript
from streamconv.settings.facts import TIED, as_typed
from streamconv.storage import locations
from streamconv.tokenizer.folder import SPM_MODEL, TOKENIZER_CONFIG, TOKENIZER_JSON, has_tokenizer

_PROBLEMS = {
    "num_key_value_heads": "it has no grouped-query attention",
    "rope_scaling": "it lacks this model's rope scaling",
    "rope_layout": "it lacks the half rotary layout",
    TIED: "it cannot tie the embeddings, and needs --set tie_word_embeddings=false",
}


@dataclass(frozen=True)
class Trainer:
    name: str
    flags: list[str]
    problem: str | None = None  # Why it would run this model wrongly. Its flags are then of no use.
    command: str = ""  # The module to run with `python -m`.
    environment: dict[str, str] = field(default_factory=dict)  # Variables to set for it.
    advice: str | None = None  # What else it needs.


@dataclass(frozen=True)
class TrainerFiles:
    checkpoint: str  # With its prefix, such as params::.
    config: str
    folder: str | None  # That of the tokenizer.
    names_in_folder: Collection[str]


def _scripts_for(model: Model) -> list[TrainScript]:
    scripts = [script for script in model.training.scripts if script.module and script.head == model.head]
    return sorted(scripts, key=lambda script: script.name)


def _differences(script: TrainScript, model: Model) -> dict[str, Any]:
    """The settings with which the script would run another model than this one."""
    unread = {"num_key_value_heads": model.num_attention_heads, TIED: False}
    used = unread | dict(script.fixes) | script.read(model.trainer_config())
    if not model.is_in_config("num_key_value_heads"):
        del used["num_key_value_heads"]
    specs = model.specs()
    return {
        key: value
        for key, value in used.items()
        if (specs[key].shapes_logits or key == TIED) and value != getattr(model, key)
    }


def _tokenizer_for(script: TrainScript, files: TrainerFiles) -> str | None:
    """None unless the script can open it."""
    folder, names = files.folder, files.names_in_folder
    if folder is None or not has_tokenizer(names):
        return None
    if script.needs_sentencepiece:
        can_open = SPM_MODEL in names and locations.scheme_of(folder) in (None, "gs")
        return os.path.join(folder, SPM_MODEL) if can_open else None
    if TOKENIZER_CONFIG not in names or (script.needs_tokenizer_json and TOKENIZER_JSON not in names):
        return None
    return folder if locations.scheme_of(folder) is None else locations.hub_name(folder)


def _advice_on_tokenizer(script: TrainScript, files: TrainerFiles, is_given: bool) -> list[str]:
    if script.tokenizer_flag is None or is_given:
        return []
    if not script.needs_sentencepiece:
        holding = f", which must hold a {TOKENIZER_JSON}" if script.needs_tokenizer_json else ""
        return [f"Add {script.tokenizer_flag} with the tokenizer's Hugging Face folder{holding}"]
    if has_tokenizer(files.names_in_folder) and SPM_MODEL not in files.names_in_folder:
        return [
            "It takes only a sentencepiece tokenizer, and this model has another kind. Prefer another trainer"
        ]
    return [f"Add {script.tokenizer_flag} with the tokenizer's sentencepiece file"]


def describe_trainers(model: Model, files: TrainerFiles) -> list[Trainer]:
    fields = asdict(model) | {
        "checkpoint": files.checkpoint,
        "config": files.config,
        "padding": model.padding_for_training(),
    }
    trainers = []
    for script in _scripts_for(model):
        flags = [flag.format_map(fields) for flag in script.flags]
        tokenizer = _tokenizer_for(script, files)
        if script.tokenizer_flag and tokenizer:
            flags.append(f"{script.tokenizer_flag}={tokenizer}")
        advice = _advice_on_tokenizer(script, files, bool(tokenizer))
        if script.advice:
            advice.append(script.advice.format_map(fields))
        problems = [
            _PROBLEMS.get(key)
            or f"it always trains with {key} {as_typed(value)}, not {as_typed(getattr(model, key))}"
            for key, value in _differences(script, model).items()
        ]
        trainers.append(
            Trainer(
                script.name,
                [safe_text(flag) for flag in flags],
                "; ".join(problems) or None,
                str(script.module),
                dict(script.environment),
                safe_text(". ".join(advice)) or None,
            )
        )
    return trainers


def flag_value(trainer: Trainer) -> str:
    """Its name for --trainer."""
    return trainer.name.removesuffix("'s fork").lower().replace(" ", "-")


def only(name: str, trainers: Sequence[Trainer]) -> Trainer:
    """The trainer whose name starts like this, whatever the case and the punctuation."""

    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    meant = [trainer for trainer in trainers if letters(trainer.name).startswith(letters(name))]
    if len(meant) != 1:
        known = ", ".join(map(flag_value, trainers))
        raise UsageError(
            f"--trainer is {name[:80]!r}; for this model choose from: {known or 'none is known'}"
        )
    if meant[0].problem:
        raise InputError(
            f"{meant[0].name} would run this model wrongly: {meant[0].problem}. Leave out --trainer to see "
            "the others"
        )
    return meant[0]


def advice_if_untrainable(model: Model, trainers: Sequence[Trainer]) -> list[str]:
    if not all(trainer.problem for trainer in trainers):
        return []
    if not trainers:
        return [f"streamconv does not know how to start the trainer of this kind of {model.title} model"]
    # Of equally near ones, take one that has a switch for more settings, as its code needs less change.
    nearest = min(
        _scripts_for(model),
        key=lambda script: (len(_differences(script, model)), -len(script.read(model.trainer_config()))),
    )
    differences = _differences(nearest, model)
    remedy = Remedy({key: as_typed(value) for key, value in differences.items()}).spelled({})
    return [
        f"no trainer runs this model as it is. {nearest.name} comes nearest. Either add this model's "
        f"{' and '.join(differences)} to that trainer's code, or import it with {remedy}. The second gives "
        "another model, which starts out worse and has to recover in training"
    ]
