"""config.json: reading any that transformers or a trainer wrote, and writing one that 4.31 to 5 all read."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from streamconv.basics.dtypes import DType
from streamconv.basics.errors import InputError
from streamconv.basics.memory import Budget
from streamconv.families import Family, relative_of
from streamconv.families.family import Model
from streamconv.families.rules import SCORE_HEAD
from streamconv.families.train_script import Values
from streamconv.formats.json_file import read_object
from streamconv.settings.checks import check_constants, check_settings, checks_of
from streamconv.settings.facts import (
    ARCHITECTURES,
    CONTEXT,
    MODEL_TYPE,
    Doubt,
    Fact,
    Rank,
    as_typed,
    facts_of,
    family_named,
)
from streamconv.settings.foreign_keys import refuse_foreign_keys
from streamconv.settings.other_keys import TRAINERS_NAMES, carried_keys, suspicious_keys, unread_trainer_keys
from streamconv.settings.questions import Question, is_among
from streamconv.storage import File

RECORD_KEY = "streamconv"  # Holds the record in the JSON beside a checkpoint.

# Without this key, transformers 4.57 tells users of a large tokenizer to set an option that changes its ids.
_TRANSFORMERS_VERSION = "4.43.0"


@dataclass(frozen=True)
class Config:
    name: str  # For messages.
    origin: str  # What its facts are shown to come from.
    document: Values
    # transformers ignores the keys that only trainers know, so in a model's own folder we do too.
    may_be_trainer_config: bool = True
    is_beside_checkpoint: bool = False
    as_written: Values = field(default_factory=dict)  # In `document` the keys are in lower case.

    @property
    def is_trainer_config(self) -> bool:
        """Trainers have their own name for the context, and name no class of transformers."""
        document = self.document
        return (
            self.may_be_trainer_config
            and "max_sequence_length" in document
            and not document.get(ARCHITECTURES)
        )

    @property
    def model_type(self) -> str | None:
        stated = self.document.get("model_type")
        return None if stated in (None, "") else str(stated).strip().lower()

    def without(self, key: str) -> Config:
        document, as_written = (
            {k: v for k, v in keys.items() if k != key} for keys in (self.document, self.as_written)
        )
        return replace(self, document=document, as_written=as_written)

    def facts(self, family: Family | None) -> list[Fact]:
        """What it states, and then what it means by saying nothing."""
        facts = family_named(self.model_type, Rank.SOURCE, self.origin)
        if family is None:
            return facts
        own = relative_of(family, self.model_type)
        try:
            stated = self._stated(own)
        except ValueError as error:
            raise InputError(f"{self.name}: {error}") from None
        # A few keys written by hand describe no whole model, and their silence means nothing.
        is_whole = {"hidden_size", "num_hidden_layers", "num_attention_heads"} <= stated.keys()
        implied = {
            key: value for key, value in own.config_keys.defaults.items() if is_whole and key not in stated
        }
        if not self.may_be_trainer_config:
            implied |= own.config_keys.fixed
        by_default = f"transformers' default for {self.origin}"
        facts += facts_of(stated, Rank.SOURCE, self.origin)
        for key, value in implied.items():  # Any stated context is likelier than transformers' default.
            facts.append(Fact(key, value, Rank.ASSUMED if key == CONTEXT else Rank.SOURCE, by_default))
        return [fact for fact in facts if fact.key in (MODEL_TYPE, *family.specs())]

    def unread_keys(self, family: Family) -> list[Question]:
        family = relative_of(family, self.model_type)
        if not self.is_trainer_config:
            return list(suspicious_keys(self.document, family, self.name))
        used = {*checks_of(family), *TRAINERS_NAMES}
        unread = {key: value for key, value in self.document.items() if key not in used}
        return unread_trainer_keys(unread, self.document, family, self.origin)

    def _stated(self, family: Family) -> dict[str, Any]:
        document = _with_flat_rope(self.document, family)
        refuse_foreign_keys(family, document)
        check_constants(family, document)
        stated = check_settings(family, family.read_config(document))
        if self.may_be_trainer_config:
            for key, value in check_settings(family, family.read_trainer_keys(document)).items():
                if stated.setdefault(key, value) != value and self._was_edited(key, value):
                    stated[key] = Doubt(
                        f"{self.name} gives {key} as {as_typed(stated[key])}, and under a trainer's name for "
                        f"it as {as_typed(value)}",
                        ((value, "for the trainer's"), (stated[key], "for the other")),
                    )
        for key, spec in family.specs().items():
            if key not in stated and document.get(family.config_name(key), "") is None:
                with suppress(ValueError):  # For most settings null is no value, and leaves them unstated.
                    stated[key] = spec.check(None)
        return stated

    def _was_edited(self, key: str, trainers_value: object) -> bool:
        """`to-easylm` writes a setting under each of its names, so two values mean that one was changed."""
        # No trainer has a key for other scalings than Llama 3.1's, and Tulu's switch for that one
        # implies a context, so these two can differ in a file that nobody touched.
        is_lossy = (key, trainers_value) == ("rope_scaling", None) or (
            key == "max_position_embeddings" and self.document.get("use_scaled_rope")
        )
        is_ours = self.is_beside_checkpoint or RECORD_KEY in self.document
        return is_ours and not is_lossy


def read_config(file: File, origin: str, budget: Budget, may_be_trainer_config: bool = True) -> Config:
    written, tidy = read_object(file, budget), dict[str, Any]()
    for key, value in written.items():
        earlier = tidy.setdefault(key.strip().lower(), value)
        if earlier is not value and earlier != value:
            raise InputError(f"{file.name}: {key[:80]} is given twice, with different values")
    return Config(file.name, origin, tidy, may_be_trainer_config, as_written=written)


def _with_flat_rope(document: Values, family: Family) -> Values:
    """transformers 5 keeps theta and the scaling together, under a key that 4 ignores."""
    rope = document.get("rope_parameters")
    if rope is None:
        return document
    if not isinstance(rope, dict):
        raise ValueError("rope_parameters must be a JSON object")
    scaling = dict(rope)
    flat = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    flat["rope_scaling"] = scaling
    for key, value in flat.items():
        if (other := document.get(key)) is None:
            continue
        if check_settings(family, {key: other}) != check_settings(family, {key: value}):
            raise ValueError(f"{key} and rope_parameters disagree")
    return {**document, **flat}


def as_flax_ran_it(fact: Fact) -> Fact:
    """transformers' Flax classes ignore two keys, but its torch classes may have trained the weights."""
    fixed = {"rope_theta": 10_000.0, "rope_scaling": None}.get(fact.key, fact.value)
    doubt = Doubt(
        f"{fact.origin} has {fact.key} {as_typed(fact.value)}, but transformers' Flax classes always run "
        f"with {as_typed(fixed)}",
        ((fixed, "if the model was trained with them"), (fact.value, "if it was only saved for them")),
    )
    return fact if fact.value == fixed else fact._replace(value=doubt)


def model_config(
    model: Model, dtype: DType, configs: Sequence[Config], ignored: Sequence[str] | None
) -> dict[str, Any]:
    """Every other key comes from the first of `configs` that has it, unless it is `ignored`."""
    config: dict[str, Any] = {"use_cache": True}
    for other in reversed(configs):
        if not other.is_trainer_config:
            carried = carried_keys(other.as_written or other.document)
            config |= {key: value for key, value in carried.items() if not is_among(key, ignored)}
    config |= model.config() | {"torch_dtype": dtype.label, "transformers_version": _TRANSFORMERS_VERSION}
    labels = config.get("id2label")
    if model.head == SCORE_HEAD and not (isinstance(labels, dict) and len(labels) == 1):
        config.pop("num_labels", None)
        config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return dict(sorted(config.items()))
