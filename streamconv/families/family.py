"""What a model family is made of. docs/development.md shows how to add one.

A family is a subclass of `Model`. Three values hold its facts: `anatomy` for its weights, `config_keys` for
its config.json, and `training` for its trainers. Its fields are its settings, so an instance is one model
with every setting settled. Nothing in a family reads or writes a file.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from streamconv.families import values
from streamconv.families.rules import LM_HEAD, SCORE_HEAD, Role, Rule, Sizes
from streamconv.families.train_script import TrainScript, Values
from streamconv.families.values import Check


class NoDefault(Enum):
    MUST_BE_GIVEN = auto()
    LEFT_OUT = auto()  # The setting is then None, and absent from config.json.


class Spec(NamedTuple):
    check: Check
    default: Any
    shapes_logits: bool  # If so, a wrong value gives a model that loads and is worse, so files must agree.


def setting(check: Check, default: Any = NoDefault.MUST_BE_GIVEN, shapes_logits: bool = True) -> Any:
    """Declare a field of a family."""
    return field(default=None, metadata={"spec": Spec(check, default, shapes_logits)})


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


class Rotary(Enum):
    """Which two values of a head turn together in transformers."""

    HALVES = auto()  # They are half a head apart.
    NEIGHBOURS = auto()


@dataclass(frozen=True)
class Anatomy:
    rules: tuple[Rule, ...]  # In the order in which EasyLM's import script writes the weights.
    rotary: Rotary = Rotary.HALVES
    # The endings of tensors that transformers works out for itself, and that some folders still hold.
    buffers: tuple[str, ...] = (".inv_freq", ".cos_cached", ".sin_cached")
    vision: tuple[str, ...] = ()  # What --text-only drops.
    norm_starts_at_one: bool = True  # If so, a final norm near 0 marks a diff.
    tied_unless_stored: bool = False  # In other families a missing head may mean a cut file.


@dataclass(frozen=True, kw_only=True)
class ConfigKeys:
    # Where config.json has another name for a setting, or None if it has no place for it.
    names: Mapping[str, str | None] = field(default_factory=dict)
    constants: Values = field(default_factory=dict)  # The keys for which this family has only one value.
    defaults: Values = field(default_factory=dict)  # What transformers assumes of a config that lacks these.
    fixed: Values = field(default_factory=dict)  # What it always uses for settings that it has no key for.


@dataclass(frozen=True, kw_only=True)
class Training:
    scripts: tuple[TrainScript, ...]  # Metadata with no script's mark is taken for the last one's.
    presets: Mapping[str, Values]
    preset_prefix: str = ""  # Sets its presets apart, as every family has a "7b".
    unties: bool = False  # Whether an import gives a tied model a head of its own.


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    title: ClassVar[str]
    model_type: ClassVar[str]
    class_prefix: ClassVar[str]  # Of its classes in transformers.
    anatomy: ClassVar[Anatomy]
    config_keys: ClassVar[ConfigKeys] = ConfigKeys()
    training: ClassVar[Training]

    vocab_size: int = setting(values.count)
    hidden_size: int = setting(values.count)
    intermediate_size: int = setting(values.count)
    num_hidden_layers: int = setting(values.count)
    num_attention_heads: int = setting(values.count)
    num_key_value_heads: int = setting(values.count)
    head_dim: int = setting(values.count)
    max_position_embeddings: int = setting(values.count, 2048, shapes_logits=False)
    bos_token_id: int | None = setting(values.token, None, shapes_logits=False)
    eos_token_id: int | list[int] | None = setting(values.tokens, None, shapes_logits=False)
    pad_token_id: int | None = setting(values.padding_token, NoDefault.LEFT_OUT, shapes_logits=False)
    architectures: list[str] = setting(values.class_names, shapes_logits=False)
    tie_word_embeddings: bool = setting(values.flag, shapes_logits=False)

    @classmethod
    def specs(cls) -> dict[str, Spec]:
        return {declared.name: declared.metadata["spec"] for declared in fields(cls)}

    @classmethod
    def config_name(cls, key: str) -> str:
        """The name under which users see and type a setting."""
        return cls.config_keys.names.get(key) or key

    @classmethod
    def is_in_config(cls, key: str) -> bool:
        return cls.config_keys.names.get(key, key) is not None

    @classmethod
    def heads(cls) -> dict[str, Role]:
        """Each class of transformers that this family can become, with the head that it needs."""
        endings = {LM_HEAD: "ForCausalLM", SCORE_HEAD: "ForSequenceClassification"}
        roles = {LM_HEAD, *(rule.role for rule in cls.anatomy.rules)}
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
    def defaults_for(cls, sizes: Sizes) -> Values:
        """Defaults that depend on the shapes, such as the BOS and EOS of a vocabulary that we know."""
        return {}

    @classmethod
    def unsafe_defaults(cls, sizes: Sizes) -> Mapping[str, str]:
        """Settings whose default may well be wrong for these shapes, each with the reason."""
        return {}

    @classmethod
    def unlikely_tokens(cls, vocab: int) -> tuple[tuple[int, int], ...]:
        """Pairs of BOS and EOS that configs hold only because nobody set them."""
        return ()

    @classmethod
    def why_shapes_suggest_it(cls, sizes: Sizes) -> str | None:
        """Why a file that also has the names of an earlier family may be of this one."""
        return None

    @classmethod
    def read_config(cls, config: Values) -> dict[str, Any]:
        """The settings, not yet checked, that transformers takes from a config.json."""
        keys = {name: cls.config_name(name) for name in cls.specs() if cls.is_in_config(name)}
        return {name: config[key] for name, key in keys.items() if config.get(key) is not None}

    @classmethod
    def read_trainer_keys(cls, config: Values) -> dict[str, Any]:
        """The settings that a config gives under names that only trainers use."""
        keys = {name: name for name in cls.specs() if not cls.is_in_config(name)}
        keys["max_position_embeddings"] = "max_sequence_length"
        return {name: config[key] for name, key in keys.items() if config.get(key) is not None}

    @property
    def head(self) -> Role:
        return self.heads()[self.architectures[0]]

    @property
    def interleaved(self) -> bool:
        """Whether the checkpoint pairs a head's rows otherwise than transformers does."""
        return False

    def config(self) -> dict[str, Any]:
        """config.json, less what depends on the output's dtype."""
        config = {"model_type": self.model_type, **self.config_keys.constants}
        for name, spec in self.specs().items():
            value = getattr(self, name)
            if self.is_in_config(name) and not (value is None and spec.default is NoDefault.LEFT_OUT):
                config[self.config_name(name)] = value
        return config

    @abstractmethod
    def computation(self) -> Computation: ...

    def why_unloadable(self) -> str | None:
        """Why no trainer could even load it, if none could."""
        return None

    def trainer_config(self) -> dict[str, Any]:
        """The JSON that a trainer loads. It has each setting under every name that some trainer reads."""
        return self.config() | {"max_sequence_length": self.max_position_embeddings}

    def padding_for_training(self) -> int:
        """For a trainer that pads with a given id when its tokenizer has no padding token."""
        ends = self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]
        return 0 if self.pad_token_id in ends else self.pad_token_id or 0  # It would mask every EOS.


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
