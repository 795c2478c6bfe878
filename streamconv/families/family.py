"""What a model family is made of.

A family is a subclass of `Model`. Its class variables say how its weights are named and recognized,
and its fields are its settings, so an instance is one model with every setting settled. Nothing in a
family does I/O.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from streamconv.errors import Remedy
from streamconv.families import values
from streamconv.families.rules import LM_HEAD, SCORE_HEAD, Role, Rule, Sizes
from streamconv.families.values import Check

Values = Mapping[str, Any]


class Lack(Enum):
    """In place of a default."""

    MUST_BE_GIVEN = "must be given"
    LEFT_OUT = "left out"


class Spec(NamedTuple):
    check: Check
    default: Any
    changes_logits: bool


def setting(check: Check, default: Any = Lack.MUST_BE_GIVEN, changes_logits: bool = True) -> Any:
    """Declare a field of a family. One that is LEFT_OUT is None, and absent from config.json."""
    return field(default=None, metadata={"spec": Spec(check, default, changes_logits)})


@dataclass(frozen=True)
class Question:
    """A setting that the files cannot settle, so that only --set answers it."""

    problem: str
    remedies: tuple[Remedy, ...]
    hint: str = ""


@dataclass(frozen=True)
class RunFacts:
    """What a trainer's config says."""

    stated: dict[str, Any]
    # Not in the config, but sure from its trainer's code.
    implied: dict[str, Any] = field(default_factory=dict)
    questions: dict[str, Question] = field(default_factory=dict)


@dataclass(frozen=True)
class Computation:
    """The options of the one forward pass that serves every family."""

    eps: float
    theta: float
    activation: str = "silu"
    rope_scaling: Values | None = None
    rotary_width: int | None = None  # The part of each head that turns, if not all of it.
    norm_subtracts_mean: bool = False
    norm_offset: float = 0.0  # Added to a norm's weights.
    embedding_scale: float = 1.0
    clip_qkv: float | None = None
    window: int | None = None
    parallel_block: bool = False  # The feed-forward part reads the attention's input, not its result.


@dataclass(frozen=True)
class Trainer:
    """How to describe a model to one trainer, or why that trainer would run it wrongly."""

    name: str
    flags: list[str]
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    title: ClassVar[str]
    model_type: ClassVar[str]
    class_prefix: ClassVar[str]  # Of its classes in transformers.
    trainer: ClassVar[str]  # The fork that trains it.
    rules: ClassVar[tuple[Rule, ...]]  # In the order of EasyLM's import script.
    presets: ClassVar[Mapping[str, Values]] = {}
    # Where config.json has another name for a setting, or None if it has no place for it.
    config_names: ClassVar[Mapping[str, str | None]] = {}
    # The keys of config.json for which this family has only one value.
    constants: ClassVar[Values] = {}
    # What transformers assumes of a config that lacks these.
    config_defaults: ClassVar[Values] = {}
    # What its one trainer uses, whatever it is told.
    fixed: ClassVar[Values] = {}
    norm_starts_at_one: ClassVar[bool] = True  # So a final norm near 0 marks a diff.
    rotary_pairs_neighbours: ClassVar[bool] = False  # In transformers, which otherwise pairs a head's halves.
    tied_unless_stored: ClassVar[bool] = False  # Elsewhere a missing head may mean a cut file.
    unties_for_training: ClassVar[bool] = False
    vision_weights: ClassVar[tuple[str, ...]] = ()
    hf_buffers: ClassVar[tuple[str, ...]] = (".inv_freq",)  # Endings of tensors that transformers works out.

    vocab_size: int = setting(values.count)
    hidden_size: int = setting(values.count)
    intermediate_size: int = setting(values.count)
    num_hidden_layers: int = setting(values.count)
    num_attention_heads: int = setting(values.count)
    num_key_value_heads: int = setting(values.count)
    head_dim: int = setting(values.count)
    max_position_embeddings: int = setting(values.count, 2048, changes_logits=False)
    bos_token_id: int | None = setting(values.token, None, changes_logits=False)
    eos_token_id: int | list[int] | None = setting(values.tokens, None, changes_logits=False)
    pad_token_id: int | None = setting(values.padding_token, Lack.LEFT_OUT, changes_logits=False)
    architectures: list[str] = setting(values.class_names, changes_logits=False)
    tie_word_embeddings: bool = setting(values.flag, changes_logits=False)

    @classmethod
    def specs(cls) -> dict[str, Spec]:
        return {declared.name: declared.metadata["spec"] for declared in fields(cls)}

    @classmethod
    def heads(cls) -> dict[str, Role]:
        """Each class of transformers that this family can become, with the head that it needs."""
        endings = {LM_HEAD: "ForCausalLM", SCORE_HEAD: "ForSequenceClassification"}
        roles = {LM_HEAD, *(rule.role for rule in cls.rules)}
        return {cls.class_prefix + ending: role for role, ending in endings.items() if role in roles}

    @classmethod
    def settings_in_shapes(cls, sizes: Sizes) -> dict[str, int]:
        """The settings that the weights' shapes fix."""
        return {
            "vocab_size": sizes.vocab,
            "hidden_size": sizes.hidden,
            "intermediate_size": sizes.ffn,
            "num_hidden_layers": sizes.layers,
        }

    @classmethod
    def usual_tokens(cls, vocab: int) -> Values:
        """BOS and EOS where nothing else gives them."""
        return {}

    @classmethod
    def unlikely_tokens(cls, vocab: int) -> tuple[tuple[int, int], ...]:
        """Pairs of BOS and EOS that configs hold only because nobody set them."""
        return ()

    @classmethod
    def sign_in_shapes(cls, sizes: Sizes) -> str | None:
        """Why a file that also fits an earlier family may be of this one."""
        return None

    @classmethod
    def read_config(cls, config: Values) -> dict[str, Any]:
        """The settings, not yet checked, in a config of transformers or of a trainer."""
        names = {"max_sequence_length": "max_position_embeddings"}
        names |= {cls.config_names.get(name) or name: name for name in cls.specs()}
        return {name: config[key] for key, name in names.items() if config.get(key) is not None}

    @classmethod
    def read_run(cls, config: Values) -> RunFacts:
        stated = cls.read_config(config)
        return RunFacts(
            {key: value for key, value in stated.items() if key not in cls.fixed}, dict(cls.fixed)
        )

    @property
    def head(self) -> Role:
        return self.heads()[self.architectures[0]]

    @property
    def interleaved(self) -> bool:
        """Whether the checkpoint pairs a head's rows otherwise than transformers does."""
        return False

    def config(self) -> dict[str, Any]:
        """config.json, less what depends on the output's dtype."""
        config = {"model_type": self.model_type, **self.constants}
        for name, spec in self.specs().items():
            key, value = self.config_names.get(name, name), getattr(self, name)
            if key and not (value is None and spec.default is Lack.LEFT_OUT):
                config[key] = value
        return config

    @abstractmethod
    def computation(self) -> Computation: ...

    def notes(self) -> list[str]:
        """Where transformers cannot quite reproduce the trainer."""
        return []

    def for_training(self) -> Model:
        """The model as a trainer is to see it. Raises InputError if none could run it."""
        return self

    def trainer_config(self) -> dict[str, Any]:
        """The JSON that a trainer loads, which --config takes too."""
        return self.config() | {"max_sequence_length": self.max_position_embeddings}

    def unlike_fixed(self) -> str | None:
        """Why the family's trainer would run this model wrongly, if it would."""
        differing = [f"{key} {value}" for key, value in self.fixed.items() if getattr(self, key) != value]
        return f"it always trains with {' and '.join(differing)}" if differing else None

    def trainers(self, config_path: str) -> list[Trainer]:
        flags = [f"--load_{self.model_type}_config=json::{config_path}"]
        return [Trainer(self.trainer, flags, self.unlike_fixed())]


def preset(vocab: int, hidden: int, ffn: int, layers: int, heads: int, **other: Any) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": hidden // heads,
        "max_position_embeddings": 2048,
        **other,
    }
