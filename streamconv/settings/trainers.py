"""How to start each trainer on an imported model, or why it would run that model wrongly."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from streamconv.errors import Remedy, safe_text
from streamconv.families.family import Model, Topic
from streamconv.families.train_script import TrainScript
from streamconv.settings.claims import as_typed
from streamconv.settings.heads import TIED
from streamconv.storage import locations
from streamconv.tokenizer.folder import SPM_MODEL, TOKENIZER_JSON, has_tokenizer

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
    tokenizer_folder: str | None = None
    names_in_folder: Collection[str] = ()


def _scripts_for(model: Model) -> list[TrainScript]:
    return [script for script in model.scripts if script.module and script.head == model.head]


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
        if (specs[key].topic is Topic.COMPUTATION or key == TIED) and value != getattr(model, key)
    }


def _tokenizer_for(script: TrainScript, files: TrainerFiles) -> str | None:
    """The source's own, where the script can open it."""
    folder = files.tokenizer_folder
    if folder is None or not has_tokenizer(files.names_in_folder):
        return None
    if script.needs_sentencepiece:
        can_open = SPM_MODEL in files.names_in_folder and locations.scheme_of(folder) in (None, "gs")
        return os.path.join(folder, SPM_MODEL) if can_open else None
    if script.needs_tokenizer_json and TOKENIZER_JSON not in files.names_in_folder:
        return None
    repository = re.fullmatch(r"hf://([^/@]+/[^/@]+)/?", folder)
    is_local = locations.scheme_of(folder) is None and "tokenizer_config.json" in files.names_in_folder
    return repository[1] if repository else folder if is_local else None


def describe_trainers(model: Model, files: TrainerFiles) -> list[Trainer]:
    fields = asdict(model) | {
        "checkpoint": files.checkpoint,
        "config": files.config,
        "padding": model.padding_for_training(),
    }
    trainers = []
    for script in _scripts_for(model):
        flags = [flag.format_map(fields) for flag in script.flags]
        advice = [script.advice.format_map(fields)] if script.advice else []
        tokenizer = _tokenizer_for(script, files)
        if script.tokenizer_flag and tokenizer:
            flags.append(f"{script.tokenizer_flag}={tokenizer}")
        elif script.tokenizer_flag:
            kind = "sentencepiece file" if script.needs_sentencepiece else "Hugging Face folder"
            holding = f", which must hold a {TOKENIZER_JSON}" if script.needs_tokenizer_json else ""
            advice.insert(0, f"Add {script.tokenizer_flag} with the tokenizer's {kind}{holding}")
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


def advice_if_untrainable(model: Model, trainers: Sequence[Trainer]) -> list[str]:
    if not all(trainer.problem for trainer in trainers):
        return []
    if not trainers:
        return [f"streamconv does not know how to start the trainer of this kind of {model.title} model"]
    nearest = min(_scripts_for(model), key=lambda script: len(_differences(script, model)))
    differences = _differences(nearest, model)
    remedy = Remedy({key: as_typed(value) for key, value in differences.items()}).spelled({})
    return [
        f"no trainer runs this model as it is. {nearest.name} comes nearest. Either add this model's "
        f"{' and '.join(differences)} to that trainer's code, or import it with {remedy}. The second gives "
        "another model, which starts out worse and has to recover in training"
    ]
